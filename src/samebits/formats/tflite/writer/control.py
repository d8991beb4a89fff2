"""IF and WHILE, whose regions become subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.ir import Graph, Node, Value
from samebits.ir.regions import regions_of


def pass_constant_results(node: Node) -> Sequence[Value] | None:
    """Make operands of the constants that a region gives.

    LiteRT frees the memory of a branch's constant result, which it does not own, and crashes.
    """
    regions = regions_of(node.op)
    results = (y for region in regions.values() for y in region.results)
    given = {y: Value(y.type) for y in results if y.data is not None}
    if not given:
        return None

    def extended(name: str, region: Graph) -> Graph:
        carried = given.values() if name == "body" else ()
        results = [given.get(y, y) for y in region.results]
        return Graph.of([*region.parameters, *given.values()], [*results, *carried])

    op = replace(node.op, **{name: extended(name, region) for name, region in regions.items()})
    return op.apply(*node.inputs, *given)[: len(node.outputs)]
