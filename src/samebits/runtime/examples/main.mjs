// Checks each model's bits in this JavaScript engine:  node examples/main.mjs lib/NAME.wasm
// In a browser, load takes `await (await fetch("NAME.wasm")).arrayBuffer()`.
import { readFile } from "node:fs/promises";

import { load } from "../lib/samebits.mjs";

for (const model of await load(await readFile(process.argv[2]))) {
  const net = model.create();
  net.selfTest();
  console.log(`${model.name}: same bits`);

  const zeros = model.inputs.map((input) => [input.name, new input.ArrayType(input.length)]);
  for (const [name, values] of Object.entries(net.run(Object.fromEntries(zeros)))) {
    console.log(`  given zeros, ${JSON.stringify(name)} starts with ${values.slice(0, 8)}`);
  }
}
