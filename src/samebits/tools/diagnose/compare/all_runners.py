"""`diff` of one model: every runner of its format, each judged against what the file says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from samebits.errors import BackendError
from samebits.ir import Array
from samebits.runners import RUNNERS, RunResult, runners_for
from samebits.tools.diagnose.capture.inputs import Stimulus
from samebits.tools.diagnose.capture.sides import Progress, Side, Subject, same_bits
from samebits.tools.diagnose.compare.layer_by_layer import compare
from samebits.tools.diagnose.report.diff_report import Report, RunnerOutcome, Verdict

ON_REQUEST = ("onnxruntime-plain",)
_LARGE_FOR_NUMPY = 50_000_000  # float multiply-adds that the reference back end takes seconds over


def survey(subject: Subject, stimulus: Stimulus, timeout: float, progress: Progress) -> Report:
    base = Side(subject, stimulus.feed, stimulus.frozen)
    runs, notes = stimulus.runs(base, base, ()), []
    runners = [x for x in runners_for(subject.source.model.format) if x.name not in ON_REQUEST]
    if _float_products(base) > _LARGE_FOR_NUMPY:
        runners.remove(RUNNERS["reference"])
        notes.append("The reference back end is slow on this model, and was left out.")
    groups: list[Side] = []
    outcomes, reports = [], []
    for position, runner in enumerate(runners):

        def tell(share: float, name: str = runner.name, finished: int = position) -> None:
            progress(f"judging {name}", (finished + share) / len(runners))

        tell(0)
        side = Side(replace(subject, runner=runner), stimulus.feed, stimulus.frozen, like=base)
        side.run(runs, timeout, watch=runner.package is not None)
        if side.failure:
            why = f"{side.failure.kind}: {side.failure.message.splitlines()[0]}"
            outcomes.append(RunnerOutcome(runner.name, failure=why))
            continue
        alike = (at for at, other in enumerate(groups) if same_bits(_bits(other), _bits(side)))
        if (group := next(alike, len(groups))) == len(groups):
            groups.append(side)
        if runner.package is None and not group:
            side.traces = []  # its bits are the file's meaning, which any layer can replay
            side.record(runs, [RunResult([])] * len(runs))
            outcomes.append(RunnerOutcome(runner.name, group, "identical"))
            continue
        reports.append(report := compare(groups[0], side, None, stimulus.is_random, tell))
        errors = [output.error for output in report.outputs]
        worst = max(errors, key=lambda error: error.relative, default=None)
        outcomes.append(RunnerOutcome(runner.name, group, report.verdict, worst))
    if len(ran := [x for x in outcomes if not x.failure]) < 2:
        reasons = "".join(f"\n  {x.runner}: {x.failure}" for x in outcomes if x.failure)
        raise BackendError(f"{len(ran)} runner(s) ran {subject.file}, too few to compare.{reasons}")
    merged = _merged(reports, subject.file, outcomes)
    return replace(merged, notes=(*merged.notes, *notes))


def _bits(side: Side) -> list[Array]:
    return [y for outputs in side.outputs for y in outputs.values()]


def _merged(reports: Sequence[Report], name: str, outcomes: Sequence[RunnerOutcome]) -> Report:
    order = get_args(Verdict)
    worst = max(reports, key=lambda x: order.index(x.verdict), default=Report("identical", "", ""))
    places = {row.a_tensor: at for report in reports for at, row in enumerate(report.layers)}
    findings = dict.fromkeys(finding for report in reports for finding in report.findings)
    return replace(
        worst,
        a=name,
        b=worst.b or name,
        findings=tuple(
            sorted(findings, key=lambda x: (not x.fault, places.get(x.a_tensor, 0) * x.fault))
        ),
        outputs=(),
        notes=tuple(note for report in reports for note in report.notes),
        runners=tuple(outcomes),
    )


def _float_products(side: Side) -> int:
    steps = side.network.steps.values() if side.network else ()
    return sum(
        step.node.output.type.size * step.constants[1].real[0].size
        for step in steps
        if step.is_linear and step.node.inputs[1].dtype.is_float
    )
