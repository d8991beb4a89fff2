"""Small TFLite files."""

import numpy as np

from tests.support.tflite_models import const, op, tensor, tflite_model


def _dense(x, y, factor=1 / 64):
    weights = np.random.default_rng(0).integers(-127, 128, (y.shape[1], x.shape[1]), "i1")
    if x.scale is None:
        return op("FULLY_CONNECTED", [x, const(weights * np.float32(factor)), None], [y])
    return op("FULLY_CONNECTED", [x, const(weights, 0.01), None], [y])


def integer_model():
    return tflite_model(_dense(tensor("int8", (2, 16), 0.1, 3), tensor("int8", (2, 12), 0.5, -5)))


def float_model():
    return tflite_model(_dense(tensor("float32", (2, 16)), tensor("float32", (2, 12))))


def mixed_model():
    """Two integer layers, and then a float one whose results are denormal."""
    x, hidden, y = (tensor("int8", (2, size), 0.5, 3) for size in (16, 12, 8))
    real, result = tensor("float32", (2, 8)), tensor("float32", (2, 4))
    layers = _dense(x, hidden), _dense(hidden, y), op("DEQUANTIZE", [y], [real])
    return tflite_model(*layers, _dense(real, result, 1e-43))
