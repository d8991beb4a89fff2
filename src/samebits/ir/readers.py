"""Looking forwards in a graph, whose values know only where they come from."""

from __future__ import annotations

from samebits.ir.graph import Graph, Node, Value


def readers_of(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that read each value, once for every operand that it is."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    return readers
