"""Finding the users of each value, since a value records only the node that computes it."""

from __future__ import annotations

from samebits.ir.graph import Graph, Node, Value


def readers_of(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that read each value, with a node repeated if it reads the value twice."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    return readers
