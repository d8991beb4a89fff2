"""TFLite has no operator for a check, but its GATHER stops at an index out of range by itself."""

from __future__ import annotations

from dataclasses import dataclass

from samebits import tosa
from samebits.ir import DType, Graph, Node, Value
from samebits.ir.rewrite import inline, rewrite


@dataclass(frozen=True)
class StrictGather(tosa.Gather):
    """An index out of range is an error in the source, so it is left for the runtime to find."""


def leave_checks_to_kernels(graph: Graph) -> Graph:
    """A graph without checks, and with the same results for every input that `graph` accepts."""
    if not any(map(tosa.may_fail, graph.nodes)):
        return graph
    return tosa.without_checks(rewrite(graph, {tosa.Gather: [_strict_if_checked]}))


def _strict_if_checked(node: Node) -> Value | None:
    values, positions = node.inputs
    # Go back through what `arrays.gather` does: broadcast, count from the end, and narrow.
    given, rows = positions, values.shape[1]
    while isinstance(given.op, tosa.Reshape | tosa.Tile | tosa.Select | tosa.Cast):
        given = given.operands[-1]
    if not isinstance(given.op, tosa.Check) or isinstance(node.op, StrictGather):
        return None
    *_, low, high, _ = given.op.requirement
    if low < -rows or high != rows - 1:
        return None
    if given.dtype is DType.INT64:  # narrowing must not bring an index back into range
        held = tosa.Clamp(-rows - 1, rows)(given)
        (positions,) = inline(Graph.of([given], [positions]), [held])
    return StrictGather()(values, positions)
