"""Mistakes that converters, exporters and people make, planted in the healthy pairs.

They were written without sight of `diff`'s code, and the files are edited without samebits.
"""
