"""Recognising the layers that a dynamically quantised ONNX model spells out in integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits import layers, tosa
from samebits.formats.ops.arithmetic import binary
from samebits.ir import Array, DType, Node, Quantization, Value, constant, sources
from samebits.layers.quantize import dequantize
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph.views import VIEWS, behind, nodes_behind

# What the ONNX reader puts between the stored integers and their product.
_PREPARING = VIEWS | tosa.Annotate | tosa.Rescale | tosa.Pad | tosa.Slice


@dataclass(frozen=True)
class IntegerProduct(layers.Linear):
    """A layer that the file spells out: quantise the input, multiply integers, scale the sum."""

    def lower(self, profile: Profile, x: Value, weights: Value, bias: Value) -> Value:
        lowered = super().lower(profile, x, dequantize(weights), bias)
        assert isinstance(lowered, Value)
        return lowered


@dataclass(frozen=True)
class IntegerDense(IntegerProduct, layers.FullyConnected):
    NAME: ClassVar = "FullyConnected"


@dataclass(frozen=True)
class IntegerConvolution(IntegerProduct, layers.Convolution):
    NAME: ClassVar = "Convolution"


def _moved(x: Value, nodes: Sequence[Node]) -> Value:
    """Repeats on floats what `nodes` did to the layout of integers."""
    for op in (node.op for node in nodes):
        if isinstance(op, tosa.Pad):
            x = tosa.pad(x, op.padding)
        elif isinstance(op, tosa.Movement):
            x = op(x)
    return x


def _factors(scales: Value) -> tuple[Value | None, Array] | None:
    """`scales` as a number that the run computes, if any, times constants."""
    if scales.data is not None:
        return None, scales.data.ravel()
    product = behind(scales)
    if product.op == layers.Binary("mul"):
        for computed, fixed in (product.operands, product.operands[::-1]):
            if fixed.data is not None and computed.type.size == 1:
                return behind(computed), fixed.data.ravel()
    return None


def _subtracted(total: Value) -> tuple[Value, list[Value]]:
    """The products that the reader subtracts from a sum, for zero points that TOSA cannot hold."""
    terms = []
    while total.op == tosa.sub and (term := behind(total.operands[1])).op == tosa.mul:
        terms.append(term)
        total = total.operands[0]
    return total, terms


def _float_input(stored: Value, scale: Value, zero_point: Value) -> Value:
    """The floats that `stored` was quantised from, if with these parameters. Else its own value."""
    shifted = stored.operands[0] if isinstance(stored.op, tosa.Cast) else stored
    if shifted.op == tosa.add and shifted.operands[0].op == tosa.rint:
        steps, own_zero = shifted.operands[0].operands[0], shifted.operands[1]
        if steps.op == tosa.divide and behind(steps.operands[1]) is scale:
            if behind(own_zero).operands == (zero_point,):
                return steps.operands[0]
    floats = (tosa.cast(tosa.annotate(x, None), DType.FLOAT32) for x in (stored, zero_point))
    return binary("mul", binary("sub", *floats), scale)


def join_integer_product(node: Node) -> Value | None:
    """ONNX's ConvInteger or MatMulInteger, with the arithmetic around it, as one layer."""
    assert isinstance(node.op, layers.Binary)
    if node.op.function != "mul" or node.output.dtype is not DType.FLOAT32:
        return None
    total, scales = sorted(node.inputs, key=lambda x: -x.type.size)
    after = nodes_behind(total, VIEWS | tosa.Cast)
    total, corrections = _subtracted(behind(total, VIEWS | tosa.Cast))
    conv = total.op
    if not isinstance(conv, tosa.Conv | tosa.DepthwiseConv) or total.dtype is not DType.INT32:
        return None
    x, filters, bias = total.operands
    factors, channels = _factors(scales), total.shape[-1]
    if factors is None or filters.data is None or bias.data is None or bias.data.any():
        return None
    scale, weight_scales = factors
    if weight_scales.size not in (1, channels) or not np.all(weight_scales > 0):
        return None
    stored, before = behind(x, _PREPARING), nodes_behind(x, _PREPARING)
    zero_point = constant(conv.input_zp + 128 * (stored.dtype is DType.UINT8), stored.dtype)
    weight_zeros = np.asarray(conv.weight_zp)
    for computed, fixed in (term.operands for term in corrections):
        if fixed.data is None:
            return None
        if computed.type.size == 1:
            widened = behind(computed)
            signed = widened.operands[0] if isinstance(widened.op, tosa.Cast) else widened
            zero_point = behind(signed, VIEWS | tosa.Rescale)
        else:
            weight_zeros = fixed.data.ravel()
    if scale is not None:
        floats = _float_input(stored, scale, zero_point)
    elif (q := stored.quantization) and q.axis is None and zero_point.data is not None:
        used = Quantization.of(q.dtype, q.scale, zero_point.data)
        floats, weight_scales = (
            layers.Dequantize()(tosa.annotate(stored, used)),
            weight_scales / q.scale,
        )
    else:
        return None

    integers, groups = filters.data, getattr(conv, "groups", x.shape[-1])
    if isinstance(conv, tosa.DepthwiseConv):
        integers = np.moveaxis(integers.reshape(*integers.shape[:2], channels, 1), 2, 0)
    weight_scales, weight_zeros = np.broadcast_arrays(weight_scales, weight_zeros)
    rounded = Quantization.of(filters.dtype, weight_scales, weight_zeros, 0)
    floats, offsets = _moved(floats, before), layers.zero_bias(node.output, channels)
    is_pointwise = conv.window == tosa.Window() and integers.shape[1:3] == (1, 1) and groups == 1
    with sources(behind(scales).node, total.node, node):
        if is_pointwise and x.shape[:2] == (1, 1) and node.output.rank != x.rank:
            if node.output.shape[-1] == channels and all(n.op.name != "TRANSPOSE" for n in after):
                rows = tosa.reshape(behind(floats, tosa.Reshape), (*node.output.shape[:-1], -1))
                matrix = constant(integers.reshape(channels, -1), quantization=rounded)
                return IntegerDense(activation=node.op.activation)(rows, matrix, offsets)
        layer = IntegerConvolution(conv.window, groups, activation=node.op.activation)
        return _moved(layer(floats, constant(integers, quantization=rounded), offsets), after)


def dequantize_table(node: Node) -> Value | None:
    """Rows that are dequantised after they were picked: dequantise the table instead."""
    (stored,) = node.inputs
    picked = behind(stored, VIEWS | tosa.Annotate)
    q = stored.quantization
    if not isinstance(picked.op, tosa.Gather) or q is None or q.axis is not None:
        return None
    table, indices = picked.operands
    if table.data is None:
        return None
    views = nodes_behind(stored, VIEWS | tosa.Annotate)
    with sources(picked.node, node):
        return _moved(picked.op(node.op(tosa.annotate(table, q)), indices), views)
