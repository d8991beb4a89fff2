"""The ATen operators. Importing this package registers them all."""

from samebits.formats.pytorch.operators import (  # noqa: F401  (each registers its readers)
    complex_numbers,
    creation,
    indexing,
    linear,
    normalization,
    pointwise,
    quantized,
    recurrent,
    reductions,
    shapes,
    windows,
)
