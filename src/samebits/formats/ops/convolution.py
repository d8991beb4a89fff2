"""Convolutions and pools of `x[N, C, *spatial]`, as layers, which want channels last.

A layer has at least two spatial axes. So a single one gets another, of size 1, in front of it, and
every `Window` and kernel here includes that axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.ops import arrays
from samebits.ir import DType, Shape, Value, constant
from samebits.tosa import Window

Pairs = Sequence[tuple[int, int]]


def at_least_2d(sizes: Shape) -> Shape:
    return (1, *sizes) if len(sizes) == 1 else sizes


def sliding_window(strides: Shape, dilations: Shape, padding: Pairs = ()) -> Window:
    pairs = ((0, 0),) * (max(len(strides), 2) - len(padding)) + tuple(padding)
    return Window(at_least_2d(strides), at_least_2d(dilations), pairs)


def with_same_padding(window: Window, x: Value, kernel: Shape, upper: bool = True) -> Window:
    return window.same(at_least_2d(x.shape[2:]), at_least_2d(kernel), upper)


def rounded_up(window: Window, x: Value, kernel: Shape) -> Window:
    """Padded for ceil_mode, which adds a last window unless it would start beyond the input."""
    padding = []
    axes = zip(at_least_2d(x.shape[2:]), window.spans(kernel), window.stride, window.padding)
    for size, span, stride, (before, after) in axes:
        last_start = -((span - size - before - after) // stride) * stride
        fits = last_start < before + size
        padding.append((before, last_start + span - size - before if fits else after))
    return replace(window, padding=tuple(padding))


def channels_last(x: Value) -> Value:
    """`[N, C, *spatial]` as `[N, *spatial, C]`."""
    require(x.rank >= 3, "the tensor must have a batch, a channel and a spatial axis")
    x = tosa.transpose(x, (0, *range(2, x.rank), 1))
    return tosa.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x


def with_channels_last(layer: Callable[[Value], Value], x: Value) -> Value:
    y = layer(channels_last(x))
    y = tosa.reshape(y, (y.shape[0], *y.shape[2:])) if x.rank == 3 else y
    return tosa.transpose(y, (0, y.rank - 1, *range(1, y.rank - 1)))


def convolve(x: Value, weights: Value, bias: Value | None, window: Window, groups: int) -> Value:
    """The weights are `[O, C / groups, *kernel]`."""
    parameters = channels_last(weights), bias or layers.zero_bias(x, weights.shape[0])
    return with_channels_last(lambda x: layers.Convolution(window, groups)(x, *parameters), x)


def convolve_transposed(
    x: Value, weights: Value, bias: Value | None, window: Window, crop: Pairs, groups: int
) -> Value:
    """The weights are `[C, O / groups, *kernel]`. `crop` stands for the window's padding."""
    inputs, each, *kernel = weights.shape
    require(groups > 0 and inputs % groups == 0, "the groups must divide the channels")
    filters = weights if groups == 1 else tosa.reshape(weights, (groups, -1, each, *kernel))
    filters = arrays.move_axis(filters, int(groups > 1), 1 + (groups > 1))
    filters = tosa.reshape(filters, (groups * each, inputs // groups, *kernel))
    layer = layers.TransposeConvolution(window.stride, window.dilation, tuple(crop), groups)
    parameters = channels_last(filters), bias or layers.zero_bias(x, groups * each)
    return with_channels_last(lambda x: layer(x, *parameters), x)


def crop_of(window: Window, output_padding: Shape) -> list[tuple[int, int]]:
    """What a transposed convolution cuts off: its padding, less `output_padding` at the end."""
    extra = ((0,) * len(window.padding) + output_padding)[-len(window.padding) :]
    return [(before, after - more) for (before, after), more in zip(window.padding, extra)]


def max_pool(x: Value, kernel: Shape, window: Window) -> Value:
    return with_channels_last(layers.MaxPooling(kernel, window, output=x.quantization), x)


def positions_of_maxima(
    x: Value, kernel: Shape, window: Window, column_major: bool = False
) -> Value:
    """`[N * C, windows]`: where in its flattened plane each result of `max_pool` lies."""
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    grid = np.arange(area).reshape(1, *at_least_2d(x.shape[2:]), 1)
    taps = np.stack([pixels.ravel() for _, pixels in window.taps(grid, kernel, area)], axis=1)
    # A tap in the padding is replaced by the window's first pixel, so padding is never chosen.
    taps = np.where(taps == area, np.minimum(taps.min(1, keepdims=True), area - 1), taps)
    rows = tosa.reshape(tosa.annotate(x, None), (planes, area))
    best = tosa.ArgMax(2)(arrays.gather(rows, constant(taps), 1))
    names = np.arange(area).reshape(x.shape[2:], order="F" if column_major else "C").ravel()[taps]
    picked = tosa.add(best, np.arange(len(taps)) * taps.shape[1])
    return arrays.gather(constant(names.ravel(), DType.INT64), picked, 0)


def average_pool(
    x: Value, kernel: Shape, declared: Window, ceil_mode: bool, counts_padding: bool
) -> Value:
    """With `counts_padding`, the divisor includes the declared padding, but not `ceil_mode`'s."""
    window = rounded_up(declared, x, kernel) if ceil_mode else declared

    def pool(x: Value) -> Value:
        if not counts_padding:
            return layers.AveragePooling(kernel, window)(x)
        extra = tuple((0, b - a) for (_, a), (_, b) in zip(declared.padding, window.padding))
        padded = tosa.pad(x, ((0, 0), *declared.padding, (0, 0)))
        return layers.AveragePooling(kernel, replace(window, padding=extra))(padded)

    return with_channels_last(pool, x)
