// The first model of ranges.c, for 1 x 1..20 x 3:  node ranges.mjs samebits.mjs NAME.wasm
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { load } = await import(pathToFileURL(process.argv[2]));
const [model] = await load(readFileSync(process.argv[3]));
assert.deepEqual([model.inputs[1].smallestShape, model.inputs[1].shape], [[1, 1, 3], [1, 20, 3]]);

const net = model.create(), x = Float32Array.from({ length: 9 }, (_, at) => at);
net.resize({ a: [1, 3, 3], b: [1, 3, 3] });
assert.throws(() => net.resize({ b: [1, 4, 3] }), /RangeError: input "b" got 4, but axis 1 must equal/);
assert.throws(() => net.resize({ a: [1, 21, 3] }), /from 1 to 20/);
for (const shapes of [{ c: [1] }, { a: [1, 3] }, { a: [1, 2.5, 3] }]) {
  assert.throws(() => net.resize(shapes), TypeError);
}
net.selfTest();
assert.deepEqual(net.outputs[1].shape, [1, 2, 3]);
assert.deepEqual([...net.run({ a: x, b: x }).half], [0, 2, 4, 12, 14, 16]);
