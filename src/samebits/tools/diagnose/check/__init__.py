"""`check`: finding hazards, which may make a model give another answer elsewhere, with no input.

`driver` collects them from `biases` (which also repairs), `ranges` (overflow and lost precision),
`float16`, `batches` and `kernels` (known faults of TFLite runtimes). `hazard` has what it returns.
"""
