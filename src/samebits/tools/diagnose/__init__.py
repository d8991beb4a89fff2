"""`diff` and `check`: where and why two runtimes disagree, and where they might.

`diff` has two sides, A and B, which are each a model and a runner. It starts in `compare`, and:

1. runs both sides on many inputs, and compares only their `outputs`;
2. runs them again on the worst input, to `capture` every tensor;
3. aligns the layers of the two files (`graph`);
4. replays each layer alone, on the input that the other side gave it (`layerwise`);
5. edits a layer whose replay fails until it gives the other side's values (`causes`);
6. keeps the differences that explain the outputs (`verdict`), and writes the `report`.

`check` looks at one file without running it. `instrument`, in `capture`, gets tensors off a device.
"""
