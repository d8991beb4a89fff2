"""Operator definitions that no file format owns, in terms of layers and TOSA operators."""
