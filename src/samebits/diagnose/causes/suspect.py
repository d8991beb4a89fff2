"""What a cause is, and what its rule gets to look at."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samebits import layers
from samebits.diagnose.reals import Constant, step_of
from samebits.diagnose.segments import Segment, Step
from samebits.diagnose.trials import Trial, counterpart, same_numbers
from samebits.ir import Array


class Hypothesis(NamedTuple):
    """`claim` completes a sentence whose subject is the side that made the target."""

    claim: str
    segment: Segment


@dataclass(frozen=True)
class Cause:
    """`rule` proposes edits of a step. It proves nothing: only reproducing the values does."""

    name: str
    rule: Callable[[Suspect], Iterable[Hypothesis]]
    fix: str


def _bias_terms(segment: Segment, linear: Step) -> list[tuple[Step, int]]:
    """Where the layer's bias is: among its own operands, or in an addition that follows."""
    terms = [(linear, 2)]
    for step in segment.following(linear)[1:]:
        if isinstance(step.op, layers.Binary):
            ((at, constant),) = step.constants.items()
            if step.op.function != "add" or constant.real.size != len(linear.constants[2].real):
                break
            terms.append((step, at))
    return terms


def _total_bias(segment: Segment, linear: Step) -> Constant:
    terms = [step.constants[at] for step, at in _bias_terms(segment, linear)]
    if len(terms) == 1:
        return terms[0]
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

    def with_weights(self, claim: str, real: Array) -> Hypothesis:
        return self.edit(claim, self.step.with_constant(1, real))

    @cached_property
    def bias(self) -> Constant:
        return _total_bias(self.segment, self.step)

    @cached_property
    def their_bias(self) -> Constant | None:
        if self.twin is None or self.trial.other is None:
            return None
        theirs = _total_bias(self.trial.other, self.twin)
        return theirs if theirs.real.shape == self.bias.real.shape else None

    @cached_property
    def bias_in_doubt(self) -> bool:
        if not self.step.is_linear:
            return False
        return self.their_bias is None or not same_numbers(self.bias, self.their_bias)

    def with_bias(self, claim: str, real: Array, base: Segment | None = None) -> Hypothesis:
        segment = base or self.segment
        linear = next(step for step in segment.steps if step.node is self.step.node)
        step, at = _bias_terms(segment, linear)[-1]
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
        return found if usable and self.trial.unsaturated.sum() > 1 else None

    def fit(self, unit: Hypothesis) -> float | None:
        """The multiple of an edit that best closes the gap, by least squares."""
        if (baseline := self._baseline) is None:
            return None
        where = self.trial.unsaturated
        effect = (self._unclamped(unit.segment) - baseline)[where].astype(np.float64)
        with np.errstate(all="ignore"):
            amount = float(effect @ (self.trial.target - baseline)[where] / (effect @ effect))
        return amount if np.isfinite(amount) else None

    @cached_property
    def implied_bias(self) -> Array | None:
        """The other file's bias, or else the one that the values suggest."""
        if self.their_bias is not None:
            return self.their_bias.real
        if (baseline := self._baseline) is None or baseline.shape[-1:] != self.bias.real.shape:
            return None
        rows = (-1, baseline.shape[-1])
        gaps, where = (
            (self.trial.target - baseline).reshape(rows),
            self.trial.unsaturated.reshape(rows),
        )
        inside = np.sum(gaps, axis=0, where=where) / np.maximum(where.sum(axis=0), 1)
        return np.asarray(self.bias.real + np.where(where.any(axis=0), inside, gaps.min(axis=0)))

    def supposing(self, hypothesis: Hypothesis) -> Suspect:
        """The same layer, once `hypothesis` has been applied."""
        step = next(step for step in hypothesis.segment.steps if step.node is self.step.node)
        return Suspect(self.trial, hypothesis.segment, step)

    @cached_property
    def channel_steps(self) -> Array | None:
        """The weights' scale for each output channel, from whichever side has several."""
        for weights in (self.weights, self.their_weights):
            if weights is not None and weights.step.size > 1 and np.ptp(weights.step):
                steps = np.broadcast_to(weights.step, weights.real.shape)
                return steps.reshape(len(steps), -1)[:, 0]
        return None
