"""Removing the checks that no input can fail."""

from __future__ import annotations

from samebits import tosa
from samebits.ir import Graph, Node, Value
from samebits.ir.rewrite import rewrite
from samebits.passes.tensor_ranges import range_of


def without_needless_checks(graph: Graph) -> Graph:
    """A TOSA graph without the checks that no input can fail, as on an ARGMAX or a CLAMP."""
    if not any(map(tosa.may_fail, graph.nodes)):
        return graph

    def always_passes(node: Node) -> Value | None:
        assert isinstance(node.op, tosa.Check)
        *_, low, high, excluded = node.op.requirement
        found = range_of(node.inputs[1])
        avoids = excluded is None or not found.low <= excluded <= found.high
        return node.inputs[0] if avoids and found.within(low, high) else None

    return rewrite(graph, {tosa.Check: [always_passes]})
