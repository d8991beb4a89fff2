"""Sums and products of many quantised values, as TFLite's kernels compute them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Op, Quantization, Shape, TensorType, Value
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.scaling import centred, rescale
from samebits.numerics import tables
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import fixed_point

_MAX_FACTORS = 256  # each becomes an operator


def _to_output(total: Value, scale: float, output: Quantization) -> Value:
    fixed = fixed_point(scale / output.scale)
    return rescale(total, fixed, output.dtype, 0, output.zero_point, double_round=True)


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
        return _to_output(total, quantization_of(x).scale, self.stored)


@dataclass(frozen=True)
class Product(_Reduction):
    """Each of the `n` factors is followed by the `n`th root of the whole change of scale."""

    def lower(self, profile: Profile, x: Value) -> Value:
        count = math.prod(x.shape[axis] for axis in self.axes)
        support(0 < count <= _MAX_FACTORS, f"a quantised product of {count} factors")
        root = tables.exp(tables.log(self.stored.scale) / count)
        multiplier, shift = map(int, fixed_point(quantization_of(x).scale / root))
        multiplier, shift = min((multiplier + 2**15) >> 16, 2**15 - 1), shift - 16
        require(shift > 7, "the output's scale is too small")

        def scaled(product: Value) -> Value:
            shifted = tosa.ArithmeticRightShift(round=True)(tosa.mul(product, multiplier), shift)
            return tosa.cast(tosa.cast(shifted, DType.INT32), DType.INT64)

        kept = [axis for axis in range(x.rank) if axis not in self.axes]
        factors = tosa.transpose(tosa.cast(centred(x), DType.INT64), [*self.axes, *kept])
        factors = tosa.reshape(factors, (count, -1))
        rows = (tosa.slice_axis(factors, 0, at, at + 1) for at in range(count))
        product = reduce(lambda a, b: scaled(tosa.mul(a, b)), rows)
        steps = tosa.add(scaled(product), self.stored.zero_point)
        dtype = self.stored.dtype
        y = tosa.cast(tosa.Clamp(dtype.min, dtype.max)(steps), dtype)
        return tosa.reshape(y, self.infer(x.type).shape)


def _fine_sum(total: Value, x: Value, output: Quantization) -> Value:
    """A sum of centred values of `x` at the output's scale, rounded as TFLite's ADD rounds.

    That gives it 19 bits of fraction first. TFLite's sum then overflows at 4096, and this does not.
    """
    scale = quantization_of(x).scale
    fine = _to_output(tosa.mul(total, 1 << 19), scale / 2**19, output)
    return tosa.select(
        tosa.greater(tosa.absolute(total), 4095), _to_output(total, scale, output), fine
    )


@dataclass(frozen=True)
class AddN(Layer):
    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        require(all(x == first for x in others), "the operands must have one shape and scale")
        return self.result(first.shape, first)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def lower(self, profile: Profile, *operands: Value) -> Value:
        return _fine_sum(reduce(tosa.add, map(centred, operands)), operands[0], self.stored)


@dataclass(frozen=True)
class CumulativeSum(Layer):
    """Each element plus all before it."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axis=perm[self.axis])

    def lower(self, profile: Profile, x: Value) -> Value:
        return _fine_sum(tosa.CumSum(self.axis)(centred(x)), x, self.stored)
