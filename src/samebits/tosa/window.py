"""The geometry that convolutions and pools share."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from samebits.errors import require, support
from samebits.ir import Array, Shape, Value
from samebits.ir.sizes import maximum, varies
from samebits.ir.types import MAX_ELEMENTS
from samebits.tosa.movement import slice_axis


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes, which are all but the first and the last."""

    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    leaves_unread: bool = field(default=False, compare=False, repr=False)
    """An extension, for where the amount of unread input varies, or did until a later guard."""

    def __post_init__(self) -> None:
        require(
            len(self.stride) == len(self.dilation) == len(self.padding),
            "each spatial axis needs a stride, a dilation and a pair of paddings",
        )
        require(min(self.stride + self.dilation) >= 1, "strides and dilations must be positive")
        require(all(n >= 0 for pair in self.padding for n in pair), "padding must not be negative")
        support(max(self.stride + self.dilation) <= MAX_ELEMENTS, "steps beyond 31 bits")

    @property
    def is_padded(self) -> bool:
        return sum(map(sum, self.padding)) > 0

    def spans(self, kernel: Sequence[int]) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(kernel, self.dilation))

    def pads_less_than(self, kernel: Sequence[int]) -> bool:
        return all(n < size for pair, size in zip(self.padding, kernel) for n in pair)

    def _moves(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
        """For each axis: how many strides the kernel moves, and how many positions stay unread."""
        require(len(sizes) == len(kernel) == len(self.stride), "the spatial axes do not match")
        require(all(size >= 1 for size in kernel), "the kernel must not be empty")
        padded = [size + sum(pair) for size, pair in zip(sizes, self.padding)]
        support(
            math.prod(padded) <= MAX_ELEMENTS,
            f"padding to {padded} (the limit is {MAX_ELEMENTS} positions)",
        )
        room = [size - span for size, span in zip(padded, self.spans(kernel))]
        require(
            all(distance >= 0 for distance in room), "the kernel is larger than the padded input"
        )
        return [divmod(distance, stride) for distance, stride in zip(room, self.stride)]

    def output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> Shape:
        return tuple(moves + 1 for moves, _ in self._moves(sizes, kernel))

    def exact_output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> Shape:
        leftovers = (leftover for _, leftover in self._moves(sizes, kernel) if not varies(leftover))
        require(
            self.leaves_unread or not any(leftovers),
            "the stride must divide the padded input exactly",
        )
        return self.output_sizes(sizes, kernel)

    def same(self, sizes: Sequence[int], kernel: Sequence[int], upper: bool = True) -> Window:
        """SAME padding, for `ceil(size / stride)` outputs. `upper` pads the end more if need be."""
        padding = []
        for size, stride, span in zip(sizes, self.stride, self.spans(kernel)):
            total = maximum((size - 1) // stride * stride + span - size, 0)
            before = total // 2 if upper else total - total // 2
            padding.append((before, total - before))
        return replace(self, padding=tuple(padding))

    def fitted(self, x: Value, kernel: Sequence[int]) -> tuple[Window, Value]:
        """This window and `x`, without the padding and input that stay unread, as TOSA demands."""
        padding, moves = [], self._moves(x.shape[1:-1], kernel)
        leaves_unread = varies([leftover for _, leftover in moves])
        for axis, (_, leftover) in enumerate(moves, start=1):
            before, after = self.padding[axis - 1]
            if varies(leftover) or not leftover:
                padding.append((before, after))
                continue
            unread = min(max(leftover - after, 0), x.shape[axis])
            padding.append((before - max(leftover - after - unread, 0), max(after - leftover, 0)))
            x = slice_axis(x, axis, 0, x.shape[axis] - unread)
        return replace(self, padding=tuple(padding), leaves_unread=leaves_unread), x

    def trimmed(self, sizes: Sequence[int], kernel: Sequence[int]) -> tuple[Window, Shape]:
        """An undilated window and its kernel, without the taps that read only padding."""
        padding, taps = [], []
        for axis, (moves, leftover) in enumerate(self._moves(sizes, kernel)):
            before, after = self.padding[axis]
            early = maximum(before - moves * self.stride[axis], 0)
            late = maximum(kernel[axis] - before - sizes[axis], 0)
            early, late = (0, 0) if varies(moves, leftover, early, late) else (early, late)
            padding.append((before - early, after - late))
            taps.append(kernel[axis] - early - late)
        return replace(self, padding=tuple(padding)), tuple(taps)

    def _overlaps(self, axis: int, size: int, count: int, taps: int) -> list[tuple[slice, slice]]:
        """For each tap: the outputs for which it reads no padding, and the inputs that it reads."""
        stride, overlaps = self.stride[axis], []
        for tap in range(taps):
            start = tap * self.dilation[axis] - self.padding[axis][0]
            positions = range(start, start + count * stride, stride)
            outputs = slice(bisect_left(positions, 0), bisect_left(positions, size))
            inside = positions[outputs] or range(0)
            overlaps.append((outputs, slice(inside.start, inside.stop, stride)))
        return overlaps

    def taps(self, x: Array, kernel: Sequence[int], fill: float) -> Iterator[tuple[Shape, Array]]:
        """Each tap (kernel position) in row-major order, and the input it reads for each output."""
        sizes = self.output_sizes(x.shape[1:-1], kernel)
        overlaps = map(self._overlaps, itertools.count(), x.shape[1:-1], sizes, kernel)
        for tap, pairs in zip(np.ndindex(*kernel), itertools.product(*overlaps)):
            outputs, inputs = zip(*pairs)
            patch = np.full((len(x), *sizes, x.shape[-1]), fill, x.dtype)
            patch[:, *outputs] = x[:, *inputs]
            yield tap, patch

    def counts(self, sizes: Sequence[int], kernel: Sequence[int]) -> Array:
        """How many taps fall inside the input, for each output position: `[1, *outputs, 1]`."""
        counts = np.ones(1, np.int64)
        for axis, count in enumerate(self.output_sizes(sizes, kernel)):
            inside = np.zeros(count, np.int64)
            for outputs, _ in self._overlaps(axis, sizes[axis], count, kernel[axis]):
                inside[outputs] += 1
            counts = np.multiply.outer(counts, inside)
        return counts[..., None]

    def __str__(self) -> str:
        return f"(stride {self.stride}, dilation {self.dilation}, padding {self.padding})"
