"""Operators made of dot products: the convolutions and MATMUL.

An integer dot product wraps in its accumulator. A float one is a single chain of fused
multiply-adds from +0, in (row, column, channel) order, with padding as zeros and the bias last.
Under portable floats they are not fused, and small operands count as zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from samebits.errors import require, support
from samebits.ir import Array, DType, Op, Shape, TensorType, Value, kind_of
from samebits.ir.floats import is_portable
from samebits.numerics.evaluate import flush, fma
from samebits.numerics.scalar import LEAST_FACTOR, flushed
from samebits.tosa.elementwise import Function
from samebits.tosa.functions import FLOATS
from samebits.tosa.movement import reshape, transpose
from samebits.tosa.window import Window

_CACHED_ELEMENTS = 1 << 15  # float sums are computed this many at a time, to stay in cache

as_factor = Function("flush", FLOATS, lambda x: flushed(x, LEAST_FACTOR))
"""An operand as a dot product takes it. Only code generation makes such a node."""


def product_dtype(x: DType, weights: DType) -> DType:
    """The type of a dot product's result."""
    if x.is_float:
        require(weights is x, "the operands must have one element type")
        return x
    require(x.is_integer and weights.is_integer, "the operands must both be integers or floats")
    if x.bits > 16:
        return x
    return DType.INT48 if x is DType.INT16 else DType.INT32


def accumulator_dtype(result: DType) -> DType:
    return DType.FLOAT32 if result.is_half else result.storage


def centred(x: Array, zero_point: int) -> Array:
    """`x` less its zero point, in the type that its products are computed in."""
    if kind_of(x.dtype) == "f":
        return x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return x.astype(np.int64) - zero_point


def accumulate(terms: Iterable[tuple[Array, Array]], skips_zeros: bool = False) -> Array:
    """The sum of the batched matrix products `a[B, M, K] @ b[B, K, N]`, chained in order."""
    total: Array | None = None
    for a, b in terms:
        if total is None:
            total = np.zeros((*a.shape[:2], b.shape[2]), a.dtype)
        if kind_of(a.dtype) != "f":
            total += _integer_product(a, b)
            continue
        a, b = flush(a, LEAST_FACTOR), flush(b, LEAST_FACTOR)
        rows = max(_CACHED_ELEMENTS // max(total.shape[0] * total.shape[2], 1), 1)
        for block in (slice(at, at + rows) for at in range(0, a.shape[1], rows)):
            chain = total[:, block]
            for k in range(a.shape[2]):
                longer = multiply_add(factor := a[:, block, k, None], b[:, None, k], chain)
                chain = np.where(factor == 0, chain, longer) if skips_zeros else longer
            total[:, block] = chain
    assert total is not None
    return total


Accumulate = Callable[[Iterable[tuple[Array, Array]]], Array]
"""`evaluate` takes one as `summed`, for a caller that wants an estimate and not our bits."""


def multiply_add(a: Array, b: Array, total: Array) -> Array:
    """One step of a float dot product, whose factors have been flushed."""
    return a * b + total if is_portable() and total.dtype == np.float32 else fma(a, b, total)


def _integer_product(a: Array, b: Array) -> Array:
    largest = [max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (a, b)]
    if largest[0] * largest[1] * a.shape[2] < 2**53:  # exact in float64, and far faster
        return np.asarray(a.astype(np.float64) @ b.astype(np.float64), np.int64)
    return np.asarray(a @ b)


def with_bias(total: Array, bias: Array) -> Array:
    return np.asarray(total + flush(bias, LEAST_FACTOR).astype(total.dtype)).astype(bias.dtype)


def check_filters(x: TensorType, weights: TensorType, axes: int, groups: int) -> None:
    """Check `x[N, *spatial, C]` and `weights[O, *kernel, C / groups]` for `axes` spatial axes."""
    require(
        x.rank == weights.rank == axes + 2, f"the input and the weights must have rank {axes + 2}"
    )
    require(0 not in weights.shape[1:-1], "the kernel must not be empty")
    support(weights.shape[-1], "an input without channels")
    require(
        groups > 0 and weights.shape[-1] * groups == x.shape[-1] and weights.shape[0] % groups == 0,
        f"the weights do not fit {x.shape[-1]} channels in {groups} group(s)",
    )


def biased_type(x: TensorType, weights: TensorType, bias: TensorType, shape: Shape) -> TensorType:
    dtype = product_dtype(x.dtype, weights.dtype)
    require(bias.dtype is dtype, f"the bias must be {dtype}")
    require(bias.shape in (shape[-1:], (1,)), "the bias must have one value, or one per channel")
    return TensorType(dtype, shape)


@dataclass(frozen=True)
class Conv(Op):
    """CONV2D or CONV3D of `x[N, *spatial, C]` with `weights[O, *kernel, C / groups]`.

    More than one group is an extension.
    """

    window: Window = field(default_factory=Window)
    input_zp: int = 0
    weight_zp: int = 0
    groups: int = 1

    @property
    def name(self) -> str:
        return f"CONV{len(self.window.stride)}D"

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        check_filters(x, weights, len(self.window.stride), self.groups)
        outputs, *kernel, _ = weights.shape
        sizes = self.window.exact_output_sizes(x.shape[1:-1], kernel)
        return biased_type(x, weights, bias, (x.shape[0], *sizes, outputs))

    def evaluate(
        self, x: Array, weights: Array, bias: Array, summed: Accumulate = accumulate
    ) -> Array:
        outputs, *kernel, inputs = weights.shape
        grouped = centred(weights, self.weight_zp).reshape(self.groups, -1, *kernel, inputs)
        by_tap = np.moveaxis(grouped, (0, 1), (-3, -1))
        total = summed(
            (patch.reshape(-1, self.groups, inputs).swapaxes(0, 1), by_tap[tap])
            for tap, patch in self.window.taps(centred(x, self.input_zp), kernel, 0)
        )
        sizes = self.window.output_sizes(x.shape[1:-1], kernel)
        return with_bias(total.swapaxes(0, 1).reshape(len(x), *sizes, outputs), bias)


@dataclass(frozen=True)
class DepthwiseConv(Op):
    """`x[N, H, W, C]` with `weights[KH, KW, C, M]`: M outputs from each channel."""

    NAME: ClassVar = "DEPTHWISE_CONV2D"
    window: Window = field(default_factory=Window)
    input_zp: int = 0
    weight_zp: int = 0

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        require(x.rank == weights.rank == 4, "the input and the weights must have rank 4")
        *kernel, channels, multiplier = weights.shape
        require(channels == x.shape[3], "the weights must match the input's channels")
        sizes = self.window.exact_output_sizes(x.shape[1:3], kernel)
        return biased_type(x, weights, bias, (x.shape[0], *sizes, channels * multiplier))

    def evaluate(
        self, x: Array, weights: Array, bias: Array, summed: Accumulate = accumulate
    ) -> Array:
        grouped = Conv(self.window, self.input_zp, self.weight_zp, groups=x.shape[3])
        return grouped.evaluate(x, grouped_filters(weights), bias, summed)


def grouped_filters(weights: Array) -> Array:
    """The weights of a `DepthwiseConv`, as a `Conv` with a group for each channel takes them."""
    return weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 0, 1, 3)


def depthwise(op: Conv, x: Value, weights: Value, bias: Value) -> Value:
    """A convolution with a group for each channel, as DEPTHWISE_CONV2D."""
    filters = transpose(reshape(weights, (op.groups, -1, *weights.shape[1:3])), (2, 3, 0, 1))
    return DepthwiseConv(op.window, op.input_zp, op.weight_zp)(x, filters, bias)


@dataclass(frozen=True)
class MatMul(Op):
    """`a[B, M, K] @ b[B, K, N]`. `widen` keeps the float32 accumulator of 16-bit floats."""

    NAME: ClassVar = "MATMUL"
    a_zp: int = 0
    b_zp: int = 0
    widen: bool = False

    def result_dtype(self, a: DType, b: DType) -> DType:
        dtype = product_dtype(a, b)
        return accumulator_dtype(dtype) if self.widen else dtype

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank == b.rank == 3, "both operands must have rank 3")
        require(a.shape[::2] == b.shape[:2], "the batch and the inner sizes must match")
        return TensorType(self.result_dtype(a.dtype, b.dtype), (*a.shape[:2], b.shape[2]))

    def evaluate(self, a: Array, b: Array) -> Array:
        total = accumulate([(centred(a, self.a_zp), centred(b, self.b_zp))])
        return total.astype(self.result_dtype(DType.of(a.dtype), DType.of(b.dtype)).numpy)


@dataclass(frozen=True)
class WeightedSum(MatMul):
    """An extension: a float MATMUL without the terms whose weight, in `a`, is zero.

    So a NaN or an infinity that has no weight does no harm. A sum that is zero is +0, so that a
    kernel may keep the terms that are finite.
    """

    NAME: ClassVar = "weighted_sum"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype.is_float, "the operands must be floats")
        return super().infer(a, b)

    def evaluate(self, a: Array, b: Array) -> Array:
        total = accumulate([(centred(a, 0), centred(b, 0))], skips_zeros=True) + 0
        return total.astype(self.result_dtype(DType.of(a.dtype), DType.of(b.dtype)).numpy)
