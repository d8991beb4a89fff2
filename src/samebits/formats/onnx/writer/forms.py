"""Rewrites into the layers and operators that ONNX has, before their layout is chosen."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, update_wrapper

import numpy as np

from samebits import layers, tosa
from samebits.formats.onnx.writer.layout import channels_first, has_channels_first_form, is_windowed
from samebits.formats.onnx.writer.primitives import PRIMITIVES
from samebits.formats.onnx.writer.products import has_packed_kernel, integer_product, is_plain_lstm
from samebits.formats.onnx.writer.qdq import needs_clamp
from samebits.formats.onnx.writer.windows import window_attributes
from samebits.formats.writing import decompositions
from samebits.ir import DType, Graph, Node, Op, Quantization, Value, constant
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import Rule, rewrite
from samebits.ir.sizes import surely_equal
from samebits.layers.arranging import take
from samebits.layers.binary import QuantizedComparison
from samebits.layers.blocks import field_of
from samebits.layers.linear import Product
from samebits.layers.lstm import Lstm
from samebits.layers.svdf import Svdf
from samebits.numerics.profiles import ONNX, Profile
from samebits.passes.approximations import approximated

_LARGE = 1024  # elements


def in_onnx_forms(graph: Graph, profile: Profile) -> Graph:
    """`profile` says what the graph's quantised layers mean."""

    def under_profile(rule: Callable[[Profile, Node], Value | Sequence[Value] | None]) -> Rule:
        return update_wrapper(partial(rule, profile), rule)

    rules: dict[type[Op], Sequence[Rule]] = {
        layers.Dequantize: [_in_four_bits],
        layers.FullyConnected: [_quantized_matrix, _packed_product],
        layers.Linear: [_scaled_bias],
        layers.Pooling: [under_profile(_with_one_scale)],
        layers.Activated: [_separate_activation],
        layers.Layer: [under_profile(_lowered)],
        tosa.PackedMatMul: [_unpacked],
        tosa.Conv: [_matrix_product, _integer_convolution, _as_layer],
        tosa.DepthwiseConv: [_with_groups],
        tosa.TransposeConv: [_as_layer],
        tosa.Pool: [_pool],
        tosa.Resize: [_resize],
    }
    return rewrite(without_hybrid_layers(graph), rules)


def _is_hybrid(node: Node) -> bool:
    if isinstance(node.op, layers.BlockwiseFullyConnected):
        return True
    is_float = isinstance(node.op, Product | Lstm | Svdf) and node.op.output is None
    return is_float and any(x.quantization for x in node.inputs)


def has_hybrid_layers(graph: Graph) -> bool:
    return any(map(_is_hybrid, all_nodes(graph)))


def without_hybrid_layers(graph: Graph) -> Graph:
    """Their weights stay quantised. To round their input too is a shortcut of TFLite's kernels."""

    def with_real_weights(node: Node) -> Sequence[Value] | None:
        if not _is_hybrid(node):
            return None
        approximated(None, "hybrid layers multiply their input as it is, and not rounded to int8")
        op = node.op
        if isinstance(op, layers.BlockwiseFullyConnected):
            op = layers.FullyConnected(activation=op.activation)
        return op.apply(*(layers.Dequantize()(x) if x.quantization else x for x in node.inputs))

    return (
        rewrite(graph, {layers.Layer: [with_real_weights]}) if has_hybrid_layers(graph) else graph
    )


def _in_four_bits(node: Node) -> Value | Sequence[Value] | None:
    """Readers give each 4-bit weight a byte."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, layers.Dequantize)
    if x.literal is None or not layers.BlockQuantized.suits(x, op.dtype) or x.type.size < _LARGE:
        return None
    return op.lower(ONNX, x) if field_of(x.literal)[0] <= 4 else None


def _quantized_matrix(node: Node) -> Value | None:
    """Gemm takes a matrix. A reshape between it and its conversions would stop their fusion."""
    x, *parameters = node.inputs
    if x.rank == 2 or not x.quantization:
        return None
    rows = tosa.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return tosa.reshape(node.op(rows, *parameters), node.output.shape)


def _packed_product(node: Node) -> Value | None:
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, layers.FullyConnected)
    rows = weights.packed() if isinstance(weights, layers.BlockQuantized) else None
    if rows is None or not has_packed_kernel(rows.product, x, *rows[1:]):
        return None
    y = rows.product(x, *rows[1:], bias)
    return tosa.Clamp(*op.activation)(y) if needs_clamp(op) else y


def _unpacked(node: Node) -> Value | None:
    assert isinstance(node.op, tosa.PackedMatMul)
    return None if has_packed_kernel(node.op, *node.inputs) else node.op.expanded(*node.inputs)


def _scaled_bias(node: Node) -> Value | None:
    """An integer bias counts steps of the accumulator, whatever scale it declares."""
    x, weights, bias = node.inputs
    if not (x.quantization and weights.quantization and bias.dtype.is_integer):
        return None
    stored = tosa.annotate(bias, None)
    if stored.literal is not None and np.array_equal(stored.literal.astype("i4"), stored.literal):
        stored = constant(stored.literal, DType.INT32)  # which DequantizeLinear takes
    steps = np.float32(x.quantization.scale) * np.array(weights.quantization.scales, np.float32)
    tiny = np.finfo(np.float32).smallest_subnormal
    wanted = Quantization.of(stored.dtype, np.maximum(steps, tiny), axis=0)
    if bias.quantization == wanted:
        return None
    return node.op(x, weights, tosa.annotate(stored, wanted))


def _clipped(op: layers.Activated, y: Value) -> Value:
    return layers.Clip(activation=op.activation, output=op.output)(y) if needs_clamp(op) else y


def _with_one_scale(profile: Profile, node: Node) -> Value | None:
    """For the pools that work on stored values, and never read the scales."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, layers.Pooling)
    reads_scales = isinstance(op, layers.AveragePooling) and profile.average_pool != "tflite"
    if reads_scales or x.quantization == op.output:
        return None
    pooled = replace(op, output=x.quantization, activation=layers.UNBOUNDED)(x)
    return _clipped(op, tosa.annotate(pooled, op.output))


def _separate_activation(node: Node) -> Value | None:
    """Runtimes fuse a layer only if it is quantised at once. A clamp commutes with that."""
    op = node.op
    assert isinstance(op, layers.Activated)
    if not op.output or op.output.dtype.bits != 8 or isinstance(op, layers.Clip | Svdf):
        return None
    if op.output.axis is not None or not needs_clamp(op):
        return None
    return _clipped(op, replace(op, activation=layers.UNBOUNDED)(*node.inputs))


def _lowered(profile: Profile, node: Node) -> Value | Sequence[Value] | None:
    """Layers that ONNX has no operator for, and whose parts may have a layout.

    In floats, a quantised recurrence would drift from the source, so it stays in exact integers.
    """
    op, x = node.op, node.inputs[0]
    if isinstance(op, layers.ImageResize) and op.output and not has_channels_first_form(op, x):
        picked = replace(op, output=None)(tosa.annotate(x, None))
        return layers.requantize(tosa.annotate(picked, x.quantization), op.output)
    if is_windowed(op):
        has_form = has_channels_first_form(op, x)
    elif isinstance(op, Lstm):
        has_form = is_plain_lstm(op, x)
    elif isinstance(op, Product):
        has_form = x.dtype.is_float or x.quantization is not None
    else:
        has_form = not isinstance(op, Svdf | QuantizedComparison | layers.PackedFullyConnected)
    return None if has_form else decompositions.lowered(node, profile)


def _matrix_product(node: Node) -> Value | None:
    """TOSA spells a fully connected layer as a convolution of a single row or column."""
    op, (x, weights, bias), y = node.op, node.inputs, node.output
    assert isinstance(op, tosa.Conv)
    if op.window != tosa.Window() or op.groups > 1 or weights.shape[1:3] != (1, 1):
        return None
    if sum(surely_equal(size, 1) for size in x.shape[:3]) < 2 or not x.shape[3]:
        return None
    matrix, rows = tosa.reshape(weights, weights.shape[::3]), (math.prod(x.shape[:3]), x.shape[3])
    if x.dtype.is_float:
        biases = tosa.broadcast_to(bias, y.shape[3:])
        return tosa.reshape(layers.FullyConnected()(tosa.reshape(x, rows), matrix, biases), y.shape)
    columns = tosa.reshape(tosa.transpose(matrix, (1, 0)), (1, *matrix.shape[::-1]))
    total = tosa.MatMul(op.input_zp, op.weight_zp)(tosa.reshape(x, (1, *rows)), columns)
    return _with_bias(tosa.reshape(total, y.shape), bias)


def _with_bias(total: Value, bias: Value) -> Value:
    return total if bias.literal is not None and not bias.literal.any() else tosa.add(total, bias)


def _integer_convolution(node: Node) -> Value | None:
    op, (x, weights, bias), y = node.op, node.inputs, node.output
    assert isinstance(op, tosa.Conv)
    if not x.dtype.size == weights.dtype.size == 1:
        return None
    perm = channels_first(x.rank)
    total = integer_product(
        "ConvInteger",
        y.type.with_shape(y.shape[axis] for axis in perm),
        (tosa.transpose(x, perm), op.input_zp),
        (tosa.transpose(weights, perm), op.weight_zp),
        group=op.groups,
        **window_attributes(op.window, x.shape[1:-1], weights.shape[1:-1]),
    )
    return _with_bias(tosa.transpose(total, tosa.inverse(perm)), bias)


def _with_groups(node: Node) -> Value:
    x, weights, bias = node.inputs
    assert isinstance(node.op, tosa.DepthwiseConv)
    op, filters = decompositions.with_groups(node.op, weights)
    return op(x, filters, bias)


def _as_layer(node: Node) -> Value | None:
    assert isinstance(node.op, tosa.Conv | tosa.TransposeConv)
    return decompositions.convolution(PRIMITIVES, node.op, node.output, *node.inputs)


def _pool(node: Node) -> Value:
    assert isinstance(node.op, tosa.Pool)
    return decompositions.pool(PRIMITIVES, node.op, *node.inputs)


def _resize(node: Node) -> Value:
    assert isinstance(node.op, tosa.Resize)
    return decompositions.resize(PRIMITIVES, node.op, node.inputs[0], take)
