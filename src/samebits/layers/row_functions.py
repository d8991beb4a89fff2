"""L2 normalisation and log-softmax, which work along the last axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Quantization, TensorType, Value
from samebits.layers import fixed_point as fixed
from samebits.layers.layer import Layer, data_of, quantization_of
from samebits.layers.quantize import through_float
from samebits.layers.scaling import centred, in_float32, narrowed
from samebits.layers.softmax import distances, fixed_point_distances, fixed_point_powers
from samebits.numerics import tables
from samebits.numerics.profiles import Profile

_ROOT_HALF = math.sqrt(0.5)
_FOURTH_ROOT_2 = math.sqrt(math.sqrt(2))


@dataclass(frozen=True)
class _RowFunction(Layer):
    """TFLite's integer kernel supports only one output quantisation, which is `kernel_output`."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank, "the input must have an axis")
        support(x.dtype.is_float or self.output, f"{x.dtype} input without a scale")
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return in_float32(self.in_floats, x)
        if x.dtype is DType.INT8 and self.stored == self.kernel_output():
            return narrowed(self.in_fixed_point(x), self.stored)
        return through_float(self, profile, x)

    def kernel_output(self) -> Quantization:
        raise NotImplementedError

    def in_floats(self, x: Value) -> Value:
        raise NotImplementedError

    def in_fixed_point(self, x: Value) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class L2Normalization(_RowFunction):
    def kernel_output(self) -> Quantization:
        return Quantization.of(DType.INT8, 1 / 128)

    def in_floats(self, x: Value) -> Value:
        length = tosa.sqrt(tosa.Reduce("SUM", x.rank - 1)(tosa.mul(x, x)))
        return tosa.divide(x, tosa.maximum(length, 1e-6))

    def in_fixed_point(self, x: Value) -> Value:
        assert self.output is not None
        value = centred(x)
        root, right = fixed.inverse_sqrt(tosa.Reduce("SUM", x.rank - 1)(tosa.mul(value, value)))
        # The int8 kernel cancels the factor of 128 against the shift, as far as that goes.
        cancelled = tosa.minimum(right, 7 if self.output.dtype is DType.INT8 else 0)
        product = fixed.high_multiply(fixed.shift_left(value, tosa.sub(7, cancelled)), root)
        return fixed.shift_away(product, tosa.sub(right, cancelled))


@dataclass(frozen=True)
class LogSoftmax(_RowFunction):
    def kernel_output(self) -> Quantization:
        return Quantization.of(DType.INT8, 1 / 16, 127)

    def in_floats(self, x: Value) -> Value:
        shifted = tosa.sub(x, tosa.Reduce("MAX", x.rank - 1)(x))
        return tosa.sub(shifted, tosa.log(tosa.Reduce("SUM", x.rank - 1)(tosa.exp(shifted))))

    def in_fixed_point(self, x: Value) -> Value:
        scale, below = quantization_of(x).scale, distances(x, x.rank - 1)
        powers = fixed.round_right(tosa.Table(fixed_point_powers(scale))(below), 12)
        fits, fine = fixed_point_distances(scale)
        far = -17 << 26  # beyond the output's range, and leaves room to subtract the logarithm
        shifted = tosa.Table(data_of(tosa.select(fits, tosa.maximum(fine, far), far)))(below)
        return fixed.shift_away(tosa.sub(shifted, _log(tosa.Reduce("SUM", x.rank - 1)(powers))), 22)


def _log(x: Value) -> Value:
    """From a Q12.19 of one or more to its logarithm in Q5.26, with TFLite's roundings.

    `x = r * 2^power`, where the power is an odd number of quarters and `r` is near `2^(-1/4)`.
    A rational function of `r` gives the rest.
    """

    def times(a: Value, b: Value | float) -> Value:
        return fixed.high_multiply(a, b if isinstance(b, Value) else round(b * 2**31))

    room_a, room_b = (tosa.sub(tosa.clz(z), 1) for z in (x, times(x, _ROOT_HALF)))
    r_a = fixed.saturating_left(times(fixed.shift_left(x, room_a), _ROOT_HALF), 1)
    r_b = tosa.select(tosa.greater(room_b, room_a), DType.INT32.max, fixed.shift_left(x, room_a))
    r = tosa.minimum(r_a, r_b)
    quarters = tosa.maximum(tosa.sub(45, tosa.mul(room_a, 4)), tosa.sub(47, tosa.mul(room_b, 4)))

    centre = round(2**31 / _FOURTH_ROOT_2)
    p = tosa.add(fixed.round_right(tosa.sub(r, centre), 1), centre)
    q = tosa.mul(tosa.sub(r, centre), 2)
    square = times(q, q)
    numerator = tosa.add(times(q, r), times(times(q, square), 11 / 240 * _FOURTH_ROOT_2))
    inner = tosa.add(q, round(2**31 * (2 / _FOURTH_ROOT_2 - _FOURTH_ROOT_2)))
    inner = tosa.add(inner, times(square, _FOURTH_ROOT_2 / 20))
    above_one = tosa.add(times(p, inner), times(q, _FOURTH_ROOT_2 / 4))
    share = fixed.reciprocal(tosa.bitwise_xor(above_one, DType.INT32.min))
    whole = times(fixed.shift_left(quarters, 23), tables.log(2))
    return tosa.mul(tosa.add(whole, times(fixed.shift_away(numerator, 6), share)), 2)
