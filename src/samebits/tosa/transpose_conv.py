"""TRANSPOSE_CONV2D."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from samebits.errors import require, support
from samebits.ir import Array, Op, Shape, TensorType
from samebits.ir.types import MAX_ELEMENTS
from samebits.tosa.products import (
    Accumulate,
    Conv,
    accumulate,
    biased_type,
    check_filters,
    with_bias,
)
from samebits.tosa.window import Window


@dataclass(frozen=True)
class TransposeConv(Op):
    """Each element of `x[N, *spatial, C]` adds `weights[O, *kernel, C / groups]` to the result.

    Copies of the kernel lie `stride` apart. `padding` grows the result, or crops it if negative.
    A float result is one chain of fused multiply-adds over the inputs that contribute to it, in
    (row, column, channel) order, with zeros outside the input. It is an extension to have more than
    one group, or a number of spatial axes other than two.
    """

    stride: Shape = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    input_zp: int = 0
    weight_zp: int = 0
    groups: int = 1

    @property
    def name(self) -> str:
        return f"TRANSPOSE_CONV{len(self.stride)}D"

    def output_sizes(self, sizes: Shape, kernel: Shape) -> Shape:
        axes = zip(sizes, kernel, self.stride, self.padding)
        return tuple((n - 1) * stride + k + sum(pair) for n, k, stride, pair in axes)

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        check_filters(x, weights, len(self.stride), self.groups)
        require(len(self.padding) == len(self.stride), "each spatial axis needs a pair of paddings")
        require(min(self.stride) >= 1, "strides must be positive")
        require(all(x.shape[1:-1]), "the image must not be empty")
        sizes = self.output_sizes(x.shape[1:-1], weights.shape[1:-1])
        for size, stride, pair in zip(sizes, self.stride, self.padding):
            furthest = size + stride + sum(map(abs, pair))
            support(furthest <= MAX_ELEMENTS, "strides and paddings that reach beyond 31 bits")
        return biased_type(x, weights, bias, (x.shape[0], *sizes, weights.shape[0]))

    def evaluate(
        self, x: Array, weights: Array, bias: Array, summed: Accumulate = accumulate
    ) -> Array:
        """Outputs that are a multiple of the stride apart come from one ordinary convolution."""
        sizes = self.output_sizes(x.shape[1:-1], weights.shape[1:-1])
        zeros = np.zeros((len(x), *sizes, len(weights)), bias.dtype)
        result, ones = with_bias(zeros, bias), (1,) * len(sizes)
        conv = Conv(
            Window(ones, ones, ((0, 0),) * len(ones)), self.input_zp, self.weight_zp, self.groups
        )
        for firsts in itertools.product(*map(range, map(min, self.stride, sizes))):
            outputs = result[:, *(slice(at, None, s) for at, s in zip(firsts, self.stride))]
            patch, taps = x, weights
            for axis, (first, stride) in enumerate(zip(firsts, self.stride), start=1):
                latest, phase = divmod(first - self.padding[axis - 1][0], stride)
                taps = taps.take(np.arange(phase, taps.shape[axis], stride)[::-1], axis)
                read = np.arange(latest + 1 - taps.shape[axis], latest + outputs.shape[axis])
                border = [(int(at == axis),) * 2 for at in range(x.ndim)]
                patch = np.pad(patch, border, constant_values=self.input_zp)
                patch = patch.take(read + 1, axis, mode="clip")
            if taps.size:
                outputs[...] = conv.evaluate(patch, taps, bias, summed)
        return result
