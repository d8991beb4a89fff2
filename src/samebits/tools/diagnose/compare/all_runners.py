"""`diff` of one model: run it under every runner, and compare each with what the file says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from samebits.errors import BackendError
from samebits.ir import Array
from samebits.runners import RUNNERS, RunResult, runners_for
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import ModelRun, Progress, RunSpec, same_bits
from samebits.tools.diagnose.compare.context import versions, with_context
from samebits.tools.diagnose.compare.layer_by_layer import compare
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import RunnerOutcome, Verdict

ON_REQUEST = ("onnxruntime-plain",)
_LARGE_FOR_NUMPY = 50_000_000  # float multiply-adds that the reference back end takes seconds over


def compare_all_runners(
    spec: RunSpec, test_input: TestInput, timeout: float, progress: Progress
) -> DiffReport:
    base = ModelRun(spec, test_input.feed, test_input.frozen)
    feeds, notes = test_input.feeds(base, base, ()), []
    runners = [x for x in runners_for(spec.source.model.format) if x.name not in ON_REQUEST]
    if _float_products(base) > _LARGE_FOR_NUMPY:
        runners.remove(RUNNERS["reference"])
        notes.append("The reference back end is slow on this model, and was left out.")
    groups: list[ModelRun] = []
    outcomes, reports = [], []
    for position, runner in enumerate(runners):

        def tell(share: float, name: str = runner.name, finished: int = position) -> None:
            progress(f"judging {name}", (finished + share) / len(runners))

        tell(0)
        side = ModelRun(replace(spec, runner=runner), test_input.feed, test_input.frozen, like=base)
        side.run(feeds, timeout, watch=runner.package is not None)
        if side.failure:
            why = f"{side.failure.kind}: {side.failure.message.splitlines()[0]}"
            outcomes.append(RunnerOutcome(runner.name, failure=why))
            continue
        alike = (at for at, other in enumerate(groups) if same_bits(_bits(other), _bits(side)))
        if (group := next(alike, len(groups))) == len(groups):
            groups.append(side)
        if runner.package is None and not group:
            side.traces = []  # our bits define the file, so replays can stand in for its tensors
            side.record(feeds, [RunResult([])] * len(feeds))
            outcomes.append(RunnerOutcome(runner.name, group, "identical"))
            continue
        report = compare(groups[0], side, None, test_input.is_random, tell)
        reports.append(with_context(report, groups[0], side))
        errors = [output.error for output in report.outputs]
        worst = max(errors, key=lambda error: error.relative, default=None)
        outcomes.append(RunnerOutcome(runner.name, group, report.verdict, worst))
    if len(ran := [x for x in outcomes if not x.failure]) < 2:
        reasons = "".join(f"\n  {x.runner}: {x.failure}" for x in outcomes if x.failure)
        raise BackendError(f"{len(ran)} runner(s) ran {spec.file}, too few to compare.{reasons}")
    merged = _merged(reports, spec.file)
    merged = replace(merged, versions=versions(RUNNERS[x.runner] for x in ran))
    return replace(merged, notes=(*merged.notes, *notes), runners=tuple(outcomes))


def _bits(side: ModelRun) -> list[Array]:
    return [y for outputs in side.outputs for y in outputs.values()]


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
