"""Pools and resizing, and the padding that they share with convolutions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.activations import activated, is_rectified
from samebits.formats.tflite.writer.builtin import builtin, int32, writes
from samebits.formats.tflite.writer.movement import take
from samebits.formats.tflite.writer.primitives import PRIMITIVES
from samebits.formats.tflite.writer.reductions import is_long_sum
from samebits.formats.writing import decompositions
from samebits.ir import Shape, Value, constant
from samebits.ir.sizes import surely_same, varies
from samebits.layers.layer import data_of
from samebits.passes.legalize.pool_pieces import in_unpadded_pieces
from samebits.tosa import Window


def named_padding(window: Window, x: Value, kernel: Shape) -> str | None:
    """VALID or SAME, if that puts every window where `window` does."""
    sizes = x.shape[1:-1]

    def placement(candidate: Window) -> tuple[Shape, Shape]:
        starts = tuple(before for before, _ in candidate.padding)
        return starts, candidate.output_sizes(sizes, kernel)

    if varies(sizes):  # one option must serve every size
        same = [n for pair in window.same(sizes, kernel).padding for n in pair]
        is_same = surely_same(same, [n for pair in window.padding for n in pair])
        return "SAME" if is_same else None if window.is_padded else "VALID"
    fits = all(span <= size for span, size in zip(window.spans(kernel), sizes))
    if fits and placement(replace(window, padding=((0, 0),) * len(sizes))) == placement(window):
        return "VALID"
    return "SAME" if placement(window.same(sizes, kernel)) == placement(window) else None


def padded(window: Window, x: Value, kernel: Shape) -> tuple[str, Value]:
    """The padding option, and the input, with a PAD before it if neither option will do."""
    if name := named_padding(window, x, kernel):
        return name, x
    return "VALID", tosa.pad(x, ((0, 0), *window.padding, (0, 0)))


def _padded_rows(window: Window, x: Value, fill: float | None = None) -> Value:
    """XNNPACK does not merge a PAD into a pool, and pads whole rows faster than pixels."""
    if not x.dtype.is_float or varies(x.shape):
        return tosa.pad(x, ((0, 0), *window.padding, (0, 0)), fill)
    (batch, height, width, channels), (rows, columns) = x.shape, window.padding
    flat = tosa.reshape(x, (batch, height, width * channels))
    flat = tosa.pad(flat, ((0, 0), rows, [n * channels for n in columns]), fill)
    return tosa.reshape(flat, (batch, height + sum(rows), width + sum(columns), channels))


@writes(layers.Pooling)
def pool(op: layers.Pooling, y: Value, x: Value) -> Value | None:
    if x.rank != 4 or op.window.dilation != (1, 1) or not (op.output or x.dtype.is_float):
        return None
    if isinstance(op, layers.AveragePooling) and is_long_sum(x, (1, 2)) and op.is_global(x):
        if op.activation == layers.UNBOUNDED:
            return layers.Mean((1, 2))(x)
    if x.op and x.op.name == "PAD" and x.dtype.is_float and not (x.shared or varies(x.shape)):
        batch, *spatial, channels = data_of(x.operands[1]).tolist()
        if not any(batch + channels):
            x = _padded_rows(Window(padding=tuple(spatial)), x.operands[0])
    padding = named_padding(op.window, x, op.kernel)
    if isinstance(op, layers.MaxPooling):
        lowest = 0 if is_rectified(x) else np.finfo(np.float32).min
        fill = float(lowest) if x.dtype.is_float else x.dtype.min
        code, x = "MAX_POOL_2D", x if padding else _padded_rows(op.window, x, fill)
        padding = padding or "VALID"
    elif padding:
        code = "AVERAGE_POOL_2D"
    elif not op.window.pads_less_than(op.kernel):
        return None
    elif op.output:
        return in_unpadded_pieces(op, x)
    else:
        return _average_without_padding(op, x)
    (rows, columns), (height, width) = op.window.stride, op.kernel
    options = {"strideH": rows, "strideW": columns, "filterHeight": height, "filterWidth": width}
    return activated(
        lambda name: builtin(
            code, y.type, x, padding=padding, fusedActivationFunction=name, **options
        ),
        op.activation,
        y.type,
    )


def _average_without_padding(op: layers.Pooling, x: Value) -> Value:
    """Average over zero padding, then scale each result up to leave the zeros out of its count."""
    whole = layers.AveragePooling(op.kernel, Window(op.window.stride))
    means = whole(_padded_rows(op.window, x))
    factors = constant(np.prod(op.kernel) / op.window.counts(x.shape[1:3], op.kernel), x.dtype)
    return layers.Binary("mul", activation=op.activation)(means, factors)


@writes(tosa.Pool)
def tosa_pool(op: tosa.Pool, y: Value, x: Value) -> Value:
    return decompositions.pool(PRIMITIVES, op, x)


@writes(layers.ImageResize)
def resize_layer(op: layers.ImageResize, y: Value, x: Value) -> Value | None:
    if not (op.output or x.dtype.is_float):
        return None
    resized = builtin(
        "RESIZE_BILINEAR" if op.mode == "bilinear" else "RESIZE_NEAREST_NEIGHBOR",
        x.type.with_shape(y.shape),
        x,
        int32(op.size),
        alignCorners=op.align_corners,
        halfPixelCenters=op.half_pixel_centers,
    )
    return layers.requantize(resized, op.output)


@writes(tosa.Resize)
def resize(op: tosa.Resize, y: Value, x: Value) -> Value:
    return decompositions.resize(PRIMITIVES, op, x, take)
