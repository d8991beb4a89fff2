"""Transposed convolution, as ordinary convolutions followed by a pixel shuffle.

A *phase* is the set of outputs that are a multiple of the stride apart. Each is one convolution.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import Array, Quantization, Shape, TensorType, Value
from samebits.layers.arranging import shuffled, take
from samebits.layers.linear import Linear
from samebits.layers.scaling import activate
from samebits.numerics.profiles import Profile
from samebits.tosa import Window
from samebits.tosa.products import check_filters

MAX_PHASES = 1 << 16  # each has its own copy of the output channels


class _Phases(NamedTuple):
    """The phases of one axis that read the same inputs, and so share a convolution."""

    offsets: list[int]
    """Their positions within a stride."""
    taps: Array
    """`[phases, taps]`: positions in the kernel. The one past its end stands for a zero."""
    dilation: int
    padding: tuple[int, int]
    """A negative count cuts the input."""
    start: int
    """Where the wanted outputs begin, once all phases of the axis are interleaved."""


def _phases(
    fill: bool,
    kernel: int,
    stride: int,
    dilation: int,
    crop: tuple[int, int],
    outputs: int,
    inputs: int,
) -> list[_Phases]:
    """With `fill`, zeros give every phase the same taps, so that one convolution does them all."""
    step, spacing = (dilation, 1) if stride > 1 else (1, dilation)
    length = (kernel - 1) * step // stride + 1
    distances = np.arange(stride)[:, None] + stride * np.arange(length)[::-1]
    taps = np.where(distances % step, kernel, np.minimum(distances // step, kernel))
    reach = (length - 1) * spacing
    first, last = crop[0] // stride, (crop[0] + outputs - 1) // stride
    before, after = max(reach - first, 0), max(last + 1 - inputs, 0)

    alike: dict[Shape, list[int]] = {}
    for offset, row in enumerate(taps):
        used = range(length) if fill else np.flatnonzero(row < kernel).tolist()
        alike.setdefault(tuple(used), []).append(offset)
    found = []
    for key, offsets in alike.items():
        slots = key or (0,)
        found.append(
            _Phases(
                offsets,
                taps[np.ix_(offsets, slots)],
                spacing * (slots[1] - slots[0] if slots[1:] else 1),
                (before - slots[0] * spacing, after - reach + slots[-1] * spacing),
                crop[0] - (reach - before) * stride,
            )
        )
    return found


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
        require(all(size >= 1 for size in sizes), "the padding leaves no output")
        return self.result((x.shape[0], *sizes, weights.shape[0]), x, weights)

    def lower(self, profile: Profile, x: Value, weights: Value, bias: Value) -> Value:
        sizes = self.sizes(x.shape[1:-1], weights.shape[1:-1])
        # A float kernel is not filled with zeros, since zero times an infinite input is NaN.
        axes = zip(weights.shape[1:-1], self.stride, self.dilation, self.crop, sizes, x.shape[1:-1])
        by_axis = [_phases(not weights.dtype.is_float, *axis) for axis in axes]
        channels = np.arange(weights.shape[0] * math.prod(self.stride))
        channels = channels.reshape(self.groups, *self.stride, -1)
        parts, order = [], []
        for phases in itertools.product(*by_axis):
            parts.append(self._convolved_phases(profile, x, weights, bias, phases))
            order.append(channels[np.ix_(range(self.groups), *(p.offsets for p in phases))].ravel())
        y = parts[0]
        if parts[1:]:
            y = take(tosa.concat(parts, x.rank - 1), x.rank - 1, np.concatenate(order).argsort())
        y = self._interleaved(y)
        whole = (x.shape[0], *sizes, weights.shape[0])
        starts = (phases[0].start for phases in by_axis)
        return y if tosa.is_unchanged(y, whole) else tosa.Slice((0, *starts, 0), whole)(y)

    def _convolved_phases(
        self, profile: Profile, x: Value, weights: Value, bias: Value, phases: Sequence[_Phases]
    ) -> Value:
        """Each combination of phases is a further set of channels within its group."""
        count = math.prod(len(p.offsets) for p in phases)
        channels = np.arange(weights.shape[0]).reshape(self.groups, 1, -1).repeat(count, 1).ravel()
        filters = self._filters(weights, phases)
        filters = tosa.annotate(filters, _picked(weights.quantization, channels))
        biases = take(tosa.annotate(bias, None), 0, channels)
        if any(p.taps.min() == size for p, size in zip(phases, weights.shape[1:])):
            # No tap leads to these outputs, so they hold the bias.
            axes = zip(x.shape[1:], phases, filters.shape[1:])
            sizes = (n + sum(p.padding) - (taps - 1) * p.dilation for n, p, taps in axes)
            y = tosa.reshape(tosa.add(biases, 0), (*[1] * (x.rank - 1), -1))
            y = activate(y, self.activation, None, profile)
            return tosa.broadcast_to(y, (x.shape[0], *sizes, len(channels)))
        padding = []
        for axis, p in enumerate(phases, start=1):
            before, after = p.padding
            size = x.shape[axis]
            first = min(max(-before, 0), size)
            stop = max(size + min(after, 0), first)
            x = tosa.slice_axis(x, axis, first, stop) if stop - first < size else x
            ahead = min(max(before, 0), before + size + after)
            padding.append((ahead, before + size + after - ahead - x.shape[axis]))
        if not x.type.size:  # these phases read only padding
            x, padding = tosa.pad(x, [(0, 0), *padding, (0, 0)]), [(0, 0)] * len(phases)
        window = Window((1,) * len(phases), tuple(p.dilation for p in phases), tuple(padding))
        return self.convolved(profile, x, filters, biases, window, self.groups)

    def _filters(self, weights: Value, phases: Sequence[_Phases]) -> Value:
        """`[groups * phases * O / groups, *taps, C / groups]`."""
        q = weights.quantization
        support(not q or len(set(q.zero_points)) == 1, "per-channel zero points on these weights")
        filters, split = tosa.annotate(weights, None), list[int]()
        for axis, p in enumerate(phases, start=1):
            one_more = [(0, at == axis) for at in range(weights.rank)]
            padded = tosa.pad(filters, one_more, q.zero_point if q else 0)
            filters = take(padded, axis, p.taps.ravel())
            split += p.taps.shape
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
        pairs = (at for axis in range(axes) for at in (axis, axis + axes + 1))
        return shuffled(
            y,
            (batch * spatial[0], *spatial[1:], self.groups, *self.stride, outputs // self.groups),
            (*pairs, axes, 2 * axes + 1),
            (batch, *(n * stride for n, stride in zip(spatial, self.stride)), outputs),
        )


def _picked(q: Quantization | None, channels: Array) -> Quantization | None:
    if q is None or q.axis is None:
        return q
    scales, zero_points = (tuple(xs[at] for at in channels) for xs in (q.scales, q.zero_points))
    return replace(q, scales=scales, zero_points=zero_points)
