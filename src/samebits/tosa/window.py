"""The geometry that convolutions and pools share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.errors import require
from samebits.ir import Array, Shape, Value
from samebits.tosa.movement import slice_axis


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes: all but the first and the last."""

    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))

    def __post_init__(self) -> None:
        require(
            len(self.stride) == len(self.dilation) == len(self.padding),
            "each spatial axis needs a stride, a dilation and a pair of paddings",
        )
        require(min(self.stride + self.dilation) >= 1, "strides and dilations must be positive")
        require(min(map(min, self.padding)) >= 0, "padding must not be negative")

    def spans(self, kernel: Sequence[int]) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(kernel, self.dilation))

    def _travel(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
        """For each axis, the steps that the kernel takes and the positions that it leaves over."""
        require(len(sizes) == len(kernel) == len(self.stride), "the spatial axes do not match")
        require(min(kernel) >= 1, "the kernel must not be empty")
        room = [n + sum(p) - span for n, p, span in zip(sizes, self.padding, self.spans(kernel))]
        require(min(room) >= 0, "the kernel is larger than the padded input")
        return [divmod(distance, stride) for distance, stride in zip(room, self.stride)]

    def output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> Shape:
        return tuple(steps + 1 for steps, _ in self._travel(sizes, kernel))

    def exact_output_sizes(self, sizes: Sequence[int], kernel: Sequence[int]) -> Shape:
        leftovers = (leftover for _, leftover in self._travel(sizes, kernel))
        require(not any(leftovers), "the stride must divide the padded input exactly")
        return self.output_sizes(sizes, kernel)

    def same(self, sizes: Sequence[int], kernel: Sequence[int], upper: bool = True) -> Window:
        """Padded for `ceil(size / stride)` outputs. An odd one goes after, or else before."""
        padding = []
        for size, stride, span in zip(sizes, self.stride, self.spans(kernel)):
            total = max((size - 1) // stride * stride + span - size, 0)
            before = total // 2 if upper else total - total // 2
            padding.append((before, total - before))
        return replace(self, padding=tuple(padding))

    def fitted(self, x: Value, kernel: Sequence[int]) -> tuple[Window, Value]:
        """Without the padding and the input that no window reaches, as TOSA demands."""
        padding = []
        for axis, (_, leftover) in enumerate(self._travel(x.shape[1:-1], kernel), start=1):
            before, after = self.padding[axis - 1]
            unread = min(max(leftover - after, 0), x.shape[axis])
            padding.append((before - max(leftover - after - unread, 0), max(after - leftover, 0)))
            x = slice_axis(x, axis, 0, x.shape[axis] - unread)
        return replace(self, padding=tuple(padding)), x

    def taps(self, x: Array, kernel: Sequence[int], fill: float) -> Iterator[tuple[Shape, Array]]:
        """Each kernel position in row-major order, with the input that it meets at each output."""
        padded = np.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=fill)
        sizes = self.output_sizes(x.shape[1:-1], kernel)
        for tap in itertools.product(*map(range, kernel)):
            axes = zip(tap, self.dilation, sizes, self.stride)
            slices = (slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, n, s in axes)
            yield tap, padded[:, *slices]

    def counts(self, sizes: Sequence[int], kernel: Sequence[int]) -> Array:
        """How many taps fall inside the input, for each output position."""
        ones = np.ones((1, *sizes, 1), np.int64)
        return np.asarray(sum(inside for _, inside in self.taps(ones, kernel, 0)))

    def __str__(self) -> str:
        return f"(stride {self.stride}, dilation {self.dilation}, padding {self.padding})"
