"""What a cause is, and what its rule gets to look at."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samebits import layers
from samebits.ir import Array
from samebits.tools.diagnose.causes.replay import Trial
from samebits.tools.diagnose.graph.dequantized import Constant, step_of
from samebits.tools.diagnose.graph.node_matching import counterpart, same_numbers
from samebits.tools.diagnose.graph.subgraphs import Segment, Step

_FEWEST_TO_FIT = 3  # values: some number fits fewer by chance


class Hypothesis(NamedTuple):
    """`claim` completes a sentence whose subject is the side that made the target.

    One that was `fitted` took a number from the very values that it must reproduce.
    """

    claim: str
    segment: Segment
    fitted: bool = False


@dataclass(frozen=True)
class Cause:
    """`rule` proposes edits of a step. It proves nothing: only reproducing the values does."""

    name: str
    rule: Callable[[Suspect], Iterable[Hypothesis]]
    fix: str


def channel_constant(step: Step) -> int | None:
    """The position of the step's operand that has one number for each channel, if it has one."""
    if step.is_linear:
        return 2
    if not isinstance(step.op, layers.Binary) or len(step.constants) != 1:
        return None
    ((at, constant),) = step.constants.items()
    return at if constant.real.size in constant.real.shape else None


def _bias_terms(segment: Segment, first: Step) -> list[tuple[Step, int]]:
    """Where a bias is: among a layer's own operands, in additions that follow, or in both."""
    terms: list[tuple[Step, int]] = []
    for step in segment.following(first):
        if step is not first and not isinstance(step.op, layers.Binary):
            continue
        at = channel_constant(step)
        if at is None or (isinstance(step.op, layers.Binary) and step.op.function != "add"):
            break
        if terms and step.constants[at].real.size != first.constants[terms[0][1]].real.size:
            break
        terms.append((step, at))
    return terms


def _total_bias(segment: Segment, first: Step) -> Constant:
    terms = [step.constants[at] for step, at in _bias_terms(segment, first)]
    real, step = (sum(np.ravel(getattr(x, part)) for x in terms) for part in ("real", "step"))
    return Constant(np.asarray(real), np.asarray(step), terms[-1].origin)


@dataclass(frozen=True, eq=False)
class Suspect:
    """One step of a segment that fails its trial."""

    trial: Trial
    segment: Segment
    step: Step

    def edit(self, claim: str, new: Step | None = None, **changes: Any) -> Hypothesis:
        return Hypothesis(claim, self.segment.edited(self.step, new, **changes))

    @property
    def in_runtime(self) -> bool:
        """Whether the target came from this very file, so that only values tell what differs."""
        return self.trial.other is None

    @cached_property
    def twin(self) -> Step | None:
        """The same layer in the other file."""
        other = self.trial.other
        return counterpart(self.step, self.segment, other) if other else None

    @cached_property
    def x(self) -> Array:
        return self.segment.operand(self.step, self.trial.inputs)

    @property
    def input_step(self) -> float:
        return step_of(self.step.node.inputs[0]) or step_of((self.twin or self.step).node.inputs[0])

    @property
    def weights(self) -> Constant:
        return self.step.constants[1]

    @cached_property
    def their_weights(self) -> Constant | None:
        if (
            self.twin is None
            or (theirs := self.twin.constants[1]).real.size != self.weights.real.size
        ):
            return None
        step, shape = np.broadcast_to(theirs.step, theirs.real.shape), self.weights.real.shape
        return Constant(theirs.real.reshape(shape), step.reshape(shape), theirs.origin)

    @cached_property
    def weights_in_doubt(self) -> bool:
        if not self.step.is_linear:
            return False
        return self.their_weights is None or not same_numbers(self.weights, self.their_weights)

    def could_have_weights(self, real: Array, step: Array) -> bool:
        """Whether the other file, if there is one, has these, give or take their rounding."""
        if (theirs := self.their_weights) is None:
            return True
        return bool(np.all(abs(real - theirs.real) <= step + theirs.step + 1e-3 * abs(real)))

    def with_weights(self, claim: str, real: Array) -> Hypothesis:
        return self.edit(claim, self.step.with_constant(1, real))

    @cached_property
    def bias(self) -> Constant:
        return _total_bias(self.segment, self.step)

    @cached_property
    def their_bias(self) -> Constant | None:
        other = self.trial.other
        if self.twin is None or other is None or not _bias_terms(other, self.twin):
            return None
        theirs = _total_bias(other, self.twin)
        return theirs if theirs.real.shape == self.bias.real.shape else None

    @cached_property
    def bias_in_doubt(self) -> bool:
        if not _bias_terms(self.segment, self.step):
            return False
        return self.their_bias is None or not same_numbers(self.bias, self.their_bias)

    def with_bias(self, claim: str, real: Array, base: Segment | None = None) -> Hypothesis:
        segment = base or self.segment
        step, at = _bias_terms(segment, segment.step_for(self.step.node))[-1]
        held = step.constants[at].real
        rest = self.bias.real - held.ravel()
        changed = step.with_constant(at, (real - rest).reshape(held.shape))
        return Hypothesis(claim, segment.edited(step, changed))

    def _unclamped(self, segment: Segment) -> Array:
        last = segment.main
        assert last is not None
        return segment.unclamped(segment.following(last)).evaluate(self.trial.inputs)

    @cached_property
    def _baseline(self) -> Array | None:
        found = self._unclamped(self.segment)
        usable = found.shape == self.trial.target.shape and found.dtype.kind == "f"
        return found if usable and self.trial.unsaturated.sum() >= _FEWEST_TO_FIT else None

    def fit(self, unit: Hypothesis) -> float | None:
        """The multiple of an edit that best closes the gap, by least squares."""
        if (baseline := self._baseline) is None:
            return None
        where = self.trial.unsaturated
        effect = (self._unclamped(unit.segment) - baseline)[where].astype(np.float64)
        with np.errstate(all="ignore"):
            amount = float(effect @ (self.trial.target - baseline)[where] / (effect @ effect))
        return amount if np.isfinite(amount) else None

    def bias_bounds(self) -> tuple[Array, Array] | None:
        """The least and the greatest bias of each channel that the values allow."""
        if (baseline := self._baseline) is None or baseline.shape[-1:] != self.bias.real.shape:
            return None
        target, rows = self.trial.target, (-1, baseline.shape[-1])
        wanted, slack = self.bias.real + target - baseline, self.trial.tolerance
        floor, ceiling = self.segment.final_clamp(saturating=True)
        low = np.where(target - slack > floor, wanted - slack, -np.inf)
        high = np.where(target + slack < ceiling, wanted + slack, np.inf)
        return low.reshape(rows).max(axis=0), high.reshape(rows).min(axis=0)

    def supposing(self, hypothesis: Hypothesis) -> Suspect:
        """The same layer, once `hypothesis` has been applied."""
        return Suspect(self.trial, hypothesis.segment, hypothesis.segment.step_for(self.step.node))

    @cached_property
    def channel_steps(self) -> Array | None:
        """The weights' scale for each output channel, from whichever side has several."""
        for weights in (self.weights, self.their_weights) if self.step.is_linear else ():
            if weights is not None and weights.step.size > 1 and np.ptp(weights.step):
                steps = np.broadcast_to(weights.step, weights.real.shape)
                return steps.reshape(len(steps), -1)[:, 0]
        return None
