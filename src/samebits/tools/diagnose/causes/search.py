"""A beam search for the causes that make a failed replay pass."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samebits.tools.diagnose.causes.candidate import CandidateNode, Cause
from samebits.tools.diagnose.causes.replay import SHAPE_ERRORS, Replay
from samebits.tools.diagnose.causes.table import CAUSES
from samebits.tools.diagnose.graph.subgraphs import EditableNode, Subgraph

MAX_FAULTS = 3  # in one subgraph
_BEAM_WIDTH = 3  # how many partial explanations are extended by another fault
_MAX_CANDIDATES = 12  # nodes: a larger subgraph needs more observed tensors, not more guesses
_AS_GOOD = 0.03  # scores this close differ only by noise, so the order of the table decides
_FITTING = 0.1  # added to the score of a fitted hypothesis, which gains that by fitting noise
_PROGRESS = 0.95  # each added fault must cut the score to this share of what it was


@dataclass(frozen=True)
class AttributedFault:
    cause: Cause
    node: EditableNode
    claim: str


@dataclass(frozen=True)
class Explanation:
    """`subgraph` has all the `faults` applied. `matches` and `score` are from `Replay.score`."""

    faults: tuple[AttributedFault, ...]
    subgraph: Subgraph
    score: float
    matches: bool = False
    fitted: bool = False


def _extensions(replay: Replay, start: Explanation, causes: list[Cause]) -> Iterator[Explanation]:
    """`start` plus one more fault, wherever that matches the target or comes closer to it."""
    used = {(fault.cause, fault.node.original) for fault in start.faults}
    candidates = [CandidateNode(replay, start.subgraph, node) for node in start.subgraph.nodes]
    for cause, candidate in itertools.product(causes, candidates):
        if (cause, candidate.node.original) in used:
            continue
        with contextlib.suppress(*SHAPE_ERRORS):
            for claim, subgraph, fitted in cause.rule(candidate):
                if fitted and start.fitted:  # enough free parameters would fit anything
                    continue
                fitted = fitted or start.fitted
                matches, score = replay.score(subgraph)
                score += _FITTING * fitted
                if matches or score < _PROGRESS * start.score:
                    faults = (*start.faults, AttributedFault(cause, candidate.node, claim))
                    yield Explanation(faults, subgraph, score, matches, fitted)


def explain(replay: Replay, only: str | None = None, most: int = MAX_FAULTS) -> Explanation | None:
    """The fewest faults, up to `most`, that reproduce the target. `only` names one cause to try."""
    if sum(not node.is_view for node in replay.subgraph.nodes) > _MAX_CANDIDATES:
        return None
    causes = [cause for cause in CAUSES if only in (None, cause.name)]
    beam = [Explanation((), replay.subgraph, replay.score()[1])]
    for _ in range(most):
        found = [longer for start in beam for longer in _extensions(replay, start, causes)]
        if matching := [explanation for explanation in found if explanation.matches]:
            best = min(explanation.score for explanation in matching)
            chosen = next(x for x in matching if x.score <= best + _AS_GOOD)
            faults = sorted(
                chosen.faults, key=lambda x: (x.node.original.serial, CAUSES.index(x.cause))
            )
            return replace(chosen, faults=tuple(faults))
        by_causes: dict[frozenset[Cause], Explanation] = {}
        for explanation in sorted(found, key=lambda x: x.score):
            by_causes.setdefault(frozenset(x.cause for x in explanation.faults), explanation)
        beam = list(by_causes.values())[:_BEAM_WIDTH]
    return None
