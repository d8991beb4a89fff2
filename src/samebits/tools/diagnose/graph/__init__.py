"""The model graph in the form that `diff` and `check` work on, and how two graphs line up.

`network` turns a graph into editable `nodes` and cuts it into `subgraphs`, which `dequantized`
evaluates without rounding. Two files are first brought into a `normal_form`. Then `input_mapping`
matches their inputs, `alignment` links the tensors between their layers into `pairs`, and
`node_matching` matches the nodes within a pair. `layouts` converts between their layouts.
"""
