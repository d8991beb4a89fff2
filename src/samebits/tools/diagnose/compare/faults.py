"""Finding the faulty layers. Each layer is replayed alone, so errors do not add up.

`conformance` asks whether a runner computes what its file says, and `FileComparison` whether two
files say the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from samebits.ir import Array, Node, Value
from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.capture.sides import Trace
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.causes.rounding_rules import RoundingRule, find_rule
from samebits.tools.diagnose.causes.search import MAX_FAULTS, Explanation, Search
from samebits.tools.diagnose.causes.storage import with_storage_error
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize, rms
from samebits.tools.diagnose.graph.pairs import LayerPair, Links, pair_up
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_MAX_JOINS = 4  # how many layers a converter may have moved an operation across
_STATE_DRIFT = 0.1  # how far rounding may move B's state from A's, as a share of its RMS
_SATURATION = 0.5  # saturation is a fault if it loses this share of the standard deviation


@dataclass(frozen=True, eq=False)
class LayerFault:
    """A replay that failed, and its proved causes, if the search found any."""

    replay: Replay
    explanation: Explanation | None

    @property
    def claims(self) -> list[str]:
        return [fault.claim for fault in self.explanation.faults] if self.explanation else []

    @property
    def blamed(self) -> frozenset[tuple[str, Node]]:
        """Each proved cause, with its node."""
        faults = self.explanation.faults if self.explanation else ()
        return frozenset((fault.cause.name, fault.node.original) for fault in faults)


def _has_like_layers(replay: Replay) -> bool:
    subgraphs = replay.subgraph, replay.other or replay.subgraph
    mine, theirs = ([x.is_linear or x.op.name for x in subgraph.anchors] for subgraph in subgraphs)
    return mine == theirs


class FaultFinder:
    """Checks a replay, and if it fails, searches for its causes."""

    def __init__(self) -> None:
        self.search = Search()

    def __call__(self, replay: Replay) -> LayerFault | None:
        if replay.passes():
            return None
        explain = self.search.explain
        if replay.agrees_as_floats():
            explanation = explain(replay, 1, lambda cause: cause.name == "fp16")
            return LayerFault(replay, explanation) if explanation else None
        # Pair saturation goes first: it hits many layers, and no other cause looks like it.
        explanation = explain(replay, 1, lambda cause: cause.name == "pair-saturation")
        # If the layers are of different kinds, several wrong causes together could fit by chance.
        most = MAX_FAULTS if _has_like_layers(replay) else 1
        return LayerFault(replay, explanation or explain(replay, most))


@dataclass(eq=False)
class Conformance:
    """The layers in which a runner departs from its file, and the rounding rule of each node."""

    faults: list[LayerFault] = field(default_factory=list)
    rules: dict[Node, RoundingRule] = field(default_factory=dict)
    last: int = (
        0  # the position of the last trace that was checked, which is the one with the faults
    )

    @property
    def faulty_nodes(self) -> set[Node]:
        return {node.original for fault in self.faults for node in fault.replay.subgraph.nodes}


def observed_subgraphs(trace: Trace) -> Iterator[Subgraph]:
    """For each observed tensor, the subgraph that computes it from the nearest observed ones."""
    states = {state.update for state in trace.network.graph.states if not state.update.label}
    for node in trace.network.nodes:
        for value in node.outputs:
            if value in trace.observed and value.type.size and value not in states:
                yield trace.network.subgraph(value, trace.observed.keys() - {value})


def conformance(traces: Sequence[Trace], advance: Callable[[], None]) -> Conformance:
    """Checks a runner against its own file, by replaying each layer on the inputs that it had.

    A stateful model has several `traces`. They are checked in turn, until one shows a fault.
    """
    found, find_fault = Conformance(), FaultFinder()
    for trace in traces:
        for subgraph in observed_subgraphs(trace):
            advance()
            stored = [trace.stored(x) for x in subgraph.inputs]
            if not subgraph.is_float:
                rule = find_rule(subgraph, stored, trace.observed[subgraph.output])
                for node in subgraph.nodes:
                    if trace is traces[0] or rule.profile != subgraph.profile or not rule.exact:
                        found.rules[node.original], trace.rules[node.original] = rule, rule.profile
                if rule.exact:
                    trace.reproduced.add(subgraph.output)
                    continue
            inputs = [trace.dequantized(x) for x in subgraph.inputs]
            target = trace.dequantized(subgraph.output)
            replay = Replay.against_itself(subgraph, inputs, target)
            if fault := find_fault(with_storage_error(replay, trace.precision)):
                found.faults.append(fault)
        if found.faults:
            found.last = traces.index(trace)
            break
    return found


def _state_from_b(value: Value, own: Array, pair: LayerPair, b: Trace) -> Array:
    """B's state, if it differs from A's `own` only by earlier rounding. Otherwise A's.

    An LSTM always gets B's, since only the layer itself can have made them differ.
    """
    for mine, other in zip(pair.a.anchors, pair.b.anchors) if b.previous else ():
        if isinstance(mine.op, Lstm) and isinstance(other.op, Lstm):
            for x, y in zip(mine.inputs[1:3], other.inputs[1:3]):
                if x is value and y.shape == x.shape:
                    return b.dequantized(y).astype(own.dtype)
    states = {state.value for state in b.network.graph.states} if b.previous else set()
    theirs = [b.dequantized(x) for x in pair.b.inputs if x in states and x.shape == own.shape]
    nearest = min(theirs, key=lambda state: rms(state - own), default=own)
    return nearest.astype(own.dtype) if rms(nearest - own) <= _STATE_DRIFT * rms(own) else own


def inputs_from_b(pair: LayerPair, a: Trace, b: Trace) -> list[Array]:
    """The inputs that B's layer had, dequantised, in the order and layout that A's takes."""
    links = {link.a: link for link in pair.inputs}
    inputs = []
    for value in pair.a.inputs:
        if (link := links.get(value)) is None or link.layout is None:
            inputs.append(_state_from_b(value, a.dequantized(value), pair, b))
            continue
        values = link.layout.inverse(b.dequantized(link.b))
        if value.quantization is None and not value.dtype.is_float:
            inputs.append(quantize(values, value.type))
        else:
            inputs.append(values.astype(a.dequantized(value).dtype))
    return inputs


def result_of(subgraph: Subgraph, trace: Trace, faulty_nodes: set[Node]) -> Array:
    """The result according to the file: the observed one, unless the runner has a fault there."""
    ends: list[Value] = [*subgraph.inputs, subgraph.output]
    seen = all(x in trace.observed or x.node is None for x in ends)
    seen &= trace.precision.keys().isdisjoint(ends)
    if seen and faulty_nodes.isdisjoint(node.original for node in subgraph.nodes):
        return trace.dequantized(subgraph.output)
    stored = trace.run(subgraph, [trace.stored(x) for x in subgraph.inputs])
    return dequantize(stored, subgraph.output.type)


@dataclass(frozen=True, eq=False)
class FileFault(LayerFault):
    """A difference between two files. The replayed subgraph is A's, or B's if `swapped`.

    `saturates` means that the layers compute the same, but one's output range is too narrow.
    """

    pair: LayerPair
    swapped: bool
    saturates: bool = False


def _loses_much(saturated: Array, unclipped: Array, other: Array) -> bool:
    """Whether saturation moved the values far from both the unclipped ones and the other side's."""
    lost = np.minimum(abs(unclipped - saturated), abs(other - saturated))
    return rms(lost) > _SATURATION * float(other.std()) > 0


class FileComparison:
    """Replays A's layers on B's inputs, and B's on A's."""

    def __init__(self, a: Trace, b: Trace, faulty_nodes: set[Node], pairs: Sequence[LayerPair]):
        self._a, self._b, self._faulty_nodes, self._pairs = a, b, faulty_nodes, pairs
        self._find_fault = FaultFinder()
        self._links = [*{x: None for pair in pairs for x in (*pair.inputs, pair.output)}]

    def _replays_of(self, pair: LayerPair) -> Iterator[Replay]:
        for one, mine, theirs in ((pair, self._a, self._b), (pair.swapped, self._b, self._a)):
            replay = Replay.between(
                one.a,
                inputs_from_b(one, mine, theirs),
                one.b,
                [theirs.dequantized(x) for x in one.b.inputs],
                result_of(one.b, theirs, self._faulty_nodes),
                one.output.layout and one.output.layout.inverse,
            )
            yield replace(replay, weighted=mine.network.weighted)

    def _agrees(self, pair: LayerPair) -> bool:
        return all(replay.passes() for replay in self._replays_of(pair))

    def faults(self, advance: Callable[[], None]) -> Iterator[FileFault]:
        failing = []
        for pair in self._pairs:
            advance()
            if not self._agrees(pair):
                failing.append(pair)
            elif fault := self._overflowing(pair):
                yield fault
        excused = self._cancelling(failing)
        for pair in failing:
            if pair not in excused and (fault := self._explain(pair)):
                yield fault

    def _explain(self, pair: LayerPair) -> FileFault | None:
        """B is explained in A's terms if possible, and else A in B's. A specific cause wins."""
        found: FileFault | None = None
        for swapped, replay in enumerate(self._replays_of(pair)):
            if found and found.explanation:
                if not found.explanation.is_general or replay.passes():
                    break
                count = len(found.explanation.faults)
                other = self._find_fault.search.explain(replay, count, lambda x: not x.general)
                if other and not other.fitted:
                    found = FileFault(replay, other, pair, True)
            elif (fault := self._find_fault(replay)) and (fault.explanation or not found):
                found = FileFault(replay, fault.explanation, pair, bool(swapped))
        return found

    def _overflowing(self, pair: LayerPair) -> FileFault | None:
        """A fault if the layers compute the same, but one's range clips off much of the result."""
        if pair.output.layout is None or pair.a.final_clamp(True) == pair.b.final_clamp(True):
            return None
        replays = list(self._replays_of(pair))
        for swapped, (replay, mirrored) in enumerate(zip(replays, replays[::-1])):
            if replay.unclipped is None:
                continue
            found = replay.subgraph.evaluate(replay.inputs)
            if not _loses_much(replay.target, replay.unclipped, found):
                continue
            # It must also saturate on the other side's input, or an earlier fault is to blame.
            results = (mirrored.subgraph.evaluate(mirrored.inputs, x) for x in (True, False))
            if _loses_much(next(results), next(results), mirrored.target):
                strict = replace(replay, unclipped=None)
                return FileFault(
                    strict,
                    self._find_fault.search.explain(strict),
                    pair,
                    bool(swapped),
                    saturates=True,
                )
        return None

    def _cancelling(self, failing: Sequence[LayerPair]) -> set[LayerPair]:
        """The failing pairs whose differences undo each other, and so are no faults.

        A converter may move a ReLU past a pool, so that both layers differ but the two together do
        not. Each failing pair is therefore joined to the pairs that read it, and replayed again.
        """
        excused: set[LayerPair] = set()
        mine, theirs = ({*x.network.graph.outputs.values()} for x in (self._a, self._b))
        outputs = {link for link in self._links if link.a in mine and link.b in theirs}
        for first in failing:
            group, frontier = [first], [first]
            for _ in range(0 if first in excused else _MAX_JOINS):
                ends = {pair.output for pair in frontier}
                readers = [pair for pair in self._pairs if not ends.isdisjoint(pair.inputs)]
                if not {*readers} & {*failing} or ends & outputs:
                    break
                needed = {link for pair in readers for link in pair.inputs}
                group += [pair for pair in failing if pair.output in needed and pair not in group]
                joints = {pair.output for pair in group}
                kept = Links(x for x in self._links if x not in joints)
                networks = self._a.network, self._b.network
                joined = {pair: pair_up(*networks, pair.output, kept) for pair in readers}
                frontier = [x for x, whole in joined.items() if not (whole and self._agrees(whole))]
                if not frontier:
                    excused.update(group, readers)
                    break
                group += frontier
        return excused
