"""Float functions that TFLite has no kernel for, or whose kernel turns NaN into a number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from samebits import tosa
from samebits.formats.tflite.writer.builtin import builtin
from samebits.formats.tflite.writer.ranks import broadcasting
from samebits.ir import DType, Node, TensorType, Value, constant

_LARGEST = float(np.finfo(np.float32).max)  # which ADD, MUL and DIV may give for an infinity

# A minimax fit of atanh(erf(x)) / x on [0, 4], in powers of x squared, highest first.
_ERF = (
    1.39744969e-7,
    -5.61998786e-6,
    8.72331511e-5,
    -6.18258142e-4,
    -1.94491091e-4,
    0.102770969,
    1.12837887,
)


def _erf(x: Value) -> Value:
    """Within 2e-7, from operators that every runtime and delegate has."""
    x = tosa.Clamp(-4.0, 4.0)(x)
    square, total = tosa.mul(x, x), constant(_ERF[0], x.dtype)
    for coefficient in _ERF[1:]:
        total = tosa.add(tosa.mul(square, total), coefficient)
    return tosa.tanh(tosa.mul(x, total))


def _unless_infinite_or_nan(code: str, x: Value) -> Value:
    """XNNPACK's EXP of NaN is 0, and its LOG of NaN or infinity is about 88."""
    return tosa.select(tosa.greater(math.inf, x), builtin(code, x.type, x), x)


def _expm1(x: Value) -> Value:
    """Unlike `exp(x) - 1`, this keeps the digits of a small result."""
    return tosa.mul(tosa.tanh(tosa.mul(x, 0.5)), tosa.add(builtin("EXP", x.type, x), 1))


def _log1p(x: Value) -> Value:
    """Near zero, where a sum with 1 loses digits, it is the series of `2 atanh(x / (x + 2))`."""
    ratio = tosa.divide(x, tosa.add(x, 2))
    square = tosa.mul(ratio, ratio)
    series = tosa.mul(ratio, tosa.add(tosa.mul(square, tosa.add(tosa.mul(square, 0.4), 2 / 3)), 2))
    y = builtin("LOG", x.type, tosa.add(x, 1))
    y = tosa.select(tosa.greater_equal(x, _LARGEST), math.inf, y)
    return tosa.select(tosa.greater(tosa.absolute(x), 0.125), y, series)


def _atan2(y: Value, x: Value) -> Value:
    """The kernel does not broadcast."""
    shape = tosa.broadcast_shape(y.shape, x.shape)
    result = TensorType(DType.FLOAT32, shape)
    return builtin("ATAN2", result, tosa.broadcast_to(y, shape), tosa.broadcast_to(x, shape))


def _fmod(a: Value, b: Value) -> Value:
    result = a.type.with_shape(tosa.broadcast_shape(a.shape, b.shape))
    rest = broadcasting("FLOOR_MOD", result, tosa.absolute(a), tosa.absolute(b))
    return tosa.select(tosa.greater(0, a), tosa.negate(rest), rest)


def _extreme(code: str, a: Value, b: Value) -> Value:
    """The kernels keep the NaN of one operand at most, and runtimes differ in which."""
    for x, bound in ((a, b), (b, a)):
        if bound.literal is not None and bound.literal.size == 1 and not np.isnan(bound.literal):
            bounds = (
                (bound.literal.item(), math.inf)
                if code == "MAXIMUM"
                else (-math.inf, bound.literal.item())
            )
            return tosa.Clamp(*bounds)(x)
    y = broadcasting(code, a.type.with_shape(tosa.broadcast_shape(a.shape, b.shape)), a, b)
    for x in (a, b):
        if x.data is None or np.isnan(x.data).any():
            y = tosa.select(tosa.equal(x, x), y, x)
    return y


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ATAN2": _atan2,
    "ERF": _erf,
    "EXP": partial(_unless_infinite_or_nan, "EXP"),
    "LOG": partial(_unless_infinite_or_nan, "LOG"),
    "MAXIMUM": partial(_extreme, "MAXIMUM"),
    "MINIMUM": partial(_extreme, "MINIMUM"),
    "RECIPROCAL": lambda x: tosa.divide(1, x),
    "atan": lambda x: _atan2(x, constant(np.ones(x.shape), x.dtype)),
    "expm1": _expm1,
    "fma": lambda a, b, c: tosa.add(tosa.mul(a, b), c),
    "fmod": _fmod,
    "log1p": _log1p,
}
"""For float32, by the name of the operator or layer."""


def only_finds_special_values(node: Node) -> bool:
    """Whether `node` is a comparison that tells only NaN or infinities from numbers."""
    if node.op.name not in ("EQUAL", "GREATER", "GREATER_EQUAL"):
        return False
    a, b = node.inputs
    return a is b or any(x.data is not None and np.all(abs(x.data) >= _LARGEST) for x in (a, b))
