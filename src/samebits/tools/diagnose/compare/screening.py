"""Running both sides on many inputs, for their outputs only. That is cheap, and layers are not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samebits.ir import Array
from samebits.runners import RunFailure
from samebits.tools.diagnose.capture.inputs import Probe
from samebits.tools.diagnose.capture.sides import Feed, ModelRun
from samebits.tools.diagnose.compare.differences import measure
from samebits.tools.diagnose.compare.number_formats import NumberFormat
from samebits.tools.diagnose.compare.outputs import (
    OutputPair,
    OutputPairing,
    Outputs,
    agree,
    real_outputs,
)
from samebits.tools.diagnose.compare.top1 import top1_agreement
from samebits.tools.diagnose.graph.input_mapping import InputMapping, map_inputs
from samebits.tools.diagnose.report.records import OutputError

_PAIRING_RUNS = 3


@dataclass(frozen=True, eq=False)
class Trial:
    """Both sides' outputs for one input, in A's layout.

    `history` has the inputs of a stateful model since it was loaded. It ends with this one.
    """

    history: Sequence[Probe]
    outputs: dict[OutputPair, tuple[Array, Array]]

    @property
    def probe(self) -> Probe:
        return self.history[-1]

    @cached_property
    def departures(self) -> dict[OutputPair, float]:
        return {pair: pair.departure(*both) for pair, both in self.outputs.items()}

    @property
    def departure(self) -> float:
        return max(self.departures.values(), default=0.0)

    @cached_property
    def agrees(self) -> bool:
        return all(agree(*both) for both in self.outputs.values())

    @cached_property
    def is_equal(self) -> bool:
        return not any(measure(*both, pair.step).differing for pair, both in self.outputs.items())

    @cached_property
    def finite_sides(self) -> int:
        """How many of the two sides gave neither a NaN nor an infinity."""
        sides = ([both[side] for both in self.outputs.values()] for side in (0, 1))
        return sum(all(np.isfinite(y).all() for y in outputs) for outputs in sides)

    @property
    def badness(self) -> tuple[bool, float, bool]:
        return not self.agrees, self.departure, not self.is_equal


class Screen:
    """Two sides, and how B gets A's inputs: `mapping` is None for two runners of one file.

    `failures` has the sides that did not run the latest inputs.
    """

    def __init__(self, a: ModelRun, b: ModelRun, mapping: InputMapping | None, timeout: float):
        self.a, self.b, self.mapping, self.timeout = a, b, mapping, timeout
        self.pairing: OutputPairing | None = None
        self.failures: dict[ModelRun, RunFailure] = {}
        self.is_stateful = a.is_stateful or b.is_stateful

    def feeds(self, side: ModelRun, probes: Sequence[Probe]) -> list[Feed]:
        mapping = self.mapping if side is self.b else None
        return [x.feed if mapping is None else map_inputs(mapping, x.feed) for x in probes]

    def run(self, probes: Sequence[Probe]) -> list[Trial]:
        """Calls each side on `probes` in turn, from its initial state. Empty if one fails."""
        self.failures = {}
        for side in (self.a, self.b):
            if any(side not in probe.results for probe in probes):
                outcome = side.execute(self.feeds(side, probes), self.timeout)
                if isinstance(outcome, RunFailure):
                    self.failures[side] = outcome
                    continue
                for probe, result in zip(probes, outcome):
                    probe.results[side] = result
        if self.failures:
            return []
        mine, theirs = (
            [side.by_name(probe.results[side]) for probe in probes] for side in (self.a, self.b)
        )
        return self.trials(probes, mine, theirs)

    def trials(
        self, probes: Sequence[Probe], mine: Sequence[Outputs], theirs: Sequence[Outputs]
    ) -> list[Trial]:
        runs = [(real_outputs(self.a, x), real_outputs(self.b, y)) for x, y in zip(mine, theirs)]
        if runs and self.pairing is None:
            self.pairing = OutputPairing(self.a, self.b, runs[:_PAIRING_RUNS])
        pairs = self.pairing.pairs if self.pairing else []
        return [
            Trial(probes[0 if self.is_stateful else at : at + 1], {x: x.of(*run) for x in pairs})
            for at, run in enumerate(runs)
        ]


def fair(trials: Sequence[Trial], numbers: NumberFormat) -> list[Trial]:
    """Leaves out generated inputs that lie outside the model's domain, unless all of them do.

    A NaN on one side only is a difference, except on extreme data or against integers.
    """

    def is_inside(trial: Trial) -> bool:
        needed = 2 if trial.probe.extreme or numbers is NumberFormat.INTEGERS else 1
        return not trial.probe.generated or trial.finite_sides >= needed

    kept = list(filter(is_inside, trials))
    return kept if any(not x.probe.extreme for x in kept) else list(trials)


def output_errors(trials: Sequence[Trial]) -> tuple[OutputError, ...]:
    """The error of each output, over all of `trials`."""
    errors = []
    for pair in trials[0].outputs if trials else ():
        runs = [trial.outputs[pair] for trial in trials]
        if len({y.shape for both in runs for y in both}) > 1:
            runs = [max(trials, key=lambda trial: trial.departures[pair]).outputs[pair]]
        x, y = (np.stack(side) for side in zip(*runs))
        top1 = top1_agreement(x, y, pair.class_axis)
        errors.append(OutputError(pair.a, pair.b, measure(x, y, pair.step), *top1))
    return tuple(errors)
