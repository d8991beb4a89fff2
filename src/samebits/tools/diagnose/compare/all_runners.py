"""`diff` of one model: run it under every runner, and compare each with what the file says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from samebits.errors import BackendError
from samebits.progress import tracked
from samebits.runners import RUNNERS, RunFailure, Runner, runners_for
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import ModelRun, RunSpec
from samebits.tools.diagnose.compare.context import versions
from samebits.tools.diagnose.compare.investigation import Investigation
from samebits.tools.diagnose.compare.planning import Plan
from samebits.tools.diagnose.compare.screening import Screen
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import RunnerOutcome, Verdict

ON_REQUEST = ("onnxruntime-plain",)
_LARGE_FOR_NUMPY = 50_000_000  # float multiply-adds that the reference back end takes seconds over


def compare_all_runners(spec: RunSpec, test_input: TestInput, timeout: float) -> DiffReport:
    feed, notes = test_input.feed, []
    read = ModelRun(spec, feed, test_input.frozen)
    runners = [x for x in runners_for(spec.source.model.format) if x.name not in ON_REQUEST]
    samples = test_input.dataset.count if test_input.dataset else 1
    if samples * _float_products(read) > _LARGE_FOR_NUMPY:
        runners.remove(RUNNERS["reference"])
        notes.append("The reference back end is slow on this model, and was left out.")
    sides = [ModelRun(replace(spec, runner=x), feed, test_input.frozen, like=read) for x in runners]
    probes = Plan(Screen(sides[0], sides[-1], None, timeout), test_input, feed).probes()
    first: ModelRun | None = None
    groups: dict[bytes, int] = {}
    outcomes, reports = [], []
    for runner, side in tracked("trying each runner", list(zip(runners, sides))):
        if runner.package is None:  # our bits define the file, so replays can stand in for tensors
            side.shows = "outputs" if first else "nothing"
        investigation = Investigation(Screen(first or side, side, None, timeout), test_input)
        investigation.screen_inputs(probes)
        if failure := next(iter(investigation.screen.failures.values()), None):
            outcomes.append(RunnerOutcome(runner.name, failure=_summary(failure)))
            continue
        group = groups.setdefault(investigation.digest(), len(groups))
        if first is None or (runner.package is None and not group):
            first = first or side
            outcomes.append(RunnerOutcome(runner.name, group, "identical"))
            continue
        # Kernels that gave the same bits under other options have nothing more to show.
        alike = (x for x in outcomes if _kernels(RUNNERS[x.runner]) == _kernels(runner))
        if same := next((x for x in alike if x.group == group), None):
            outcomes.append(replace(same, runner=runner.name))
            continue
        reports.append(report := investigation.report())
        errors = [output.error for output in report.outputs]
        worst = max(errors, key=lambda error: error.relative, default=None)
        outcomes.append(RunnerOutcome(runner.name, group, report.verdict, worst))
    if len(ran := [x for x in outcomes if not x.failure]) < 2:
        reasons = "".join(f"\n  {x.runner}: {x.failure}" for x in outcomes if x.failure)
        raise BackendError(f"{len(ran)} runner(s) ran {spec.file}, too few to compare.{reasons}")
    merged = _merged(reports, spec.file)
    merged = replace(merged, versions=versions(RUNNERS[x.runner] for x in ran))
    return replace(merged, notes=(*merged.notes, *notes), runners=tuple(outcomes))


def _kernels(runner: Runner) -> tuple[str | None, str | None]:
    return runner.package, runner.numerics


def _summary(failure: RunFailure) -> str:
    return f"{failure.kind}: {failure.message.splitlines()[0]}"


def _merged(reports: Sequence[DiffReport], name: str) -> DiffReport:
    order = get_args(Verdict)
    worst = max(reports or [DiffReport("identical", "", "")], key=lambda x: order.index(x.verdict))
    positions = {row.a_tensor: at for report in reports for at, row in enumerate(report.layers)}
    findings = dict.fromkeys(finding for report in reports for finding in report.findings)
    found = sorted(findings, key=lambda x: (not x.fault, positions.get(x.a_tensor, 0) * x.fault))
    notes = tuple(note for report in reports for note in report.notes)
    return replace(worst, a=name, b=worst.b or name, findings=tuple(found), outputs=(), notes=notes)


def _float_products(side: ModelRun) -> int:
    nodes = side.network.nodes.values() if side.network else ()
    linear = (node for node in nodes if node.is_linear and node.inputs[1].dtype.is_float)
    return sum(node.output.type.size * node.weights.values[0].size for node in linear)
