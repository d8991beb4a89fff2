"""Pooling operators."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators.windows import window_of
from samebits.formats.onnx.registry import Context, keeps_scales, passes_attributes_to, reads
from samebits.formats.ops import arrays, checks, convolution
from samebits.formats.ops.arithmetic import binary, in_floats, unary
from samebits.formats.ops.convolution import at_least_2d, rounded_up, with_channels_last
from samebits.formats.ops.operands import constant_integers
from samebits.ir import Shape, Value
from samebits.tosa import Window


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
    return kernel, rounded_up(window, x, kernel) if ceil_mode else window


@reads("MaxPool")
@keeps_scales
@passes_attributes_to(_pool_window)
def max_pool(
    x: Value, *, context: Context, storage_order: int = 0, **attributes: Any
) -> list[Value]:
    kernel, window = _pool_window(x, **attributes)
    y = convolution.max_pool(x, kernel, window)
    if context.outputs < 2:
        return [y]
    within = convolution.positions_of_maxima(x, kernel, window, storage_order != 0)
    plane_starts = np.arange(within.shape[0])[:, None] * math.prod(x.shape[2:])
    return [y, tosa.reshape(tosa.add(within, plane_starts), y.shape)]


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
    kernel, window = _pool_window(x, **attributes)
    return convolution.average_pool(x, kernel, window, ceil_mode != 0, count_include_pad != 0)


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
