"""Unrolling small recurrent layers. No delegate takes a WHILE, which costs more than they do."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import layers, tosa
from samebits.ir import Node, Value
from samebits.ir.graph import readers_of
from samebits.ir.regions import regions_of
from samebits.ir.rewrite import inline
from samebits.ir.sizes import varies

_MOST_NODES = 2048
_MOST_WEIGHTS = 1 << 20  # XNNPACK packs them again for each copy of a layer


def unrolled(node: Node) -> Sequence[Value] | None:
    loop = node.op
    assert isinstance(loop, tosa.WhileLoop)
    nodes = loop.body.nodes
    weights = sum(x.inputs[1].type.size for x in nodes if isinstance(x.op, layers.FullyConnected))
    if varies([y.shape for x in nodes for y in x.outputs]) or not weights:
        return None
    if any(regions_of(x.op) or tosa.may_fail(x) for x in nodes):
        return None
    # A result that only collects one row in each iteration becomes a concatenation.
    readers, pairs = readers_of(loop.body), zip(loop.body.parameters, loop.body.results)
    rows: dict[int, list[Sequence[Value]]] = {
        at: []
        for at, (x, y) in enumerate(pairs)
        if y.op == tosa.Scatter() and y.operands[0] is x and len(readers[x]) == 1
    }
    carried = list(node.inputs)
    for _ in range(min(_MOST_NODES // len(nodes), _MOST_WEIGHTS // weights) + 1):
        if (goes_on := inline(loop.condition, carried)[0].literal) is None:
            return None
        if not goes_on.item():
            return [_stacked(rows[at]) or y if at in rows else y for at, y in enumerate(carried)]
        carried = inline(loop.body, carried)
        for at, found in rows.items():
            found.append(carried[at].operands)
    return None


def _stacked(scatters: Sequence[Sequence[Value]]) -> Value | None:
    """What some SCATTERs give, if they write every row in turn."""
    for number, operands in enumerate(scatters):
        if not operands or operands[0].shape[1] != len(scatters):
            return None
        if (indices := operands[1].literal) is None or indices.tolist() != [[number]]:
            return None
    return tosa.concat([row for *_, row in scatters], 1) if scatters else None
