"""Testing whether a runner computes what its own file says."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from samebits.ir import Node
from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.causes.rounding_rules import RoundingRule, find_rule
from samebits.tools.diagnose.causes.search import CauseSearch, FailedReplay
from samebits.tools.diagnose.graph.subgraphs import Subgraph


@dataclass(eq=False)
class Conformance:
    """The replays that `failed` in the run of `trace`, and the rounding rule of each node."""

    trace: RunTrace
    failed: list[FailedReplay] = field(default_factory=list)
    rules: dict[Node, RoundingRule] = field(default_factory=dict)

    @property
    def faulty_nodes(self) -> set[Node]:
        return {node.original for x in self.failed for node in x.replay.subgraph.nodes}


def observed_subgraphs(trace: RunTrace) -> Iterator[Subgraph]:
    """For each observed tensor, the subgraph that computes it from the nearest observed ones."""
    states = {state.update for state in trace.network.graph.states if not state.update.label}
    for node in trace.network.nodes:
        for value in node.outputs:
            if value in trace.observed and value.type.size and value not in states:
                yield trace.network.subgraph(value, trace.observed.keys() - {value})


def conformance_of(traces: Sequence[RunTrace], advance: Callable[[int], None]) -> Conformance:
    """Replays each layer on the inputs that it had.

    A stateful model has several `traces`. They are checked in turn, until one shows a fault.
    """
    found, search = Conformance(traces[0]), CauseSearch()
    for trace in traces:
        for subgraph in observed_subgraphs(trace):
            advance(1)
            if not subgraph.is_float:
                stored = [trace.stored(x) for x in subgraph.inputs]
                rule = find_rule(subgraph, stored, trace.observed[subgraph.output])
                if trace is traces[0] or rule.profile != subgraph.profile or not rule.exact:
                    for node in subgraph.nodes:
                        found.rules[node.original], trace.rules[node.original] = rule, rule.profile
                if rule.exact:
                    trace.reproduced.add(subgraph.output)
                    continue
            inputs = [trace.dequantized(x) for x in subgraph.inputs]
            target = trace.dequantized(subgraph.output)
            replay = Replay.against_itself(subgraph, inputs, target, trace.precision)
            if failed := search.check(replay):
                found.failed.append(failed)
        if found.failed:
            found.trace = trace
            break
    return found
