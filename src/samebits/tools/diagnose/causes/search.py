"""A beam search for the causes that make a failed replay pass."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.tools.diagnose.causes.candidate import CandidateNode, Cause, Hypothesis
from samebits.tools.diagnose.causes.replay import SHAPE_ERRORS, Replay
from samebits.tools.diagnose.causes.table import CAUSES
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_MAX_FAULTS = 3  # in one subgraph
_BEAM_WIDTH = 3  # how many partial explanations are extended by another fault
_MAX_CANDIDATES = 12  # nodes: a larger subgraph needs more observed tensors, not more guesses
_MAX_COMPARED = 64  # nodes, if the other file shows which of them differ
_AS_GOOD = 0.03  # scores this close differ only by noise, so the order of the table decides
_FITTING = 0.1  # added to the score of a fitted hypothesis, which gains that by fitting noise
_GENERAL = 0.15  # added for a general cause, so that a specific one that fits as well is preferred
_PROGRESS = 0.95  # each added fault must cut the score to this share of what it was
_WORK = 5.0  # the `Subgraph.work` that all searches of one comparison share
_LIKELY_WORK = 12.5  # up to which the general causes, and those already proved, are still tried
_COMBINING = 1.5  # the part of `_WORK` that one search may spend on combining causes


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

    @property
    def is_general(self) -> bool:
        return any(fault.cause.general for fault in self.faults)

    @property
    def rank(self) -> float:
        return self.score + _FITTING * self.fitted + _GENERAL * self.is_general

    def extended(self, cause: Cause, c: CandidateNode, edit: Hypothesis) -> Explanation | None:
        """With one more fault, if its `edit` matches the target or comes closer to it."""
        if edit.fitted and self.fitted:  # enough free numbers would fit anything
            return None
        matches, score = c.replay.score(edit.subgraph)
        if not (matches or score + _FITTING * edit.fitted < _PROGRESS * self.score):
            return None
        faults = (*self.faults, AttributedFault(cause, c.node, edit.claim))
        return Explanation(faults, edit.subgraph, score, matches, edit.fitted or self.fitted)


@dataclass(frozen=True, eq=False)
class FailedReplay:
    """`explanation` has the proved causes, if the search found any."""

    replay: Replay
    explanation: Explanation | None

    @property
    def faults(self) -> tuple[AttributedFault, ...]:
        return self.explanation.faults if self.explanation else ()


def _has_same_kinds_of_layer(replay: Replay) -> bool:
    subgraphs = replay.subgraph, replay.other or replay.subgraph
    mine, theirs = ([x.is_linear or x.op.name for x in subgraph.anchors] for subgraph in subgraphs)
    return mine == theirs


def _candidates(replay: Replay, subgraph: Subgraph) -> list[CandidateNode]:
    """In a large subgraph, the nodes that the other file has too are left out."""
    outer = {*subgraph.nodes}
    # An edit of a loop's counter could make it endless.
    nodes = (x for x in subgraph.all_nodes if x in outer or x.is_float_arithmetic)
    found = [CandidateNode(replay, subgraph, node) for node in nodes]
    if sum(x.node.computes for x in found) <= _MAX_CANDIDATES // 2:
        return found
    ends = {*subgraph.anchors[:1], *subgraph.final_nodes}
    return [x for x in found if x.node in ends or not x.is_unchanged]


class CauseSearch:
    """Explains the failed replays of one comparison, with a limit on the work for them all.

    Once that is spent, it tries only the causes that it has proved before, and the general ones.
    """

    def __init__(self) -> None:
        self._spent = 0.0
        self._proved: set[Cause] = set()

    def check(self, replay: Replay) -> FailedReplay | None:
        """None if the replay passes. Otherwise its causes are searched for."""
        if replay.passes():
            return None
        if replay.agrees_as_floats():
            explanation = self.explain(replay, 1, lambda cause: cause.name == "fp16")
            return FailedReplay(replay, explanation) if explanation else None
        # Pair saturation goes first: it hits many layers, and no other cause looks like it.
        explanation = self.explain(replay, 1, lambda cause: cause.name == "pair-saturation")
        # If the layers are of different kinds, several wrong causes together could fit by chance.
        most = _MAX_FAULTS if _has_same_kinds_of_layer(replay) else 1
        return FailedReplay(replay, explanation or self.explain(replay, most))

    def _extensions(
        self, replay: Replay, start: Explanation, causes: Sequence[Cause], limit: float
    ) -> Iterator[Explanation]:
        """`start` plus one more fault, for each that helps, until the work reaches `limit`."""
        used = {(fault.cause, fault.node.original) for fault in start.faults}
        for cause, candidate in itertools.product(causes, _candidates(replay, start.subgraph)):
            if (cause, candidate.node.original) in used and not cause.general:
                continue
            is_likely = not start.faults and (cause.general or cause in self._proved)
            with contextlib.suppress(*SHAPE_ERRORS):
                hypotheses = iter(cause.rule(candidate))
                while self._spent < (_LIKELY_WORK if is_likely else limit):
                    before = replay.work  # a rule may evaluate the layer too, to fit a number
                    hypothesis = next(hypotheses, None)
                    longer = start.extended(cause, candidate, hypothesis) if hypothesis else None
                    self._spent += replay.work - before
                    if hypothesis is None:
                        break
                    if longer:
                        yield longer

    @np.errstate(all="ignore")
    def explain(
        self, replay: Replay, most: int = _MAX_FAULTS, tried: Callable[[Cause], bool] = bool
    ) -> Explanation | None:
        """The fewest faults, up to `most`, that reproduce the target, of the causes `tried`."""
        size = sum(not node.is_view for node in replay.subgraph.nodes)
        if size > (_MAX_CANDIDATES if replay.other is None else _MAX_COMPARED):
            return None
        causes, limit = list(filter(tried, CAUSES)), _WORK
        beam, general = [Explanation((), replay.subgraph, replay.score()[1])], None
        for count in range(most):
            found = []
            extensions = (self._extensions(replay, start, causes, limit) for start in beam)
            for longer in itertools.chain.from_iterable(extensions):
                found.append(longer)
                if longer.matches and longer.rank <= _AS_GOOD:  # nothing later could be preferred
                    break
            best = _best([x for x in (*found, general) if x and x.matches])
            if best and (general or not best.is_general):
                return self._concluded(best)
            if general := best:  # it could hide two specific faults, which are then named instead
                causes = [cause for cause in causes if not cause.general]
                found = [x for x in found if not (x.is_general or x.fitted or x.matches)]
            by_causes: dict[frozenset[Cause], Explanation] = {}
            for explanation in sorted(found, key=lambda x: x.rank):
                by_causes.setdefault(frozenset(x.cause for x in explanation.faults), explanation)
            beam = list(by_causes.values())[:_BEAM_WIDTH]
            limit = limit if count else min(limit, self._spent + _COMBINING)
        return general and self._concluded(general)

    def _concluded(self, found: Explanation) -> Explanation:
        self._proved.update(fault.cause for fault in found.faults)
        faults = sorted(found.faults, key=lambda x: (x.node.original.serial, CAUSES.index(x.cause)))
        return replace(found, faults=tuple(faults))


def _best(matching: Sequence[Explanation]) -> Explanation | None:
    least = min((x.rank for x in matching), default=0)
    return next((x for x in matching if x.rank <= least + _AS_GOOD), None)
