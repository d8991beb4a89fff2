"""Large float weights stay as small as the source stores them, and are expanded on loading."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.blocks import Blockwise
from samebits.formats.tflite.writer.builtin import Builtin, builtin
from samebits.formats.tflite.writer.recurrent import LSTM
from samebits.ir import DType, Graph, Node, Op, Quantization, TensorType, Value, constant
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import Rule, rebuild
from samebits.layers.blocks import field_of
from samebits.layers.layer import quantization_of

_LARGE, _LARGE_FOR_FLOAT16 = 1024, 128  # elements. Fewer save less than the extra operator costs


def _expanded(stored: Value) -> Value:
    return builtin("DEQUANTIZE", TensorType(DType.FLOAT32, stored.shape), stored)


def keep_quantized(node: Node) -> Value | None:
    """Write DEQUANTIZE of a large constant, instead of folding it to floats."""
    (x,) = node.inputs
    narrow = x.dtype in (DType.INT8, DType.UINT8)
    if x.data is None or not narrow or x.type.size < _LARGE:
        return None
    (bits, least), q = field_of(x.data), quantization_of(x)
    middle = least + (1 << bits - 1)
    zero_points = np.subtract(q.zero_points, middle)
    if bits == 8 or zero_points.min() < DType.INT4.min or zero_points.max() > DType.INT4.max:
        return _expanded(x)
    nibbles = Quantization.of(DType.INT4, q.scales, zero_points, q.axis)
    return _expanded(constant(x.data.astype(np.int16) - middle, quantization=nibbles))


def keep_blocks(node: Node) -> Sequence[Value] | None:
    """The same for constants with a scale for each block."""

    def kept(x: Value) -> Value:
        if type(x) is not layers.BlockQuantized or x.type.size < _LARGE:
            return x
        return _expanded(Blockwise(x)) if Blockwise.can_hold(x) else x

    operands = tuple(map(kept, node.inputs))
    return None if operands == node.inputs else node.op.apply(*operands)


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
    """In a graph of built-in operators, store as float16 the constants that it holds exactly."""

    @cache
    def halved(x: Value) -> Value:
        if type(x) is not Value or x.dtype is not DType.FLOAT32 or (data := x.literal) is None:
            return x
        if x.rank < 2 or data.size < _LARGE_FOR_FLOAT16:  # XNNPACK wants some biases in float32
            return x
        with np.errstate(over="ignore"):
            halves = data.astype(np.float16)
        return _expanded(constant(halves)) if np.array_equal(halves, data) else x

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = map_regions(node.op, with_float16_weights)
        if isinstance(op, Builtin) and op.code != LSTM:
            inputs = list(map(halved, inputs))
        return Node(op, inputs, [y.type for y in node.outputs]).outputs

    return rebuild(graph, translate)
