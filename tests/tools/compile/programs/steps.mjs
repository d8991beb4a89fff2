// As steps.c, for runs that succeed:  node steps.mjs samebits.mjs NAME.wasm FILE
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [wrapper, module, script] = process.argv.slice(2);
const { load } = await import(pathToFileURL(wrapper));
const [model] = await load(readFileSync(module));
const net = model.create();
for (const line of readFileSync(script, "utf8").split("\n")) {
  const [command, ...words] = line.split(" "), shapes = {}, arrays = {};
  if (command !== "run") {
    command === "reset" ? net.reset() : net.selfTest();
    continue;
  }
  for (const { name, ArrayType } of model.inputs) {
    shapes[name] = words.splice(0, Number(words.shift())).map(Number);
    arrays[name] = new ArrayType(new Uint8Array(Buffer.from(words.splice(0, 2)[1], "hex")).buffer);
  }
  net.resize(shapes);
  const outputs = Object.values(net.run(arrays));
  console.log(outputs.map(({ buffer }) => Buffer.from(buffer).toString("hex")).join(""));
}
