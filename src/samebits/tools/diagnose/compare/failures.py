"""A runner that gives no answer."""

from __future__ import annotations

from samebits.runners import Job, RunFailure, execute
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.causes import FIXES
from samebits.tools.diagnose.check.biases import bias_hazards, repaired
from samebits.tools.diagnose.report.diff_report import Finding, Report


def failure_findings(side: Side, is_b: bool, report: Report, timeout: float) -> list[Finding]:
    """If the runner loads the file once its biases are repaired, they are the proved cause."""
    runner, source = side.subject.runner, side.subject.source
    assert side.failure is not None and runner is not None
    text = f"{runner.name} could not run {'AB'[is_b]}: {side.failure.message}"
    biases = [x for x in bias_hazards(source) if x.hazard.repairable]
    if not biases or isinstance(
        execute(runner, Job(repaired(source, biases)), [], timeout), RunFailure
    ):
        fix = f"`samebits check {side.subject.file} --for {runner.name}` looks for the reason."
        return [Finding(side.failure.kind, False, text, fix, runner=runner.name)]
    findings = []
    for hazard in (x.hazard for x in biases):
        rows = (x for x in report.layers if (x.b_tensor if is_b else x.a_tensor) == hazard.tensor)
        row, alone = next(rows, None), (None, hazard.tensor) if is_b else (hazard.tensor, None)
        a_tensor, b_tensor = (row.a_tensor, row.b_tensor) if row else alone
        findings.append(
            Finding(
                hazard.cause,
                True,
                f"{hazard.explanation} {runner.name} loads the file once that is repaired.",
                FIXES[hazard.cause],
                a_tensor=a_tensor,
                b_tensor=b_tensor,
                operator=row.operator if row else None,
                runner=runner.name,
            )
        )
    return findings


def with_failures(report: Report, a: Side, b: Side, timeout: float) -> tuple[Finding, ...]:
    """The report's faults, with those of any side that failed. The file stood in for its run."""
    known = {(x.cause, x.a_tensor, x.b_tensor) for x in report.faults}
    failures = [
        finding
        for side in (a, b)
        if side.failure
        for finding in failure_findings(side, side is b, report, timeout)
        if (finding.cause, finding.a_tensor, finding.b_tensor) not in known
    ]
    places = {row.a_tensor: position for position, row in enumerate(report.layers)}
    findings = [*report.faults, *failures]
    return tuple(sorted(findings, key=lambda x: places.get(x.a_tensor, len(places))))
