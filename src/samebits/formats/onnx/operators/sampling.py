"""Operators that read an image at computed positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.windows import at_least_2d, convolution_window, window_of
from samebits.formats.onnx.registry import Context, check_choice, chosen, reads
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.arithmetic import add, binary, matmul, mul, widened
from samebits.formats.ops.arrays import swap_last_axes
from samebits.formats.ops.operands import constant_integers
from samebits.ir import DType, Shape, Value, constant
from samebits.ir.sizes import varies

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


def _clamped(position: Value, size: int) -> Value:
    if varies(size):
        return tosa.minimum(tosa.maximum(position, 0), size - 1)
    return tosa.Clamp(0, size - 1)(position)


def _inside(position: Value, size: int, padding: str, align_corners: int) -> Value:
    if padding != "reflection" or size == 1:
        return _clamped(position, size)
    period = 2 * (size - bool(align_corners))
    wrapped = binary("floor_mod", position, period)
    return tosa.minimum(wrapped, tosa.sub(period - (not align_corners), wrapped))


def _sample(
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


def _coordinate(x: Value, axis: int, index: int, shape: Sequence[int]) -> Value:
    return tosa.reshape(tosa.slice_axis(x, axis, index, index + 1), shape)


@reads("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    check_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    radius, (batch, channels, *sizes) = chosen(_MODES, "mode", mode), x.shape
    fits = grid.rank == x.rank and grid.shape[:: x.rank - 1] == (batch, len(sizes))
    require(fits, "the grid does not fit")
    support(x.dtype.is_float or not radius, f"interpolation of {x.dtype}")
    support(len(sizes) <= 3, "more than three spatial axes")
    source, points = widened(x), list[Value]()
    grid = tosa.cast(grid, source.dtype) if radius else widened(grid)
    for index, size in enumerate(reversed(sizes)):
        unit = _coordinate(grid, x.rank - 1, index, (batch, math.prod(grid.shape[1:-1])))
        doubled = tosa.mul(tosa.add(unit, 1), size - bool(align_corners))
        points.insert(0, tosa.mul(doubled if align_corners else tosa.sub(doubled, 1), 0.5))
    source = arrays.move_axis(source, 1, x.rank - 1)
    y = _sample(source, points, radius, padding_mode, align_corners)
    y = tosa.reshape(tosa.cast(y, x.dtype), (*grid.shape[:-1], channels))
    return arrays.move_axis(y, x.rank - 1, 1)


@reads("RoiAlign")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    context: Context,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    check_choice("mode", mode, "avg")
    support(sampling_ratio > 0, "as many samples as the data asks for (sampling_ratio 0)")
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = chosen(shifts, "the transformation", coordinate_transformation_mode or default)
    require(x.rank == 4 and regions.shape == (*images.shape, 4), "the regions do not fit")
    (count,), (batch, channels, *sizes) = images.shape, x.shape
    # With one image nothing reads the batch indices, so their check is attached to the regions.
    regions = checks.within(regions, 0, batch - 1, "a batch index", tested=images)
    corners = tosa.sub(tosa.mul(widened(regions), spatial_scale), shift)
    shape = (count, output_height, output_width, sampling_ratio, sampling_ratio)

    points, within = [], constant(True)
    for axis, size in enumerate(sizes):
        start, end = (_coordinate(corners, 1, at - axis, (count, 1, 1, 1, 1)) for at in (1, 3))
        extent = tosa.sub(end, start) if shift else tosa.maximum(tosa.sub(end, start), 1)
        grid = np.indices(shape[1:], sparse=True)
        steps = (grid[axis] + (grid[axis + 2] + 0.5) / sampling_ratio) / shape[1 + axis]
        point = tosa.add(start, tosa.mul(extent, steps))
        near = tosa.logical_and(tosa.greater_equal(point, -1), tosa.greater_equal(size, point))
        within = tosa.logical_and(within, near)
        points.append(_clamped(point, size))
    # The batch is one more spatial axis, on which every point is a whole number.
    points[:0] = [tosa.reshape(tosa.cast(images, corners.dtype), (count, 1, 1, 1, 1))] * (batch > 1)
    volume = (1, *[batch] * (batch > 1), *sizes, channels)
    flat = [tosa.reshape(tosa.broadcast_to(at, shape), (1, math.prod(shape))) for at in points]
    y = _sample(tosa.reshape(arrays.move_axis(widened(x), 1, 3), volume), flat, 1, "border")
    within = arrays.expand_dims(within, within.rank)
    y = tosa.select(within, tosa.reshape(y, (*shape, channels)), 0)
    y = layers.Mean((3,))(tosa.reshape(y, (*shape[:3], sampling_ratio**2, channels)))
    return arrays.move_axis(tosa.reshape(tosa.cast(y, x.dtype), (*shape[:3], channels)), 3, 1)


@reads("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    offset_group: int = 1,
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    support(x.rank == 4, "other than two spatial axes")
    window = convolution_window(
        x, weights, kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads
    )
    (batch, channels, *sizes), (outputs, _, *kernel) = x.shape, weights.shape
    results = window.output_sizes(sizes, kernel)
    planes, taps, area = batch * offset_group, math.prod(kernel), math.prod(results)
    pairs = tosa.reshape(widened(offsets), (planes, taps, 2, area))
    grid = np.indices((*kernel, *results))
    points = []
    for axis, (before, _) in enumerate(window.padding):
        regular = grid[axis] * window.dilation[axis] + grid[axis + 2] * window.stride[axis] - before
        points.append(tosa.add(_coordinate(pairs, 2, axis, (planes, taps * area)), regular.ravel()))
    source = tosa.reshape(widened(x), (planes, channels // offset_group, *sizes))
    sampled = _sample(arrays.move_axis(source, 1, 3), points, 1, "zeros")
    sampled = (
        mul(sampled, tosa.reshape(widened(mask), (planes, taps * area, 1))) if mask else sampled
    )
    columns = tosa.reshape(swap_last_axes(sampled), (batch, group, channels // group * taps, area))
    filters = tosa.reshape(widened(weights), (1, group, outputs // group, -1))
    y = tosa.reshape(matmul(filters, columns), (batch, outputs, *results))
    y = add(y, tosa.reshape(widened(bias), (outputs, 1, 1))) if bias else y
    return tosa.cast(y, x.dtype)


@reads("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    require(x.rank == 3, "the input must have rank 3")
    sizes, block = (constant_integers(shape, "a shape") for shape in (image_shape, block_shape))
    image = arrays.zeros((x.shape[0], x.shape[1] // math.prod(block), *sizes), x.dtype)
    window = window_of(image, block, "NOTSET", strides, dilations, pads)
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

    def padded(x: Value, axis: int, before: int, after: int) -> Value:
        return tosa.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.rank)])

    x, length = padded(x, axis + 1, 0, stride - x.shape[axis + 1]), x.shape[axis] * stride
    x = tosa.reshape(x, (*x.shape[:axis], length, *x.shape[axis + 2 :]))
    x, start = padded(x, axis, max(offset, 0), max(size - offset - length, 0)), max(-offset, 0)
    return tosa.slice_axis(x, axis, start, start + size)
