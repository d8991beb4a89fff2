"""Operators that read an image at computed positions."""

from __future__ import annotations

import math

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.windows import convolution_window, explicit_window
from samebits.formats.onnx.registry import Context, reads
from samebits.formats.ops import arrays, checks, sampling
from samebits.formats.ops.arithmetic import add, matmul, mul, widened
from samebits.formats.ops.arrays import clamped_positions, swap_last_axes
from samebits.formats.ops.operands import check_choice, chosen, constant_integers
from samebits.formats.ops.sampling import coordinate, sample
from samebits.ir import Shape, Value, constant

reads("GridSample", "com.microsoft.GridSample")(sampling.grid_sample)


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
        start, end = (coordinate(corners, 1, at - axis, (count, 1, 1, 1, 1)) for at in (1, 3))
        extent = tosa.sub(end, start) if shift else tosa.maximum(tosa.sub(end, start), 1)
        grid = np.indices(shape[1:], sparse=True)
        steps = (grid[axis] + (grid[axis + 2] + 0.5) / sampling_ratio) / shape[1 + axis]
        point = tosa.add(start, tosa.mul(extent, steps))
        near = tosa.logical_and(tosa.greater_equal(point, -1), tosa.greater_equal(size, point))
        within = tosa.logical_and(within, near)
        points.append(clamped_positions(point, size))
    # The batch is one more spatial axis, on which every point is a whole number.
    points[:0] = [tosa.reshape(tosa.cast(images, corners.dtype), (count, 1, 1, 1, 1))] * (batch > 1)
    volume = (1, *[batch] * (batch > 1), *sizes, channels)
    flat = [tosa.reshape(tosa.broadcast_to(at, shape), (1, math.prod(shape))) for at in points]
    y = sample(tosa.reshape(arrays.move_axis(widened(x), 1, 3), volume), flat, 1, "border")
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
        points.append(tosa.add(coordinate(pairs, 2, axis, (planes, taps * area)), regular.ravel()))
    source = tosa.reshape(widened(x), (planes, channels // offset_group, *sizes))
    sampled = sample(arrays.move_axis(source, 1, 3), points, 1, "zeros")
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
    sizes, block = (constant_integers(shape, "a shape") for shape in (image_shape, block_shape))
    window = explicit_window(len(sizes), block, strides, dilations, pads)
    return sampling.columns_to_image(x, sizes, block, window)
