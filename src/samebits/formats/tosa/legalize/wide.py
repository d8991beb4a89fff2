"""Integers wider than int32, where they may not fit it but their low 32 bits are enough."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.formats.tosa.legalize.bounds import Bounds, bounds
from samebits.formats.tosa.legalize.types import INT32, WIDE, can_be_carried, carried, restored
from samebits.ir import Array, Graph, Node, Op, TensorType, Value
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import inline, rebuild

# The low bits of their results depend only on the low bits of their operands.
_MODULAR = ("ADD", "SUB", "MUL", "NEGATE", "SELECT", "REDUCE_SUM", "BITWISE_")


@dataclass(frozen=True)
class Whole(Op):
    """Its operand, of which no bit may be lost. It stays until bounds show that int32 holds it."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        return list(inputs) if can_be_carried(inputs[0]) else None


def drop_whole(node: Node) -> Value | None:
    return node.inputs[0] if can_be_carried(node.inputs[0]) else None


def _has_low_bits_form(x: Value) -> bool:
    if x.dtype not in WIDE or x.op is None:
        return False
    if x.op.name in ("ABS", "INTDIV"):
        return x.dtype.is_signed and all(map(can_be_carried, x.operands))
    return isinstance(x.op, tosa.Movement) or x.op.name.startswith(_MODULAR)


def truncate_earlier(node: Node) -> Value | None:
    """A cast that drops the high bits takes the arithmetic before it along into int32."""
    (x,), target = node.inputs, node.output.dtype
    if not (target.is_integer and target.bits <= 32 and target not in WIDE):
        return None
    if not _has_low_bits_form(x) or (can_be_carried(x) and all(map(can_be_carried, x.operands))):
        return None
    starts, pending, seen = [], [x], set()
    while pending:
        if (value := pending.pop()).data is not None or value in seen:
            continue
        seen.add(value)
        if _has_low_bits_form(value):
            pending += value.operands
        else:
            starts.append(value)

    def in_int32(node: Node, inputs: list[Value]) -> Sequence[Value]:
        return node.op.apply(*(carried(y) if y.dtype in WIDE else y for y in inputs))

    return tosa.cast(inline(Graph.of(starts, [x]), starts, in_int32)[0], target)


def bound_remainders(graph: Graph) -> Graph:
    """`a - a / b * b` is smaller than `b`, which the bounds of its terms do not show."""

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = map_regions(node.op, bound_remainders).apply(*inputs)
        if node.op is not tosa.sub or (y := results[0]).dtype not in WIDE:
            return results
        a, product = inputs
        if product.op != tosa.mul:
            return results
        quotient, b = product.operands
        if quotient.op is not tosa.intdiv or quotient.operands != (a, b) or not can_be_carried(b):
            return results
        reach = min(max(bounds(b).magnitude - 1, 0), INT32.max)
        return [restored(carried(y), y.dtype, Bounds(-reach * y.dtype.is_signed, reach))]

    return rebuild(graph, translate)
