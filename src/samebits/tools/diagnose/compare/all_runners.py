"""`diff` of one model: run it under every runner, and compare each with what the file says."""

from __future__ import annotations

from dataclasses import replace

from samebits.errors import BackendError
from samebits.progress import tracked
from samebits.runners import RUNNERS, RunFailure, Runner, runners_for
from samebits.tools.diagnose.capture.inputs import InputSource
from samebits.tools.diagnose.capture.sides import RunSpec, Side
from samebits.tools.diagnose.compare.investigation import Investigation, versions
from samebits.tools.diagnose.outputs.planning import InputPlan
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.outputs.side_pair import SidePair
from samebits.tools.diagnose.report.diff_report import DiffReport, merged
from samebits.tools.diagnose.report.records import RunnerOutcome

ON_REQUEST = ("onnxruntime-plain",)
_LARGE_FOR_NUMPY = 50_000_000  # float multiply-adds that the reference back end takes seconds over


def compare_all_runners(spec: RunSpec, source: InputSource, timeout: float) -> DiffReport:
    feed, notes = source.feed, []
    read = Side(spec, feed, source.frozen)
    runners = [x for x in runners_for(spec.source.model.format) if x.name not in ON_REQUEST]
    samples = source.dataset.count if source.dataset else 1
    if samples * _float_products(read) > _LARGE_FOR_NUMPY:
        runners.remove(RUNNERS["reference"])
        notes.append("The reference back end is slow on this model, and was left out.")
    sides = [Side(replace(spec, runner=x), feed, source.frozen, like=read) for x in runners]
    test_inputs = InputPlan(
        SidePair(sides[0], sides[-1], None, timeout), source, feed
    ).test_inputs()
    first: Side | None = None
    groups: dict[bytes, int] = {}
    outcomes, reports = [], []
    for runner, side in tracked("trying each runner", list(zip(runners, sides))):
        if runner.package is None:  # our bits define the file, so replays can stand in for tensors
            side.shows = "outputs" if first else "nothing"
        screening = Screening(SidePair(first or side, side, None, timeout), source, test_inputs)
        if failure := next(iter(screening.sides.failures.values()), None):
            outcomes.append(RunnerOutcome(runner.name, failure=_summary(failure)))
            continue
        group = groups.setdefault(screening.digest(), len(groups))
        if first is None or (runner.package is None and not group):
            first = first or side
            outcomes.append(RunnerOutcome(runner.name, group, "identical"))
            continue
        # Kernels that gave the same bits under other options have nothing more to show.
        alike = (x for x in outcomes if _kernels(RUNNERS[x.runner]) == _kernels(runner))
        if same := next((x for x in alike if x.group == group), None):
            outcomes.append(replace(same, runner=runner.name))
            continue
        reports.append(report := Investigation(screening).report())
        errors = [output.error for output in report.outputs]
        worst = max(errors, key=lambda error: error.relative, default=None)
        outcomes.append(RunnerOutcome(runner.name, group, report.verdict, worst))
    if len(ran := [x for x in outcomes if not x.failure]) < 2:
        reasons = "".join(f"\n  {x.runner}: {x.failure}" for x in outcomes if x.failure)
        raise BackendError(f"{len(ran)} runner(s) ran {spec.file}, too few to compare.{reasons}")
    whole = merged(reports or [DiffReport("identical", spec.file, spec.file)])
    positions = {row.a_tensor: at for report in reports for at, row in enumerate(report.layers)}
    faults = sorted(whole.faults, key=lambda x: positions.get(x.a_tensor, 0))
    return replace(
        whole,
        a=spec.file,
        findings=(*faults, *(x for x in whole.findings if not x.fault)),
        outputs=(),
        notes=(*whole.notes, *notes),
        runners=tuple(outcomes),
        versions=versions(RUNNERS[x.runner] for x in ran),
    )


def _kernels(runner: Runner) -> tuple[str | None, str | None]:
    return runner.package, runner.numerics


def _summary(failure: RunFailure) -> str:
    return f"{failure.kind}: {failure.message.splitlines()[0]}"


def _float_products(side: Side) -> int:
    nodes = side.network.nodes.values() if side.network else ()
    return sum(x.multiply_adds for x in nodes if x.is_linear and x.inputs[1].dtype.is_float)
