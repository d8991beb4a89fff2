"""Pooling operators."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators.windows import at_least_2d, window_of, with_channels_last
from samebits.formats.onnx.registry import Context, keeps_scales, passes_attributes_to, reads
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.arithmetic import binary, in_floats, unary
from samebits.formats.ops.operands import constant_integers
from samebits.ir import DType, Shape, Value, constant
from samebits.tosa import Window


def _rounded_up(window: Window, x: Value, kernel: Shape) -> Window:
    """Padded for ceil_mode, which adds a last window unless it would start beyond the input."""
    padding = []
    axes = zip(at_least_2d(x.shape[2:]), window.spans(kernel), window.stride, window.padding)
    for size, span, stride, (before, after) in axes:
        last_start = -((span - size - before - after) // stride) * stride
        fits = last_start < before + size
        padding.append((before, last_start + span - size - before if fits else after))
    return replace(window, padding=tuple(padding))


def _pool_window(
    x: Value,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> tuple[Shape, Window]:
    window = window_of(x, kernel_shape, auto_pad, strides, dilations, pads)
    kernel = at_least_2d(kernel_shape)
    return kernel, _rounded_up(window, x, kernel) if ceil_mode else window


@reads("MaxPool")
@keeps_scales
@passes_attributes_to(_pool_window)
def max_pool(
    x: Value, *, context: Context, storage_order: int = 0, **attributes: Any
) -> list[Value]:
    kernel, window = _pool_window(x, **attributes)
    y = with_channels_last(layers.MaxPooling(kernel, window, output=x.quantization), x)
    if context.outputs < 2:
        return [y]
    return [y, _positions_of_maxima(tosa.annotate(x, None), y.shape, kernel, window, storage_order)]


def _positions_of_maxima(
    x: Value, shape: Shape, kernel: Shape, window: Window, column_major: int
) -> Value:
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    grid = np.arange(area).reshape(1, *at_least_2d(x.shape[2:]), 1)
    taps = np.stack([pixels.ravel() for _, pixels in window.taps(grid, kernel, area)], axis=1)
    # A tap in the padding is replaced by the window's first pixel, so padding is never chosen.
    taps = np.where(taps == area, np.minimum(taps.min(1, keepdims=True), area - 1), taps)
    best = tosa.ArgMax(2)(arrays.gather(tosa.reshape(x, (planes, area)), constant(taps), 1))
    names = np.arange(area).reshape(x.shape[2:], order="F" if column_major else "C").ravel()[taps]
    picked = tosa.add(best, np.arange(len(taps)) * taps.shape[1])
    within = arrays.gather(constant(names.ravel(), DType.INT64), picked, 0)
    return tosa.reshape(tosa.add(within, np.arange(planes)[:, None] * area), shape)


@reads("MaxUnpool")
def max_unpool(
    x: Value,
    positions: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Shape,
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    window = window_of(x, kernel_shape, "NOTSET", strides, (), pads)
    axes = zip(at_least_2d(x.shape[2:]), at_least_2d(kernel_shape), window.stride, window.padding)
    sizes = [(size - 1) * stride + kernel - sum(pair) for size, kernel, stride, pair in axes]
    shape = (*x.shape[:2], *sizes[2 - x.rank :])
    shape = constant_integers(output_shape, "a shape") if output_shape else shape
    at, values = (tosa.reshape(operand, (-1,)) for operand in (positions, x))
    at = checks.indices(at, math.prod(shape))
    y = arrays.scatter_elements(arrays.zeros([math.prod(shape)], x.dtype), at, values, 0)
    return tosa.reshape(y, shape)


@reads("AveragePool")
@passes_attributes_to(_pool_window)
def average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    kernel, declared = _pool_window(x, **attributes)
    window = _rounded_up(declared, x, kernel) if ceil_mode else declared

    def pool(x: Value) -> Value:
        if not count_include_pad:
            return layers.AveragePooling(kernel, window)(x)
        # The declared padding counts in the divisor, so pad the input. That of ceil_mode does not.
        extra = tuple((0, b - a) for (_, a), (_, b) in zip(declared.padding, window.padding))
        padded = tosa.pad(x, ((0, 0), *declared.padding, (0, 0)))
        return layers.AveragePooling(kernel, replace(window, padding=extra))(padded)

    return with_channels_last(pool, x)


@reads("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    if x.rank > 4:
        return layers.Mean(tuple(range(2, x.rank)))(x)
    return average_pool(x, kernel_shape=x.shape[2:])


@reads("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return max_pool(x, context=Context(1), kernel_shape=x.shape[2:])[0]


@reads("LpPool")
@passes_attributes_to(_pool_window)
def lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    require(p != 0, "p cannot be 0")
    kernel, window = _pool_window(x, **attributes)

    def norm(x: Value) -> Value:
        powers = tosa.pad(binary("pow", unary("abs", x), p), ((0, 0), *window.padding, (0, 0)))
        unpadded = replace(window, padding=((0, 0),) * len(kernel))
        total = binary("mul", layers.AveragePooling(kernel, unpadded)(powers), math.prod(kernel))
        return binary("pow", total, 1 / p)

    return with_channels_last(lambda x: in_floats(norm, x), x)


@reads("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return lp_pool(x, kernel_shape=x.shape[2:], p=p)
