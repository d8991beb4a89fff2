"""Graphs nested in an operator, for control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import UnionType

from samebits.ir.graph import Graph, Node, Op, Value, next_serial
from samebits.ir.types import TensorType

Body = Callable[..., Sequence[Value]]


def regions_of(op: Op) -> dict[str, Graph]:
    return {name: value for name, value in vars(op).items() if isinstance(value, Graph)}


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of its regions."""
    for node in graph.nodes:
        yield node
        for region in regions_of(node.op).values():
            yield from all_nodes(region)


def contains(node: Node, kinds: type[Op] | UnionType) -> bool:
    """Whether the node's operator is of these kinds, or that of any node in its regions is."""
    inner = (x for region in regions_of(node.op).values() for x in all_nodes(region))
    return any(isinstance(x.op, kinds) for x in (node, *inner))


def map_regions(op: Op, change: Callable[[Graph], Graph]) -> Op:
    regions = {name: change(region) for name, region in regions_of(op).items()}
    return replace(op, **regions) if regions else op


def trace_regions(
    bodies: Sequence[Body], parameters: Sequence[TensorType]
) -> tuple[list[Graph], list[Value]]:
    """Call each body on new values of the given types, and return the regions and their captures.

    The captures are the outer values that any body used. Every region takes them after its own
    parameters, so the operator that holds the regions must pass them as its last operands.
    """
    start = next_serial()
    traced = []
    for body in bodies:
        inputs = [Value(parameter) for parameter in parameters]
        traced.append((inputs, list(body(*inputs))))

    captures: dict[Value, None] = {}
    pending, seen = [value for _, outputs in traced for value in outputs], set()
    while pending:
        value = pending.pop()
        if not value.is_constant and value not in seen:
            seen.add(value)
            if value.serial < start:
                captures[value] = None
            else:
                pending += value.operands
    return [Graph.of([*inputs, *captures], outputs) for inputs, outputs in traced], list(captures)
