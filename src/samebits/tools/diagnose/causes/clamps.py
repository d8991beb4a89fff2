"""A clamp or an activation function that is lost, added or another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from samebits import layers
from samebits.layers import RELU, UNBOUNDED, Bounds
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.causes.operators import activation_function
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_USUAL_CLAMPS = (UNBOUNDED, RELU, Bounds(0.0, 6.0), Bounds(-1.0, 1.0), Bounds(0.0, 1.0))


def _clamp_claim(mine: Bounds, theirs: Bounds) -> str:
    if theirs == UNBOUNDED:
        return f"has lost the clamp to {mine}"
    if mine == UNBOUNDED:
        return f"adds a clamp to {theirs}"
    return f"clamps to {theirs}, not to {mine}"


def _clamps(subgraph: Subgraph) -> list[Bounds]:
    return sorted(x for node in subgraph.all_nodes if (x := node.clamp(False)) != UNBOUNDED)


def _functions(subgraph: Subgraph) -> Counter[str]:
    return Counter(x.op.name for x in subgraph.all_nodes if isinstance(x.op, layers.Unary))


def _may_hide_a_clamp(c: CandidateNode) -> bool:
    """Whether the other file may clamp the node's result in a way that is not read as a clamp."""
    spelled_out = any(x.op.name in ("Maximum", "Minimum") for x in c.unmatched_nodes)
    return c.match is not None and (spelled_out or c.match.limits != c.node.limits)


def activation(c: CandidateNode) -> Iterator[Hypothesis]:
    yield from activation_function(c)
    other = c.replay.other
    chain = c.subgraph.final_nodes
    if other is not None and c.node is chain[0]:
        mine, theirs = c.subgraph.final_clamp(False), other.final_clamp(False)
        if mine == theirs:
            mine, theirs = c.subgraph.final_clamp(True), other.final_clamp(True)
        bare = c.subgraph.unclamped(chain)
        limits = other.final_clamp(True)
        if mine != theirs:
            clamped = bare.edited(chain[-1], activation=theirs, limits=limits)
            yield Hypothesis(_clamp_claim(mine, theirs), clamped)
    elif c.node.computes and not c.node.body and (c.same_file or c.node not in chain):
        # A runtime saturates where its file says, but another file may have other ranges.
        mine = c.node.activation if c.same_file else c.node.clamp(saturating=False)
        limits = c.node.limits if c.same_file or mine == c.node.activation else UNBOUNDED
        theirs = (c.match or c.node).clamp(saturating=False)
        choices = [*_USUAL_CLAMPS, theirs]
        if other is not None:
            is_same = theirs == mine and _clamps(c.subgraph) == _clamps(other)
            if is_same and not _may_hide_a_clamp(c):
                return
            lost = _functions(c.subgraph) - _functions(other)
            readers = (x for x in c.subgraph.all_nodes if c.node.output in x.inputs)
            if mine == UNBOUNDED and any(x.op.name in lost for x in readers):
                return  # the clamp would stand in place of that function
            choices += (x for x in _clamps(other) if x not in _clamps(c.subgraph))
        for bounds in dict.fromkeys(choices):
            if bounds != mine:
                yield c.edit(_clamp_claim(mine, bounds), activation=bounds, limits=limits)
