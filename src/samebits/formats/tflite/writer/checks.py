"""Checks, as GATHER_ND. Unlike GATHER, it tests its indices in TFLite Micro too."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import SELECT, builtin, writes
from samebits.formats.writing.checks import StopUnlessZero, as_lookup, checks_as_lookups
from samebits.ir import DType, Graph, Node, Op, Value, constant
from samebits.ir.rewrite import rewrite
from samebits.ir.sizes import surely_equal, varies

_LOOKED_UP = DType.FLOAT32, DType.INT8, DType.UINT8

SELECT[tosa.Check] = [as_lookup]  # for those in formulas, which are not yet nodes below


def as_operators(graph: Graph) -> Graph:
    if any(map(tosa.may_fail, graph.nodes)):
        graph = rewrite(
            graph,
            {
                layers.Unary: [_left_to_kernel],
                layers.Binary: [_left_to_kernel],
                tosa.Gather: [_checking_lookup],
            },
        )
    return checks_as_lookups(graph)


def _left_to_kernel(node: Node) -> Value | None:
    """Drop the check before a quantised RSQRT or DIV, whose kernels stop at a bad value anyway."""
    op, (*others, x) = node.op, node.inputs
    assert isinstance(op, layers.Unary | layers.Binary)
    if op.function in ("rsqrt", "div") and x.quantization and isinstance(x.op, tosa.Check):
        return op(*others, x.operands[0])
    return None


def _checking_lookup(node: Node) -> Value | None:
    """A lookup of checked indices, as in an embedding, needs no check but that of GATHER_ND."""
    (table, indices), y = node.inputs, node.output
    rows = table.shape[1]
    if y.dtype not in _LOOKED_UP or varies(rows) or not surely_equal(table.shape[0], 1):
        return None
    x = indices.operands[0] if isinstance(indices.op, tosa.Reshape) else indices
    if counts_from_end := isinstance(x.op, tosa.Select):
        is_negative, wrapped, x = x.operands
        if not (_is(is_negative, tosa.greater, 0, x) and _is(wrapped, tosa.add, x, rows)):
            return None
    x = x.operands[0] if x.op == tosa.Cast(DType.INT32) else x
    if not isinstance(x.op, tosa.Check) or x.dtype not in (DType.INT32, DType.INT64):
        return None
    (given, tested), (*_, low, high, excluded) = x.operands, x.op.requirement
    if given is not tested or varies(low, high):
        return None
    if (low, high, excluded) != (-rows * counts_from_end, rows - 1, None):
        return None
    if counts_from_end:
        given = tosa.select(tosa.greater(0, given), tosa.add(given, rows), given)
    table = tosa.reshape(table, table.shape[1:])
    return builtin("GATHER_ND", y.type, table, tosa.reshape(given, (*indices.shape, 1)))


def _is(y: Value, op: Op, *operands: Value | int) -> bool:
    """Whether `y` is `op(*operands)`."""
    found = (x if x.literal is None else x.literal.ravel().tolist() for x in y.operands)
    return y.op == op and list(found) == [x if isinstance(x, Value) else [x] for x in operands]


@writes(StopUnlessZero)
def stop_unless_zero(op: StopUnlessZero, y: Value, x: Value, index: Value) -> Value:
    def looked_up(row: Value) -> Value:
        return builtin("GATHER_ND", row.type, tosa.reshape(row, (1, -1)), index)

    if x.dtype.is_float or x.quantization:
        return tosa.reshape(looked_up(tosa.reshape(x, [-1])), y.shape)
    # Micro cannot gather these integers. Adding a gathered zero makes `x` depend on the lookup.
    zero = tosa.cast(looked_up(constant([0], DType.INT8)), x.dtype)
    return tosa.add(x, tosa.reshape(zero, [1] * x.rank))
