"""Which values that are carried from run to run, or around a loop, are updated where they are.

Copying such a value would make each step of a decoder, or of a loop that appends, cost its size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.ir import Graph, Node, Value
from samebits.ir.regions import contains
from samebits.passes.state import Append

Chain = list[Node]
"""Nodes of which each changes a part of the one before, from a carried value to its next one."""


def overwrites(node: Node) -> bool:
    """Whether the update loses any of its first operand. Appending only fills spare room."""
    return not isinstance(node.op, Append) or node.op.replaces or len(node.inputs) > 2


def chains_in_place(
    graph: Graph,
    groups: Sequence[Group],
    aliases: Mapping[Value, Value],
    carried: Sequence[tuple[Value, Value]],
    outlives_run: bool,
) -> tuple[list[Group], list[Chain | None]]:
    """The groups in the order to run them, and a chain for each pair that can stay in place.

    What `outlives_run` must survive one that stops early, so it is overwritten only after the last
    node that can fail or pause.
    """
    chains = [_chain(before, after, aliases) for before, after in carried]
    if not any(chains):
        return list(groups), chains
    early: set[Group] = set()
    if outlives_run and any(overwrites(node) for chain in chains for node in chain or ()):
        may_stop = [x for x in groups if contains(x.root, tosa.Check | tosa.WhileLoop)]
        early = _needed_by(may_stop, groups)
    groups = sorted(groups, key=lambda group: group not in early)

    position = {group.root: at for at, group in enumerate(groups)}
    reads: defaultdict[Value, list[int]] = defaultdict(list)
    for at, group in enumerate(groups):
        if group.root.outputs[0] not in aliases or isinstance(group.root.op, tosa.Check):
            for x in (x for node in group.all_nodes for x in node.inputs):
                reads[aliases.get(x, x)].append(at)
    for y in graph.results:
        reads[aliases.get(y, y)].append(len(groups))

    def is_safe(node: Node) -> bool:
        at, old = position[node], aliases.get(node.inputs[0], node.inputs[0])
        is_last = [read for read in reads[old] if read >= at] == [at]
        return not overwrites(node) or (is_last and at >= len(early))

    return groups, [x if x is not None and all(map(is_safe, x)) else None for x in chains]


def _chain(before: Value, after: Value, aliases: Mapping[Value, Value]) -> Chain | None:
    chain: Chain = []
    while (after := aliases.get(after, after)) is not before:
        if after.node is None or not isinstance(after.op, tosa.Scatter | Append):
            return None
        chain.insert(0, after.node)
        after = after.operands[0]
    return chain


def _needed_by(last: Sequence[Group], groups: Sequence[Group]) -> set[Group]:
    """The groups `last`, and those that they depend on."""
    producers = {y: group for group in groups for y in group.root.outputs}
    found, pending = set(last), list(last)
    while pending:
        operands = (x for node in pending.pop().all_nodes for x in node.inputs)
        new = {producers[x] for x in operands if x in producers} - found
        found |= new
        pending += new
    return found
