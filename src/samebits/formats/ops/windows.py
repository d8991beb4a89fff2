"""XLA's padding, and its reductions over axes and windows with any body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.ops import arrays, reductions
from samebits.ir import DType, Shape, Value
from samebits.ir.sizes import maximum, minimum, surely_equal
from samebits.layers.arranging import positions_along, take
from samebits.tosa.reduction import Reduction

Padding = tuple[tuple[int, int], ...]
Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Takes an earlier and a later element of each of several tensors, and gives one of each."""

_MAX_CHAIN = 32  # elements that are combined one after another, and not as a tree


def padded(x: Value, fill: Value, padding: Padding, interior: Sequence[int] = ()) -> Value:
    """`interior` elements go between neighbours. Negative `padding` then cuts elements off."""
    for axis, gap in enumerate(interior):
        require(gap >= 0, "interior padding must not be negative")
        if gap and (size := x.shape[axis]) > 1:
            spread = arrays.pad_axis(arrays.expand_dims(x, axis + 1), axis + 1, 0, gap, fill)
            x = tosa.reshape(spread, arrays.with_size(x.shape, axis, size * (gap + 1)))
            x = tosa.slice_axis(x, axis, 0, size * (gap + 1) - gap)
    x = tosa.pad(x, [(maximum(before, 0), maximum(after, 0)) for before, after in padding], fill)
    for axis, (before, after) in enumerate(padding):
        if before < 0 or after < 0:
            x = tosa.slice_axis(x, axis, -minimum(before, 0), x.shape[axis] + minimum(after, 0))
    return x


@dataclass(frozen=True)
class Windows:
    """How a window slides along every axis, after `base_dilation` has spread the operand out."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    base_dilation: Shape
    padding: Padding

    def __post_init__(self) -> None:
        steps = self.kernel, self.stride, self.dilation, self.base_dilation
        require(len({*map(len, steps), len(self.padding)}) == 1, "each axis needs a window")
        require(all(n >= 1 for each in steps for n in each), "sizes and steps must be positive")

    @property
    def axes(self) -> list[int]:
        """Those along which it does anything."""
        each = enumerate(zip(self.kernel, self.stride, self.base_dilation, self.padding))
        return [axis for axis, found in each if found != (1, 1, 1, (0, 0))]

    def taps(self, x: Value, fill: Value) -> Value:
        """The result's axes, and then one with each window's elements in row-major order."""
        x = padded(x, fill, self.padding, [n - 1 for n in self.base_dilation])
        axes, shape = self.axes, list(x.shape)
        for axis in reversed(axes):
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            shape[axis] = maximum((x.shape[axis] - span) // self.stride[axis] + 1, 0)
            starts = tosa.mul(positions_along(0, 2, shape[axis]), self.stride[axis])
            steps = tosa.mul(tosa.arange(self.kernel[axis]), self.dilation[axis])
            x = take(x, axis, tosa.add(starts, steps))
        inner = [axis + count for count, axis in enumerate(axes, start=1)]
        outer = [axis for axis in range(x.rank) if axis not in inner]
        return tosa.reshape(tosa.transpose(x, [*outer, *inner]), (*shape, math.prod(self.kernel)))

    def is_pool(self, x: Value) -> bool:
        """Whether a pooling layer can take these windows."""
        sizes = zip(x.shape, self.padding, self.kernel, self.dilation)
        return (
            0 < len(self.axes) <= 3
            and set(self.base_dilation) == {1}
            and all(min(pair) >= 0 < n and n + sum(pair) > (k - 1) * d for n, pair, k, d in sizes)
        )

    def pooled(self, layer: type[layers.Pooling], x: Value) -> Value:
        """The last of the other axes becomes the channels, and the rest the batch."""
        spatial = self.axes
        if len(spatial) == 1 and x.rank > 3:
            spatial = sorted([*spatial, spatial[0] + (1 if spatial[0] < x.rank - 2 else -1)])
        others = [axis for axis in range(x.rank) if axis not in spatial]
        order = [*others[:-1], *spatial, *others[-1:]]
        batch, channels = ([x.shape[at] for at in part] for part in (others[:-1], others[-1:]))
        kernel, stride, dilation, sizes = (
            (1, *(each[at] for at in spatial))[-max(len(spatial), 2) :]
            for each in (self.kernel, self.stride, self.dilation, x.shape)
        )
        padding = ((0, 0), *(self.padding[at] for at in spatial))[-len(kernel) :]
        shape = (math.prod(batch), *sizes, math.prod(channels))
        image = tosa.reshape(tosa.transpose(x, order), shape)
        y = layer(kernel, tosa.Window(stride, dilation, padding))(image)
        y = tosa.reshape(y, (*batch, *y.shape[-1 - len(spatial) : -1], *channels))
        return tosa.transpose(y, tosa.inverse(order))

    def running_axis(self, shape: Shape) -> tuple[int, bool] | None:
        """The axis, and whether it is reversed, if each window holds all elements up to one."""
        if len(self.axes) != 1 or {*self.stride, *self.dilation, *self.base_dilation} != {1}:
            return None
        (axis,) = self.axes
        size, (before, after) = shape[axis], self.padding[axis]
        for reverse, (reach, rest) in enumerate([(before, after), (after, before)]):
            if surely_equal(rest, 0) and reach == size - 1 and self.kernel[axis] == size:
                return axis, bool(reverse)
        return None


def fold(combine: Combine, tensors: Sequence[Value], initial: Sequence[Value] = ()) -> list[Value]:
    """Reduces the last axis, whose elements stay in order, and follow `initial` if there is one."""
    *shape, count = tensors[0].shape

    def parts(first: int, length: int, step: int = 1) -> list[Value]:
        return [arrays.evenly_spaced(x, len(shape), first, length, step) for x in tensors]

    while count > _MAX_CHAIN:
        pairs = combine(parts(0, count // 2, 2), parts(1, count // 2, 2))
        last = parts(count - count % 2, count % 2)
        tensors = [tosa.concat(both, len(shape)) for both in zip(pairs, last)]
        count -= count // 2
    total = initial
    for at in range(count):
        total = combine(total, parts(at, 1)) if total else parts(at, 1)
    return [tosa.reshape(tosa.broadcast_to(y, (*shape, 1)), shape) for y in total]


def identity(kind: Reduction, dtype: DType) -> float:
    return tosa.Reduce(kind, 0).identity(dtype)


def reduce_window(
    combine: Combine,
    tensors: Sequence[Value],
    initial: Sequence[Value],
    windows: Windows,
    kind: Reduction | None = None,
) -> list[Value]:
    """`initial` also fills the padding. `kind` is what `combine` does, if that has a name."""
    x, start = tensors[0], initial[0].literal
    if kind and start is not None and start.item() == identity(kind, x.dtype):
        if running := windows.running_axis(x.shape):
            axis, reverse = running

            def scan(x: Value) -> Value:
                if kind == "SUM":
                    return tosa.CumSum(axis)(x)
                distance = 1
                while distance < x.shape[axis]:
                    (x,) = combine([reductions.shifted(x, axis, distance, start.item())], [x])
                    distance *= 2
                return x

            return [reductions.cumulative(scan, x, axis, False, reverse)]
        if kind == "MAX" and (x.dtype.is_float or x.dtype.is_signed) and windows.is_pool(x):
            return [windows.pooled(layers.MaxPooling, x)]
    return fold(combine, list(map(windows.taps, tensors, initial)), initial)
