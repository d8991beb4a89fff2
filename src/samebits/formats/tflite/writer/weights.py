"""Large float weights stay as small as the source stores them, and are expanded on loading."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import Builtin, builtin
from samebits.ir import DType, Graph, Node, Op, TensorType, Value, constant
from samebits.ir.rewrite import Rule, rewrite

_LARGE = 1024  # elements. Fewer save less than the extra operator costs
_PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def _expanded(stored: Value) -> Value:
    return builtin("DEQUANTIZE", TensorType(DType.FLOAT32, stored.shape), stored)


def keep_quantized(node: Node) -> Value | None:
    """Write DEQUANTIZE of a large constant, instead of folding it to floats."""
    (x,) = node.inputs
    narrow = x.dtype in (DType.INT8, DType.UINT8)
    return _expanded(x) if x.data is not None and narrow and x.type.size >= _LARGE else None


def transpose_stored(node: Node) -> Value | None:
    (x,) = node.inputs
    if isinstance(x.op, Builtin) and x.op.code == "DEQUANTIZE" and x.operands[0].data is not None:
        return _expanded(node.op(*x.operands))
    return None


KEEP_QUANTIZED: dict[type[Op], Rule] = {
    layers.Dequantize: keep_quantized,
    tosa.Transpose: transpose_stored,
}


def with_float16_weights(graph: Graph) -> Graph:
    """In a graph of built-in operators, store as float16 the weights that it holds exactly."""

    def halve(node: Node) -> Sequence[Value] | None:
        if node.op.name not in _PRODUCTS:
            return None
        first, weights, *others = node.inputs
        if weights.data is None or weights.dtype is not DType.FLOAT32 or weights.type.size < _LARGE:
            return None
        with np.errstate(over="ignore"):
            halves = weights.data.astype(np.float16)
        if not np.array_equal(halves, weights.data):
            return None
        return node.op.apply(first, _expanded(constant(halves)), *others)

    return rewrite(graph, {Builtin: [halve]})
