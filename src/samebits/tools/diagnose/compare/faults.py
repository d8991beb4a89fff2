"""The two questions that are put to each layer alone.

Does the runner compute what its file says? And do the two files say the same?
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from samebits.ir import Array, Node, Value
from samebits.tools.diagnose.capture.sides import Trace
from samebits.tools.diagnose.causes.replay import Trial
from samebits.tools.diagnose.causes.rounding_rules import Rule, find_rule
from samebits.tools.diagnose.causes.search import MAX_FAULTS, Explanation, explain
from samebits.tools.diagnose.graph.alignment import Pair, pair_up
from samebits.tools.diagnose.graph.dequantized import rms, to_real, to_stored
from samebits.tools.diagnose.graph.subgraphs import Segment

_PATIENCE = 4  # failed searches, after which causes are no longer combined
_MAX_JOINS = 4  # layers over which a converter may have moved an operation
_STATE_DRIFT = 0.1  # as a share of the state's size
_SATURATION = 0.5  # of a tensor's spread: a range that cuts off more is no longer only a range


@dataclass(frozen=True, eq=False)
class Fault:
    """A trial that failed, and what explains it, if anything does."""

    trial: Trial
    explanation: Explanation | None

    @property
    def claims(self) -> list[str]:
        return [charge.claim for charge in self.explanation.charges] if self.explanation else []


def _has_like_layers(trial: Trial) -> bool:
    segments = trial.segment, trial.other or trial.segment
    mine, theirs = ([x.is_linear or x.op.name for x in segment.anchors] for segment in segments)
    return mine == theirs


class Judge:
    """A search that fails is the costly one, so each failure makes the next search shorter."""

    def __init__(self) -> None:
        self._failures = 0

    def __call__(self, trial: Trial) -> Fault | None:
        if trial.holds():
            return None
        if trial.agrees_as_floats():
            explanation = explain(trial, "fp16", most=1)
            return Fault(trial, explanation) if explanation else None
        # Among unlike layers, enough wrong causes together could fit a result by chance.
        combines = self._failures < _PATIENCE and _has_like_layers(trial)
        # Pair saturation tends to strike most layers, and nothing else can pass for it.
        explanation = explain(trial, "pair-saturation", most=1) or explain(
            trial, most=MAX_FAULTS if combines else 1
        )
        self._failures += explanation is None
        return Fault(trial, explanation)


@dataclass(eq=False)
class Conformance:
    """Where a runner strays from its own file, and the rule that it follows elsewhere."""

    faults: list[Fault] = field(default_factory=list)
    rules: dict[Node, Rule] = field(default_factory=dict)

    @property
    def strayed(self) -> set[Node]:
        return {step.node for fault in self.faults for step in fault.trial.segment.steps}


def observed_segments(trace: Trace) -> Iterator[Segment]:
    """Each observed tensor, from the nearest observed ones before it."""
    states = {state.update for state in trace.network.graph.states if not state.update.label}
    for step in trace.network.steps.values():
        for value in step.node.outputs:
            if value in trace.observed and value.type.size and value not in states:
                yield trace.network.segment(value, trace.observed.keys() - {value})


def conformance(traces: Sequence[Trace], advance: Callable[[], None]) -> Conformance:
    """Later runs of a stateful model are judged until one shows a fault."""
    found, judge = Conformance(), Judge()
    for trace in traces:
        for segment in observed_segments(trace):
            advance()
            stored = [trace.stored(x) for x in segment.inputs]
            if not segment.is_float:
                rule = find_rule(segment, stored, trace.observed[segment.output])
                for step in segment.steps:
                    if trace is traces[0] or rule.profile != segment.profile or not rule.exact:
                        found.rules[step.node], trace.rules[step.node] = rule, rule.profile
                if rule.exact:
                    continue
            inputs = [trace.real(x) for x in segment.inputs]
            if fault := judge(Trial.against_itself(segment, inputs, trace.real(segment.output))):
                found.faults.append(fault)
        if found.faults:
            break
    return found


def _carried_state(own: Array, pair: Pair, b: Trace) -> Array:
    """B's state if rounding in earlier runs is all that sets it apart, and else A's own."""
    states = {state.value for state in b.network.graph.states} if b.previous else set()
    theirs = [b.real(x) for x in pair.b.inputs if x in states and x.shape == own.shape]
    nearest = min(theirs, key=lambda state: rms(state - own), default=own)
    return nearest.astype(own.dtype) if rms(nearest - own) <= _STATE_DRIFT * rms(own) else own


def carried(pair: Pair, a: Trace, b: Trace) -> list[Array]:
    """B's inputs of a pair as real numbers, laid out as A's segment takes them."""
    links = {link.a: link for link in pair.inputs}
    inputs = []
    for value in pair.a.inputs:
        if (link := links.get(value)) is None or link.layout is None:
            inputs.append(_carried_state(a.real(value), pair, b))
            continue
        real = link.layout.inverse(b.real(link.b))
        plain = value.quantization is None and not value.dtype.is_float
        inputs.append(to_stored(real, value.type) if plain else real.astype(a.real(value).dtype))
    return inputs


def result_of(segment: Segment, trace: Trace, strayed: set[Node]) -> Array:
    """What a side's file makes of its own inputs: the observed values, if they can be trusted."""
    ends: list[Value] = [*segment.inputs, segment.output]
    seen = all(x in trace.observed or x.node is None for x in ends)
    if seen and strayed.isdisjoint(step.node for step in segment.steps):
        return trace.real(segment.output)
    stored = trace.run(segment, [trace.stored(x) for x in segment.inputs])
    return to_real(stored, segment.output.type)


@dataclass(frozen=True, eq=False)
class FileFault(Fault):
    """`trial.segment` is A's unless `swapped`. If it `saturates`, only a range is too narrow."""

    pair: Pair
    swapped: bool
    saturates: bool = False


def _loses_much(saturated: Array, meant: Array, other: Array) -> bool:
    lost = np.minimum(abs(meant - saturated), abs(other - saturated))
    return rms(lost) > _SATURATION * float(other.std()) > 0


class FileJudge:
    """Replays A's layers on B's inputs, and B's on A's."""

    def __init__(self, a: Trace, b: Trace, strayed: set[Node], pairs: Sequence[Pair]):
        self._a, self._b, self._strayed, self._pairs = a, b, strayed, pairs
        self._judge = Judge()
        self._links = [*{x: None for pair in pairs for x in (*pair.inputs, pair.output)}]

    def _trials(self, pair: Pair) -> Iterator[Trial]:
        for one, mine, theirs in ((pair, self._a, self._b), (pair.swapped, self._b, self._a)):
            yield Trial.between(
                one.a,
                carried(one, mine, theirs),
                one.b,
                [theirs.real(x) for x in one.b.inputs],
                result_of(one.b, theirs, self._strayed),
                one.output.layout and one.output.layout.inverse,
            )

    def _agrees(self, pair: Pair) -> bool:
        return all(trial.holds() for trial in self._trials(pair))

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

    def _explain(self, pair: Pair) -> FileFault | None:
        faults = []
        for swapped, trial in enumerate(self._trials(pair)):
            if fault := self._judge(trial):
                faults.append(FileFault(trial, fault.explanation, pair, bool(swapped)))
                if fault.explanation:
                    return faults[-1]
        return faults[0] if faults else None

    def _overflowing(self, pair: Pair) -> FileFault | None:
        """The layers agree where their results fit, but one side's range loses most of them."""
        if pair.output.layout is None or pair.a.final_clamp(True) == pair.b.final_clamp(True):
            return None
        trials = list(self._trials(pair))
        for swapped, (trial, mirrored) in enumerate(zip(trials, trials[::-1])):
            if trial.meant is None:
                continue
            found = trial.segment.evaluate(trial.inputs)
            if not _loses_much(trial.target, trial.meant, found):
                continue
            # On the other side's input too, or else an earlier fault has only driven it there.
            results = (mirrored.segment.evaluate(mirrored.inputs, x) for x in (True, False))
            if _loses_much(next(results), next(results), mirrored.target):
                strict = replace(trial, meant=None)
                return FileFault(strict, explain(strict), pair, bool(swapped), saturates=True)
        return None

    def _cancelling(self, failing: Sequence[Pair]) -> set[Pair]:
        """Those whose differences undo each other, as when a converter moves a ReLU past a pool."""
        excused: set[Pair] = set()
        outputs = {*self._a.network.graph.outputs.values()}
        for first in failing:
            group, rim = [first], [first]
            for _ in range(0 if first in excused else _MAX_JOINS):
                ends = {pair.output for pair in rim}
                readers = [pair for pair in self._pairs if not ends.isdisjoint(pair.inputs)]
                if not {*readers} & {*failing} or any(link.a in outputs for link in ends):
                    break
                needed = {link for pair in readers for link in pair.inputs}
                group += [pair for pair in failing if pair.output in needed and pair not in group]
                kept = [x for x in self._links if all(x is not pair.output for pair in group)]
                networks = self._a.network, self._b.network
                joined = [pair_up(*networks, pair.output, kept) for pair in readers]
                rim = [
                    pair
                    for pair, whole in zip(readers, joined)
                    if not (whole and self._agrees(whole))
                ]
                if not rim:
                    excused.update(group, readers)
                    break
                group += rim
        return excused
