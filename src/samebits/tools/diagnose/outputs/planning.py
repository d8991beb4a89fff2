"""Choosing the inputs to screen: as many as are cheap, in sequence for a model with state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from samebits.inputs.accepted import check_given
from samebits.runners import RunFailure, execute
from samebits.runners.runtime import Feedback
from samebits.tools.diagnose.capture.feedback import feedback_of, zeros_for
from samebits.tools.diagnose.capture.generated import EXTREME, ORDINARY, SEARCHING
from samebits.tools.diagnose.capture.inputs import InputGenerator, InputSource, TestInput
from samebits.tools.diagnose.capture.sides import Feed
from samebits.tools.diagnose.graph.input_mapping import is_numeric
from samebits.tools.diagnose.outputs.side_pair import SidePair

T = TypeVar("T")

STEPS = 32
_FEWEST_STEPS, _SEARCH_STEPS = 8, 256
_SECONDS, _BYTES = 3.0, 32 << 20  # for one round of screening
# Rough multiply-adds a second. They are estimated and not timed, so that a report is repeatable.
_SPEEDS = {"reference": 3e7, "litert-ref": 3e8, "micro": 3e8, "tosa-ref": 1e8}
_USUAL_SPEED = 1e10
_BLENDS = (0.1, 0.3, 0.05, 0.2, 0.5, 0.15, 0.4, 0.25)
_BY_PRIORITY = (*ORDINARY[:3], EXTREME[0], *ORDINARY[3:5], *EXTREME[1:], *ORDINARY[5:])


def _affordable_calls(sides: SidePair, like: Feed) -> int:
    seconds, size = 1e-9, 1 + sum(np.asarray(x).nbytes for x in like.values())
    for side in (sides.a, sides.b):
        work = side.network.cost if side.network else 100 * len(side.spec.source.content)
        seconds += work / _SPEEDS.get(side.spec.runner_name, _USUAL_SPEED)
        size += sum(y.type.nbytes for y in side.network.graph.results) if side.network else 0
    return int(min(_SECONDS / seconds, _BYTES / size))


class InputPlan:
    """The inputs for two sides. `feedback` is the explicit state that both of them have."""

    def __init__(self, sides: SidePair, source: InputSource, like: Feed):
        self._sides, self._source, self._like = sides, source, like
        self.generator = InputGenerator(sides.a, sides.b, sides.mapping or (), like)
        self._calls = _affordable_calls(sides, like)
        self.steps = source.steps or min(max(self._calls, _FEWEST_STEPS), STEPS)
        self.feedback = self._explicit_state()

    def test_inputs(self) -> list[TestInput]:
        """The user's input or generated ones. A stateful model gets one for each of `steps`."""
        a, calls = self._sides.a, self.steps if self._sides.is_stateful else 1
        if not self._source.is_generated:
            if a.network:
                check_given(a.network.checked, a.network.profile, self._like)
            return [TestInput(self._like, "the given input") for _ in range(calls)]
        if not self._sides.is_stateful:
            distributions = sorted(_BY_PRIORITY[: max(self._calls, 2)], key=lambda x: x.extreme)
            return self.generator.drawn(
                distributions if self.generator.roles else distributions[:1]
            )
        extreme = EXTREME if calls > _FEWEST_STEPS else ()  # last, since they stay in the state
        return self.generator.drawn([*_cycled(ORDINARY, calls - len(extreme)), *extreme])

    def searching(self) -> list[TestInput]:
        """More inputs, and more unlike each other, for a difference that none has shown so far."""
        if self._sides.is_stateful:
            calls = self._source.steps or min(max(self._calls, self.steps), _SEARCH_STEPS)
            distributions = [*_cycled(ORDINARY, calls - len(SEARCHING)), *SEARCHING]
            return self.generator.drawn(distributions[:calls])
        # Inputs near the user's keep what it showed in a layer, and may not saturate the outputs.
        shares = () if self._source.is_generated else _BLENDS[: self._calls // 2]
        near = list(map(self.generator.blended, itertools.cycle(ORDINARY), shares))
        distributions = [*ORDINARY[:3], *SEARCHING][: max(self._calls - len(near), 2)]
        return [*near, *self.generator.drawn(distributions)]

    def _explicit_state(self) -> list[Feedback]:
        a = self._sides.a
        if a.spec.feedback or self._sides.is_stateful or self.steps == 1:
            return []
        model, roles = a.spec.interface, self.generator.roles
        shapes = {x.name: x.static_shape for x in model.outputs if x.static_shape is not None}
        shapes |= (
            {name: y.shape for name, y in a.network.graph.outputs.items()} if a.network else {}
        )
        initial = {name: self._like[name] for name in roles if self._like[name].size}
        if self._source.is_generated:
            initial = {name: zeros_for(roles[name].info, x.shape) for name, x in initial.items()}
        # Names may say nothing. State is then what follows the first input, if an output remains.
        unnamed = [x.name for x in model.inputs[1:] if is_numeric(x)]
        found = feedback_of(model, initial, shapes, unnamed)
        if len(found) == len(model.outputs) and not self._source.steps:
            return feedback_of(model, initial, shapes, ())
        return found

    def fed_back(self, test_inputs: Sequence[TestInput]) -> list[TestInput]:
        """Successive calls, in which both sides get the state that A's previous call returned."""
        a, calls = self._sides.a, _cycled([x for x in test_inputs if not x.extreme], self.steps)
        if not self.feedback or a.spec.runner is None:
            return []
        names = [x.input for x in self.feedback]
        feeds = [
            {k: x for k, x in test_input.feed.items() if k not in names} for test_input in calls
        ]
        job = replace(a.job(), feedback=self.feedback)
        results = execute(a.spec.runner, job, feeds, self._sides.timeout)
        if isinstance(results, RunFailure):  # these outputs are no valid inputs, and so no state
            self.feedback = []
            return []
        states = [[x.initial for x in self.feedback], *(x.outputs[-len(names) :] for x in results)]
        return [
            TestInput(
                {**x.feed, **dict(zip(names, state))}, f"call {at + 1} of {x.name}", x.generated
            )
            for at, (x, state) in enumerate(zip(calls, states))
        ]


def _cycled(items: Sequence[T], count: int) -> list[T]:
    return list(itertools.islice(itertools.cycle(items), max(count, 0)))
