"""Putting faults and differences of rounding into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samebits.diagnose import evidence
from samebits.diagnose.alignment import Pair
from samebits.diagnose.judging import Fault
from samebits.diagnose.reals import step_of
from samebits.diagnose.report import Finding
from samebits.diagnose.segments import Segment, Step, tensor_name
from samebits.diagnose.trials import counterpart


def _names(segment: Segment, step: Step | None) -> tuple[str | None, str | None]:
    if step is None:
        return tensor_name(segment.output), None
    value = segment.output if segment.output in step.node.outputs else step.node.outputs[0]
    return tensor_name(value, segment), ", ".join(step.node.sources) or None


def located(finding: Finding, pair: Pair, step: Step | None = None) -> Finding:
    """`finding` with the names, on both sides, of a step of either segment or else of the last."""
    a_step, b_step = pair.a.main, pair.b.main
    if step and any(step.node is other.node for other in pair.a.steps):
        a_step, b_step = step, counterpart(step, pair.a, pair.b) or b_step
    elif step:
        a_step, b_step = counterpart(step, pair.b, pair.a) or a_step, step
    a_step, b_step = (
        step and next(own for own in segment.steps if own.node is step.node)
        for segment, step in ((pair.a, a_step), (pair.b, b_step))
    )
    (a_tensor, a_layer), (b_tensor, b_layer) = _names(pair.a, a_step), _names(pair.b, b_step)
    named = a_step or b_step
    return replace(
        finding,
        a_tensor=a_tensor,
        b_tensor=b_tensor,
        a_layer=a_layer,
        b_layer=b_layer,
        operator=named.op.name if named else None,
        parameters=evidence.side_by_side(pair.a, a_step, pair.b, b_step) if finding.fault else (),
    )


def fault_findings(fault: Fault, pair: Pair, who: str, runner: str | None) -> Iterator[Finding]:
    """`who` made the values that were explained. `runner` is set if it strayed from its file."""
    trial = fault.trial
    found = trial.segment.evaluate(trial.inputs)
    step = max(step_of(trial.segment.output), step_of((trial.other or trial.segment).output))
    if step and found.shape == trial.target.shape:  # real numbers are never exactly on the grid
        found = np.where(abs(found - trial.target) <= step / 2, trial.target, found)
    blank = Finding(
        "unknown",
        False,
        "",
        runner=runner,
        error=evidence.measure(found, trial.target, step),
        channel_errors=evidence.channel_errors(found, trial.target),
    )
    if fault.explanation is None:
        explanation, fix = _unexplained(fault, pair, who)
        yield located(replace(blank, explanation=explanation, fix=fix), pair, trial.segment.main)
        return
    for charge in fault.explanation.charges:
        proved = replace(
            blank,
            cause=charge.cause.name,
            proved=True,
            explanation=f"{who} {charge.claim}.",
            fix=charge.cause.fix,
        )
        yield located(proved, pair, charge.step)


def _unexplained(fault: Fault, pair: Pair, who: str) -> tuple[str, str]:
    segment, fix = fault.trial.segment, "--repro writes this layer alone, with its input."
    if fault.trial.other is not None:
        seen = evidence.differences(pair.a, pair.b)
        detail = f" They differ in {', '.join(seen)}." if seen else ""
        return f"The layers disagree, and no known cause reproduces the values.{detail}", fix
    text = f"{who} does not compute what the file says, and no known cause reproduces its values."
    if len(segment.anchors) > 1:
        start = ", ".join(str(tensor_name(x)) for x in segment.inputs)
        middle = segment.anchors[(len(segment.anchors) - 1) // 2].node.outputs[0]
        text += f" The fault lies in the {len(segment.anchors)} layers after {start}."
        fix = f"Capture {tensor_name(middle, segment)} as well, to halve the search."
    return text, fix
