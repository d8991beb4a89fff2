"""Convolutions, pools and resizing, with channels first."""

from __future__ import annotations

from typing import Any

from samebits import layers, tosa
from samebits.formats.onnx.writer.file import OnnxBuilder
from samebits.formats.onnx.writer.layout import ChannelsFirst
from samebits.formats.onnx.writer.movement import pads
from samebits.formats.onnx.writer.products import unless_zero
from samebits.formats.onnx.writer.rules import write
from samebits.ir import Shape, Value
from samebits.ir.sizes import surely_le, surely_same, varies


def window_attributes(window: tosa.Window, sizes: Shape, kernel: Shape) -> dict[str, Any]:
    """Runtimes disagree on `auto_pad` with dilation, or with a stride that exceeds the kernel."""
    is_dilated, amounts = max(window.dilation) > 1, pads(window.padding)
    found = {"kernel_shape": kernel, "strides": window.stride}
    found |= {"dilations": window.dilation} if is_dilated else {}
    if varies(amounts) and not is_dilated and all(map(surely_le, window.stride, kernel)):
        if surely_same(amounts, pads(window.same(sizes, kernel).padding)):
            return found | {"auto_pad": "SAME_UPPER"}
    return found | {"pads": amounts}


@write.register
def _windowed(op: ChannelsFirst, file: OnnxBuilder, x: Value, *parameters: Value) -> str:
    match layer := op.layer:
        case layers.Convolution():
            weights, bias = parameters
            attributes = window_attributes(layer.window, x.shape[2:], weights.shape[2:])
            return file.add("Conv", x, weights, unless_zero(bias), group=layer.groups, **attributes)
        case layers.TransposeConvolution():
            return _transpose_convolution(layer, file, x, *parameters)
        case layers.Pooling():
            return _pool(layer, file, x)
    assert isinstance(layer, layers.ImageResize)
    if layer.mode == "nearest":
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        corners = "align_corners" if layer.align_corners else "asymmetric"
        coordinates = "half_pixel" if layer.half_pixel_centers else corners
        options = {"coordinate_transformation_mode": coordinates, "mode": "linear"}
    return file.add("Resize", x, "", "", file.integers(op.shape), **options)


def _pool(op: layers.Pooling, file: OnnxBuilder, x: Value) -> str:
    is_maximum = isinstance(op, layers.MaxPooling)
    if surely_same(op.kernel, x.shape[2:]) and surely_same([sum(pads(op.window.padding))], [0]):
        if varies(op.kernel) or not is_maximum:  # only MaxPool has an integer kernel
            return file.add("GlobalMaxPool" if is_maximum else "GlobalAveragePool", x)
    attributes = window_attributes(op.window, x.shape[2:], op.kernel)
    return file.add("MaxPool" if is_maximum else "AveragePool", x, **attributes)


def _transpose_convolution(
    op: layers.TransposeConvolution, file: OnnxBuilder, x: Value, weights: Value, bias: Value
) -> str:
    # A negative crop adds positions that hold only the bias, so zeros around the input make them.
    extra = [[-(min(cut, 0) // s) for cut in crop] for s, crop in zip(op.stride, op.crop)]
    crop = [(a + m * s, b + n * s) for s, (a, b), (m, n) in zip(op.stride, op.crop, extra)]
    return file.add(
        "ConvTranspose",
        tosa.pad(x, [(0, 0), (0, 0), *extra]),
        weights,
        unless_zero(bias),
        kernel_shape=weights.shape[2:],
        strides=op.stride,
        dilations=op.dilation,
        pads=pads(crop),
        group=op.groups,
    )
