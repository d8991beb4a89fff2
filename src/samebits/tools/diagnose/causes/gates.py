"""The gates of a recurrent cell, which frameworks stack in different orders."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from samebits.ir import Array
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.causes.parameters import difference
from samebits.tools.diagnose.graph.cells import GRU_GATES, LSTM_GATES
from samebits.tools.diagnose.graph.node_matching import same_values
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_NAMES = {len(gates): gates for gates in (LSTM_GATES, GRU_GATES)}
_MAX_SEEN = 24  # constants of the other file: those of its first time steps
_ROUNDED = 1e-5

Stack = Sequence[EditableNode]
"""Dense layers whose rows, one after the other, are those of all gates."""
Order = tuple[int, ...]


def _stacks(subgraph: Subgraph, node: EditableNode) -> tuple[list[Stack], int]:
    """The weights for the input and for the state of a recurrent `node`, and the gates' number."""
    inner = [x for x in node.body.nodes if x.is_linear] if node.body else []
    loop = next((x for x in node.body.nodes if x.body), None) if node.body else None
    if loop is None:  # the input was multiplied before the loop, or else within it
        earlier = [x for x in subgraph.nodes[: subgraph.nodes.index(node)] if x.is_anchor]
        outer = [x for x in earlier[-1:] if x.is_linear]
    else:
        outer, inner = inner, [x for x in loop.body.nodes if x.is_linear] if loop.body else []
    stacks: list[Stack] = [outer, inner] if outer else [[x] for x in inner]
    rows = {sum(len(x.weights.values) for x in stack) for stack in stacks}
    if len(rows) != 1 or not inner:
        return [], 0
    total, widths = rows.pop(), {x.weights.values.shape[-1] for x in inner}
    return stacks, next((gates for gates in _NAMES if total / gates in widths), 0)


def _joined(stack: Stack, at: int) -> Array:
    return np.concatenate([x.constants[at].values for x in stack])


def _reordered(subgraph: Subgraph, stack: Stack, at: int, order: Order) -> Subgraph:
    blocks = np.split(_joined(stack, at), len(order))
    return _with_stacked(subgraph, stack, at, np.concatenate([blocks[n] for n in order]))


def _with_stacked(subgraph: Subgraph, stack: Stack, at: int, values: Array) -> Subgraph:
    ends = np.cumsum([len(x.weights.values) for x in stack])[:-1]
    for node, part in zip(stack, np.split(values, ends)):
        subgraph = subgraph.edited(node, subgraph.node_for(node.original).with_constant(at, part))
    return subgraph


def _order_in(theirs: Array, mine: Array, gates: int) -> Order | None:
    """The order in which `theirs` has the blocks of `mine`, if it is another."""
    if theirs.size != mine.size or len(mine) % gates:
        return None
    a, b = (x.reshape(gates, -1) for x in (mine, theirs))
    apart = np.array([np.linalg.norm(a - block, axis=1) for block in b])
    order = tuple(apart.argmin(axis=1).tolist())
    near = np.all(apart.min(axis=1) <= 0.1 * np.linalg.norm(b, axis=1))
    return order if near and len(set(order)) == gates and order != tuple(range(gates)) else None


def _claim(order: Order, what: str, named: bool) -> str:
    if not named:
        return f"has the gates' {what} in the order {list(order)}"
    names = _NAMES[len(order)]
    moves = (
        f"the {names[n]} gate's for the {names[at]} gate" for at, n in enumerate(order) if n != at
    )
    return f"has the gates' {what} in another order: it uses {', and '.join(moves)}"


def _of_recurrent_layer(c: CandidateNode) -> Iterator[Hypothesis]:
    stacks, gates = _stacks(c.subgraph, c.node)
    if not gates:
        return
    named = len(stacks) == 2 and stacks[0][0] not in (c.node.body.nodes if c.node.body else ())
    named |= c.node.op.name == "Lstm"
    parts = [(stack, at) for stack in stacks for at in (1, 2)]
    theirs = [x for x in (c.replay.other.all_nodes if c.replay.other else ()) if x.is_linear]

    def seen(stack: Stack, at: int) -> set[Order]:
        values = (x.constants[at].values for x in theirs[: 2 * len(parts)])
        return set(filter(None, (_order_in(x, _joined(stack, at), gates) for x in values)))

    def edit(order: Order, what: str, chosen: Sequence[tuple[Stack, int]]) -> Hypothesis:
        subgraph = c.subgraph
        for stack, at in chosen:
            subgraph = _reordered(subgraph, stack, at, order)
        return Hypothesis(_claim(order, what, named), subgraph)

    groups = {"weights and biases": parts, "weights": parts[::2], "biases": parts[1::2]}
    groups |= {"input weights": parts[:1], "recurrent weights": parts[2:3]}
    for order in sorted(set().union(*(seen(*part) for part in parts))):
        yield from (edit(order, *group) for group in groups.items())
    # A cell that is spelled out has an order of its own, which is no fault, so all are tried.
    if c.match is None or not named or c.operators_differ:
        for order in itertools.islice(itertools.permutations(range(gates)), 1, None):
            yield edit(order, "weights and biases", parts)


def _of_dense_layer(c: CandidateNode) -> Iterator[Hypothesis]:
    """In a cell that both files spell out."""
    for gates, at in itertools.product(_NAMES, (1, 2)):
        mine, theirs = (x.constants[at].values for x in (c.node, c.match or c.node))
        if order := _order_in(theirs, mine, gates):
            moved = _reordered(c.subgraph, [c.node], at, order)
            yield Hypothesis(_claim(order, ("weights", "biases")[at - 1], False), moved)
            if at == 1:
                claim = _claim(order, "weights and biases", False)
                yield Hypothesis(claim, _reordered(moved, [c.node], 2, order))


def _of_whole_cell(c: CandidateNode) -> Iterator[Hypothesis]:
    """In a cell whose products the other file has joined or split, so that no weights match."""
    rows = len(c.weights.values)
    gated = (x for x in c.subgraph.nodes if x.feeds_gates and x.is_linear)
    if (nodes := [x for x in gated if len(x.weights.values) == rows])[0] is not c.node:
        return
    for gates in (gates for gates in _NAMES if rows % gates == 0):
        for order in itertools.islice(itertools.permutations(range(gates)), 1, None):
            subgraph = c.subgraph
            for at, what in ((1, "weights"), (2, "weights and biases")):
                for node in nodes:
                    subgraph = _reordered(subgraph, [subgraph.node_for(node.original)], at, order)
                yield Hypothesis(_claim(order, what, False), subgraph)


def gate_order(c: CandidateNode) -> Iterator[Hypothesis]:
    if c.node.body and c.node in c.subgraph.nodes:
        yield from _of_recurrent_layer(c)
    elif c.node.feeds_gates and c.node.is_linear and c.node in c.subgraph.nodes:
        yield from _of_dense_layer(c) if c.match else _of_whole_cell(c)


def _in_my_order(theirs: Array, mine: Array, gates: int) -> Array:
    """`theirs`, with the gates in the order that brings it nearest to `mine`."""
    a, b = (x.reshape(gates, -1) for x in (mine, theirs))
    apart = np.array([abs(b - block).sum(axis=1) for block in a])
    order = min(itertools.permutations(range(gates)), key=lambda x: apart[range(gates), x].sum())
    return b[list(order)].reshape(mine.shape)


def cell_constants(c: CandidateNode) -> Iterator[Hypothesis]:
    """The weights or bias of a cell that the other file spells out, with its own order of gates."""
    if not (c.node.body and c.node in c.subgraph.nodes and c.replay.other):
        return
    stacks, gates = _stacks(c.subgraph, c.node)
    if not gates or not c.operators_differ:
        return
    nodes = (x for x in c.replay.other.all_nodes if x.is_linear or x.is_affine)
    constants = (constant for x in nodes for constant in x.constants.values())
    theirs = list({x.values.tobytes(): x for x in itertools.islice(constants, _MAX_SEEN)}.values())
    for stack, at in itertools.product(stacks, (1, 2)):
        mine = replace(stack[0].constants[at], values=_joined(stack, at), scale=np.zeros(()))
        fitting = [x.values for x in theirs if x.values.size == mine.values.size]
        if at == 2 and fitting[1:]:  # the bias may be in two parts
            fitting.append(np.sum([x.ravel() for x in fitting], axis=0))
        for values in fitting:
            other = replace(mine, values=_in_my_order(values, mine.values, gates), error=_ROUNDED)
            if not same_values(mine, other):
                role = ("weights", "bias")[at - 1]
                edited = _with_stacked(c.subgraph, stack, at, other.values)
                yield Hypothesis(difference(role, mine, other), edited)


def reset_gate(c: CandidateNode) -> Iterator[Hypothesis]:
    """A GRU multiplies the state by the reset gate either before its weights or after them."""
    if not (c.node.body and c.match and c.match.body) or _stacks(c.subgraph, c.node)[1] != 3:
        return
    mine, theirs = ([x for x in body.nodes if x.is_linear] for body in (c.node.body, c.match.body))
    if {len(mine), len(theirs)} == {1, 2} and len(c.node.inputs) == len(c.match.inputs):
        weights = _joined(mine, 1), _joined(theirs, 1)
        if np.allclose(*weights, 0, 0.02 * abs(weights[0]).max()):
            claim = f"has linear_before_reset {2 - len(theirs)}, not {2 - len(mine)}"
            yield c.edit(claim, body=c.match.body)
