"""Putting faults and differences of rounding into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samebits.tools.diagnose.causes.replay import Trial
from samebits.tools.diagnose.compare import differences as evidence
from samebits.tools.diagnose.compare.faults import Fault
from samebits.tools.diagnose.graph.alignment import Pair
from samebits.tools.diagnose.graph.dequantized import step_of
from samebits.tools.diagnose.graph.node_matching import counterpart
from samebits.tools.diagnose.graph.subgraphs import Segment, Step, tensor_name
from samebits.tools.diagnose.report.diff_report import Finding


def _names(segment: Segment, step: Step | None) -> tuple[str | None, str | None]:
    if step is None:
        return tensor_name(segment.inputs[0] if segment.inputs else segment.output), None
    value = segment.output if segment.output in step.node.outputs else step.node.outputs[0]
    return tensor_name(value, segment), ", ".join(step.node.sources) or None


def _opposite(step: Step, mine: Segment, theirs: Segment) -> Step | None:
    """None if the other side lacks this first layer, and so is best named by its input."""
    if twin := counterpart(step, mine, theirs):
        return twin
    places = [x.node for x in mine.anchors]
    if step.node in places and len(places) == len(theirs.anchors):
        return theirs.anchors[places.index(step.node)]
    is_first = len(mine.anchors) > len(theirs.anchors) > 0 and step.node is mine.anchors[0].node
    is_lost = is_first and len(theirs.inputs) == 1 and counterpart(mine.anchors[-1], mine, theirs)
    return None if is_lost else theirs.main


def located(finding: Finding, pair: Pair, step: Step | None = None) -> Finding:
    """`finding` with the names, on both sides, of a step of either segment or else of the last."""
    a_step, b_step = pair.a.main, pair.b.main
    if step and any(step.node is other.node for other in pair.a.steps):
        a_step, b_step = pair.a.step_for(step.node), _opposite(step, pair.a, pair.b)
    elif step:
        a_step, b_step = _opposite(step, pair.b, pair.a), pair.b.step_for(step.node)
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
    if step and (gap := trial.gap()) is not None:
        # Real numbers are never exactly on the grid, and the gap leaves out excusable saturation.
        found = trial.target + np.where(gap <= step / 2, 0, gap)
    blank = Finding(
        "unknown",
        False,
        "",
        runner=runner,
        error=evidence.measure(found, trial.target, step),
        channel_errors=evidence.channel_errors(found, trial.target),
    )
    if fault.explanation is None:
        yield _unexplained(blank, trial, pair, who)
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


def _unexplained(blank: Finding, trial: Trial, pair: Pair, who: str) -> Finding:
    segment = trial.segment
    fix = "From ONNX and TFLite files, --repro writes the first faulty layer alone, with its input."
    if trial.other is not None:
        step, seen = evidence.differences(pair.a, pair.b)
        text = "The layers disagree, and no known cause reproduces the values."
        text += f" They differ in {', '.join(seen)}." if seen else ""
        return located(replace(blank, explanation=text, fix=fix), pair, step)
    text = f"{who} does not compute what the file says, and no known cause reproduces its values."
    # One node of the file may be many layers, with no tensor between them to capture.
    names = list(dict.fromkeys(tensor_name(x.node.outputs[0], segment) for x in segment.anchors))
    if len(names) > 1:
        start = ", ".join(str(tensor_name(x)) for x in segment.inputs)
        text += f" The fault lies in the {len(names)} layers after {start}."
        fix = f"Capture {names[(len(names) - 1) // 2]} as well, to halve the search."
    return located(replace(blank, explanation=text, fix=fix), pair, segment.main)
