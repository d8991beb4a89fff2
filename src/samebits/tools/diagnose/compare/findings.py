"""Turning faults into the findings of a report, with each file's names for the layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.compare import differences
from samebits.tools.diagnose.compare.faults import LayerFault
from samebits.tools.diagnose.graph.alignment import LayerPair
from samebits.tools.diagnose.graph.dequantized import scale_of
from samebits.tools.diagnose.graph.node_matching import matching_node
from samebits.tools.diagnose.graph.subgraphs import EditableNode, Subgraph, tensor_name
from samebits.tools.diagnose.report.records import Finding


@dataclass(frozen=True, eq=False)
class LocatedFault:
    """A failed replay, the layers that contain it, and its subgraph's side: 0 for A, 1 for B."""

    replay: Replay
    pair: LayerPair
    side: int
    findings: list[Finding]


def _names(subgraph: Subgraph, node: EditableNode | None) -> tuple[str | None, str | None]:
    if node is None:
        return tensor_name(subgraph.inputs[0] if subgraph.inputs else subgraph.output), None
    value = subgraph.output if subgraph.output in node.original.outputs else node.output
    return tensor_name(value, subgraph), ", ".join(node.original.sources) or None


def _opposite(node: EditableNode, mine: Subgraph, theirs: Subgraph) -> EditableNode | None:
    """The node of `theirs` to name in a finding about `node`.

    None if `node` is a first layer that `theirs` has lost, so that its input is named instead.
    """
    if match := matching_node(node, mine, theirs):
        return match
    anchors = [x.original for x in mine.anchors]
    if node.original in anchors and len(anchors) == len(theirs.anchors):
        return theirs.anchors[anchors.index(node.original)]
    is_first = len(anchors) > len(theirs.anchors) > 0 and node.original is anchors[0]
    is_lost = is_first and len(theirs.inputs) == 1 and matching_node(mine.anchors[-1], mine, theirs)
    return None if is_lost else theirs.main


def located(finding: Finding, pair: LayerPair, node: EditableNode | None = None) -> Finding:
    """`finding` with both files' names for `node`, or by default for the pair's main node."""
    a_node, b_node = pair.a.main, pair.b.main
    if node and any(node.original is other.original for other in pair.a.nodes):
        a_node, b_node = pair.a.node_for(node.original), _opposite(node, pair.a, pair.b)
    elif node:
        a_node, b_node = _opposite(node, pair.b, pair.a), pair.b.node_for(node.original)
    (a_tensor, a_layer), (b_tensor, b_layer) = _names(pair.a, a_node), _names(pair.b, b_node)
    named = a_node or b_node
    table = differences.side_by_side(pair.a, a_node, pair.b, b_node) if finding.fault else ()
    return replace(
        finding,
        a_tensor=a_tensor,
        b_tensor=b_tensor,
        a_layer=a_layer,
        b_layer=b_layer,
        operator=named.op.name if named else None,
        parameters=table,
    )


def fault_findings(
    fault: LayerFault, pair: LayerPair, who: str, runner: str | None
) -> Iterator[Finding]:
    """One finding for each cause. `who` produced the target, and `runner` is set if at fault."""
    replay = fault.replay
    found = replay.subgraph.evaluate(replay.inputs)
    scale = max(scale_of(x.output) for x in (replay.subgraph, replay.other) if x)
    if scale and (gap := replay.gap()) is not None:
        # Ignore half a step, since `found` is unrounded, and any saturation that is no fault.
        found = replay.target + np.copysign(
            np.where(gap <= scale / 2, 0, gap), found - replay.target
        )
    error = differences.measure(found, replay.target, scale)
    by_channel = differences.channel_errors(found, replay.target)
    blank = Finding("unknown", False, "", runner=runner, error=error, channel_errors=by_channel)
    if fault.explanation is None:
        yield _unexplained(blank, replay, pair, who)
        return
    for attributed in fault.explanation.faults:
        cause, text = attributed.cause, f"{who} {attributed.claim}."
        proved = replace(blank, cause=cause.name, proved=True, explanation=text, fix=cause.fix)
        yield located(proved, pair, attributed.node)


def _unexplained(blank: Finding, replay: Replay, pair: LayerPair, who: str) -> Finding:
    subgraph = replay.subgraph
    fix = "From ONNX and TFLite files, --repro writes the first faulty layer alone, with its input."
    if replay.other is not None:
        node, seen = differences.first_difference(pair.a, pair.b)
        text = "The layers disagree, and no known cause reproduces the values."
        text += f" They differ in {', '.join(seen)}." if seen else ""
        return located(replace(blank, explanation=text, fix=fix), pair, node)
    text = f"{who} does not compute what the file says, and no known cause reproduces its values."
    # One node of the file may be many layers, with no tensor between them to capture.
    names = list(dict.fromkeys(tensor_name(x.output, subgraph) for x in subgraph.anchors))
    if len(names) > 1:
        start = ", ".join(str(tensor_name(x)) for x in subgraph.inputs)
        text += f" The fault lies in the {len(names)} layers after {start}."
        fix = "Capture the tensors in between. `samebits instrument` makes them outputs."
        finding = located(replace(blank, explanation=text, fix=fix), pair, subgraph.main)
        return replace(finding, layers=len(names), parameters=())
    return located(replace(blank, explanation=text, fix=fix), pair, subgraph.main)
