"""Testing each layer alone, so that errors do not add up. Start reading at `examination`.

`conformance` tests whether a runner computes what its file says, and `file_comparison` whether two
files say the same. A test that fails is a `mismatch`. `locating` finds its names in both files, and
`layer_errors` measures the layers that pass.
"""
