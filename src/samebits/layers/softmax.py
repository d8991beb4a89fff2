"""Softmax, in floats and as each runtime computes it on 8-bit values."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Op, Quantization, Shape, TensorType, Value, constant
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.quantize import through_float
from samebits.layers.scaling import rebase, rounded
from samebits.numerics import gemmlowp, tables
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import round_away

_DISTANCES = np.arange(-255, 1)  # how far an 8-bit value can lie below the largest in its row
_high_multiply = tosa.Mul(shift=31)
_round_right = tosa.ArithmeticRightShift(round=True)


@dataclass(frozen=True)
class Softmax(Layer):
    axis: int
    beta: float = 1.0

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"axis {self.axis} does not exist")
        return self.result(x.shape, x)

    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axis=perm[self.axis])

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return self._in_floats(x)
        if x.dtype is self.stored.dtype is DType.INT8:
            return self._fixed_point(x) if profile.softmax == "tflite" else self._float_table(x)
        support(profile.softmax == "onnx", "a quantised softmax with 16-bit tensors")
        return through_float(self, profile, x)

    def _in_floats(self, x: Value) -> Value:
        wide = tosa.cast(x, DType.FLOAT32) if x.dtype is DType.FLOAT16 else x
        shifted = tosa.sub(wide, tosa.Reduce("MAX", self.axis)(wide))
        powers = tosa.exp(shifted if self.beta == 1 else tosa.mul(shifted, self.beta))
        share = tosa.reciprocal(tosa.Reduce("SUM", self.axis)(powers))
        return tosa.cast(tosa.mul(powers, share), x.dtype)

    def _distances(self, x: Value) -> Value:
        """Each element's position in `_DISTANCES`, as the int8 operand of a TABLE."""
        largest = tosa.Reduce("MAX", self.axis)(x)
        below = tosa.sub(tosa.cast(x, DType.INT32), tosa.cast(largest, DType.INT32))
        return rebase(below, DType.INT8, output_zp=127)

    def _fixed_point(self, x: Value) -> Value:
        support(
            self.stored == Quantization.of(DType.INT8, 1 / 256, -128),
            f"TFLite's softmax with an output of {self.output} (it has only the scale 1/256)",
        )
        # Distances are taken to Q5.26, and those that do not fit contribute nothing.
        ratio = min(float(np.float32(self.beta)) * quantization_of(x).scale * 2**26, gemmlowp.ONE)
        support(ratio > 1, "a quantised softmax whose input scale times beta is below 2^-26")
        fraction, left = np.frexp(ratio)
        fits = (31 << 26) >> int(left) >= -_DISTANCES
        scaled = gemmlowp.high_multiply(_DISTANCES * fits << left, round_away(fraction * 2**31))
        table = np.where(fits, gemmlowp.exp_of_negative(scaled, 5), 0).astype(np.int32)

        powers = tosa.Table(table)(self._distances(x))
        total = tosa.Reduce("SUM", self.axis)(_round_right(powers, 12))  # Q12.19
        headroom = tosa.clz(total)
        share = _high_multiply(powers, _reciprocal(tosa.logical_left_shift(total, headroom)))
        # The shift is 35 - headroom. In two steps, because a long row takes it beyond 31.
        steps = _round_right(tosa.ArithmeticRightShift()(share, tosa.sub(12, headroom)), 23)
        return rebase(steps, DType.INT8, output_zp=-128)

    def _float_table(self, x: Value) -> Value:
        """ONNX Runtime's QLinearSoftmax, whose table is scaled up as far as a row's sum allows."""
        length, scale = x.shape[self.axis], float(np.float32(self.beta * quantization_of(x).scale))
        headroom = tables.log(float(np.finfo(np.float32).max / np.float32(length))) - 5
        entries = [tables.exp((int(d) + headroom / scale) * scale) for d in _DISTANCES]
        # A further 2^-16 changes no rounding, and stops the product below from overflowing.
        table = np.array(entries, np.float32) * np.float32(2.0**-16)
        powers = tosa.Table(table)(self._distances(x))

        # The row is added up from left to right, as a dot product is.
        order = [*(axis for axis in range(x.rank) if axis != self.axis), self.axis]
        rows = tosa.reshape(tosa.transpose(powers, order), (1, -1, length))
        total = tosa.MatMul()(rows, constant(np.ones((1, length, 1), np.float32)))
        total = tosa.reshape(total, (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]))
        steps = np.floor(np.float32(1) / np.float32(self.stored.scale))
        return rounded(tosa.divide(tosa.mul(powers, steps), total), self.stored)


def _reciprocal(x: Value) -> Value:
    """`1 / x` in Q0.31 by three Newton steps, where `x` is an unsigned Q1.31 in [1, 2)."""
    half = tosa.logical_right_shift(x, 1)
    guess = tosa.add(round(2**29 * 48 / 17), _high_multiply(half, round(2**29 * -32 / 17)))  # Q2.29
    for _ in range(3):
        error = tosa.sub(1 << 29, _high_multiply(half, guess))
        guess = tosa.add(guess, tosa.logical_left_shift(_high_multiply(guess, error), 2))
    doubled = tosa.logical_left_shift(guess, 1)
    return tosa.select(tosa.greater_equal(guess, 1 << 30), gemmlowp.ONE, doubled)
