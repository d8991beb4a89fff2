"""Getting a model's tensors, on each side of a comparison.

`inputs` chooses the test input, `sides` runs a model and records its tensors in a `Trace`, and
`dumps` reads tensors that were captured on a device instead. `instrument` makes a device show
them, and `spread` chooses which.
"""
