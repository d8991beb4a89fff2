// As examples/main.c:  node run_at_sizes.mjs samebits.mjs NAME.wasm [--shape 1x7]... INPUT... OUTPUT...
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [wrapper, module, ...rest] = process.argv.slice(2);
const { load } = await import(pathToFileURL(wrapper));
const [model] = await load(readFileSync(module));
const net = model.create();
const each = (make) => Object.fromEntries(model.inputs.map((input) => [input.name, make(input)]));
if (rest.length) {
  net.resize(each(() => rest.splice(0, 2)[1].split("x").map(Number)));
  const bytes = () => new Uint8Array(readFileSync(rest.shift())).buffer;
  const results = net.run(each(({ ArrayType }) => new ArrayType(bytes())));
  for (const { name } of model.outputs) writeFileSync(rest.shift(), results[name]);
} else {
  net.selfTest();
}
