"""Explaining why a runner refused a model, crashed or hung."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.errors.advice import advice
from samebits.runners import RUNNERS, Job, RunFailure, Runner, execute
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Feed, Side
from samebits.tools.diagnose.causes.table import FIXES
from samebits.tools.diagnose.check.biases import bias_hazards, repaired
from samebits.tools.diagnose.outputs.side_pair import SidePair
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding

# For a runner: the same runtime with less that can go wrong, and what that one leaves out.
_PLAINER = {
    "litert": ("litert-opt", "the XNNPACK delegate"),
    "onnxruntime": ("onnxruntime-plain", "graph optimisations"),
    "onnxruntime-exact": ("onnxruntime-plain", "graph optimisations"),
}


def _next_step(side: Side, runner: Runner, feeds: Sequence[Feed], timeout: float) -> str:
    """Narrows a refusal or a crash down to an optimisation, the input or the file."""
    model = str(side.spec.source.path or "MODEL")

    def works(other: Runner, given: Sequence[Feed]) -> bool:
        return not isinstance(execute(other, side.job(), given, timeout), RunFailure)

    plainer, left_out = _PLAINER.get(runner.name, (None, ""))
    if plainer and works(RUNNERS[plainer], feeds):
        argument = shlex.quote(f"{model}@{plainer}")
        return f"It runs without {left_out}. Run it that way, and compare {argument}."
    if side.read_error:
        return "samebits cannot read the model either. Start with what it says about that."
    if works(runner, []):
        step = advice("give the sizes that it was made for with --shape", "pass --input")
        return f"It loads the model, and fails on this input. {step}"
    return f"`samebits check {shlex.quote(model)} --for {runner.name}` looks for the reason."


def _findings(
    side: Side,
    failure: RunFailure,
    feeds: Sequence[Feed],
    is_b: bool,
    report: DiffReport,
    timeout: float,
) -> Iterator[Finding]:
    """If the runner loads the file once its biases are repaired, they are the proved cause."""
    runner, source = side.spec.runner, side.spec.source
    assert runner is not None
    biases = [x for x in bias_hazards(source) if x.hazard.repairable]
    retry = execute(runner, Job(repaired(source, biases)), [], timeout) if biases else failure
    if isinstance(retry, RunFailure):
        text = f"{runner.name} could not run {'AB'[is_b]}: {failure.message}"
        fix = advice("give it longer with --timeout")
        if failure.kind != "hang":
            fix = _next_step(side, runner, feeds, timeout)
        yield Finding(failure.kind, False, text, fix, runner=runner.name)
        return
    for hazard in (x.hazard for x in biases):
        text = f"{hazard.explanation} {runner.name} loads the file once that is repaired."
        finding = Finding(hazard.cause, True, text, FIXES[hazard.cause], runner=runner.name)
        rows = (x for x in report.layers if (x.b_tensor if is_b else x.a_tensor) == hazard.tensor)
        row, alone = next(rows, None), (None, hazard.tensor) if is_b else (hazard.tensor, None)
        a_tensor, b_tensor = (row.a_tensor, row.b_tensor) if row else alone
        operator = row.operator if row else None
        yield replace(finding, a_tensor=a_tensor, b_tensor=b_tensor, operator=operator)


def with_failures(report: DiffReport, sides: SidePair, tried: Sequence[TestInput]) -> DiffReport:
    """Adds the failures to a report in which the failed side's file was replayed in its place."""
    known = {(x.cause, x.a_tensor, x.b_tensor) for x in report.faults}
    found = list(report.faults)
    for side, failure in sides.failures.items():
        feeds = sides.feeds(side, [x for x in tried if not x.extreme])
        added = _findings(side, failure, feeds, side is sides.b, report, sides.timeout)
        found += (x for x in added if (x.cause, x.a_tensor, x.b_tensor) not in known)
    order = {row.a_tensor: position for position, row in enumerate(report.layers)}
    found.sort(key=lambda x: order.get(x.a_tensor, len(order)))
    return replace(report, verdict="diverged", findings=tuple(found))
