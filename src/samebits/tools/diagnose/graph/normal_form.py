"""Rewrites that give two files' layers the same form, so that they can be paired.

They keep what a layer computes mathematically, but not its bits, and so are used only when two
different files are compared.
"""

from __future__ import annotations

from dataclasses import replace

from samebits import layers, tosa
from samebits.ir import DType, Graph, Node, Op, Value, constant, sources
from samebits.ir.rewrite import Rule, rewrite
from samebits.passes.merging import MERGE
from samebits.tools.diagnose.graph.integer_products import dequantize_table, join_integer_product
from samebits.tools.diagnose.graph.packed_products import as_dense_layer, join_rounded_input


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


def dense_layer(node: Node) -> Value | None:
    """A matrix product with constant weights."""
    assert isinstance(node.op, layers.BatchMatMul)
    x, weights = node.inputs
    if weights.data is None or node.output.quantization or max(weights.shape[:-2], default=1) > 1:
        return None
    if weights.quantization and weights.quantization.axis is not None and 1 in weights.shape[-2:]:
        return None
    matrix = tosa.transpose(tosa.reshape(weights, weights.shape[-2:]), (1, 0))
    layer = layers.FullyConnected(node.op.asymmetric, activation=node.op.activation)
    return layer(x, matrix, layers.zero_bias(x, weights.shape[-1]))


def square(node: Node) -> Value | None:
    a, b = node.inputs
    return layers.Unary("square")(a) if node.op == _MUL and a is b and a.dtype.is_float else None


def reciprocal(node: Node) -> Value | None:
    """Else it would pass for a scaling, which belongs to the layer before it."""
    one, x = node.inputs
    if node.op != _DIV or one.data is None or not x.dtype.is_float or x.shape != node.output.shape:
        return None
    return layers.Unary("reciprocal")(x) if (one.data == 1).all() else None


def _linear_behind(x: Value) -> Value | None:
    """The layer with weights whose result `x` is in another float type, if nothing else uses it."""
    while isinstance(x.op, tosa.Cast) and x.dtype.is_float and not x.shared:
        (x,) = x.operands
    return x if isinstance(x.op, layers.Linear) and not x.shared else None


def bias_before_residual(node: Node) -> Value | None:
    """A fused normalisation adds a layer's bias after the residual. Add it to the layer first."""
    total, bias = node.inputs
    if not (node.op == total.op == _ADD) or bias.data is None or total.shared or total.label:
        return None
    for layer, residual in (total.operands, total.operands[::-1]):
        if _linear_behind(layer) and residual.data is None and layer.shape == node.output.shape:
            return _ADD(_ADD(layer, bias), residual)
    return None


def widen_layer(node: Node) -> Value | None:
    """A 16-bit float layer in float32, where a bias or a normalisation can be folded into it."""
    if not (dtype := node.output.dtype).is_half or any(x.data is None for x in node.inputs[1:]):
        return None
    if any(x.dtype is not dtype for x in node.inputs):
        return None
    return tosa.cast(node.op(*(tosa.cast(x, DType.FLOAT32) for x in node.inputs)), dtype)


def widen_channel_constant(node: Node) -> Value | None:
    assert isinstance(node.op, layers.Binary)
    x, fixed = node.inputs if node.inputs[1].data is not None else node.inputs[::-1]
    if node.op.function not in ("add", "mul") or fixed.data is None or not x.dtype.is_float:
        return None
    if (layer := _linear_behind(x)) is None or layer is x or layer.dtype is not DType.FLOAT32:
        return None
    return tosa.cast(node.op(layer, tosa.cast(fixed, DType.FLOAT32)), node.output.dtype)


_ADD, _MUL, _DIV = map(layers.Binary, ("add", "mul", "div"))
_RECOGNISE: dict[type[Op], list[Rule]] = {
    layers.Binary: [join_integer_product, square, reciprocal, widen_channel_constant],
    layers.BatchMatMul: [dense_layer],
    layers.PackedFullyConnected: [as_dense_layer],
    layers.FullyConnected: [join_rounded_input],
    layers.Linear: [widen_layer],
    layers.Dequantize: [dequantize_table],
}
# These come after merging, which would fold the bias into a layer whose result is observed.
_REARRANGE: dict[type[Op], list[Rule]] = {
    tosa.Slice: [split_packed_layer],
    layers.Binary: [bias_before_residual],
}


def normal_form(graph: Graph) -> Graph:
    return rewrite(rewrite(rewrite(graph, _RECOGNISE), MERGE), _REARRANGE)
