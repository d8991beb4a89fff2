"""Clamps: fused into their layer where TFLite has the bounds, and else as operators after it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.call import BOUNDS
from samebits.formats.tflite.writer.builtin import builtin, writes
from samebits.formats.tflite.writer.ranks import broadcasting
from samebits.ir import DType, TensorType, Value, constant
from samebits.layers import Bounds
from samebits.layers.layer import data_of
from samebits.layers.scaling import activate
from samebits.numerics.profiles import MICRO

FUSED = {name: BOUNDS[name] for name in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")}


def _stored(bounds: Bounds, y: TensorType) -> tuple[float, float]:
    """`bounds` as the smallest and the largest stored value of type `y`."""
    if y.dtype.is_float:
        return bounds
    q = y.quantization
    signed = q.signed.dtype if q else y.dtype
    ends = data_of(activate(constant([signed.min, signed.max], signed), bounds, q, MICRO))
    low, high = (int(end) + y.dtype.min - signed.min for end in ends)
    return low, high


def _limited(x: Value, have: Bounds, want: Bounds) -> Value:
    """`x`, which lies within `have`, clamped to `want`."""
    for code, old, new in zip(("MAXIMUM", "MINIMUM"), _stored(have, x.type), _stored(want, x.type)):
        if old != new:
            bound = constant(np.full((1,) * x.rank, new), x.dtype, x.quantization)
            # If either float is NaN, the kernels return the second operand. So `x` goes second.
            x = broadcasting(code, x.type, *((bound, x) if x.dtype.is_float else (x, bound)))
    return x


def activated(layer: Callable[[str], Value], bounds: Bounds, y: TensorType) -> Value:
    """`layer(fused activation)`, whose result has the type `y`, clamped to `bounds`."""
    wanted = _stored(bounds, y)
    same = (name for name, fused in FUSED.items() if _stored(fused, y) == wanted)
    name = next(same, "RELU" if bounds.low == 0 else "NONE")
    return _limited(layer(name), FUSED[name], bounds)


def is_rectified(x: Value) -> bool:
    """Whether `x` comes from a built-in operator that gives nothing below zero."""
    options = getattr(x.op, "options", {})
    return options.get("fusedActivationFunction", x.op and x.op.name) in ("RELU", "RELU6")


@writes(layers.Clip)
def clip(op: layers.Clip, y: Value, x: Value) -> Value | None:
    if not (x.quantization or x.dtype.is_float):
        return None
    if op.activation in (layers.RELU, FUSED["RELU6"]) and x.dtype is y.dtype:
        return builtin("RELU" if op.activation == layers.RELU else "RELU6", y.type, x)
    return _limited(layers.requantize(x, op.output), layers.UNBOUNDED, op.activation)


@writes(tosa.Clamp)
def clamp(op: tosa.Clamp, y: Value, x: Value) -> Value:
    if x.dtype is not DType.FLOAT32:
        return tosa.minimum(tosa.maximum(x, op.low), op.high)
    if op.ignore_nan:
        x = tosa.select(tosa.equal(x, x), x, op.low)
    return layers.Clip(activation=Bounds(op.low, op.high))(x)
