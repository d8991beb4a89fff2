"""Gathering the evidence on two sides whose outputs have been screened, and writing the report.

The layers are examined on the worst input, and on another only if that might show more.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata

from samebits.__about__ import __version__
from samebits.progress import activity
from samebits.runners import Runner
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.compare.failures import with_failures
from samebits.tools.diagnose.compare.matching import align
from samebits.tools.diagnose.compare.next_round import next_round
from samebits.tools.diagnose.compare.repro import write_repro
from samebits.tools.diagnose.compare.surroundings import with_surroundings
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.layerwise.examination import Examination, examine
from samebits.tools.diagnose.measures import CLEARLY
from samebits.tools.diagnose.outputs.data_set import WORST_SAMPLES
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.screening import Screening, worst_of
from samebits.tools.diagnose.outputs.side_pair import PairedRun, output_errors
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import percent
from samebits.tools.diagnose.verdict.blind_outputs import blind_outputs, weigh_outputs
from samebits.tools.diagnose.verdict.evidence import Evidence
from samebits.tools.diagnose.verdict.signal_loss import add_signal_loss, run_with_lost_signal
from samebits.tools.diagnose.verdict.state import unexplained_state
from samebits.tools.diagnose.verdict.unexercised import table_inputs, unexercised
from samebits.tools.diagnose.verdict.weighing import weigh

_EXAMINED_CALLS = 8  # a stateful model is watched for this long, or until the outputs part
_NOTICEABLE = 0.1  # an NRMSE of the outputs that deserves a note, though it is only rounding


def versions(runners: Iterable[Runner | None]) -> dict[str, str]:
    """The runtimes ran in other processes, so they are not imported for this."""
    found = {"samebits": __version__}
    for package in dict.fromkeys(x.package for x in runners if x and x.package):
        with suppress(metadata.PackageNotFoundError):
            found[package.replace("_", "-")] = metadata.version(package)
    return found


class Investigation:
    """`known` has the faults that setting the sides up has shown."""

    def __init__(self, screening: Screening, known: Sequence[Finding] = ()):
        self._screening, self._sides, self._known = screening, screening.sides, known
        self._aligned: list[LayerPair] | None = None

    def report(self) -> DiffReport:
        screening, sides = self._screening, self._sides
        if sides.failures:
            return self._failure_report()
        if sides.has_dump:
            exam = self._examine(given := screening.test_inputs[:1], 0)
            screening.runs = sides.paired(given, *(x.outputs for x in exam.sides))
            run = screening.runs[0]
            evidence = weigh(exam, run, screening)
        elif sides.a.network and sides.b.network:
            exam, evidence = self._look_at(run := worst_of(screening.ordinary))
        else:
            screening.runs = screening.ordinary
            return self._written(weigh_outputs(screening), None)
        # An examination holds every tensor of both sides, so each is dropped before the next.
        if not evidence.faults and (median := run_with_lost_signal(exam, run, screening)):
            if median is not run:
                del exam, evidence
                exam, evidence = self._look_at(median)
            if not evidence.faults:
                self._explain_lost_signal(exam, median, evidence)
        if evidence.faults or sides.has_dump:
            return self._written(evidence, exam)
        evidence.unresolved += unexercised(exam, screening.numbers.is_lossy)
        has_doubts = bool(evidence.unresolved or evidence.hidden)
        report = self._written(evidence, exam)
        del exam, evidence
        return next(filter(None, map(self._fault_on, self._promising(run, has_doubts))), report)

    def _examine(self, test_inputs: Sequence[TestInput], call: int) -> Examination:
        """Runs both sides with their tensors watched, and tests the layers."""
        sides = self._sides
        for network in filter(None, (sides.a.network, sides.b.network)):
            network.release()  # the runtimes need the memory
        a, b = (self._watched(side, test_inputs) for side in (sides.a, sides.b))
        if sides.mapping is not None and self._aligned is None:
            with activity("aligning the layers"):
                self._aligned = align(a, b, sides.mapping).pairs()
        return examine((a, b), self._aligned, call)

    def _watched(self, side: Side, test_inputs: Sequence[TestInput]) -> Side:
        results = [x.results[side] for x in test_inputs if side in x.results]
        plain = self._sides.failures.get(side) or (
            results if len(results) == len(test_inputs) else None
        )
        watched = side.again()
        with activity(f"watching {side.spec.runner_name}"):
            watched.run(self._sides.feeds(side, test_inputs), self._sides.timeout, plain)
        if watched.failure:  # against a dump, this is its first run
            self._sides.failures[side] = watched.failure
        return watched

    def _look_at(self, run: PairedRun) -> tuple[Examination, Evidence]:
        calls = (x.history for x in self._screening.sequence_of(run))
        longest = max([run.history, *(x for x in calls if len(x) <= _EXAMINED_CALLS)], key=len)
        exam = self._examine(longest, len(run.history) - 1)
        return exam, weigh(exam, run, self._screening)

    def _explain_lost_signal(self, exam: Examination, run: PairedRun, evidence: Evidence) -> None:
        add_signal_loss(exam, run, self._screening, evidence)
        began_well = len(run.history) > 1 and self._screening.sequence_of(run)[0].agrees
        if evidence.faults and began_well and (parted := unexplained_state(*exam.traces)):
            evidence.faults = [parted]

    def _promising(self, seen: PairedRun, has_doubts: bool) -> Iterator[PairedRun]:
        """Further runs whose layers might show a fault that those of `seen` did not."""
        screening = self._screening
        if screening.data and not self._sides.is_stateful:
            ranked = sorted(screening.ordinary, key=lambda run: run.badness, reverse=True)
            yield from (x for x in ranked[:WORST_SAMPLES] if x is not seen and not x.agrees)
        for test_input in table_inputs(self._sides, seen.test_input):
            yield from (x for x in screening.run_further([test_input]) if not x.agrees)
        # Rounding alone can move quantised outputs as far as a doubtful layer does, so with doubts
        # any difference counts. Extreme data magnifies float32's rounding, which never does.
        least = max(0 if has_doubts else CLEARLY * seen.nrmse, NumberFormat.FLOAT32.limits.outputs)
        extreme = (x for x in screening.runs if x.test_input.extreme)
        if far := [x for x in extreme if not x.agrees and x.nrmse > least]:
            yield worst_of(far)
        if has_doubts and (found := screening.run_further(screening.plan.searching())):
            near = [x for x in found if not x.test_input.extreme]
            worst = dict.fromkeys(worst_of(group) for group in (near, found) if group)
            yield from (x for x in worst if not x.agrees)

    def _fault_on(self, run: PairedRun) -> DiffReport | None:
        """The report, if a further input shows a fault."""
        exam, evidence = self._look_at(run)
        if not evidence.faults:
            return None
        if run.test_input.generated and not self._screening.source.is_generated:
            evidence.notes.append("The fault does not reach the outputs on your own input.")
        evidence.notes.append(f"The fault shows on {run.test_input.name}.")
        return self._written(evidence, exam, [run])

    def _failure_report(self) -> DiffReport:
        """Tests the layers all the same, with a failed side's tensors computed from its file."""
        exam, evidence = None, Evidence()
        if self._sides.a.network and self._sides.b.network:
            exam = self._examine(self._screening.test_inputs[:1], 0)
            evidence.confirmed = [x for x in exam.mismatches if not x.saturates]
            evidence.faults = [y for x in evidence.confirmed for y in x.findings if y.proved]
        self._screening.runs = []
        return self._written(evidence, exam)

    def _written(
        self, evidence: Evidence, exam: Examination | None, further: Sequence[PairedRun] = ()
    ) -> DiffReport:
        """The whole report. `further` has the run with the fault, if it was not screened."""
        a, b = exam.sides if exam else (self._sides.a, self._sides.b)
        report = self._judged(evidence, exam, further)
        if self._sides.failures:
            report = with_failures(report, self._sides, self._screening.test_inputs)
        return replace(
            report,
            findings=with_surroundings(report.findings, a, b),
            next_round=next_round(report, a, b),
            versions=versions(side.spec.runner for side in (a, b)),
        )

    def _judged(
        self, evidence: Evidence, exam: Examination | None, further: Sequence[PairedRun]
    ) -> DiffReport:
        screening, a, b = self._screening, self._sides.a, self._sides.b
        unpaired = self._sides.pairing.findings if self._sides.pairing else []
        misnamed, lone = ([x for x in unpaired if x.proved is kind] for kind in (True, False))
        evidence.faults = [*self._known, *misnamed, *evidence.faults, *lone]
        if not evidence.faults and not self._sides.failures:
            evidence.lacking += blind_outputs(screening.ordinary, exam)
        shown = [*screening.ordinary, *further]
        outputs = output_errors(screening.runs if all(x.is_equal for x in shown) else shown)
        rows = exam.rows_with(evidence.confirmed, evidence.faults) if exam else ()
        errors = [x.error for x in outputs] or [x.accumulated for x in rows if x.accumulated]
        verdict = evidence.verdict(any(x.differing for x in errors))
        rounding = [*evidence.harmless, *(exam.rounding if exam else ())]
        notes = [*(exam.notes if exam else (*a.notes, *b.notes)), *evidence.notes, *screening.notes]
        if (
            verdict == "rounding"
            and screening.numbers.is_lossy
            and screening.median.nrmse >= _NOTICEABLE
        ):
            notes.append(
                f"Rounding takes {percent(min(screening.median.nrmse, 1))} of the outputs' signal. "
                "`samebits eval` measures on real data whether that matters."
            )
        if screening.source.is_generated:
            notes.append("No input was given, so this used seeded generated data.")
        first = next(iter(evidence.confirmed), None)
        return DiffReport(
            verdict,
            str(a.spec),
            str(b.spec),
            findings=(*evidence.faults, *rounding) if verdict != "identical" else (),
            outputs=outputs,
            layers=rows,
            unaligned=exam.unaligned if exam else (_unread(a, b),),
            notes=tuple(dict.fromkeys(notes)),
            lacking=evidence.reasons() if verdict == "inconclusive" else (),
            _repro=partial(write_repro, exam.sides, first) if exam and first else None,
        )


def _unread(a: Side, b: Side) -> str:
    which = "the model" if a.read_error == b.read_error else "A" if a.read_error else "B"
    return f"every layer, since samebits cannot read {which}: {a.read_error or b.read_error}"
