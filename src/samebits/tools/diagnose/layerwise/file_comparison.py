"""Testing whether the layers of two files compute the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from samebits.ir import Array, Node, Value
from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.causes.search import CauseSearch, Explanation
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.pairs import LayerPair, Links, pair_up
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.layerwise.mismatch import Mismatch
from samebits.tools.diagnose.measures import rms

_MAX_JOINS = 4  # how many layers a converter may have moved an operation across
_STATE_DRIFT = 0.1  # how far rounding may move B's state from A's, as a share of its RMS
_SATURATION = 0.5  # saturation is a fault if it loses this share of the standard deviation


def _state_from_b(value: Value, own: Array, pair: LayerPair, b: RunTrace) -> Array:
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


def inputs_from_b(pair: LayerPair, a: RunTrace, b: RunTrace) -> list[Array]:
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


def result_of(subgraph: Subgraph, trace: RunTrace, faulty_nodes: set[Node]) -> Array:
    """The result according to the file: the observed one, unless the runner has a fault there."""
    ends: list[Value] = [*subgraph.inputs, subgraph.output]
    seen = all(x in trace.observed or x.node is None for x in ends)
    seen &= trace.precision.keys().isdisjoint(ends)
    if seen and faulty_nodes.isdisjoint(node.original for node in subgraph.nodes):
        return trace.dequantized(subgraph.output)
    stored = trace.run(subgraph, [trace.stored(x) for x in subgraph.inputs])
    return dequantize(stored, subgraph.output.type)


def _loses_much(saturated: Array, unclipped: Array, other: Array) -> bool:
    """Whether saturation moved the values far from both the unclipped ones and the other side's."""
    lost = np.minimum(abs(unclipped - saturated), abs(other - saturated))
    return rms(lost) > _SATURATION * float(other.std()) > 0


class FileComparison:
    """Replays A's layers on B's inputs, and B's on A's."""

    def __init__(
        self, a: RunTrace, b: RunTrace, faulty_nodes: set[Node], pairs: Sequence[LayerPair]
    ):
        self._a, self._b, self._faulty_nodes, self._pairs = a, b, faulty_nodes, pairs
        self._search = CauseSearch()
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

    def mismatches(self, advance: Callable[[int], None]) -> Iterator[Mismatch]:
        failing = []
        for pair in self._pairs:
            advance(1)
            if not self._agrees(pair):
                failing.append(pair)
            elif found := self._saturating(pair):
                yield found
        excused = self._cancelling(failing)
        for pair in failing:
            if pair not in excused and (found := self._explain(pair)):
                yield found

    def _mismatch(
        self, replay: Replay, explanation: Explanation | None, pair: LayerPair, side: int
    ) -> Mismatch:
        traces = self._a, self._b
        call = traces if self._a.previous else None
        return Mismatch(replay, explanation, pair, side, traces[side], "BA"[side], later_call=call)

    def _explain(self, pair: LayerPair) -> Mismatch | None:
        """B is explained as an edit of A if possible, and else the reverse."""
        replays = self._replays_of(pair)
        failed = self._search.check(next(replays))
        found = self._mismatch(failed.replay, failed.explanation, pair, 0) if failed else None
        if not (failed and failed.explanation):
            reverse = self._search.check(next(replays))
            if reverse and (reverse.explanation or not found):
                return self._mismatch(reverse.replay, reverse.explanation, pair, 1)
        elif failed.explanation.is_general and not (replay := next(replays)).passes():
            specific = self._search.explain(replay, len(failed.faults), lambda x: not x.general)
            if specific and not specific.fitted:
                return self._mismatch(replay, specific, pair, 1)
        return found

    def _saturating(self, pair: LayerPair) -> Mismatch | None:
        """A mismatch if the layers compute the same, but one's range clips off much of it."""
        if pair.output.layout is None or pair.a.final_clamp(True) == pair.b.final_clamp(True):
            return None
        replays = list(self._replays_of(pair))
        for side, (replay, mirrored) in enumerate(zip(replays, replays[::-1])):
            if replay.unclipped is None:
                continue
            found = replay.subgraph.evaluate(replay.inputs)
            if not _loses_much(replay.target, replay.unclipped, found):
                continue
            # It must also saturate on the other side's input, or an earlier fault is to blame.
            results = (mirrored.subgraph.evaluate(mirrored.inputs, x) for x in (True, False))
            if _loses_much(next(results), next(results), mirrored.target):
                strict = replace(replay, unclipped=None)
                mismatch = self._mismatch(strict, self._search.explain(strict), pair, side)
                return replace(mismatch, saturates=True)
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
