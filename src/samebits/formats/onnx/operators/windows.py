"""ONNX's way to describe a sliding window, and its channels-first layout."""

from __future__ import annotations

from collections.abc import Callable

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import Shape, Value
from samebits.tosa import Window


def channels_last(x: Value) -> Value:
    """`[N, C, *spatial]` as `[N, *spatial, C]`. One spatial axis gets another in front of it."""
    require(x.rank >= 3, "the tensor must have a batch, a channel and a spatial axis")
    x = tosa.transpose(x, (0, *range(2, x.rank), 1))
    return tosa.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x


def with_channels_last(layer: Callable[[Value], Value], x: Value) -> Value:
    y = layer(channels_last(x))
    y = tosa.reshape(y, (y.shape[0], *y.shape[2:])) if x.rank == 3 else y
    return tosa.transpose(y, (0, y.rank - 1, *range(1, y.rank - 1)))


def at_least_2d(sizes: Shape) -> Shape:
    return (1, *sizes) if len(sizes) == 1 else sizes


def window_of(
    x: Value, kernel: Shape, auto_pad: str, strides: Shape, dilations: Shape, pads: Shape
) -> Window:
    """The window that these attributes describe, over the axes of `channels_last(x)`."""
    axes = x.rank - 2
    require(len(kernel) == axes > 0, "the kernel must have one size for each spatial axis")
    auto_pad = auto_pad or "NOTSET"
    require(len(pads) in (0, 2 * axes), "each spatial axis needs a pair of pads")
    padding = tuple(zip(pads[:axes], pads[axes:])) if pads and auto_pad == "NOTSET" else ()
    window = Window(
        at_least_2d(strides or (1,) * axes),
        at_least_2d(dilations or (1,) * axes),
        ((0, 0),) * (max(axes, 2) - len(padding)) + padding,
    )
    if auto_pad in ("NOTSET", "VALID"):
        return window
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"{auto_pad!r} is not a kind of auto_pad")
    return window.same(at_least_2d(x.shape[2:]), at_least_2d(kernel), auto_pad == "SAME_UPPER")


def convolution_window(
    x: Value,
    weights: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Window:
    require(kernel_shape in ((), weights.shape[2:]), "kernel_shape differs from the weights")
    support(x.rank <= 5, "more than three spatial axes")
    return window_of(x, weights.shape[2:], auto_pad, strides, dilations, pads)
