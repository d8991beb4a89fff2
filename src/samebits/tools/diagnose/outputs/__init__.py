"""Comparing two sides by their outputs alone. That is cheap, and needs no readable model.

A `side_pair` runs both on one input, and `pairing` says which outputs go together. `screening` does
so for all the inputs of `planning` or of a `data_set`, to find the one whose layers to examine.
"""
