"""Explaining why a runner refused a model, crashed or hung."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.runners import Job, RunFailure, execute
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.causes.table import FIXES
from samebits.tools.diagnose.check.biases import bias_hazards, repaired
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding


def _next_step(side: Side) -> str:
    if side.read_error:
        return "samebits cannot read the model either. Start with the parts that it names."
    model = shlex.quote(str(side.spec.source.path or "MODEL"))
    return f"`samebits check {model} --for {side.spec.runner_name}` looks for the reason."


def _findings(
    side: Side, failure: RunFailure, is_b: bool, report: DiffReport, timeout: float
) -> Iterator[Finding]:
    """If the runner loads the file once its biases are repaired, they are the proved cause."""
    runner, source = side.spec.runner, side.spec.source
    assert runner is not None
    biases = [x for x in bias_hazards(source) if x.hazard.repairable]
    retry = execute(runner, Job(repaired(source, biases)), [], timeout) if biases else failure
    if isinstance(retry, RunFailure):
        text = f"{runner.name} could not run {'AB'[is_b]}: {failure.message}"
        yield Finding(failure.kind, False, text, _next_step(side), runner=runner.name)
        return
    for hazard in (x.hazard for x in biases):
        text = f"{hazard.explanation} {runner.name} loads the file once that is repaired."
        finding = Finding(hazard.cause, True, text, FIXES[hazard.cause], runner=runner.name)
        rows = (x for x in report.layers if (x.b_tensor if is_b else x.a_tensor) == hazard.tensor)
        row, alone = next(rows, None), (None, hazard.tensor) if is_b else (hazard.tensor, None)
        a_tensor, b_tensor = (row.a_tensor, row.b_tensor) if row else alone
        operator = row.operator if row else None
        yield replace(finding, a_tensor=a_tensor, b_tensor=b_tensor, operator=operator)


def with_failures(
    report: DiffReport, sides: Sequence[Side], failures: Sequence[RunFailure | None], timeout: float
) -> DiffReport:
    """Adds the failures to a report in which the failed side's file was replayed in its place."""
    known = {(x.cause, x.a_tensor, x.b_tensor) for x in report.faults}
    added = [
        finding
        for side, failure, is_b in zip(sides, failures, (False, True))
        if failure
        for finding in _findings(side, failure, is_b, report, timeout)
        if (finding.cause, finding.a_tensor, finding.b_tensor) not in known
    ]
    order = {row.a_tensor: position for position, row in enumerate(report.layers)}
    found = sorted([*report.faults, *added], key=lambda x: order.get(x.a_tensor, len(order)))
    return replace(report, verdict="diverged", findings=tuple(found))
