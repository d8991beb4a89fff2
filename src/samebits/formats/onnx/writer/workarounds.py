"""Forms that keep ONNX Runtime's optimiser from leaving layers slow, changing them, or crashing."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.formats.onnx.writer.layout import ChannelsFirst
from samebits.formats.onnx.writer.rules import OnnxElementwise
from samebits.ir import DType, Graph, Node, Op, Value
from samebits.ir.graph import readers_of
from samebits.ir.rewrite import Rule, rewrite
from samebits.layers.linear import Product
from samebits.passes import share_views
from samebits.passes.legalize.signedness import with_uint8_activations
from samebits.passes.qdq import sink_dequantize


def with_fusable_activations(graph: Graph) -> Graph:
    """On x86, ONNX Runtime fuses only uint8 layers.

    It makes an int8 tensor uint8 by itself, unless several nodes read it. Then the file must.
    """
    products = [node.inputs for node in graph.nodes if isinstance(node.op, Product)]
    types = {(x.dtype, w.dtype) for x, w, *_ in products if x.quantization and w.is_constant}
    is_shared = any(
        x.quantization and x.dtype is DType.INT8 and not x.is_constant and len(readers) > 1
        for x, readers in readers_of(graph).items()
    )
    is_int8 = types == {(DType.INT8, DType.INT8)}
    return with_uint8_activations(graph) if is_int8 and is_shared else graph


def with_safe_conversions(graph: Graph) -> Graph:
    """Transposes go before a DequantizeLinear, where those of weights fold.

    ONNX Runtime aborts on one that comes after it, if only a subgraph reads that.
    """
    rules: dict[type[Op], list[Rule]] = {
        tosa.Transpose: [sink_dequantize],
        layers.Quantize: [_keep_weights_in_floats],
    }
    return share_views(rewrite(graph, rules))


def _keep_weights_in_floats(node: Node) -> Value | None:
    """ONNX Runtime quantises the weights of a float layer that lies directly between conversions.

    A Sum of one operand keeps them apart.
    """
    layer = _before_moves(node.inputs[0])
    op = layer.op.layer if isinstance(layer.op, ChannelsFirst) else layer.op
    if not isinstance(op, layers.Linear) or not layer.operands[1].is_constant:
        return None
    if not isinstance(_before_moves(layer.operands[0]).op, layers.Dequantize):
        return None
    return node.op(OnnxElementwise("Sum", node.inputs[0].type, {})(*node.inputs))


def _before_moves(x: Value) -> Value:
    while isinstance(x.op, tosa.Movement):
        x = x.operands[0]
    return x
