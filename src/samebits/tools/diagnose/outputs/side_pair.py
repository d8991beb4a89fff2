"""Running both sides on the same inputs, for their outputs only."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samebits.ir import Array
from samebits.runners import RunFailure
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Feed, RunSpec, Side
from samebits.tools.diagnose.graph.input_mapping import InputMapping, map_inputs, refitted
from samebits.tools.diagnose.measures import agree, error_stats
from samebits.tools.diagnose.outputs.pairing import (
    OutputPair,
    OutputPairing,
    Outputs,
    dequantized_outputs,
)
from samebits.tools.diagnose.outputs.top1 import top1_agreement
from samebits.tools.diagnose.report.records import OutputError

_PAIRING_RUNS = 3


@dataclass(frozen=True, eq=False)
class PairedRun:
    """Both sides' outputs for one input, in A's layout.

    `history` has the inputs of a stateful model since it was loaded. It ends with this one.
    """

    history: Sequence[TestInput]
    outputs: dict[OutputPair, tuple[Array, Array]]

    @property
    def test_input(self) -> TestInput:
        return self.history[-1]

    @cached_property
    def nrmse_by_output(self) -> dict[OutputPair, float]:
        return {pair: pair.nrmse(*both) for pair, both in self.outputs.items()}

    @property
    def nrmse(self) -> float:
        return max(self.nrmse_by_output.values(), default=0.0)

    @cached_property
    def agrees(self) -> bool:
        return all(agree(*both) for both in self.outputs.values())

    @cached_property
    def is_equal(self) -> bool:
        return not any(
            error_stats(*both, pair.step).differing for pair, both in self.outputs.items()
        )

    @cached_property
    def finite_sides(self) -> int:
        """How many of the two sides gave neither a NaN nor an infinity."""
        sides = ([both[side] for both in self.outputs.values()] for side in (0, 1))
        return sum(all(np.isfinite(y).all() for y in outputs) for outputs in sides)

    @property
    def badness(self) -> tuple[bool, float, bool]:
        return not self.agrees, self.nrmse, not self.is_equal


def read_with(spec: RunSpec, mapping: InputMapping, feed: Feed, frozen: Collection[str]) -> Side:
    """B, read for the input that it gets when A gets `feed`."""
    theirs = [match.b.name for match in mapping if match.a.name in frozen]
    return Side(spec, map_inputs(mapping, feed), theirs)


class SidePair:
    """Two sides, and how B gets A's inputs: `mapping` is None for two runners of one file.

    `failures` has the sides that did not run the latest inputs.
    """

    def __init__(self, a: Side, b: Side, mapping: InputMapping | None, timeout: float):
        self.a, self.b, self.mapping, self.timeout = a, b, mapping, timeout
        self.pairing: OutputPairing | None = None
        self.failures: dict[Side, RunFailure] = {}
        self.is_stateful = a.is_stateful or b.is_stateful
        self.has_dump = bool(a.spec.dump or b.spec.dump)

    def mapping_for(self, feed: Feed) -> InputMapping | None:
        """For an input of other sizes. It raises an `InputError` if B does not take those."""
        return self.mapping and refitted(self.mapping, self.b.spec.interface, feed)

    def resized(self, feed: Feed) -> SidePair:
        """The same sides, read again for an input of other sizes."""
        mapping = self.mapping_for(feed)
        a = Side(self.a.spec, feed, self.a.frozen)
        if mapping is None:
            b = Side(self.b.spec, feed, a.frozen, like=a)
        else:
            b = read_with(self.b.spec, mapping, feed, a.frozen)
        for new, old in ((a, self.a), (b, self.b)):
            new.notes, new.shows = old.notes, old.shows
        return SidePair(a, b, mapping, self.timeout)

    def feeds(self, side: Side, test_inputs: Sequence[TestInput]) -> list[Feed]:
        mapping = self.mapping if side is self.b else None
        return [x.feed if mapping is None else map_inputs(mapping, x.feed) for x in test_inputs]

    def run(self, test_inputs: Sequence[TestInput]) -> list[PairedRun]:
        """Calls each side on `test_inputs` in turn, from its initial state. Empty if one fails."""
        self.failures = {}
        for side in (self.a, self.b):
            if any(side not in test_input.results for test_input in test_inputs):
                outcome = side.execute(self.feeds(side, test_inputs), self.timeout)
                if isinstance(outcome, RunFailure):
                    self.failures[side] = outcome
                    continue
                for test_input, result in zip(test_inputs, outcome):
                    test_input.results[side] = result
        if self.failures:
            return []
        mine, theirs = (
            [side.by_name(test_input.results[side]) for test_input in test_inputs]
            for side in (self.a, self.b)
        )
        return self.paired(test_inputs, mine, theirs)

    def paired(
        self, test_inputs: Sequence[TestInput], mine: Sequence[Outputs], theirs: Sequence[Outputs]
    ) -> list[PairedRun]:
        runs = [
            (dequantized_outputs(self.a, x), dequantized_outputs(self.b, y))
            for x, y in zip(mine, theirs)
        ]
        if runs and self.pairing is None:
            self.pairing = OutputPairing(self.a, self.b, runs[:_PAIRING_RUNS])
        pairs = self.pairing.pairs if self.pairing else []
        return [
            PairedRun(
                test_inputs[0 if self.is_stateful else at : at + 1], {x: x.of(*run) for x in pairs}
            )
            for at, run in enumerate(runs)
        ]


def output_errors(runs: Sequence[PairedRun]) -> tuple[OutputError, ...]:
    """The error of each output, over all of `runs`."""
    errors = []
    for pair in runs[0].outputs if runs else ():
        arrays = [run.outputs[pair] for run in runs]
        if len({y.shape for both in arrays for y in both}) > 1:
            arrays = [max(runs, key=lambda run: run.nrmse_by_output[pair]).outputs[pair]]
        x, y = (np.stack(side) for side in zip(*arrays))
        top1 = top1_agreement(x, y, pair.class_axis)
        errors.append(OutputError(pair.a, pair.b, error_stats(x, y, pair.step), *top1))
    return tuple(errors)
