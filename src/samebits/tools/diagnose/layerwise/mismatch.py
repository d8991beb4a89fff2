"""A layer whose replay failed, and how a report words that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samebits.ir import Node
from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.causes.search import FailedReplay
from samebits.tools.diagnose.graph.dequantized import scale_of
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.graph.subgraphs import tensor_name
from samebits.tools.diagnose.layerwise.locating import located
from samebits.tools.diagnose.layerwise.parameter_table import first_difference
from samebits.tools.diagnose.measures import channel_errors, error_stats
from samebits.tools.diagnose.report.records import Finding


@dataclass(frozen=True, eq=False)
class Mismatch(FailedReplay):
    """A failed replay in its place. It is a fault if it explains a difference in the outputs.

    Attributes:
        pair: the aligned layers that contain the replayed subgraph.
        side: whose subgraph that is, 0 for A and 1 for B. `trace` is that side's run.
        who: what a report calls the one that produced the replay's target.
        runner: is set if a runner departs from its own file, and None if the files differ.
        saturates: whether the layers compute the same, but one's range is too narrow.
        later_call: both sides' runs, if two stateful files agreed in their first call.
    """

    pair: LayerPair
    side: int
    trace: RunTrace
    who: str
    runner: str | None = None
    saturates: bool = False
    later_call: tuple[RunTrace, RunTrace] | None = None

    @cached_property
    def findings(self) -> list[Finding]:
        return list(findings_of(self, self.pair, self.who, self.runner))

    @property
    def blamed(self) -> set[tuple[str, Node]]:
        """Each proved cause, with its node."""
        return {(fault.cause.name, fault.node.original) for fault in self.faults}


def findings_of(
    failed: FailedReplay, pair: LayerPair, who: str, runner: str | None
) -> Iterator[Finding]:
    """One finding for each cause. `who` produced the target, and `runner` is set if at fault."""
    replay = failed.replay
    found = replay.subgraph.evaluate(replay.inputs)
    scale = max(scale_of(x.output) for x in (replay.subgraph, replay.other) if x)
    if scale and (gap := replay.gap()) is not None:
        # Ignore half a step, since `found` is unrounded, and any saturation that is no fault.
        found = replay.target + np.copysign(
            np.where(gap <= scale / 2, 0, gap), found - replay.target
        )
    error = error_stats(found, replay.target, scale)
    by_channel = channel_errors(found, replay.target)
    blank = Finding("unknown", False, "", runner=runner, error=error, channel_errors=by_channel)
    if failed.explanation is None:
        yield _unexplained(blank, replay, pair, who)
        return
    for attributed in failed.faults:
        cause, text = attributed.cause, f"{who} {attributed.claim}."
        proved = replace(blank, cause=cause.name, proved=True, explanation=text, fix=cause.fix)
        yield located(proved, pair, attributed.node)


def _unexplained(blank: Finding, replay: Replay, pair: LayerPair, who: str) -> Finding:
    subgraph = replay.subgraph
    fix = "`samebits diff A B --repro DIR` writes the first faulty layer alone, with its input."
    if replay.other is not None:
        node, seen = first_difference(pair.a, pair.b)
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
