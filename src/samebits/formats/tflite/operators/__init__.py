"""How each TFLite operator is read. Importing this package fills `READERS`."""

from samebits.formats.tflite.operators import (
    control,
    detection,
    elementwise,
    images,
    indexing,
    linear,
    movement,
    recurrent,
    reductions,
    shapes,
    slicing,
)
from samebits.formats.tflite.operators import signal as signal

__all__ = [
    "control",
    "detection",
    "elementwise",
    "images",
    "indexing",
    "linear",
    "movement",
    "recurrent",
    "reductions",
    "shapes",
    "signal",
    "slicing",
]
