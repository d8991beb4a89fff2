"""Finding the tensors that two graphs have in common, without using their names.

B is walked in order and computed from A's values, so a fault in one layer does not hide the next
one. A tensor of B is linked to the tensor of A that holds the same numbers, or failing that, to the
one that the same kind of layer computes from the same tensors.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value
from samebits.tools.diagnose.graph.dequantized import rms, step_of, to_stored
from samebits.tools.diagnose.graph.layouts import Layout, all_layouts, interface_layouts, transposes
from samebits.tools.diagnose.graph.subgraphs import Network, Segment, Step

_CHANNELS_LAST = layers.Linear | layers.Pooling | layers.ImageResize
_SAMPLES = 2048
_SAME = 0.02  # of a tensor's spread: what requantised weights may add to the steps of rounding
_PROPORTIONAL = 1e-6
_TIE = 0.02  # of unlikeness
_CANDIDATES = 16  # the unlinked tensors of A, in order, among which one of B is looked for


@dataclass(frozen=True, eq=False)
class Link:
    """Two tensors that should be equal. `layout` is None if even their sizes differ."""

    a: Value
    b: Value
    layout: Layout | None

    @property
    def swapped(self) -> Link:
        return Link(self.b, self.a, self.layout and self.layout.inverse)


@dataclass(frozen=True, eq=False)
class Pair:
    """A segment of each graph, from the same `inputs` to the same `output`."""

    a: Segment
    b: Segment
    inputs: tuple[Link, ...]
    output: Link

    @property
    def swapped(self) -> Pair:
        return Pair(self.b, self.a, tuple(x.swapped for x in self.inputs), self.output.swapped)


def pair_up(a: Network, b: Network, output: Link, links: Iterable[Link]) -> Pair | None:
    """The shortest segments that end at `output` and start at `links`. State needs no link."""
    usable = [link for link in links if link.layout and (link.a, link.b) != (output.a, output.b)]
    states = {state.value for network in (a, b) for state in network.graph.states}
    while True:
        mine = a.segment(output.a, {link.a for link in usable})
        theirs = b.segment(output.b, {link.b for link in usable})
        shared = [link for link in usable if link.a in mine.inputs and link.b in theirs.inputs]
        lone = (
            {*mine.inputs} - {link.a for link in shared} - states,
            {*theirs.inputs} - {link.b for link in shared} - states,
        )
        if not any(lone):
            return Pair(mine, theirs, tuple(shared), output)
        removable = [x for x in usable if x.a in lone[0] or x.b in lone[1]]
        if not (removable := [x for x in removable if x.a.node or x.b.node]):
            return None
        usable.remove(max(removable, key=lambda link: link.a.serial))


def _kind(step: Step) -> object:
    if step.is_linear:
        return step.constants[1].real.size
    return "pool" if isinstance(step.op, layers.Pooling | layers.Mean) else step.op.name


def _is_split(whole: Sequence[Step], parts: Sequence[Step]) -> bool:
    """Whether `parts` join several layers that have the weights of one, as for a grouped one."""
    if len(whole) != 1 or not whole[0].is_linear or len(parts) < 3:
        return False
    *pieces, last = parts
    sizes = [step.constants[1].real.size if step.is_linear else math.inf for step in pieces]
    return isinstance(last.op, tosa.Concat) and sum(sizes) == whole[0].constants[1].real.size


def _are_twins(pair: Pair) -> bool:
    """Whether the segments have the same layers, or at least the same weighted ones."""
    mine, theirs = pair.a.anchors, pair.b.anchors
    if _is_split(mine, theirs) or _is_split(theirs, mine):
        return True
    if not mine or not theirs or _kind(mine[-1]) != _kind(theirs[-1]):
        return False
    if mine[-1].is_linear:
        mine, theirs = ([step for step in steps if step.is_linear] for steps in (mine, theirs))
    return list(map(_kind, mine)) == list(map(_kind, theirs))


def _sample(x: Array) -> Array:
    picked = np.random.default_rng(0).integers(x.size, size=_SAMPLES) if x.size > _SAMPLES else ...
    return np.nan_to_num(x.flat[picked].astype(np.float64), posinf=0, neginf=0)


def _unlikeness(x: Array, y: Array) -> float:
    """From 0 for proportional samples, through 1 for unrelated ones."""
    x, y = x - x.mean(), y - y.mean()
    return 1 - float(np.mean(x * y)) / (rms(x) * rms(y) or math.inf)


def _weights_apart(pair: Pair) -> float:
    """Tells parallel branches apart when a fault has scrambled the values."""
    mine, theirs = pair.a.main, pair.b.main
    if not (mine and theirs and mine.is_linear and theirs.is_linear):
        return 0.0
    x, y = (np.sort(step.constants[1].real, axis=None) for step in (mine, theirs))
    return min(10 * rms(x - y) / (rms(x) or 1), 1)


def _surplus(pair: Pair) -> float:
    """Settles a tie between a tensor and a requantised copy of it."""
    mine, theirs = (sum(step.is_light for step in segment.steps) for segment in (pair.a, pair.b))
    return _TIE * abs(mine - theirs)


class Alignment:
    """`links`, of which `outputs` join the graphs' outputs, by A's names.

    `real` gives A's value for any tensor. `misfit` is zero if every link was found by its numbers.
    """

    def __init__(
        self, a: Network, b: Network, inputs: Sequence[Link], real: Callable[[Value], Array]
    ):
        self._a, self._b, self._real = a, b, real
        self.links = list(inputs)
        self.misfit = 0.0
        self._free = a.boundaries()
        self._boundaries = {*self._free, *(boundaries := b.boundaries())}
        self._linked = {link.b: link for link in inputs}
        self._computed = {state.value: state.initial for state in b.graph.states}
        for position, value in enumerate(boundaries):
            if value not in self._linked:
                self._place(value, boundaries[position + 1 :])
        self.outputs = self._pair_outputs()

    def _value(self, value: Value) -> Array | None:
        """What B makes of A's values, or None where it has none to work on."""
        if link := self._linked.get(value):
            if link.layout is None:
                return None
            real = link.layout(self._real(link.a))
            plain = value.quantization is None and not value.dtype.is_float
            return to_stored(real, value.type) if plain else real.astype(np.float32, copy=False)
        if value not in self._computed:
            segment = self._b.segment(value, self._linked.keys() | self._computed.keys())
            inputs = [self._value(x) for x in segment.inputs if x is not value and x.data is None]
            known = [x for x in inputs if x is not None]
            if len(known) < len(segment.inputs):
                return None
            self._computed[value] = segment.evaluate(known)
        return self._computed[value]

    def _fitting(self, value: Value) -> list[Value]:
        return [x for x in self._free if x.type.size == value.type.size][:_CANDIDATES]

    def _place(self, value: Value, later: Sequence[Value]) -> None:
        if (real := self._value(value)) is None or self._placed_by_numbers(value, real):
            return
        self.misfit += 1
        # A faulty layer must not take the partner of a sound one that runs beside it.
        for sibling in self._siblings(value, later):
            if (theirs := self._value(sibling)) is not None:
                self._placed_by_numbers(sibling, theirs)
        if pair := self._by_structure(value, real, self._fitting(value)):
            self._link_operands(pair)
            self._add(pair.output)

    def _siblings(self, value: Value, later: Sequence[Value]) -> list[Value]:
        """The tensors of its size that one layer makes of the same inputs."""
        inputs = self._b.segment(value, self._linked).inputs
        alike = [x for x in later if x.type.size == value.type.size and x not in self._linked]
        segments = (self._b.segment(x, self._linked) for x in alike[:_CANDIDATES])
        return [
            segment.output
            for segment in segments
            if segment.inputs == inputs
            and len(segment.anchors) == 1
            and all(step.node is not value.node for step in segment.steps)
        ]

    def _placed_by_numbers(self, value: Value, real: Array) -> bool:
        if link := self._by_numbers(value, real, self._fitting(value)):
            self._add(link)
        return link is not None

    def _add(self, link: Link) -> None:
        self.links.append(link)
        self._linked[link.b] = link
        self._computed.pop(link.b, None)
        # What only leads up to a linked tensor can no longer be the partner of a later one.
        passed = set(self._a.segment(link.a, {x.a for x in self.links[:-1]}).steps)
        readers = self._a.readers
        self._free = [
            x
            for x in self._free
            if x is not link.a and not (readers[x] and {*readers[x]} <= passed)
        ]

    def _by_numbers(self, value: Value, real: Array, candidates: Sequence[Value]) -> Link | None:
        sample, found = _sample(real), []
        for candidate in candidates:
            theirs = self._real(candidate)
            allowed = _SAME * sample.std() + 0.6 * max(step_of(value), step_of(candidate))
            if abs(rms(_sample(theirs)) - rms(sample)) > allowed + 0.25 * rms(sample):
                continue
            for layout in all_layouts(candidate.shape, value.shape):
                if (apart := rms(_sample(layout.transposed(theirs)) - sample)) <= allowed:
                    found.append((apart / (allowed or 1), Link(candidate, value, layout)))
        # Equal numbers mean little in a tensor that is almost constant.
        telling = sample.std() > 2 * step_of(value) and sample.size > 2
        ranked: list[tuple[bool, float, int, Link]] = []
        for apart, link in found:
            if pair := pair_up(self._a, self._b, link, self.links):
                twins = _are_twins(pair) or not (pair.a.anchors or pair.b.anchors)
                if twins or telling:
                    ranked.append((not twins, round(apart, 1), len(ranked), link))
        return min(ranked)[-1] if ranked else None

    def _likeliest(
        self, a: Value, b: Value, real: Array, layouts: Sequence[Layout]
    ) -> tuple[float, Link]:
        """Another layout than the first must earn its place."""
        theirs, sample = self._real(a), _sample(real)
        scores = [_unlikeness(_sample(layout.transposed(theirs)), sample) for layout in layouts]
        best = int(np.argmin(scores)) if min(scores) < scores[0] / 2 else 0
        return scores[best], Link(a, b, layouts[best])

    def _by_structure(self, value: Value, real: Array, candidates: Sequence[Value]) -> Pair | None:
        ranked: list[tuple[float, int, Pair]] = []
        for candidate in candidates:
            layouts = transposes(candidate.shape, value.shape)
            if candidate.shape == value.shape and isinstance(value.op, _CHANNELS_LAST):
                layouts = layouts[:1]
            score, link = self._likeliest(candidate, value, real, layouts)
            if (pair := pair_up(self._a, self._b, link, self.links)) and _are_twins(pair):
                ranked.append((score + _weights_apart(pair) + _surplus(pair), len(ranked), pair))
        if ranked:
            # Proportional values may be a scale that was folded in here: the next layer will tell.
            best = min(ranked)[-1]
            assert best.output.layout is not None
            theirs = _sample(best.output.layout.transposed(self._real(best.output.a)))
            proportional = real.size > 8 and _unlikeness(theirs, _sample(real)) < _PROPORTIONAL
            return None if proportional else best
        for candidate in self._free[:_CANDIDATES]:  # wrong padding can change the size
            pair = pair_up(self._a, self._b, Link(candidate, value, None), self.links)
            if pair and len(pair.a.anchors) == 1 and _are_twins(pair):
                windowed = all(hasattr(side.anchors[-1].op, "window") for side in (pair.a, pair.b))
                if windowed and candidate.shape[-1] == value.shape[-1] and _weights_apart(pair) < 1:
                    return pair
        return None

    def _link_operands(self, pair: Pair) -> None:
        """Twins must have the same operand, so a fault before them is not theirs."""
        operands = []
        for segment in (pair.a, pair.b):
            x = segment.anchors[-1].node.inputs[0]
            while x not in self._boundaries and x.operands:
                x = x.operands[0]
            operands.append(x)
        a, b = operands
        if a in self._free and b in self._computed and (layouts := transposes(a.shape, b.shape)):
            _, link = self._likeliest(a, b, self._computed[b], layouts)
            if pair_up(self._a, self._b, link, self.links):
                self._add(link)

    def _pair_outputs(self) -> dict[str, tuple[str, Link]]:
        """Outputs are paired by their numbers and ancestry, and only then by name or order."""
        ranked: list[tuple[tuple[float, ...], str, str, Link]] = []
        linked = defaultdict(list)
        for link in self.links:
            linked[link.a, link.b].append(link)
        for at, (mine, a) in enumerate(self._a.graph.outputs.items()):
            for position, (theirs, b) in enumerate(self._b.graph.outputs.items()):
                if not (layouts := interface_layouts(a.shape, b.shape)):
                    continue
                score, link = 1.0, Link(a, b, layouts[0])
                if a.type.size and (real := self._value(b)) is not None:
                    score, link = self._likeliest(a, b, real, layouts)
                pair = pair_up(self._a, self._b, link, self.links)
                depth = len(pair.a.anchors) + len(pair.b.anchors) if pair else math.inf
                order = (a, b) not in linked, depth, round(score, 2), mine != theirs
                ranked.append(((*order, abs(at - position), len(ranked)), mine, theirs, link))
        outputs: dict[str, tuple[str, Link]] = {}
        for _, mine, theirs, link in sorted(ranked):
            if mine not in outputs and all(theirs != name for name, _ in outputs.values()):
                outputs[mine] = theirs, link
                stale = [x for x in linked[link.a, link.b] if x.a.node or x.b.node]
                self.links = [x for x in self.links if x not in stale] + [link]
        return outputs

    def pairs(self) -> list[Pair]:
        """One for each link that is not an input, in A's order."""
        found = []
        for link in sorted(self.links, key=lambda link: (link.a.serial, link.b.serial)):
            earlier = [
                x for x in self.links if x.a.serial <= link.a.serial and x.b.serial <= link.b.serial
            ]
            if (link.a.node or link.b.node) and (pair := pair_up(self._a, self._b, link, earlier)):
                found.append(pair)
        return found
