// As bare.c, through the JavaScript wrapper:  node run.mjs samebits.mjs NAME.wasm INPUTS
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [wrapper, module, inputs] = process.argv.slice(2);
const { load } = await import(pathToFileURL(wrapper));
const given = new Uint8Array(readFileSync(inputs)).buffer;
let next = 0;
for (const model of await load(readFileSync(module))) {
  const net = model.create();
  const arrays = model.inputs.map(({ name, ArrayType, length }) => {
    const bytes = given.slice(next, (next += length * ArrayType.BYTES_PER_ELEMENT));
    return [name, new ArrayType(bytes)];
  });
  const results = net.run(Object.fromEntries(arrays));
  const outputs = model.outputs.map(({ name }) => Buffer.from(results[name].buffer).toString("hex"));
  let failed = 0;
  try {
    net.selfTest();
  } catch {
    failed = 1;
  }
  console.log(`0 ${outputs.join("")} ${failed} 0`);
}
