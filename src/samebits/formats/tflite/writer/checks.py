"""Checks, as GATHER_ND. Unlike GATHER, it tests its indices in TFLite Micro too."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import SELECT, builtin, writes
from samebits.formats.writing.checks import StopUnlessZero, as_lookup, checks_as_lookups
from samebits.ir import DType, Graph, Node, Value, constant
from samebits.ir.rewrite import rewrite

SELECT[tosa.Check] = [as_lookup]  # for those in formulas, which are not yet nodes below


def as_operators(graph: Graph) -> Graph:
    if any(map(tosa.may_fail, graph.nodes)):
        graph = rewrite(graph, {layers.Unary: [_left_to_kernel], layers.Binary: [_left_to_kernel]})
    return checks_as_lookups(graph)


def _left_to_kernel(node: Node) -> Value | None:
    """Drop the check before a quantised RSQRT or DIV, whose kernels stop at a bad value anyway."""
    op, (*others, x) = node.op, node.inputs
    assert isinstance(op, layers.Unary | layers.Binary)
    if op.function in ("rsqrt", "div") and x.quantization and isinstance(x.op, tosa.Check):
        return op(*others, x.operands[0])
    return None


@writes(StopUnlessZero)
def stop_unless_zero(op: StopUnlessZero, y: Value, x: Value, index: Value) -> Value:
    def looked_up(row: Value) -> Value:
        return builtin("GATHER_ND", row.type, tosa.reshape(row, (1, -1)), index)

    if x.dtype.is_float or x.quantization:
        return tosa.reshape(looked_up(tosa.reshape(x, [-1])), y.shape)
    # Micro cannot gather these integers. Adding a gathered zero makes `x` depend on the lookup.
    zero = tosa.cast(looked_up(constant([0], DType.INT8)), x.dtype)
    return tosa.add(x, tosa.reshape(zero, [1] * x.rank))
