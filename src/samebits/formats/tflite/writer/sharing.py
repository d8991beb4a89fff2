"""Common subexpression elimination among built-in operators."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from samebits.formats.tflite.writer.builtin import Builtin
from samebits.formats.tflite.writer.recurrent import LSTM
from samebits.ir import Graph, Node, Value
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild
from samebits.ir.sizes import structure

_NEVER_SHARED = LSTM, "PAD"  # XNNPACK merges a PAD into a convolution that is its only reader
_COMPARED_ELEMENTS = 1 << 12  # a larger constant is equal only to itself


def _key(x: Value) -> Hashable:
    if type(x) is not Value or x.literal is None or x.literal.size > _COMPARED_ELEMENTS:
        return x
    return x.type, x.literal.tobytes()


def without_repeats(graph: Graph) -> Graph:
    """Rules make the same reshape, mask or rounding for each reader of a tensor."""
    made: dict[Hashable, Sequence[Value]] = {}

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = map_regions(node.op, without_repeats)
        results = Node(op, inputs, [y.type for y in node.outputs]).outputs
        if not isinstance(op, Builtin) or op.code in _NEVER_SHARED or not inputs:
            return results
        types = [(y.dtype, y.quantization, *map(structure, y.shape)) for y in results]
        return made.setdefault((op.code, repr(op.options), *types, *map(_key, inputs)), results)

    return rebuild(graph, translate)
