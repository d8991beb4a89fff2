"""Operators that read an image at computed positions, or write blocks back into one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import add, binary, mul, widened
from samebits.formats.ops.arrays import clamped_positions, pad_axis
from samebits.formats.ops.convolution import at_least_2d
from samebits.formats.ops.operands import check_choice, chosen
from samebits.ir import DType, Shape, Value, constant
from samebits.tosa import Window

_CUBIC = -0.75
_MODES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}  # taps on each side


def _cubic_weight(distance: Value, near: bool) -> Value:
    a = _CUBIC
    first, *others = (a + 2, -(a + 3), 0, 1) if near else (a, -5 * a, 8 * a, -4 * a)
    total = tosa.add(tosa.mul(distance, first), others[0])
    for coefficient in others[1:]:
        total = tosa.add(tosa.mul(total, distance), coefficient)
    return total


def _taps(point: Value, radius: int) -> list[tuple[Value, Value]]:
    """The int32 positions around a point, with their weights."""
    point = tosa.Clamp(-(2.0**30), 2.0**30, ignore_nan=True)(point)
    if not radius:
        return [(tosa.cast(point, DType.INT32), constant(np.ones((1, 1)), point.dtype))]
    whole = tosa.floor(point)
    fraction, taps = tosa.sub(point, whole), []
    for step in range(1 - radius, radius + 1):
        distance = tosa.sub(step, fraction) if step > 0 else tosa.sub(fraction, step)
        weight = tosa.sub(1, distance) if radius == 1 else _cubic_weight(distance, step in (0, 1))
        taps.append((tosa.add(tosa.cast(whole, DType.INT32), step), weight))
    return taps


def _inside(position: Value, size: int, padding: str, align_corners: int) -> Value:
    if padding != "reflection" or size == 1:
        return clamped_positions(position, size)
    period = 2 * (size - bool(align_corners))
    wrapped = binary("floor_mod", position, period)
    return tosa.minimum(wrapped, tosa.sub(period - (not align_corners), wrapped))


def sample(
    x: Value, points: Sequence[Value], radius: int, padding: str, align_corners: int = 0
) -> Value:
    """`x[N, *spatial, C]` as `[N, P, C]`, given a coordinate `[N, P]` for each spatial axis."""
    batch, *sizes, channels = x.shape
    rows, terms = tosa.reshape(x, (batch, math.prod(sizes), channels)), []
    for corner in itertools.product(*(_taps(point, radius) for point in points)):
        offset, within = constant(0, DType.INT32), constant(True)
        for (position, _), size in zip(corner, sizes):
            moved = _inside(position, size, padding, align_corners)
            offset = tosa.add(tosa.mul(offset, size), moved)
            within = tosa.logical_and(within, tosa.equal(moved, position))
        pixels = tosa.Gather()(rows, offset)
        if padding == "zeros":
            pixels = tosa.select(tosa.reshape(within, (*within.shape, 1)), pixels, 0)
        weight = reduce(tosa.mul, (weight for _, weight in corner))
        terms.append(mul(pixels, tosa.reshape(weight, (*weight.shape, 1))) if radius else pixels)
    return reduce(add, terms)


def coordinate(x: Value, axis: int, index: int, shape: Sequence[int]) -> Value:
    return tosa.reshape(tosa.slice_axis(x, axis, index, index + 1), shape)


def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """`x[N, C, *spatial]` at the points of `grid`, whose coordinates run from -1 to 1."""
    check_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    radius, (batch, channels, *sizes) = chosen(_MODES, "mode", mode), x.shape
    fits = grid.rank == x.rank and grid.shape[:: x.rank - 1] == (batch, len(sizes))
    require(fits, "the grid does not fit")
    support(x.dtype.is_float or not radius, f"interpolation of {x.dtype}")
    support(len(sizes) <= 3, "more than three spatial axes")
    source, points = widened(x), list[Value]()
    grid = tosa.cast(grid, source.dtype) if radius else widened(grid)
    for index, size in enumerate(reversed(sizes)):
        unit = coordinate(grid, x.rank - 1, index, (batch, math.prod(grid.shape[1:-1])))
        doubled = tosa.mul(tosa.add(unit, 1), size - bool(align_corners))
        points.insert(0, tosa.mul(doubled if align_corners else tosa.sub(doubled, 1), 0.5))
    source = arrays.move_axis(source, 1, x.rank - 1)
    y = sample(source, points, radius, padding_mode, align_corners)
    y = tosa.reshape(tosa.cast(y, x.dtype), (*grid.shape[:-1], channels))
    return arrays.move_axis(y, x.rank - 1, 1)


def columns_to_image(x: Value, sizes: Shape, block: Shape, window: Window) -> Value:
    """Adds up the blocks in `x[N, C * taps, blocks]`, each where `window` puts it in the image."""
    require(x.rank == 3, "the input must have rank 3")
    image = arrays.zeros((x.shape[0], x.shape[1] // math.prod(block), *sizes), x.dtype)
    sizes, block = at_least_2d(sizes), at_least_2d(block)
    counts, rank = window.output_sizes(sizes, block), len(sizes)
    require(x.shape[2] == math.prod(counts), "the input must have a column for each block")
    # Each axis of the image becomes two: the block's position, and the tap within it.
    taps = tosa.reshape(x, (math.prod(image.shape[:2]), *block, *counts))
    # Neighbouring taps, up to a stride of them, meet no pixel twice, and so are added at once.
    runs = [s if d == 1 else 1 for s, d in zip(window.stride, window.dilation)]
    total = tosa.reshape(image, (taps.shape[0], *sizes))
    for firsts in itertools.product(*map(range, [0] * rank, block, runs)):
        part = taps
        for n, first in enumerate(firsts):
            part = tosa.slice_axis(part, n + 1, first, min(first + runs[n], block[n]))
        part = tosa.transpose(part, [0, *(at for n in range(1, rank + 1) for at in (n + rank, n))])
        for n, first in enumerate(firsts):
            offset = first * window.dilation[n] - window.padding[n][0]
            part = _laid_out(part, n + 1, window.stride[n], offset, sizes[n])
        total = tosa.add(total, part)
    return tosa.reshape(total, image.shape)


def _laid_out(x: Value, axis: int, stride: int, offset: int, size: int) -> Value:
    """`axis` and the next as one of `size`, in which runs start `stride` apart from `offset`."""
    x, length = pad_axis(x, axis + 1, 0, stride - x.shape[axis + 1]), x.shape[axis] * stride
    x = tosa.reshape(x, (*x.shape[:axis], length, *x.shape[axis + 2 :]))
    x, start = pad_axis(x, axis, max(offset, 0), max(size - offset - length, 0)), max(-offset, 0)
    return tosa.slice_axis(x, axis, start, start + size)
