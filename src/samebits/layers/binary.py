"""Layers that combine or compare two broadcast tensors, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from samebits import tosa
from samebits.ir import DType, PerElement, TensorType, Value
from samebits.layers.arithmetic import KERNELS, TFLITE_KERNELS
from samebits.layers.layer import Activated, Layer, quantization_of
from samebits.layers.quantize import through_float
from samebits.layers.scaling import activate, centred, in_float32, scaled
from samebits.numerics.profiles import Profile


def _mul(a: Value, b: Value) -> Value:
    return tosa.cast(tosa.mul(a, b), a.dtype)


def _squared_difference(a: Value, b: Value) -> Value:
    difference = tosa.sub(a, b)
    return _mul(difference, difference)


def _truncated_mod(a: Value, b: Value) -> Value:
    if a.dtype.is_integer:
        return tosa.sub(a, _mul(tosa.intdiv(a, b), b))
    return tosa.fmod(a, b)


def _overshoots(rest: Value, b: Value) -> Value:
    """Whether a truncated quotient that leaves `rest` lies above the true one."""
    return tosa.greater(0, tosa.select(tosa.greater(0, b), tosa.sub(0, rest), rest))


def _floor_div(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return tosa.floor(tosa.divide(a, b))
    return tosa.sub(tosa.intdiv(a, b), tosa.cast(_overshoots(_truncated_mod(a, b), b), a.dtype))


def _floor_mod(a: Value, b: Value) -> Value:
    rest = _truncated_mod(a, b)
    return tosa.select(_overshoots(rest, b), tosa.add(rest, b), rest)


def _power(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return tosa.power(a, b)
    result, square = tosa.add(tosa.bitwise_and(a, 0), 1), a
    largest = b.dtype.max if b.data is None else int(b.data.max(initial=0))
    for bit in range(largest.bit_length()):
        is_clear = tosa.equal(tosa.bitwise_and(b, 1 << bit), 0)
        result, square = _mul(result, tosa.select(is_clear, 1, square)), _mul(square, square)
    # A negative power truncates to zero, except that of 1 or -1.
    odd = tosa.select(tosa.equal(tosa.bitwise_and(b, 1), 0), 1, a)
    inverse = tosa.select(tosa.equal(tosa.absolute(a), 1), odd, 0)
    return tosa.select(tosa.greater(0, b), inverse, result)


def _atan2(y: Value, x: Value) -> Value:
    """Computes the angle within the first octant, and then reflects it into the right one."""
    rise, run = tosa.absolute(y), tosa.absolute(x)
    slope = tosa.divide(tosa.minimum(rise, run), tosa.maximum(rise, run))
    slope = tosa.select(tosa.equal(rise, run), tosa.cast(tosa.greater(run, 0), x.dtype), slope)
    angle = tosa.atan(slope)
    angle = tosa.select(tosa.greater(rise, run), tosa.sub(math.pi / 2, angle), angle)
    angle = tosa.select(_has_sign(x), tosa.sub(math.pi, angle), angle)
    return tosa.select(_has_sign(y), tosa.negate(angle), angle)


def _has_sign(x: Value) -> Value:
    """Whether `x` is negative, or is -0."""
    return tosa.greater(0, tosa.add(x, tosa.reciprocal(x)))


BINARY_FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": tosa.add,
    "sub": tosa.sub,
    "mul": _mul,
    "div": lambda a, b: tosa.divide(a, b) if a.dtype.is_float else tosa.intdiv(a, b),
    "floor_div": _floor_div,
    "floor_mod": _floor_mod,  # with the sign of the divisor
    "truncated_mod": _truncated_mod,  # with the sign of the dividend
    "pow": _power,
    "atan2": partial(in_float32, _atan2),
    "squared_difference": _squared_difference,
    "maximum": tosa.maximum,
    "minimum": tosa.minimum,
    "prelu": lambda x, slope: tosa.select(tosa.greater(0, x), _mul(x, slope), x),
}
"""What each kind of `Binary` means without quantisation."""


@dataclass(frozen=True)
class Binary(PerElement, Activated):
    """`function` is a key of `BINARY_FUNCTIONS`. The operands have equal rank."""

    function: str

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return self.result(tosa.broadcast_shape(a.shape, b.shape), a, b)

    def lower(self, profile: Profile, a: Value, b: Value) -> Value:
        if self.output is None:
            y = BINARY_FUNCTIONS[self.function](a, b)
            return activate(y, self.activation, None, profile)
        kernel = (KERNELS if profile.kernels == "onnx" else TFLITE_KERNELS).get(self.function)
        usual = all(x.dtype.bits <= 16 and quantization_of(x).axis is None for x in (a, b))
        stored = kernel(profile, a, b, self.output) if kernel and usual else None
        if stored is None:
            return through_float(self, profile, a, b)
        return activate(stored, self.activation, self.output, profile)


def binary(function: str, a: Value, b: Value) -> Value:
    """An unquantised `Binary` with NumPy's broadcasting."""
    return Binary(function)(*tosa.align_ranks(a, b))


RELATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "equal": tosa.equal,
    "not_equal": lambda a, b: tosa.logical_not(tosa.equal(a, b)),
    "greater": tosa.greater,
    "greater_equal": tosa.greater_equal,
    "less": lambda a, b: tosa.greater(b, a),
    "less_equal": lambda a, b: tosa.greater_equal(b, a),
}


@dataclass(frozen=True)
class QuantizedComparison(PerElement, Layer):
    """`relation` is a key of `RELATIONS`.

    TFLite compares the real values rounded to 1/256, except that <, <=, > and >= of int16
    compare the stored values.
    """

    relation: str

    @property
    def name(self) -> str:
        return self.relation.title().replace("_", "")

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(DType.BOOL, tosa.broadcast_shape(a.shape, b.shape))

    def lower(self, profile: Profile, a: Value, b: Value) -> Value:
        is_ordering = self.relation not in ("equal", "not_equal")
        stored_will_do = profile.legalize or a.quantization == b.quantization
        if a.dtype is b.dtype is DType.INT16 and is_ordering and stored_will_do:
            return RELATIONS[self.relation](*(tosa.cast(x, DType.INT32) for x in (a, b)))

        def in_256ths(x: Value) -> Value:
            return scaled(tosa.mul(centred(x), 256), profile.rescale, quantization_of(x).scale)

        return RELATIONS[self.relation](in_256ths(a), in_256ths(b))
