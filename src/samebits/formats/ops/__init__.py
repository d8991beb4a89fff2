"""Operator definitions that no file format owns, as functions that build layers and TOSA nodes.

A reader decodes its format's attributes, checks the operands with `checks`, and calls these.
So a model has the same layers, and the same speed, whichever way it was exported.
"""
