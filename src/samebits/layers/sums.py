"""Sums and products of many quantised values, as TFLite's kernels compute them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Op, Quantization, Shape, TensorType, Value
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.scaling import centred, reduced_to_16_bits, scaled
from samebits.numerics import tables
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import fixed_point

_MAX_FACTORS = 256  # each becomes an operator


@dataclass(frozen=True)
class _Reduction(Layer):
    """The result keeps `axes`, with size one."""

    axes: Shape

    def infer(self, x: TensorType) -> TensorType:
        return self.result(tuple(1 if at in self.axes else n for at, n in enumerate(x.shape)), x)


@dataclass(frozen=True)
class Sum(_Reduction):
    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))

    def lower(self, profile: Profile, x: Value) -> Value:
        total = tosa.reduce("SUM", centred(x), self.axes)
        return scaled(
            total, profile.rescale, quantization_of(x).scale / self.stored.scale, self.stored
        )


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


def _fine_sum(profile: Profile, total: Value, x: Value, output: Quantization) -> Value:
    """A sum of centred values of `x` at the output's scale, rounded as TFLite's ADD rounds.

    That gives it 19 bits of fraction first. TFLite's sum then overflows at 4096, and this does not.
    """
    ratio = quantization_of(x).scale / output.scale
    fine = scaled(tosa.mul(total, 1 << 19), profile.rescale, ratio / 2**19, output)
    coarse = scaled(total, profile.rescale, ratio, output)
    return tosa.select(tosa.greater(tosa.absolute(total), 4095), coarse, fine)


@dataclass(frozen=True)
class AddN(Layer):
    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        require(all(x == first for x in others), "the operands must have one shape and scale")
        return self.result(first.shape, first)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def lower(self, profile: Profile, *operands: Value) -> Value:
        return _fine_sum(
            profile, reduce(tosa.add, map(centred, operands)), operands[0], self.stored
        )


@dataclass(frozen=True)
class CumulativeSum(Layer):
    """Each element plus all before it."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axis=perm[self.axis])

    def lower(self, profile: Profile, x: Value) -> Value:
        return _fine_sum(profile, tosa.CumSum(self.axis)(centred(x)), x, self.stored)
