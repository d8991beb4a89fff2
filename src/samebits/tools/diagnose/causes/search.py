"""The search for the causes that reproduce a trial's target."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, replace

from samebits.tools.diagnose.causes import CAUSES
from samebits.tools.diagnose.causes.candidate import Cause, Suspect
from samebits.tools.diagnose.causes.replay import MISFITS, Trial
from samebits.tools.diagnose.graph.subgraphs import Segment, Step

MAX_FAULTS = 3  # in one segment
_LEADS = 3  # partial explanations that are followed up
_MAX_SUSPECTS = 12  # a longer segment needs more observed tensors, not more guesses
_AS_GOOD = 0.03  # of the tolerance: scores this close differ only by noise
_FITTING = 0.1  # of the tolerance: what a number that was fitted to the values gains from noise
_PROGRESS = 0.95  # of the score, which a partial explanation must get below


@dataclass(frozen=True)
class Charge:
    cause: Cause
    step: Step
    claim: str


@dataclass(frozen=True)
class Explanation:
    """`segment` has every charge applied, and misses the target by `score`."""

    charges: tuple[Charge, ...]
    segment: Segment
    score: float
    matches: bool = False
    fitted: bool = False


def _extensions(trial: Trial, lead: Explanation, causes: tuple[Cause, ...]) -> list[Explanation]:
    found = []
    used = {(charge.cause, charge.step.node) for charge in lead.charges}
    suspects = [Suspect(trial, lead.segment, step) for step in lead.segment.steps]
    for cause, suspect in itertools.product(causes, suspects):
        if (cause, suspect.step.node) in used:
            continue
        with contextlib.suppress(*MISFITS):
            for claim, segment, fitted in cause.rule(suspect):
                if fitted and lead.fitted:  # enough free numbers would fit anything
                    continue
                fitted = fitted or lead.fitted
                matches, score = trial.score(segment)
                charges = (*lead.charges, Charge(cause, suspect.step, claim))
                found.append(
                    Explanation(charges, segment, score + _FITTING * fitted, matches, fitted)
                )
    return found


def explain(trial: Trial, only: str | None = None, most: int = MAX_FAULTS) -> Explanation | None:
    """The fewest faults that make the segment reproduce its target, if any in the table do."""
    if sum(not step.is_view for step in trial.segment.steps) > _MAX_SUSPECTS:
        return None
    causes = tuple(cause for cause in CAUSES if only in (None, cause.name))
    start = Explanation((), trial.segment, trial.score()[1])
    leads = [start]
    for _ in range(most):
        found = [
            longer
            for lead in leads
            for longer in _extensions(trial, lead, causes)
            if longer.matches or longer.score < _PROGRESS * lead.score
        ]
        if matching := [explanation for explanation in found if explanation.matches]:
            best = min(explanation.score for explanation in matching)
            chosen = next(x for x in matching if x.score <= best + _AS_GOOD)
            charges = sorted(
                chosen.charges, key=lambda x: (x.step.node.serial, CAUSES.index(x.cause))
            )
            return replace(chosen, charges=tuple(charges))
        by_causes: dict[frozenset[Cause], Explanation] = {}
        for explanation in sorted(found, key=lambda x: x.score):
            by_causes.setdefault(frozenset(x.cause for x in explanation.charges), explanation)
        leads = list(by_causes.values())[:_LEADS]
    return None
