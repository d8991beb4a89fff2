"""The portable kernels of the less common operators. Importing this package registers them."""

from samebits.codegen.operators import fourier, indexing, sampling, scans

__all__ = ["fourier", "indexing", "sampling", "scans"]
