"""ONNX's way to describe a sliding window."""

from __future__ import annotations

from samebits.errors import require, support
from samebits.formats.ops.convolution import sliding_window, with_same_padding
from samebits.ir import Shape, Value
from samebits.tosa import Window


def explicit_window(
    axes: int, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape
) -> Window:
    """`pads` has the start of each spatial axis, and then their ends. Each list may be empty."""
    require(len(kernel) == axes > 0, "the kernel must have one size for each spatial axis")
    require(len(pads) in (0, 2 * axes), "each spatial axis needs a pair of pads")
    ones = (1,) * axes
    return sliding_window(strides or ones, dilations or ones, list(zip(pads[:axes], pads[axes:])))


def window_of(
    x: Value, kernel: Shape, auto_pad: str, strides: Shape, dilations: Shape, pads: Shape
) -> Window:
    if auto_pad in ("", "NOTSET"):
        return explicit_window(x.rank - 2, kernel, strides, dilations, pads)
    window = explicit_window(x.rank - 2, kernel, strides, dilations, ())
    if auto_pad == "VALID":
        return window
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"{auto_pad!r} is not a kind of auto_pad")
    return with_same_padding(window, x, kernel, auto_pad == "SAME_UPPER")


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
