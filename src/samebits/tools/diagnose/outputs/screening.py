"""Running many inputs through both sides, to find the few whose layers are worth examining."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from samebits.progress import activity
from samebits.tools.diagnose.capture.inputs import InputSource, TestInput
from samebits.tools.diagnose.graph.input_mapping import shapes_of
from samebits.tools.diagnose.outputs.data_set import DataScreening, add_outputs
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.planning import InputPlan
from samebits.tools.diagnose.outputs.side_pair import PairedRun, SidePair
from samebits.tools.diagnose.report.text import some_of


def worst_of(runs: Sequence[PairedRun]) -> PairedRun:
    """In a sequence of calls, that is the first in which most of the difference shows."""
    worst = max(runs, key=lambda run: run.badness)
    earlier = (x for x in runs if x.test_input in worst.history and x.agrees == worst.agrees)
    return next((x for x in earlier if x.nrmse >= worst.nrmse / 2 > 0), worst)


class Screening:
    """Runs both sides on the user's data set, or else on `test_inputs`, by default the plan's.

    A dump is not run. Its one run is added once it has been read.

    Attributes:
        runs: one for each input that lies in the model's domain.
        numbers: the coarsest numbers that either side is known to use.
        data: the screening of the data set, if there is one.
    """

    def __init__(self, sides: SidePair, source: InputSource, test_inputs: Sequence[TestInput] = ()):
        self.sides, self.source = sides, source
        self.numbers = NumberFormat.coarsest((sides.a, sides.b))
        self.notes: list[str] = []
        self.runs: list[PairedRun] = []
        self._further: list[PairedRun] = []
        with activity("running both sides"):
            self.plan = InputPlan(sides, source, source.feed)
            self.data = self._screen_data() if source.dataset else None
            given = self.data.test_inputs if self.data else test_inputs
            self.test_inputs = given or self.plan.test_inputs()
            if not sides.has_dump:
                self.runs = self._in_domain(self._screen())

    def _screen_data(self) -> DataScreening:
        data = DataScreening(self.sides, self.source, self.plan.steps)
        self.notes += data.notes
        feed = data.test_inputs[0].feed
        if shapes_of(feed) != shapes_of(self.source.feed):
            self.sides = self.sides.resized(feed)
        self.plan = InputPlan(self.sides, self.source, feed)
        return data

    def _screen(self) -> list[PairedRun]:
        sides, test_inputs = self.sides, self.test_inputs
        runs = sides.run(test_inputs)
        hangs = any(x.kind == "hang" for x in sides.failures.values())
        if not runs and not hangs and test_inputs[-1].extreme:  # the model need not take such data
            runs = sides.run([x for x in test_inputs if not x.extreme])
        if runs and (calls := self.plan.fed_back(test_inputs)):
            runs += sides.run(calls)
            pairs = some_of([f"{x.output} to {x.input}" for x in self.plan.feedback])
            self.notes.append(f"For {len(calls)} calls, A's state was fed back: {pairs}.")
        return runs

    def _in_domain(self, runs: Sequence[PairedRun]) -> list[PairedRun]:
        """Leaves out generated inputs that lie outside the model's domain, unless all of them do.

        A NaN on one side only is a difference, except on extreme data or against integers.
        """

        def is_inside(run: PairedRun) -> bool:
            needed = 2 if run.test_input.extreme or self.numbers is NumberFormat.INTEGERS else 1
            return not run.test_input.generated or run.finite_sides >= needed

        kept = list(filter(is_inside, runs))
        return kept if any(not x.test_input.extreme for x in kept) else list(runs)

    def run_further(self, test_inputs: Sequence[TestInput]) -> list[PairedRun]:
        """A side may refuse these inputs, since they are ours and not the user's."""
        runs = self._in_domain(self.sides.run(test_inputs))
        self.sides.failures = {}
        self._further += runs
        return runs

    @property
    def ordinary(self) -> list[PairedRun]:
        """The runs on data that is not extreme."""
        return [run for run in self.runs if not run.test_input.extreme]

    @property
    def median(self) -> PairedRun:
        ranked = sorted(self.ordinary, key=lambda run: run.nrmse)
        return ranked[(len(ranked) - 1) // 2]

    def sequence_of(self, run: PairedRun) -> list[PairedRun]:
        """The runs that are calls of one sequence with it. Without state, that is itself."""
        return [x for x in (*self.runs, *self._further) if x.history[0] is run.history[0]]

    def digest(self) -> bytes:
        """Identifies the bits of B's outputs on the inputs that every runner of a model gets."""
        if self.data:
            return self.data.digest.digest()
        digest, b = hashlib.sha256(), self.sides.b
        for test_input in (x for x in self.test_inputs if b in x.results):
            add_outputs(digest, test_input.results[b])
        return digest.digest()
