"""Softmax, in floats and as each runtime computes it on 8-bit values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import AlongAxis, Array, DType, Quantization, TensorType, Value, constant
from samebits.layers import fixed_point as fixed
from samebits.layers.layer import Layer, data_of, quantization_of
from samebits.layers.quantize import Requantize, through_float
from samebits.layers.scaling import (
    in_float32,
    move_zero_point,
    narrowed,
    rounded,
    scale_ratio,
    scaled,
)
from samebits.layers.unary import UNARY_FUNCTIONS
from samebits.numerics import tables
from samebits.numerics.profiles import Profile
from samebits.tosa.movement import check_axis

_DISTANCES = np.arange(-255, 1)  # how far an 8-bit value can lie below the largest in its row


@dataclass(frozen=True)
class Softmax(AlongAxis, Layer):
    axis: int
    beta: float = 1.0

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        require(x.dtype.is_float or x.quantization, f"{x.dtype} input is not allowed")
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return in_float32(self._in_floats, x)
        if x.dtype is DType.INT8 and profile.softmax == "xnnpack":
            return self._float_table_as_in_litert(x)
        if x.dtype is self.stored.dtype is DType.INT8 and profile.softmax == "onnx":
            return self._float_table_as_in_onnx(x)
        if profile.softmax == "onnx" or x.dtype.bits > 16:
            return through_float(self, profile, x)
        if x.dtype is DType.INT16:
            y, own = self._interpolated(profile, x), Quantization.of(DType.INT16, 2.0**-15)
        else:
            dtype = DType.INT8 if self.stored.dtype is DType.INT8 else DType.INT16
            own = Quantization.of(dtype, 2.0**-dtype.bits, dtype.min)
            y = self._fixed_point(x, dtype)
        # The kernels always produce `own`. They accept a signed output whose scale is within 0.1%
        # of that, and do not check a uint8 output at all.
        stored = self.stored
        near = stored.zero_point == own.zero_point and abs(stored.scale / own.scale - 1) <= 1e-3
        ignored = near or self.output.dtype is DType.UINT8
        if profile.legalize and ignored and y.dtype is stored.dtype:
            return y
        return Requantize(output=self.output).lower(profile, tosa.annotate(y, own))

    def _in_floats(self, x: Value) -> Value:
        shifted = tosa.sub(x, tosa.Reduce("MAX", self.axis)(x))
        powers = tosa.exp(shifted if self.beta == 1 else tosa.mul(shifted, self.beta))
        share = tosa.reciprocal(tosa.Reduce("SUM", self.axis)(powers))
        return tosa.mul(powers, share)

    def _fixed_point(self, x: Value, dtype: DType) -> Value:
        table = fixed_point_powers(float(np.float32(self.beta)) * quantization_of(x).scale)
        powers = tosa.Table(table)(distances(x, self.axis))
        total = tosa.Reduce("SUM", self.axis)(fixed.round_right(powers, 12))  # Q12.19
        headroom = tosa.clz(total)
        share = fixed.high_multiply(powers, fixed.reciprocal(fixed.shift_left(total, headroom)))
        # Two shifts, because for a long row their total exceeds 31.
        steps = fixed.round_right(fixed.shift_right(share, tosa.sub(12, headroom)), 31 - dtype.bits)
        return narrowed(steps, Quantization.of(dtype, 1.0, dtype.min))

    def _interpolated(self, profile: Profile, x: Value) -> Value:
        """For int16: one table holds `exp` on [-10, 0], and another `1 / x` on [1, 2]."""
        litert = profile.kernels == "litert"
        gain = scale_ratio(
            "fp32" if litert else "fp64", quantization_of(x).scale, np.float32(self.beta), 1
        )
        exp_table, reciprocal_table = _tables_for_int16(np.float64 if litert else np.float32)
        below = scaled(_below_largest(x, self.axis), profile.rescale, float(gain) / (10 / 65535))
        powers = fixed.interpolate(exp_table, move_zero_point(tosa.add(below, 32767), DType.INT16))
        total = tosa.Reduce("SUM", self.axis)(powers)
        headroom = tosa.clz(total)
        mantissa = fixed.round_right(fixed.shift_left(total, tosa.sub(headroom, 1)), 14)
        position = move_zero_point(tosa.sub(mantissa, 3 << 15), DType.INT16)
        product = tosa.mul(powers, fixed.interpolate(reciprocal_table, position))
        return move_zero_point(fixed.round_right(product, tosa.sub(31, headroom)), DType.INT16)

    def _powers_and_total(self, x: Value, entries: ArrayLike) -> tuple[Value, Value]:
        """Float powers from a table. A row is added up from left to right, as a dot product is."""
        powers = tosa.Table(np.array(entries, np.float32))(distances(x, self.axis))
        length = x.shape[self.axis]
        order = [*(axis for axis in range(x.rank) if axis != self.axis), self.axis]
        rows = tosa.reshape(tosa.transpose(powers, order), (1, -1, length))
        total = tosa.MatMul()(rows, constant(np.ones((1, length, 1), np.float32)))
        return powers, tosa.reshape(total, (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]))

    def _float_table_as_in_litert(self, x: Value) -> Value:
        gain = np.float32(self.beta) * np.float32(quantization_of(x).scale)
        entries = [tables.exp(float(gain * np.float32(d))) for d in _DISTANCES]
        powers, total = self._powers_and_total(x, entries)
        steps = tosa.mul(powers, tosa.reciprocal(tosa.mul(total, self.stored.scale)))
        return rounded(tosa.round_away(steps), self.stored)

    def _float_table_as_in_onnx(self, x: Value) -> Value:
        """QLinearSoftmax, whose table is scaled up as far as a row's sum allows."""
        length, scale = x.shape[self.axis], float(np.float32(self.beta * quantization_of(x).scale))
        largest = float(np.finfo(np.float32).max / np.float32(length))
        headroom = float(np.float32(tables.log(largest))) - 5
        entries = [tables.exp((int(d) + headroom / scale) * scale) for d in _DISTANCES]
        # A further 2^-16 changes no rounding, and stops the product below from overflowing.
        powers, total = self._powers_and_total(x, np.array(entries, np.float32) * 2.0**-16)
        steps = np.floor(np.float32(1) / np.float32(self.stored.scale))
        # The kernel divides in float64. The sign of an exact remainder rounds the same way.
        product = tosa.mul(powers, steps)
        middle = tosa.add(tosa.floor(tosa.divide(product, total)), 0.5)
        lost = tosa.fma(powers, steps, tosa.negate(product))
        rest = tosa.add(tosa.fma(tosa.negate(middle), total, product), lost)
        nudge = tosa.mul(UNARY_FUNCTIONS["sign"](rest), 0.5)
        return rounded(tosa.add(middle, nudge), self.stored)


def _below_largest(x: Value, axis: int) -> Value:
    largest = tosa.Reduce("MAX", axis)(x)
    return tosa.sub(tosa.cast(x, DType.INT32), tosa.cast(largest, DType.INT32))


def distances(x: Value, axis: int) -> Value:
    """How far each int8 element lies below the largest, as the int8 operand of a TABLE."""
    return move_zero_point(_below_largest(x, axis), DType.INT8, output_zp=127)


def fixed_point_distances(gain: float) -> tuple[Value, Value]:
    """Each possible value of `distances`, times `gain`: whether it fits Q5.26, and its Q5.26."""
    support(gain > 2**-26, "a quantised softmax whose input scale times beta is below 2^-26")
    fine, radius = fixed.from_steps(constant(_DISTANCES, DType.INT32), gain, 5)
    return constant(radius >= -_DISTANCES), fine


@lru_cache
def fixed_point_powers(gain: float) -> Array:
    """The table from `distances` to their exponentials in Q0.31."""
    fits, fine = fixed_point_distances(gain)
    return data_of(tosa.select(fits, fixed.exp_of_negative(fine, 5), 0))


@cache
def _tables_for_int16(precision: type[np.floating[Any]]) -> tuple[Array, Array]:
    def exp(x: Array) -> Array:
        return np.array([tables.exp(float(each)) for each in x])

    return (
        tables.interpolated(exp, (10 / 65535, 32767), 2 / 65535, precision),
        tables.interpolated(lambda x: 1 / (1 + x), (1 / 65535, -32768), 2 / 65535, precision),
    )
