"""Layers that combine two broadcast tensors, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.ir import DType, Op, Quantization, Shape, TensorType, Value, constant
from samebits.layers.layer import Activated, quantization_of
from samebits.layers.quantize import through_float
from samebits.layers.scaling import (
    activate,
    centred,
    in_float32,
    rescale,
    rounded,
    scale_accumulator,
    scale_ratio,
)
from samebits.numerics.evaluate import fma
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import fixed_point


def _mul(a: Value, b: Value) -> Value:
    return tosa.cast(tosa.mul(a, b), a.dtype)


def _squared_difference(a: Value, b: Value) -> Value:
    difference = tosa.sub(a, b)
    return _mul(difference, difference)


def _truncated_mod(a: Value, b: Value) -> Value:
    if a.dtype.is_integer:
        return tosa.sub(a, _mul(tosa.intdiv(a, b), b))
    # The rounded quotient may be one too large, which the exact remainder then shows.
    size, step = tosa.absolute(a), tosa.absolute(b)
    rest = tosa.fma(tosa.negate(tosa.floor(tosa.divide(size, step))), step, size)
    rest = tosa.select(tosa.greater(0, rest), tosa.add(rest, step), rest)
    return tosa.select(
        tosa.greater(step, size), a, tosa.select(tosa.greater(0, a), tosa.negate(rest), rest)
    )


def _overshoots(rest: Value, b: Value) -> Value:
    """Whether a truncated quotient that leaves `rest` lies above the true one."""
    opposed = tosa.logical_xor(tosa.greater(0, rest), tosa.greater(0, b))
    return tosa.logical_and(opposed, tosa.logical_not(tosa.equal(rest, 0)))


def _floor_div(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return tosa.floor(tosa.divide(a, b))
    return tosa.sub(tosa.intdiv(a, b), tosa.cast(_overshoots(_truncated_mod(a, b), b), a.dtype))


def _floor_mod(a: Value, b: Value) -> Value:
    rest = _truncated_mod(a, b)
    return tosa.select(_overshoots(rest, b), tosa.add(rest, b), rest)


def _atan2(y: Value, x: Value) -> Value:
    """The angle within an octant by its series, then mirrored into place."""
    rise, run = tosa.absolute(y), tosa.absolute(x)
    slope = tosa.divide(tosa.minimum(rise, run), tosa.maximum(rise, run))
    slope = tosa.select(tosa.equal(rise, run), tosa.cast(tosa.greater(run, 0), x.dtype), slope)
    steep = tosa.greater(slope, math.sqrt(2) - 1)
    t = tosa.select(steep, tosa.divide(tosa.sub(slope, 1), tosa.add(slope, 1)), slope)
    square, series = tosa.mul(t, t), constant(0, x.dtype)
    for n in reversed(range(9 if x.dtype.bits <= 32 else 21)):
        series = tosa.add(tosa.mul(series, square), (-1) ** n / (2 * n + 1))
    angle = tosa.mul(series, t)
    angle = tosa.select(steep, tosa.add(angle, math.pi / 4), angle)
    angle = tosa.select(tosa.greater(rise, run), tosa.sub(math.pi / 2, angle), angle)
    angle = tosa.select(_has_sign(x), tosa.sub(math.pi, angle), angle)
    return tosa.select(_has_sign(y), tosa.negate(angle), angle)


def _has_sign(x: Value) -> Value:
    """True for -0 too."""
    return tosa.greater(0, tosa.add(x, tosa.reciprocal(x)))


BINARY_FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": tosa.add,
    "sub": tosa.sub,
    "mul": _mul,
    "div": lambda a, b: tosa.divide(a, b) if a.dtype.is_float else tosa.intdiv(a, b),
    "floor_div": _floor_div,
    "floor_mod": _floor_mod,  # with the sign of the divisor
    "truncated_mod": _truncated_mod,  # with the sign of the dividend
    "atan2": lambda y, x: in_float32(_atan2, y, x),
    "squared_difference": _squared_difference,
    "maximum": tosa.maximum,
    "minimum": tosa.minimum,
    "prelu": lambda x, slope: tosa.select(tosa.greater(0, x), _mul(x, slope), x),
}
"""What each kind of `Binary` means without quantisation."""

_ADD_HEADROOM = 20  # bits of fraction that TFLite gives 8-bit operands before it adds them


@dataclass(frozen=True)
class Binary(Activated):
    """`function` is a key of `BINARY_FUNCTIONS`. The operands have equal rank."""

    function: str

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return self.result(tosa.broadcast_shape(a.shape, b.shape), a, b)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def lower(self, profile: Profile, a: Value, b: Value) -> Value:
        if self.output is None:
            y = BINARY_FUNCTIONS[self.function](a, b)
        elif self.function in ("add", "sub") and profile.add == "tflite":
            y = _add_in_fixed_point(BINARY_FUNCTIONS[self.function], a, b, self.stored)
        elif self.function == "add" and a.dtype is b.dtype is self.stored.dtype is DType.INT8:
            y = _add_with_fma(a, b, self.output)
        elif self.function == "mul" and a.dtype is b.dtype is DType.INT8:
            scales = quantization_of(a).scale, quantization_of(b).scale, self.output.scale
            ratio = scale_ratio(profile.mul, *scales)
            y = scale_accumulator(tosa.mul(centred(a), centred(b)), profile.mul, ratio, self.stored)
        else:
            return through_float(self, profile, a, b)
        return activate(y, self.activation, self.output, profile)


def binary(function: str, a: Value, b: Value) -> Value:
    """An unquantised `Binary` with NumPy's broadcasting."""
    return Binary(function)(*tosa.align_ranks(a, b))


def _add_in_fixed_point(
    combine: Callable[[Value, Value], Value], a: Value, b: Value, output: Quantization
) -> Value:
    support(a.dtype is b.dtype is DType.INT8, "a quantised sum of 16-bit operands")
    common = 2 * max(quantization_of(a).scale, quantization_of(b).scale)

    def at_common_scale(x: Value) -> Value:
        q = quantization_of(x)
        fine = rescale(x, fixed_point(2.0**_ADD_HEADROOM), DType.INT32, q.zero_point)
        return rescale(fine, fixed_point(q.scale / common), DType.INT32, double_round=True)

    total = combine(at_common_scale(a), at_common_scale(b))
    fixed = fixed_point(common / (2**_ADD_HEADROOM * output.scale))
    return rescale(total, fixed, output.dtype, 0, output.zero_point, double_round=True)


def _add_with_fma(a: Value, b: Value, output: Quantization) -> Value:
    """ONNX Runtime's QLinearAdd. It works on raw values, so uint8 and int8 round differently."""
    raised = output.zero_point - output.signed.zero_point
    if a.type.size == 1 or (a.type.size < b.type.size and a.shape[-1] == 1):
        a, b = b, a  # an operand that is constant along a row takes the inner fma
    operands = [quantization_of(x) for x in (a, b)]
    ra, rb = (np.asarray(np.float32(q.scale) / np.float32(output.scale)) for q in operands)
    za, zb = (np.asarray(q.zero_point + raised, np.float32) for q in operands)
    offset = np.float32(output.zero_point) - fma(ra, za, np.asarray(rb * zb))

    def raw(x: Value) -> Value:
        real = tosa.cast(x, DType.FLOAT32)
        return tosa.add(real, raised) if raised else real

    steps = tosa.fma(raw(a), ra, tosa.fma(raw(b), rb, offset))
    return rounded(steps, Quantization.of(DType.INT8, output.scale, -raised))
