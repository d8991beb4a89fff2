"""Convolutions and matrix products."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.formats.ops.arrays import evenly_spaced
from samebits.formats.tflite.writer.activations import activated
from samebits.formats.tflite.writer.blocks import Blockwise
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK, builtin, int32, writes
from samebits.formats.tflite.writer.primitives import PRIMITIVES
from samebits.formats.tflite.writer.ranks import along
from samebits.formats.tflite.writer.windows import padded
from samebits.formats.writing import decompositions
from samebits.ir import Quantization, Value, constant


def _scaled_bias(bias: Value, x: Value, weights: Value) -> Value:
    """Kernels insist that an integer bias declares the accumulator's scale."""
    if bias.quantization or not (x.quantization and weights.quantization and bias.dtype.is_integer):
        return bias
    steps = np.float32(x.quantization.scale) * np.array(weights.quantization.scales, np.float32)
    tiny = np.finfo(np.float32).smallest_subnormal
    return tosa.annotate(bias, Quantization.of(bias.dtype, np.maximum(steps, tiny), axis=0))


def _linear(code: str, op: layers.Linear, y: Value, *operands: Value, **options: Any) -> Value:
    return activated(
        lambda name: builtin(code, y.type, *operands, fusedActivationFunction=name, **options),
        op.activation,
        y.type,
    )


def _frame_by_frame(op: layers.Convolution, x: Value, weights: Value, bias: Value) -> Value:
    """No delegate has CONV_3D. The frames that a window covers become the channels of one image."""
    window, (outputs, taps, *kernel, _) = op.window, weights.shape
    count, *sizes = window.output_sizes(x.shape[1:-1], weights.shape[1:-1])
    x = tosa.pad(x, [(0, 0), window.padding[0], *[(0, 0)] * 3])
    starts = range(0, taps * window.dilation[0], window.dilation[0])
    frames = tosa.concat([evenly_spaced(x, 1, at, count, window.stride[0]) for at in starts], 4)
    flat = tosa.Window(window.stride[1:], window.dilation[1:], window.padding[1:])
    y = replace(op, window=flat)(
        tosa.reshape(frames, (x.shape[0] * count, *frames.shape[2:])),
        tosa.reshape(tosa.transpose(weights, (0, 2, 3, 1, 4)), (outputs, *kernel, -1)),
        bias,
    )
    return tosa.reshape(y, (x.shape[0], count, *sizes, outputs))


@writes(layers.Convolution)
def convolution(
    op: layers.Convolution, y: Value, x: Value, weights: Value, bias: Value
) -> Value | None:
    if not (x.dtype.is_float or op.output) or x.rank > 5 or (x.rank == 5 and weights.quantization):
        return None
    if x.rank == 5:
        decomposed = decompositions.group_by_group if op.groups > 1 else _frame_by_frame
        return decomposed(op, x, weights, bias)
    bias = _scaled_bias(bias, x, weights)
    padding, x = padded(op.window, x, weights.shape[1:-1])
    options: dict[str, Any] = {"padding": padding}
    for axis, stride, dilation in zip("WH", op.window.stride[::-1], op.window.dilation[::-1]):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
    if 1 < op.groups == x.shape[3]:
        code, weights = "DEPTHWISE_CONV_2D", tosa.transpose(weights, (3, 1, 2, 0))
        options["depthMultiplier"] = y.shape[3] // op.groups
    else:
        code = "CONV_2D"
    return _linear(code, op, y, x, weights, bias, **options)


@writes(layers.TransposeConvolution)
def transpose_convolution(
    op: layers.TransposeConvolution, y: Value, x: Value, weights: Value, bias: Value
) -> Value | None:
    if x.rank != 4 or not (x.dtype.is_float or op.output):
        return None
    if op.groups > 1 or op.dilation != (1, 1):  # lowering has a quicker form, for floats only
        return _as_convolution(op, y, x, weights, bias) if op.output else None
    axes = list(zip(x.shape[1:3], weights.shape[1:3], op.stride, op.crop))
    # SAME gives `size * stride` positions, and cuts the smaller half of the excess from the start.
    same = all(crop == (max(k - s, 0) // 2, k - s - max(k - s, 0) // 2) for _, k, s, crop in axes)
    if not same and any(min(crop) < 0 for *_, crop in axes):
        # Zeros around the input make the positions that no input reaches.
        extra = [[-(min(cut, 0) // s) for cut in crop] for *_, s, crop in axes]
        crops = tuple((a + m * s, b + n * s) for (*_, s, (a, b)), (m, n) in zip(axes, extra))
        return replace(op, crop=crops)(tosa.pad(x, [(0, 0), *extra, (0, 0)]), weights, bias)
    if not same and np.any(op.crop):
        whole = replace(op, crop=((0, 0), (0, 0)))(x, weights, bias)
        return tosa.Slice((0, op.crop[0][0], op.crop[1][0], 0), y.shape)(whole)
    operands = int32(y.shape), weights, x, _scaled_bias(bias, x, weights)
    options = {"strideH": op.stride[0], "strideW": op.stride[1]}
    return _linear(
        "TRANSPOSE_CONV", op, y, *operands, padding="SAME" if same else "VALID", **options
    )


def _as_convolution(
    op: layers.TransposeConvolution, y: Value, x: Value, weights: Value, bias: Value
) -> Value:
    """Insert zeros between the input's positions, and convolve with the reversed kernel."""
    padding, starts, stored = [], [], tosa.annotate(weights, None)
    for axis, stride, dilation, (before, after) in zip((1, 2), op.stride, op.dilation, op.crop):
        x, stored = along(x, axis, partial(_spread, stride)), tosa.Reverse(axis)(stored)
        reach = (weights.shape[axis] - 1) * dilation
        padding.append((max(reach - before, 0), max(reach - after - stride + 1, 0)))
        starts.append(max(before - reach, 0))
    window = tosa.Window((1, 1), op.dilation, tuple(padding))
    layer = layers.Convolution(window, op.groups, activation=op.activation, output=op.output)
    whole = layer(x, tosa.annotate(stored, weights.quantization), bias)
    return whole if whole.shape == y.shape else tosa.Slice((0, *starts, 0), y.shape)(whole)


def _spread(stride: int, rows: Value) -> Value:
    before, size, after = rows.shape
    if stride > 1:
        rows = tosa.pad(rows, [(0, 0), (0, 0), (0, (stride - 1) * after)])
    return tosa.reshape(rows, (before, size * stride, after))


@writes(layers.FullyConnected)
def fully_connected(
    op: layers.FullyConnected, y: Value, x: Value, weights: Value, bias: Value
) -> Value | None:
    if not (x.dtype.is_float or op.output) or not x.type.size:
        return None
    if not 2 <= x.rank <= PORTABLE_RANK:
        return tosa.reshape(op(tosa.reshape(x, (-1, x.shape[-1])), weights, bias), y.shape)
    if isinstance(op, layers.BlockwiseFullyConnected):
        if not isinstance(weights, layers.BlockQuantized):  # a factor was folded into them
            return None
        weights = Blockwise(weights, for_xnnpack=op.asymmetric)
    operands = x, weights, _scaled_bias(bias, x, weights)
    options = {"asymmetricQuantizeInputs": op.asymmetric, "keepNumDims": x.rank > 2}
    return _linear("FULLY_CONNECTED", op, y, *operands, **options)


@writes(layers.BatchMatMul)
def batch_matmul(op: layers.BatchMatMul, y: Value, a: Value, b: Value) -> Value | None:
    if not (a.dtype.is_float or op.output) or not a.type.size:
        return None
    if y.rank > PORTABLE_RANK:
        stacks = (tosa.broadcast_to(x, y.shape[:-2] + x.shape[-2:]) for x in (a, b))
        return tosa.reshape(op(*(tosa.reshape(x, (-1, *x.shape[-2:])) for x in stacks)), y.shape)
    product = builtin("BATCH_MATMUL", y.type, a, b, asymmetricQuantizeInputs=op.asymmetric)
    if op.activation == layers.UNBOUNDED:
        return product
    return layers.Clip(activation=op.activation, output=op.output)(product)


@writes(tosa.MatMul)
def matmul(op: tosa.MatMul, y: Value, a: Value, b: Value) -> Value | None:
    if not a.type.size:
        return constant(np.zeros(y.shape), y.dtype)
    if a.dtype.is_float:
        return layers.BatchMatMul()(a, b)
    if a.dtype.bits <= 16:
        operands = (a, op.a_zp), (b, op.b_zp)
        return decompositions.integer_product(
            PRIMITIVES, layers.BatchMatMul(), y, a.shape[2], *operands
        )
    terms = tosa.mul(tosa.reshape(a, (*a.shape, 1)), tosa.reshape(b, (b.shape[0], 1, *b.shape[1:])))
    return tosa.reshape(tosa.Reduce("SUM", 2)(terms), y.shape)


@writes(tosa.PackedMatMul)
def packed_matmul(op: tosa.PackedMatMul, y: Value, x: Value, *parameters: Value) -> Value:
    """TFLite's own hybrid layer has one scale for a whole row of the input, which is coarser."""
    if (weights := layers.BlockQuantized.of_product(op, x, *parameters)) is None:
        return op.expanded(x, *parameters)
    x = op.rounded_input(x, parameters[0]) if op.integer else x
    return layers.FullyConnected()(x, weights, parameters[3])


@writes(tosa.Conv, tosa.DepthwiseConv, tosa.TransposeConv)
def conv(op: decompositions.Convolution, y: Value, *operands: Value) -> Value | None:
    return decompositions.convolution(PRIMITIVES, op, y, *operands) if y.rank <= 5 else None
