"""Getting a model's tensors, on each side of a comparison.

`inputs` has the user's inputs or makes some, with `generated` values and with `sizes` for the free
axes. `sides` runs a model and records its tensors in a `RunTrace`, and `dumps` reads tensors that
were captured on a device instead. `instrument` makes a device show them, and `spread` chooses
which. `cutting` makes a model of one layer.
"""
