"""Gathering the evidence on two sides, and writing the report.

Many inputs are screened by their outputs. The layers are examined on the worst one, and on another
only if that might show more.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from samebits.progress import activity
from samebits.runners import RunFailure
from samebits.tools.diagnose.capture.inputs import Probe, TestInput
from samebits.tools.diagnose.capture.sides import ModelRun, same_bits
from samebits.tools.diagnose.compare import matching, repro, signal_loss, state, verdict
from samebits.tools.diagnose.compare.blind_outputs import are_coarse, blind_outputs, real_data
from samebits.tools.diagnose.compare.context import with_context
from samebits.tools.diagnose.compare.data_set import WORST_SAMPLES, DataScreening, add_outputs
from samebits.tools.diagnose.compare.failures import with_failures
from samebits.tools.diagnose.compare.layer_by_layer import Examination, examine
from samebits.tools.diagnose.compare.number_formats import NumberFormat
from samebits.tools.diagnose.compare.outputs import CLEARLY
from samebits.tools.diagnose.compare.planning import Plan
from samebits.tools.diagnose.compare.screening import Screen, Trial, fair, output_errors
from samebits.tools.diagnose.compare.unexercised import table_probes, unexercised
from samebits.tools.diagnose.compare.verdict import Evidence
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding

_EXAMINED_CALLS = 8  # a stateful model is watched for this long, or until the outputs part


def _worst(trials: Sequence[Trial]) -> Trial:
    """In a sequence of calls, that is the first in which most of the difference shows."""
    worst = max(trials, key=lambda trial: trial.badness)
    earlier = (x for x in trials if x.probe in worst.history and x.agrees == worst.agrees)
    return next((x for x in earlier if x.departure >= worst.departure / 2 > 0), worst)


def _median(trials: Sequence[Trial]) -> Trial:
    return sorted(trials, key=lambda trial: trial.departure)[(len(trials) - 1) // 2]


class Investigation:
    """`known` has the faults that setting the sides up has shown.

    Attributes:
        trials: every fair run of both sides so far.
        data: the screening of the user's data set, if there is one.
    """

    def __init__(self, screen: Screen, test_input: TestInput, known: Sequence[Finding] = ()):
        self.screen, self._test_input = screen, test_input
        self._known, self._notes = list(known), list[str]()
        self.trials: list[Trial] = []
        self._further: list[Trial] = []
        self._shown: list[Trial] = []  # the one with the fault, if it is not among `trials`
        self.data: DataScreening | None = None
        self._probes: Sequence[Probe] = ()
        self._aligned: list[LayerPair] | None = None
        self._plan = Plan(screen, test_input, test_input.feed)
        sides = screen.a, screen.b
        self._is_dump = any(side.spec.dump for side in sides)
        self._numbers = NumberFormat.coarsest(sides)

    @activity("running both sides")
    def screen_inputs(self, probes: Sequence[Probe] | None = None) -> None:
        """Runs both sides on the data set, or else on `probes`, which default to the plan's."""
        screen, plan = self.screen, self._plan
        if self._test_input.dataset:
            probes = self._screen_data()
            screen, plan = self.screen, self._plan
        self._probes = probes = probes or plan.probes()
        if self._is_dump:
            return
        trials = screen.run(probes)
        hangs = any(x.kind == "hang" for x in screen.failures.values())
        if not trials and not hangs and probes[-1].extreme:  # the model need not accept such data
            trials = screen.run([x for x in probes if not x.extreme])
        if trials and (calls := plan.fed_back(probes)):
            trials += screen.run(calls)
            pairs = ", ".join(f"{x.output} to {x.input}" for x in plan.feedback[:3])
            more = " and more" * (len(plan.feedback) > 3)
            self._notes.append(f"For {len(calls)} calls, A's state was fed back: {pairs}{more}.")
        self.trials = fair(trials, self._numbers)

    def _screen_data(self) -> list[Probe]:
        screen, test_input = self.screen, self._test_input
        self.data = DataScreening(screen, test_input, self._plan.steps)
        self._notes += self.data.notes
        feed = self.data.probes[0].feed
        if any(x.shape != feed[name].shape for name, x in test_input.feed.items()):
            self.screen = matching.for_shapes_of(screen, feed)
        self._plan = Plan(self.screen, test_input, feed)
        return self.data.probes

    def digest(self) -> bytes:
        """Identifies the bits of B's outputs on the inputs that every runner of a model gets."""
        if self.data:
            return self.data.digest.digest()
        digest = hashlib.sha256()
        for probe in (x for x in self._probes if self.screen.b in x.results):
            add_outputs(digest, probe.results[self.screen.b])
        return digest.digest()

    def report(self, probes: Sequence[Probe] | None = None) -> DiffReport:
        if not self._probes:
            self.screen_inputs(probes)
        a, b = self.screen.a, self.screen.b
        if failures := self.screen.failures:
            return self._failure_report(failures)
        if not (a.network and b.network) and not self._is_dump:
            return with_context(self._assembled(self._without_layers(), None), a, b)
        if self._is_dump:
            exam = self._examine(self._probes[:1], 0)
            self.trials = self.screen.trials(self._probes[:1], *(x.outputs for x in exam.sides))
            trial, evidence = self.trials[0], self._weigh(exam, self.trials[0])
        else:
            exam, evidence = self._look_at(trial := _worst(self._usual))
        # An examination holds every tensor of both sides, so each is dropped before the next.
        if not evidence.faults and (median := self._drifting(exam, trial)):
            if median is not trial:
                del exam, evidence
                exam, evidence = self._look_at(median)
            self._judge_drift(exam, median, evidence)
        if evidence.faults or self._is_dump:
            return self._finished(exam, evidence)
        evidence.open += unexercised(exam, self._numbers.is_lossy)
        report, has_doubts = self._finished(exam, evidence), bool(evidence.open or evidence.doubts)
        del exam, evidence
        return next(filter(None, map(self._fault_on, self._promising(trial, has_doubts))), report)

    def _finished(self, exam: Examination, evidence: Evidence) -> DiffReport:
        report = self._assembled(evidence, exam)
        failed = any(side.failure for side in exam.sides)
        report = with_failures(report, *exam.sides, self.screen.timeout) if failed else report
        return with_context(report, *exam.sides)

    @property
    def _usual(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.probe.extreme]

    def _examine(self, probes: Sequence[Probe], call: int) -> Examination:
        """Runs both sides on `probes` with their tensors watched, and tests the layers."""
        screen, sides = self.screen, []
        for network in filter(None, (screen.a.network, screen.b.network)):
            network.release()  # the runtimes need the memory
        for side in (screen.a, screen.b):
            results = [x.results[side] for x in probes if side in x.results]
            plain = screen.failures.get(side) or (results if len(results) == len(probes) else None)
            sides.append(run := side.again())
            with activity(f"watching {side.spec.runner_name}"):
                run.run(screen.feeds(side, probes), screen.timeout, plain)
        if screen.mapping is not None and self._aligned is None:
            with activity("aligning the layers"):
                self._aligned = matching.align(sides[0], sides[1], screen.mapping).pairs()
        return examine((sides[0], sides[1]), self._aligned, call)

    def _related(self, trial: Trial) -> list[Trial]:
        """The trials that are calls of one sequence with it."""
        return [x for x in (*self.trials, *self._further) if x.history[0] is trial.history[0]]

    def _look_at(self, trial: Trial) -> tuple[Examination, Evidence]:
        later = [x.history for x in self._related(trial) if len(x.history) <= _EXAMINED_CALLS]
        exam = self._examine(max([trial.history, *later], key=len), len(trial.history) - 1)
        return exam, self._weigh(exam, trial)

    def _weigh(self, exam: Examination, trial: Trial) -> Evidence:
        rounds = any(x.cause == "fp16" for suspect in exam.suspects for x in suspect.findings)
        if rounds or any(trace.precision for trace in exam.traces):
            self._numbers = max(self._numbers, NumberFormat.FLOAT16)
        is_partial = len(trial.outputs) < len(self.screen.a.spec.interface.outputs)
        # A dump's tensors are all that the device shows, unless its outputs can tell.
        is_blind = is_partial or (self._is_dump and are_coarse(self.trials))
        # Our bits copy a runtime's known faults, so a runner is not cleared by giving the same.
        is_blind |= self.screen.a.shows == "nothing" and all(x.is_equal for x in self.trials)
        evidence = verdict.faults_of(
            exam, trial, self.trials, self._related(trial), self._numbers, is_blind
        )
        # A layer that is proved wrong on equal states spoils the state, and not the reverse.
        findings = ((s.call, x) for s in evidence.standing for x in s.findings)
        first = (x for call, x in findings if call is None or x.operator == "Lstm")
        is_open = self.screen.is_stateful and not any(x.proved for x in first)
        # A runner that mishandles its state fails the replay of a layer that reads it.
        is_open &= self.screen.mapping is not None or bool(exam.suspects)
        if is_open and (fault := state.internal_fault(exam, trial)):
            return Evidence([fault])
        if fault := state.unread_state(self.screen, self._plan.feedback, exam, trial):
            return Evidence([fault])
        if fault := state.fed_back_fault(self.screen, self._plan.feedback, self.trials):
            evidence.faults = [fault, *(x for x in evidence.faults if x.proved)]
        lost = [] if trial.probe.generated else list(signal_loss.lost_inputs(self.screen, trial))
        if lost and signal_loss.score_departure(exam, trial, True) >= verdict.NOTICEABLE:
            # The ranges of the later layers are then as wrong, and look like clamps.
            others = ("activation", "calibration", "parameter", "preprocessing", "unknown")
            evidence.faults = [*lost, *(x for x in evidence.faults if x.cause not in others)]
        return evidence

    def _drifting(self, exam: Examination, worst: Trial) -> Trial | None:
        """With no layer at fault, the trial to judge by if the results are far apart even so."""
        lossy, median = self._numbers.is_lossy, _median(self._usual)
        if self.screen.is_stateful and not lossy:
            median = worst  # the calls before the state is used say nothing
        threshold = verdict.TOO_FAR[self._numbers]
        is_far = median.departure >= threshold
        is_far = is_far and signal_loss.score_departure(exam, worst, lossy) >= threshold
        has_steps = self._numbers is NumberFormat.INTEGERS
        return median if is_far or (has_steps and signal_loss.too_coarse(exam, worst, ())) else None

    def _judge_drift(self, exam: Examination, median: Trial, evidence: Evidence) -> None:
        if evidence.faults:
            return
        nearest = min(self._usual, key=lambda trial: trial.departure)
        verdict.far_apart(exam, median, nearest, self._numbers, evidence)
        is_late = median.history[1:] and self._related(median)[0].agrees
        if evidence.faults and is_late and (parted := state.unexplained_state(*exam.traces)):
            evidence.faults = [parted]

    def _fault_on(self, trial: Trial) -> DiffReport | None:
        """The report, if a further input shows a fault."""
        exam, evidence = self._look_at(trial)
        if not evidence.faults:
            return None
        if trial.probe.generated and not self._test_input.is_generated:
            evidence.notes.append("The fault does not reach the outputs on your own input.")
        evidence.notes.append(f"The fault shows on {trial.probe.name}.")
        self._shown = [trial]
        return self._finished(exam, evidence)

    def _promising(self, seen: Trial, has_doubts: bool) -> Iterator[Trial]:
        least = verdict.TOO_FAR[NumberFormat.FLOAT32]  # extreme data magnifies float32's rounding

        def stands_out(trial: Trial) -> bool:
            # Rounding alone can move quantised outputs as far as the doubtful layer does.
            usual = 0 if has_doubts else CLEARLY * seen.departure
            return not trial.agrees and trial.departure > max(usual, least)

        if self.data and not self.screen.is_stateful:
            ranked = sorted(self._usual, key=lambda trial: trial.badness, reverse=True)
            yield from (x for x in ranked[:WORST_SAMPLES] if x is not seen and not x.agrees)
        for probe in table_probes(self.screen, seen.probe):
            yield from (x for x in self._screened([probe]) if not x.agrees)
        if extreme := [x for x in self.trials if x.probe.extreme and stands_out(x)]:
            yield _worst(extreme)
        if has_doubts and (found := self._screened(self._plan.searching())):
            near = [x for x in found if not x.probe.extreme]
            worst = dict.fromkeys(_worst(group) for group in (near, found) if group)
            yield from (x for x in worst if not x.agrees)

    def _screened(self, probes: Sequence[Probe]) -> list[Trial]:
        """The new trials. A side may refuse these inputs, which are of our own making."""
        trials = fair(self.screen.run(probes), self._numbers)
        self.screen.failures = {}
        self._further += trials
        return trials

    def _without_layers(self) -> Evidence:
        a, usual = self.screen.a, self._usual
        is_repeatable = True
        if not (a.is_stateful or all(x.agrees for x in usual)):
            twice = a.execute([usual[0].probe.feed] * 2, self.screen.timeout)
            is_repeatable = isinstance(twice, RunFailure) or same_bits(*(x.outputs for x in twice))
        self.trials = usual
        evidence = verdict.by_outputs(usual, _median(usual), is_repeatable)
        roles = self._plan.generator.roles.values() if self._test_input.is_generated else ()
        if self.screen.mapping and (ids := [x.info.name for x in roles if x.may_be_ids]):
            text = f"The range of {', '.join(ids)} is unknown, so only 0 and 1 were tried."
            evidence.lacking.append(f"{text} {real_data()}")
        return evidence

    def _failure_report(self, failures: Mapping[ModelRun, RunFailure]) -> DiffReport:
        """Tests the layers all the same, with a failed side's tensors computed from its file."""
        sides, exam, evidence = (self.screen.a.again(), self.screen.b.again()), None, Evidence()
        if all(side.network for side in sides):
            exam = self._examine(self._probes[:1], 0)
            evidence.standing = [x for x in exam.suspects if not x.saturates]
            evidence.faults = [x for s in evidence.standing for x in s.findings if x.proved]
        for side, original in zip(sides, (self.screen.a, self.screen.b)):
            side.failure = failures.get(original)
        self.trials = []
        report = with_failures(self._assembled(evidence, exam), *sides, self.screen.timeout)
        return with_context(report, *(exam.sides if exam else sides))

    def _assembled(self, evidence: Evidence, exam: Examination | None) -> DiffReport:
        a, b, pairing = self.screen.a, self.screen.b, self.screen.pairing
        unpaired = pairing.findings if pairing else []
        misnamed = [x for x in unpaired if x.proved]
        lone = [x for x in unpaired if not x.proved]
        evidence.faults = [*self._known, *misnamed, *evidence.faults, *lone]
        if not evidence.faults and not self.screen.failures:
            evidence.lacking += blind_outputs(self._usual, exam)
        shown = [*self._usual, *self._shown]
        outputs = output_errors(self.trials if all(x.is_equal for x in shown) else shown)
        rows = exam.rows_with(evidence.standing, evidence.faults) if exam else ()
        errors = [x.error for x in outputs] or [x.accumulated for x in rows if x.accumulated]
        outcome = evidence.verdict(any(x.differing for x in errors))
        rounding = [*evidence.harmless, *(exam.rounding if exam else ())]
        notes = [*(exam.notes if exam else (*a.notes, *b.notes)), *evidence.notes, *self._notes]
        if self._test_input.is_generated:
            notes.append("No input was given, so this used seeded generated data.")
        unread = (
            f"every layer, since samebits cannot read the model: {a.read_error or b.read_error}"
        )
        first = next((x.located for x in evidence.standing if x.located), None)
        return DiffReport(
            outcome,
            str(a.spec),
            str(b.spec),
            findings=(*evidence.faults, *rounding) if outcome != "identical" else (),
            outputs=outputs,
            layers=rows,
            unaligned=exam.unaligned if exam else (unread,),
            notes=tuple(dict.fromkeys(notes)),
            lacking=evidence.reasons() if outcome == "inconclusive" else (),
            _repro=partial(repro.write, exam.sides, first) if exam and first else None,
        )
