"""Transposed convolution, as an ordinary one followed by a pixel shuffle."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import Array, Quantization, Shape, TensorType, Value
from samebits.layers.arranging import shuffled, take
from samebits.layers.linear import Linear
from samebits.numerics.profiles import Profile
from samebits.tosa import Window
from samebits.tosa.products import check_filters

MAX_PHASES = 1 << 16  # each has its own copy of the output channels


@dataclass(frozen=True)
class TransposeConvolution(Linear):
    """`x[N, *spatial, C]` with `weights[O, *kernel, C / groups]`, over two or three axes.

    Input position `i` and tap `k` meet at `i * stride + k * dilation`. `crop` holds, for each axis,
    how many positions are then cut off before and after. A negative count adds positions.
    """

    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    crop: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    groups: int = 1

    def sizes(self, spatial: Shape, kernel: Shape) -> Shape:
        axes = zip(spatial, kernel, self.stride, self.dilation, self.crop, strict=True)
        return tuple((n - 1) * s + (k - 1) * d + 1 - sum(cut) for n, k, s, d, cut in axes)

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        require(
            x.rank - 2 == len(self.stride) == len(self.dilation) == len(self.crop),
            "each spatial axis needs a stride, a dilation and a pair of paddings",
        )
        check_filters(x, weights, len(self.stride), self.groups)
        self.check_parameters(weights, bias)
        require(min(self.stride + self.dilation) >= 1, "strides and dilations must be positive")
        support(
            math.prod(self.stride) <= MAX_PHASES,
            f"the strides {list(self.stride)} (the limit on their product is {MAX_PHASES})",
        )
        sizes = self.sizes(x.shape[1:-1], weights.shape[1:-1])
        require(min(sizes) >= 1, "the padding leaves no output")
        return self.result((x.shape[0], *sizes, weights.shape[0]), x, weights)

    def lower(self, profile: Profile, x: Value, weights: Value, bias: Value) -> Value:
        """Outputs whose positions differ by a stride form a phase, which is one convolution."""
        outputs, phases = weights.shape[0], math.prod(self.stride)
        sizes = self.sizes(x.shape[1:-1], weights.shape[1:-1])
        # Each phase is a further set of channels within its group.
        channels = np.arange(outputs).reshape(self.groups, 1, -1).repeat(phases, 1).ravel()
        filters = tosa.annotate(self._filters(weights), _picked(weights.quantization, channels))
        dilation = tuple(d if s == 1 else 1 for s, d in zip(self.stride, self.dilation))

        padding, starts = [], []
        for axis, (stride, (before, _)) in enumerate(zip(self.stride, self.crop), start=1):
            reach = (filters.shape[axis] - 1) * dilation[axis - 1]
            first, last = before // stride, (before + sizes[axis - 1] - 1) // stride
            ahead = max(reach - first, 0)
            padding.append((ahead, max(last + 1 - x.shape[axis], 0)))
            starts.append(before - (reach - ahead) * stride)

        window = Window((1,) * len(sizes), dilation, tuple(padding))
        biases = take(tosa.annotate(bias, None), 0, channels)
        y = self.convolved(profile, x, filters, biases, window, self.groups)
        y = self._interleaved(y)
        whole = (x.shape[0], *sizes, outputs)
        return y if y.shape == whole else tosa.Slice((0, *starts, 0), whole)(y)

    def _filters(self, weights: Value) -> Value:
        """`[groups * phases * O / groups, *taps, C / groups]`, with the taps reversed."""
        q = weights.quantization
        support(not q or len(set(q.zero_points)) == 1, "per-channel zero points on these weights")
        filters, split = tosa.annotate(weights, None), []
        for axis, (stride, dilation) in enumerate(zip(self.stride, self.dilation), start=1):
            size, step = weights.shape[axis], dilation if stride > 1 else 1
            taps = (size - 1) * step // stride + 1
            offsets = np.arange(stride)[:, None] + stride * np.arange(taps)[::-1]
            positions = np.where(offsets % step, size, np.minimum(offsets // step, size))
            one_more = [(0, at == axis) for at in range(weights.rank)]
            padded = tosa.pad(filters, one_more, q.zero_point if q else 0)
            filters = take(padded, axis, positions.ravel())
            split += [stride, taps]
        end = 2 + len(split)
        return shuffled(
            filters,
            (self.groups, weights.shape[0] // self.groups, *split, weights.shape[-1]),
            (0, *range(2, end, 2), 1, *range(3, end, 2), end),
            (-1, *split[1::2], weights.shape[-1]),
        )

    def _interleaved(self, y: Value) -> Value:
        batch, *spatial, channels = y.shape
        axes, outputs = len(spatial), channels // math.prod(self.stride)
        pairs = (at for axis in range(1, axes + 1) for at in (axis, axis + axes + 1))
        return shuffled(
            y,
            (batch, *spatial, self.groups, *self.stride, outputs // self.groups),
            (0, *pairs, axes + 1, 2 * axes + 2),
            (batch, *(n * stride for n, stride in zip(spatial, self.stride)), outputs),
        )


def _picked(q: Quantization | None, channels: Array) -> Quantization | None:
    if q is None or q.axis is None:
        return q
    scales, zero_points = (tuple(xs[at] for at in channels) for xs in (q.scales, q.zero_points))
    return replace(q, scales=scales, zero_points=zero_points)
