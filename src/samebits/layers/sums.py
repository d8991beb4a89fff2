"""Means, sums and products of many values. All but `Mean` are for quantised tensors alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import AlongAxis, DType, Op, PerElement, Quantization, Shape, TensorType, Value
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.quantize import through_float
from samebits.layers.scaling import (
    centred,
    in_float32,
    reduced_to_16_bits,
    rounded_raw,
    scale_ratio,
    scaled,
    scaled_by,
    uint8_offset,
)
from samebits.numerics import tables
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import MAX_SHIFT, fixed_point
from samebits.tosa.movement import check_axis

_MAX_FACTORS = 256  # of a quantised product, each of which becomes several nodes


@dataclass(frozen=True)
class _Reduction(Layer):
    """The result keeps `axes`, with size one."""

    axes: Shape

    def infer(self, x: TensorType) -> TensorType:
        for axis in self.axes:
            check_axis(axis, x)
        return self.result(tuple(1 if at in self.axes else n for at, n in enumerate(x.shape)), x)


@dataclass(frozen=True)
class _Additive(_Reduction):
    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))


def plain_mean(x: Value, axes: Shape) -> Value:
    """Without quantisation. An integer mean is truncated."""
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.is_float:
        return in_float32(lambda x: tosa.divide(tosa.reduce("SUM", x, axes), count), x)
    wide = tosa.cast(x, DType.INT32) if x.dtype.bits < 32 else x
    return tosa.cast(tosa.intdiv(tosa.reduce("SUM", wide, axes), count), x.dtype)


@dataclass(frozen=True)
class Mean(_Additive):
    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return plain_mean(x, self.axes)
        if profile.mean == "onnx":
            return through_float(self, profile, x)
        count = max(math.prod(x.shape[axis] for axis in self.axes), 1)
        if profile.mean == "xnnpack" and x.dtype is self.stored.dtype is DType.INT8:
            return self._in_floats_from_raw_sum(x, count)
        # The division is folded into the multiplier, keeping as many of its bits as will fit.
        multiplier, shift = map(int, fixed_point(quantization_of(x).scale / self.output.scale))
        extra = min(count.bit_length() - 1, MAX_SHIFT - shift)
        fixed = (multiplier << extra) // count, shift + extra
        total = tosa.reduce("SUM", centred(x), self.axes)
        return scaled_by(total, profile.rescale, fixed, self.stored)

    def _in_floats_from_raw_sum(self, x: Value, count: int) -> Value:
        assert self.output is not None
        q, lift = quantization_of(x), uint8_offset(self.output)
        ratio = scale_ratio("fp32", q.scale, 1, self.output.scale) * (1 / np.float32(count))
        offset = (
            np.float32(self.output.zero_point) - np.float32(count * (q.zero_point + lift)) * ratio
        )
        total = tosa.add(tosa.reduce("SUM", tosa.cast(x, DType.INT32), self.axes), count * lift)
        steps = tosa.add(tosa.mul(tosa.cast(total, DType.FLOAT32), ratio), offset)
        return rounded_raw(steps, self.output)


@dataclass(frozen=True)
class Sum(_Additive):
    def lower(self, profile: Profile, x: Value) -> Value:
        total = tosa.reduce("SUM", centred(x), self.axes)
        ratio = quantization_of(x).scale / self.stored.scale
        return scaled(total, profile.rescale, ratio, self.stored)


@dataclass(frozen=True)
class ReducedProduct(_Reduction):
    """Each of the `n` factors is followed by the `n`th root of the whole change of scale."""

    def lower(self, profile: Profile, x: Value) -> Value:
        count = math.prod(x.shape[axis] for axis in self.axes)
        support(0 < count <= _MAX_FACTORS, f"a quantised product of {count} factors")
        root = tables.exp(tables.log(self.stored.scale) / count)
        ratio = quantization_of(x).scale / root
        multiplier, shift = map(int, reduced_to_16_bits(*fixed_point(ratio)))
        require(shift > 7, "the output's scale is too small")

        def by_root(product: Value) -> Value:
            shifted = tosa.ArithmeticRightShift(round=True)(tosa.mul(product, multiplier), shift)
            return tosa.cast(tosa.cast(shifted, DType.INT32), DType.INT64)

        kept = [axis for axis in range(x.rank) if axis not in self.axes]
        factors = tosa.transpose(tosa.cast(centred(x), DType.INT64), [*self.axes, *kept])
        factors = tosa.reshape(factors, (count, -1))
        rows = (tosa.slice_axis(factors, 0, at, at + 1) for at in range(count))
        product = reduce(lambda a, b: by_root(tosa.mul(a, b)), rows)
        steps = tosa.add(by_root(product), self.stored.zero_point)
        dtype = self.stored.dtype
        y = tosa.cast(tosa.Clamp(dtype.min, dtype.max)(steps), dtype)
        return tosa.reshape(y, self.infer(x.type).shape)


def _rescaled_sum(profile: Profile, total: Value, x: Value, output: Quantization) -> Value:
    """A sum of centred values of `x` at the output's scale, rounded as TFLite's ADD rounds.

    That kernel first shifts left by 19 bits, which overflows from 4096 on. Here a sum so large is
    rescaled without the shift.
    """
    ratio = quantization_of(x).scale / output.scale
    fine = scaled(tosa.mul(total, 1 << 19), profile.rescale, ratio / 2**19, output)
    coarse = scaled(total, profile.rescale, ratio, output)
    return tosa.select(tosa.greater(tosa.absolute(total), 4095), coarse, fine)


@dataclass(frozen=True)
class AddN(PerElement, Layer):
    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        require(all(x == first for x in others), "the operands must have one shape and scale")
        return self.result(first.shape, first)

    def lower(self, profile: Profile, *operands: Value) -> Value:
        total = reduce(tosa.add, map(centred, operands))
        return _rescaled_sum(profile, total, operands[0], self.stored)


@dataclass(frozen=True)
class CumulativeSum(AlongAxis, Layer):
    """Each element plus all before it."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        return _rescaled_sum(profile, tosa.CumSum(self.axis)(centred(x)), x, self.stored)
