"""The model graph in the form that `diff` and `check` work on, and how two graphs line up.

`subgraphs` cuts a graph into editable pieces, which `dequantized` evaluates without rounding.
For two files, `input_mapping` matches the inputs, `alignment` the tensors between the layers, and
`node_matching` the nodes within a pair of layers. `layouts` converts between their layouts.
"""
