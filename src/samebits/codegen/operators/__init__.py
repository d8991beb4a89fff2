"""The plain form of each operator: loops that suit any processor, in the order that gives the bits.

`elements` has the common operators. Importing this package registers the others.
"""

from samebits.codegen.operators import checks, fourier, indexing, packed, sampling, scans, selection

__all__ = ["checks", "fourier", "indexing", "packed", "sampling", "scans", "selection"]
