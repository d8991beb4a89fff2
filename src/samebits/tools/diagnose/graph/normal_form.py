"""Rewrites that give two files' layers the same form, so that they can be paired.

They keep what a layer computes on real numbers, but not its bits, and so are used only when two
different files are compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import ClassVar

import numpy as np

from samebits import layers, tosa
from samebits.formats.ops import recurrent
from samebits.formats.ops.arithmetic import binary, clip, unary
from samebits.ir import Array, DType, Graph, Node, Op, Quantization, Value, constant, sources
from samebits.ir.rewrite import Rule, rewrite
from samebits.layers.layer import quantization_of
from samebits.layers.lstm import GATES, Lstm
from samebits.layers.quantize import dequantize
from samebits.numerics.profiles import Profile
from samebits.passes.merging import MERGE

LSTM_GATES = ("input", "output", "forget", "cell")
GRU_GATES = ("update", "reset", "candidate")
"""The order in which the cells of `formats.ops.recurrent` stack their weights."""

_VIEWS = tosa.Reshape | tosa.Transpose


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


def _behind(x: Value, kinds: type[Op] | UnionType = _VIEWS) -> tuple[Value, list[Node]]:
    """The value from which operators of these kinds compute `x`, and those nodes in order."""
    passed: list[Node] = []
    while x.node and isinstance(x.op, kinds):
        passed.insert(0, x.node)
        x = x.operands[0]
    return x, passed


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
    product, _ = _behind(scales)
    if product.op == layers.Binary("mul"):
        for computed, fixed in (product.operands, product.operands[::-1]):
            if fixed.data is not None and computed.type.size == 1:
                return _behind(computed)[0], fixed.data.ravel()
    return None


def _subtracted(total: Value) -> tuple[Value, list[Value]]:
    """The products that the reader subtracts from a sum, for zero points that TOSA cannot hold."""
    terms = []
    while total.op == tosa.sub and (term := _behind(total.operands[1])[0]).op == tosa.mul:
        terms.append(term)
        total = total.operands[0]
    return total, terms


def _real_input(stored: Value, scale: Value, zero_point: Value) -> Value:
    """The floats that `stored` was quantised from, if with these parameters. Else its own value."""
    shifted = stored.operands[0] if isinstance(stored.op, tosa.Cast) else stored
    if shifted.op == tosa.add and shifted.operands[0].op == tosa.rint:
        steps, own_zero = shifted.operands[0].operands[0], shifted.operands[1]
        if steps.op == tosa.divide and _behind(steps.operands[1])[0] is scale:
            if _behind(own_zero)[0].operands == (zero_point,):
                return steps.operands[0]
    floats = (tosa.cast(tosa.annotate(x, None), DType.FLOAT32) for x in (stored, zero_point))
    return binary("mul", binary("sub", *floats), scale)


def join_integer_product(node: Node) -> Value | None:
    """ONNX's ConvInteger or MatMulInteger, with the arithmetic around it, as one layer."""
    assert isinstance(node.op, layers.Binary)
    if node.op.function != "mul" or node.output.dtype is not DType.FLOAT32:
        return None
    total, scales = sorted(node.inputs, key=lambda x: -x.type.size)
    total, after = _behind(total, _VIEWS | tosa.Cast)
    total, corrections = _subtracted(total)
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
    stored, before = _behind(x, _VIEWS | tosa.Annotate | tosa.Rescale | tosa.Pad | tosa.Slice)
    zero_point = constant(conv.input_zp + 128 * (stored.dtype is DType.UINT8), stored.dtype)
    weight_zeros = np.asarray(conv.weight_zp)
    for computed, fixed in (term.operands for term in corrections):
        if fixed.data is None:
            return None
        if computed.type.size == 1:
            widened, _ = _behind(computed)
            signed = widened.operands[0] if isinstance(widened.op, tosa.Cast) else widened
            zero_point = _behind(signed, _VIEWS | tosa.Rescale)[0]
        else:
            weight_zeros = fixed.data.ravel()
    if scale is not None:
        real = _real_input(stored, scale, zero_point)
    elif (q := stored.quantization) and q.axis is None and zero_point.data is not None:
        used = Quantization.of(q.dtype, q.scale, zero_point.data)
        real, weight_scales = (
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
    real, offsets = _moved(real, before), layers.zero_bias(node.output, channels)
    is_pointwise = conv.window == tosa.Window() and integers.shape[1:3] == (1, 1) and groups == 1
    with sources(total.node, node):
        if is_pointwise and x.shape[:2] == (1, 1) and node.output.rank != x.rank:
            if node.output.shape[-1] == channels and all(n.op.name != "TRANSPOSE" for n in after):
                rows = tosa.reshape(_behind(real, tosa.Reshape)[0], (*node.output.shape[:-1], -1))
                matrix = constant(integers.reshape(channels, -1), quantization=rounded)
                return IntegerDense(activation=node.op.activation)(rows, matrix, offsets)
        layer = IntegerConvolution(conv.window, groups, activation=node.op.activation)
        return _moved(layer(real, constant(integers, quantization=rounded), offsets), after)


def annotate_table(node: Node) -> Value | None:
    """Rows that get their scale after they were picked: give it to the table instead."""
    picked, views = _behind(node.inputs[0])
    q = node.output.quantization
    if not isinstance(picked.op, tosa.Gather) or q is None or q.axis is not None:
        return None
    table, indices = picked.operands
    if table.data is None:
        return None
    with sources(picked.node):
        return _moved(picked.op(tosa.annotate(table, q), indices), views)


def split_packed_layer(node: Node) -> Value | None:
    """A fused attention operator projects to queries, keys and values at once: do each alone."""
    assert isinstance(node.op, tosa.Slice)
    (packed,), start, count = node.inputs, node.op.start[-1], node.op.size[-1]
    if not isinstance(packed.op, layers.FullyConnected) or packed.label or packed.quantization:
        return None
    x, weights, bias = packed.operands
    if node.op.size[:-1] != packed.shape[:-1] or weights.data is None or bias.data is None:
        return None
    if x.rank < 3:  # a recurrent cell's gates stay together
        return None
    rows, q = slice(start, start + count), weights.quantization
    if q and q.axis is not None:
        q = replace(q, scales=q.scales[rows], zero_points=q.zero_points[rows])
    with sources(packed.node):
        return packed.op(x, constant(weights.data[rows], quantization=q), constant(bias.data[rows]))


_JOIN: dict[type[Op], list[Rule]] = {
    layers.Binary: [join_integer_product],
    tosa.Annotate: [annotate_table],
}


def normal_form(graph: Graph) -> Graph:
    return rewrite(rewrite(rewrite(graph, _JOIN), MERGE), {tosa.Slice: [split_packed_layer]})


def spelled_out(node: Node) -> Graph | None:
    """A plain `Lstm` layer in floats, in the form that ONNX's LSTM is read in. None for others."""
    op = node.op
    if not isinstance(op, Lstm):
        return None
    named = dict(zip(op.names, node.inputs[3:]))
    plain = {f"{kind} {gate}" for kind in ("weights", "recurrent", "bias") for gate in GATES}
    if named.keys() != plain or any(x.data is None for x in named.values()):
        return None

    def stacked(kind: str) -> Value:
        parts = [named[f"{kind} {gate}"] for gate in LSTM_GATES]
        if not all(part.quantization for part in parts):
            return tosa.concat(parts, 0)
        scales = [np.broadcast_to(quantization_of(x).scales, x.shape[:1]) for x in parts]
        zeros = [np.broadcast_to(quantization_of(x).zero_points, x.shape[:1]) for x in parts]
        q = Quantization.of(parts[0].dtype, np.concatenate(scales), np.concatenate(zeros), 0)
        joined = tosa.concat([tosa.annotate(part, None) for part in parts], 0)
        return layers.Dequantize()(tosa.annotate(joined, q))

    def project(x: Value, weights: Value, bias: Value | None = None) -> Value:
        return layers.FullyConnected()(x, weights, bias or layers.zero_bias(x, weights.shape[0]))

    def activate(x: Value) -> Value:
        return clip(x, *op.activation) if op.activation else unary("tanh", x)

    def limited(cell: Value) -> Value:
        return clip(cell, -op.cell_clip, op.cell_clip) if op.cell_clip > 0 else cell

    x, *states = parameters = [
        Value(replace(x.type.plain, dtype=DType.FLOAT32)) for x in node.inputs[:3]
    ]
    functions = lambda x: unary("sigmoid", x), activate, lambda cell: activate(limited(cell))
    with sources(node):
        bias = stacked("bias")
        one_way = recurrent.Direction(
            0, stacked("recurrent"), bias, bias, functions, lambda x: x, project
        )
        _, step = recurrent.lstm_cell(None, False, one_way)

        def clipped_step(*values: Value) -> list[Value]:
            hidden, cell = step(*values)
            return [hidden, limited(cell)]

        projected = project(x, stacked("weights"), bias)
        return Graph.of(
            parameters, recurrent.run_sequence(clipped_step, projected, states, None, False)
        )
