"""How each TFLite operator is read. Importing this package fills `READERS`."""

from samebits.formats.tflite.operators import (
    control,
    elementwise,
    images,
    indexing,
    linear,
    movement,
    reductions,
    shapes,
    slicing,
)

__all__ = [
    "control",
    "elementwise",
    "images",
    "indexing",
    "linear",
    "movement",
    "reductions",
    "shapes",
    "slicing",
]
