"""Convolutions, pools, resizing and sampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arithmetic, arrays, convolution, sampling
from samebits.formats.ops.arithmetic import widened
from samebits.formats.ops.operands import constant_value
from samebits.formats.ops.resize import F32, Interpolation, ResizedAxis, resize
from samebits.formats.pytorch.operators import indexing, shapes
from samebits.formats.pytorch.registry import CallContext, Sizes, reads, unrolled
from samebits.ir import DType, Shape, Value, constant
from samebits.ir.sizes import varies
from samebits.layers.arranging import positions_along, take
from samebits.tosa import Window


def _each(given: int | Sizes, axes: int) -> Shape:
    """One number stands for all spatial axes."""
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    return sizes * axes if len(sizes) == 1 else sizes


def _batched(x: Value, axes: int) -> Value:
    """The batch axis may be left out."""
    return arrays.expand_dims(x, 0) if x.rank == axes + 1 else x


def _like(y: Value, x: Value) -> Value:
    return arrays.squeeze(y, [0]) if y.rank > x.rank else y


def _window(axes: int, stride: int | Sizes, padding: int | Sizes, dilation: int | Sizes) -> Window:
    pairs = [(n, n) for n in _each(padding, axes)]
    return convolution.sliding_window(_each(stride, axes), _each(dilation, axes), pairs)


@reads("conv1d conv2d conv3d convolution")
def conv(
    x: Value,
    /,
    weight: Value,
    bias: Value | None = None,
    stride: int | Sizes = 1,
    padding: int | Sizes | str = 0,
    dilation: int | Sizes = 1,
    transposed: bool = False,
    output_padding: int | Sizes = 0,
    groups: int = 1,
) -> Value:
    images = _batched(x, axes := weight.rank - 2)
    window = _window(axes, stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str) and padding != "valid":
        require(padding == "same", f"{padding!r} is not a kind of padding")
        window = convolution.with_same_padding(window, images, weight.shape[2:])
    if not transposed:
        return _like(convolution.convolve(images, weight, bias, window, groups), x)
    crop = convolution.crop_of(window, _each(output_padding, axes))
    return _like(convolution.convolve_transposed(images, weight, bias, window, crop, groups), x)


reads("conv_transpose1d conv_transpose2d conv_transpose3d")(partial(conv, transposed=True))


def _max_pool(
    axes: int,
    x: Value,
    /,
    kernel_size: Sizes,
    context: CallContext,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    dilation: int | Sizes = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    images, kernel = _batched(x, axes), convolution.at_least_2d(_each(kernel_size, axes))
    window = _window(axes, stride or kernel_size, padding, dilation)
    window = convolution.rounded_up(window, images, kernel) if ceil_mode else window
    y = _like(convolution.max_pool(images, kernel, window), x)
    if context.outputs < 2:
        return [y]
    return [y, tosa.reshape(convolution.positions_of_maxima(images, kernel, window), y.shape)]


def _average_pool(
    axes: int,
    x: Value,
    /,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    support(divisor_override is None or not ceil_mode, "both divisor_override and ceil_mode")
    images, kernel = _batched(widened(x), axes), convolution.at_least_2d(_each(kernel_size, axes))
    window = _window(axes, stride or kernel_size, padding, 1)
    counts_padding = count_include_pad or divisor_override is not None
    y = convolution.average_pool(images, kernel, window, ceil_mode, counts_padding)
    area = math.prod(kernel)
    return _like(arithmetic.scaled(y, area / divisor_override) if divisor_override else y, x)


def _adaptive(is_max: bool, axes: int, x: Value, /, output_size: Sizes) -> Value:
    """Window `i` of `n` runs from `floor(i * size / n)` to `ceil((i + 1) * size / n)`."""
    counts, spatial = _each(output_size, axes), tuple(range(x.rank - axes, x.rank))
    reduce: Callable[[Value, Shape], Value]
    reduce = partial(tosa.reduce, "MAX") if is_max else arithmetic.mean_of
    if all(count == 1 for count in counts):
        return reduce(widened(x), spatial)
    if all(x.shape[axis] % count == 0 for axis, count in zip(spatial, counts)):
        kernel = [x.shape[axis] // count for axis, count in zip(spatial, counts)]
        if is_max:
            return _max_pool(axes, x, kernel, CallContext(1, None))[0]
        return _average_pool(axes, x, kernel)
    y = widened(x)
    for axis, count in zip(spatial, counts):
        size = y.shape[axis]
        ends = ((at * size // count, -(-(at + 1) * size // count)) for at in unrolled(count))
        y = tosa.concat([reduce(tosa.slice_axis(y, axis, *end), (axis,)) for end in ends], axis)
    return y


for _n in (1, 2, 3):
    reads(f"max_pool{_n}d max_pool{_n}d_with_indices")(partial(_max_pool, _n))
    reads(f"avg_pool{_n}d")(partial(_average_pool, _n))
    for _name in (f"adaptive_avg_pool{_n}d", f"_adaptive_avg_pool{_n}d")[:_n]:
        reads(_name)(partial(_adaptive, False, _n))
    reads(f"adaptive_max_pool{_n}d")(partial(_adaptive, True, _n))


@reads("max_unpool2d")
def max_unpool(x: Value, /, indices: Value, output_size: Sizes) -> Value:
    blank = arrays.zeros((*x.shape[:-2], math.prod(output_size)), x.dtype)
    y = indexing.scatter(blank, -1, shapes.flatten(indices, -2), shapes.flatten(x, -2))
    return shapes.unflatten(y, -1, output_size)


def _nearest(x: Value, axes: list[ResizedAxis], is_centred: bool) -> Value:
    """PyTorch multiplies by a rounded step where ONNX divides, and they can break a tie apart."""

    def positions(axis: ResizedAxis) -> Value:
        step = tosa.divide(tosa.sized(axis.size, DType.FLOAT32), axis.resized)
        if axis.given_scale:
            step = tosa.sized(1 / float(axis.given_scale), DType.FLOAT32)
        at = tosa.add(tosa.arange(axis.resized, DType.FLOAT32), 0.5 * is_centred)
        return tosa.floor(tosa.mul(at, step))

    def is_as_in_onnx(axis: ResizedAxis) -> bool:
        if varies(axis.size, axis.resized):
            return (
                axis.resized == axis.size * axis.times
                and axis.times.bit_count() == 1
                and axis.is_stretched
            )
        return np.array_equal(
            constant_value(positions(axis), "positions"), np.floor(axis.points("asymmetric"))
        )

    if all(map(is_as_in_onnx, axes)):
        return resize(x, axes, "asymmetric", Interpolation("nearest"))
    for axis in reversed(axes):
        x = axis.picked(x, positions(axis))
    return x


def _upsample(
    mode: str,
    antialias: bool,
    x: Value,
    /,
    output_size: Sizes | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    count = x.rank - 2
    each = [scales] if count == 1 else [scales_d, scales_h, scales_w][-count:]
    factors = scale_factors or each
    axes = []
    for at, (size, factor) in enumerate(zip(x.shape[2:], factors, strict=True)):
        if output_size:
            resized = output_size[at]
        else:
            above, below = (factor or 0.0).as_integer_ratio()
            resized = size * above // below if below <= 64 else int(size * above / below)
        scale = F32(factor) if factor and not align_corners else None
        if mode == "nearest" and count > 1 and scale and scale % 1 and size != 1:
            # For these sizes, some of PyTorch's kernels ignore the factor, and others do not.
            is_plain = scale > 3 or resized not in (size, 2 * size)
            support(is_plain, f"the scale factor {factor} for this size (give `size` instead)")
        if resized != size or (scale and scale != 1 and mode != "linear"):
            axes.append(ResizedAxis(2 + at, size, resized, scale, (F32(0), F32(1))))
    if mode.startswith("nearest"):
        return _nearest(x, axes, mode == "nearest_exact")
    support(x.dtype.is_float and not (antialias and align_corners), "these options")
    kernel = Interpolation(mode, "floor", -0.5 if antialias else -0.75, antialias, antialias)
    return resize(widened(x), axes, "align_corners" if align_corners else "half_pixel", kernel)


for _n, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    reads(f"upsample_nearest{_n}d")(partial(_upsample, "nearest", False))
    reads(f"_upsample_nearest_exact{_n}d")(partial(_upsample, "nearest_exact", False))
    reads(f"upsample_{_linear}{_n}d")(partial(_upsample, "linear", False))
reads("upsample_bicubic2d")(partial(_upsample, "cubic", False))
reads("_upsample_bilinear2d_aa")(partial(_upsample, "linear", True))
reads("_upsample_bicubic2d_aa")(partial(_upsample, "cubic", True))


@reads("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(
    x: Value, /, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return sampling.grid_sample(
        x, grid, align_corners=align_corners, mode=mode, padding_mode=padding
    )


@reads("affine_grid_generator")
def affine_grid(theta: Value, /, size: Sizes, align_corners: bool) -> Value:
    batch, _, *spatial = size
    reach = (1 if align_corners else (n - 1) / n for n in spatial)
    steps = (np.linspace(-end, end, n) * (n > 1) for end, n in zip(reach, spatial))
    grid = np.stack([*np.meshgrid(*steps, indexing="ij")[::-1], np.ones(spatial)], -1)
    points = constant(grid.reshape(-1, len(spatial) + 1), theta.dtype)
    moved = arithmetic.matmul(points, arrays.swap_last_axes(theta))
    return tosa.reshape(moved, (batch, *spatial, len(spatial)))


@reads("im2col")
def image_to_columns(
    x: Value, /, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    y = tosa.pad(_batched(x, 2), [(0, 0), (0, 0), *((n, n) for n in _each(padding, 2))])
    windows = zip((2, 3), *(_each(sizes, 2) for sizes in (kernel_size, dilation, stride)))
    for axis, taps, gap, step in reversed(list(windows)):
        count = (y.shape[axis] - gap * (taps - 1) - 1) // step + 1
        require(count > 0, "the window is larger than the image")
        at = tosa.add(
            tosa.mul(positions_along(0, 2, taps), gap), tosa.mul(tosa.arange(count), step)
        )
        y = take(y, axis, at)
    y = shapes.flatten(shapes.flatten(shapes.transpose(y, 3, 4), 4), 1, 3)
    return y if x.rank == 4 else arrays.squeeze(y, [0])


@reads("col2im")
def columns_to_image(
    x: Value,
    /,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> Value:
    sizes, block = _each(output_size, 2), _each(kernel_size, 2)
    y = sampling.columns_to_image(
        _batched(x, 1), sizes, block, _window(2, stride, padding, dilation)
    )
    return y if x.rank == 3 else arrays.squeeze(y, [0])
