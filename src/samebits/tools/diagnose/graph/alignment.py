"""Finding the tensors that two graphs have in common, without using their names.

B's layers are evaluated in order, each on A's values, so a fault in one layer does not disturb the
next. Each result is linked to the tensor of A that holds the same values or, if there is none, to
the one that the same kind of layer computes from the same inputs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value
from samebits.tools.diagnose.graph import layouts
from samebits.tools.diagnose.graph.dequantized import quantize, rms, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.subgraphs import EditableNetwork, EditableNode, Subgraph

Lookup = Callable[[Value], Array]
_CHANNELS_LAST = layers.Linear | layers.Pooling | layers.ImageResize
_SAMPLES = 2048  # tensors are compared at this many positions
_SAME = 0.02  # of a tensor's standard deviation: the error that requantised weights may add
_PROPORTIONAL = 1e-6  # a `_dissimilarity` below this means that one is a multiple of the other
_TIE = 0.02  # added to `_dissimilarity` for each fusable node that only one subgraph has
_CANDIDATES = 16  # how many of A's next unlinked tensors are tried for each tensor of B


@dataclass(frozen=True, eq=False)
class Link:
    """A tensor of A and one of B that should be equal. `layout` is None if their sizes differ."""

    a: Value
    b: Value
    layout: LayoutMap | None

    @property
    def swapped(self) -> Link:
        return Link(self.b, self.a, self.layout and self.layout.inverse)


@dataclass(frozen=True, eq=False)
class LayerPair:
    """The same layer in both graphs: two subgraphs whose inputs and output are linked."""

    a: Subgraph
    b: Subgraph
    inputs: tuple[Link, ...]
    output: Link

    @property
    def swapped(self) -> LayerPair:
        return LayerPair(self.b, self.a, tuple(x.swapped for x in self.inputs), self.output.swapped)


def pair_up(
    a: EditableNetwork, b: EditableNetwork, output: Link, links: Iterable[Link]
) -> LayerPair | None:
    """The smallest subgraphs that end at `output` and start at `links`. State needs no link."""
    usable = [link for link in links if link.layout and (link.a, link.b) != (output.a, output.b)]
    states = {state.value for network in (a, b) for state in network.graph.states}
    while True:
        mine = a.subgraph(output.a, {link.a for link in usable})
        theirs = b.subgraph(output.b, {link.b for link in usable})
        shared = [link for link in usable if link.a in mine.inputs and link.b in theirs.inputs]
        lone = (
            {*mine.inputs} - {link.a for link in shared} - states,
            {*theirs.inputs} - {link.b for link in shared} - states,
        )
        if not any(lone):
            return LayerPair(mine, theirs, tuple(shared), output)
        # One subgraph starts at a link that the other does not use, so extend it past that link.
        removable = [x for x in usable if x.a in lone[0] or x.b in lone[1]]
        if not (removable := [x for x in removable if x.a.node or x.b.node]):
            return None
        usable.remove(max(removable, key=lambda link: link.a.serial))


def _kind(node: EditableNode) -> object:
    """What two layers must share to be the same: the number of weights, or else the operator."""
    if node.is_linear:
        return node.weights.values.size
    return "pool" if isinstance(node.op, layers.Pooling | layers.Mean) else node.op.name


def _is_split(whole: Sequence[EditableNode], parts: Sequence[EditableNode]) -> bool:
    """Whether `parts` are the one layer in `whole` split up, as a grouped convolution may be."""
    if len(whole) != 1 or not whole[0].is_linear or len(parts) < 3:
        return False
    *pieces, last = parts
    sizes = [node.weights.values.size if node.is_linear else math.inf for node in pieces]
    return isinstance(last.op, tosa.Concat) and sum(sizes) == whole[0].weights.values.size


def _have_same_layers(pair: LayerPair) -> bool:
    """Whether both subgraphs have the same anchors, or at least the same ones with weights."""
    mine, theirs = pair.a.anchors, pair.b.anchors
    if _is_split(mine, theirs) or _is_split(theirs, mine):
        return True
    if not mine or not theirs or _kind(mine[-1]) != _kind(theirs[-1]):
        return False
    if mine[-1].is_linear:
        mine, theirs = ([node for node in nodes if node.is_linear] for nodes in (mine, theirs))
    return list(map(_kind, mine)) == list(map(_kind, theirs))


def _sample(x: Array) -> Array:
    picked = np.random.default_rng(0).integers(x.size, size=_SAMPLES) if x.size > _SAMPLES else ...
    return np.nan_to_num(x.flat[picked].astype(np.float64), posinf=0, neginf=0)


def _dissimilarity(x: Array, y: Array) -> float:
    """One minus the correlation: 0 for proportional samples, and 1 for unrelated ones."""
    x, y = x - x.mean(), y - y.mean()
    return 1 - float(np.mean(x * y)) / (rms(x) * rms(y) or math.inf)


def _weight_gap(pair: LayerPair) -> float:
    """Compares the sorted weights, to tell parallel branches apart when the values cannot."""
    mine, theirs = pair.a.main, pair.b.main
    if not (mine and theirs and mine.is_linear and theirs.is_linear):
        return 0.0
    x, y = (np.sort(node.weights.values, axis=None) for node in (mine, theirs))
    return min(10 * rms(x - y) / (rms(x) or 1), 1)


def _extra_nodes(pair: LayerPair) -> float:
    """A small penalty, which breaks the tie between a tensor and a requantised copy of it."""
    mine, theirs = (sum(node.is_fusable for node in x.nodes) for x in (pair.a, pair.b))
    return _TIE * abs(mine - theirs)


class Alignment:
    """Links the tensors of B to those of A, starting from the linked `inputs`.

    `a_values` gives the dequantised value of any tensor of A.

    Attributes:
        links: all the links that were found, and `inputs`.
        outputs: for the name of each output of A, the name of B's and their link.
        mismatches: how many tensors of B were not equal to one of A.
    """

    def __init__(
        self, a: EditableNetwork, b: EditableNetwork, inputs: Sequence[Link], a_values: Lookup
    ):
        self._a, self._b, self._a_values = a, b, a_values
        self.links = list(inputs)
        self.mismatches = 0.0
        self._unlinked = a.boundaries()
        self._boundaries = {*self._unlinked, *(boundaries := b.boundaries())}
        self._linked = {link.b: link for link in inputs}
        self._computed = {state.value: state.initial for state in b.graph.states}
        for position, value in enumerate(boundaries):
            if value not in self._linked:
                self._link(value, boundaries[position + 1 :])
        self.outputs = self._pair_outputs()

    def _value(self, value: Value) -> Array | None:
        """A tensor of B, computed from A's values. None if a link before it has unequal sizes."""
        if link := self._linked.get(value):
            if link.layout is None:
                return None
            array = link.layout(self._a_values(link.a))
            plain = value.quantization is None and not value.dtype.is_float
            return quantize(array, value.type) if plain else array.astype(np.float32, copy=False)
        if value not in self._computed:
            subgraph = self._b.subgraph(value, self._linked.keys() | self._computed.keys())
            inputs = [self._value(x) for x in subgraph.inputs if x is not value and x.data is None]
            known = [x for x in inputs if x is not None]
            if len(known) < len(subgraph.inputs):
                return None
            self._computed[value] = subgraph.evaluate(known)
        return self._computed[value]

    def _candidates_for(self, value: Value) -> list[Value]:
        return [x for x in self._unlinked if x.type.size == value.type.size][:_CANDIDATES]

    def _link(self, value: Value, later: Sequence[Value]) -> None:
        if (array := self._value(value)) is None or self._link_by_values(value, array):
            return
        self.mismatches += 1
        # Link parallel branches first, so that a faulty layer cannot take a sound one's partner.
        for sibling in self._siblings(value, later):
            if (theirs := self._value(sibling)) is not None:
                self._link_by_values(sibling, theirs)
        if pair := self._match_by_structure(value, array):
            self._link_operands(pair)
            self._add(pair.output)

    def _siblings(self, value: Value, later: Sequence[Value]) -> list[Value]:
        """The later tensors of B that parallel layers compute from the same inputs as `value`."""
        inputs = self._b.subgraph(value, self._linked).inputs
        alike = [x for x in later if x.type.size == value.type.size and x not in self._linked]
        subgraphs = (self._b.subgraph(x, self._linked) for x in alike[:_CANDIDATES])
        parallel = (x for x in subgraphs if x.inputs == inputs and len(x.anchors) == 1)
        return [x.output for x in parallel if value.node not in [n.original for n in x.nodes]]

    def _add(self, link: Link) -> None:
        self.links.append(link)
        self._linked[link.b] = link
        self._computed.pop(link.b, None)
        # A tensor that only feeds a linked one can no longer be the partner of a later one.
        passed = set(self._a.subgraph(link.a, {x.a for x in self.links[:-1]}).nodes)
        readers = self._a.readers
        consumed = {x for x in self._unlinked if readers[x] and {*readers[x]} <= passed}
        self._unlinked = [x for x in self._unlinked if x is not link.a and x not in consumed]

    def _link_by_values(self, value: Value, array: Array) -> bool:
        """Links B's `value` to a tensor of A that equals `array` in some layout, if one does."""
        sample, found = _sample(array), []
        for candidate in self._candidates_for(value):
            theirs = self._a_values(candidate)
            allowed = _SAME * sample.std() + 0.6 * max(scale_of(value), scale_of(candidate))
            if abs(rms(_sample(theirs)) - rms(sample)) > allowed + 0.25 * rms(sample):
                continue
            for layout in layouts.all_layouts(candidate.shape, value.shape):
                if (apart := rms(_sample(layout.transposed(theirs)) - sample)) <= allowed:
                    found.append((apart / (allowed or 1), Link(candidate, value, layout)))
        # Equal values are weak evidence in a tensor that is almost constant.
        informative = sample.std() > 2 * scale_of(value) and sample.size > 2
        ranked: list[tuple[bool, float, int, Link]] = []
        for apart, link in found:
            if pair := pair_up(self._a, self._b, link, self.links):
                same_layers = _have_same_layers(pair) or not (pair.a.anchors or pair.b.anchors)
                if same_layers or informative:
                    ranked.append((not same_layers, round(apart, 1), len(ranked), link))
        if ranked:
            self._add(min(ranked)[-1])
        return bool(ranked)

    def _best_layout(
        self, a: Value, b: Value, array: Array, maps: Sequence[LayoutMap]
    ) -> tuple[float, Link]:
        """The best score and its link. The first layout wins unless another is twice as good."""
        theirs, sample = self._a_values(a), _sample(array)
        scores = [_dissimilarity(_sample(layout.transposed(theirs)), sample) for layout in maps]
        best = int(np.argmin(scores)) if min(scores) < scores[0] / 2 else 0
        return scores[best], Link(a, b, maps[best])

    def _match_by_structure(self, value: Value, array: Array) -> LayerPair | None:
        """Finds the layer of A that is of the same kind, and has the same inputs, as B's."""
        ranked: list[tuple[float, int, LayerPair]] = []
        for candidate in self._candidates_for(value):
            maps = layouts.transposes(candidate.shape, value.shape)
            if candidate.shape == value.shape and isinstance(value.op, _CHANNELS_LAST):
                maps = maps[:1]
            score, link = self._best_layout(candidate, value, array, maps)
            if (pair := pair_up(self._a, self._b, link, self.links)) and _have_same_layers(pair):
                ranked.append((score + _weight_gap(pair) + _extra_nodes(pair), len(ranked), pair))
        if ranked:
            # Proportional values may come from a folded scale, so leave it to the next layer.
            best = min(ranked)[-1]
            assert best.output.layout is not None
            theirs = _sample(best.output.layout.transposed(self._a_values(best.output.a)))
            proportional = array.size > 8 and _dissimilarity(theirs, _sample(array)) < _PROPORTIONAL
            return None if proportional else best
        for candidate in self._unlinked[:_CANDIDATES]:  # wrong padding can change the size
            pair = pair_up(self._a, self._b, Link(candidate, value, None), self.links)
            if pair and len(pair.a.anchors) == 1 and _have_same_layers(pair):
                windowed = all(hasattr(side.anchors[-1].op, "window") for side in (pair.a, pair.b))
                if windowed and candidate.shape[-1] == value.shape[-1] and _weight_gap(pair) < 1:
                    return pair
        return None

    def _link_operands(self, pair: LayerPair) -> None:
        """Links the inputs of two matched layers, so that an earlier fault is not put on them."""
        operands = []
        for subgraph in (pair.a, pair.b):
            x = subgraph.anchors[-1].inputs[0]
            while x not in self._boundaries and x.operands:
                x = x.operands[0]
            operands.append(x)
        a, b = operands
        maps = layouts.transposes(a.shape, b.shape)
        if maps and a in self._unlinked and b in self._computed:
            _, link = self._best_layout(a, b, self._computed[b], maps)
            if pair_up(self._a, self._b, link, self.links):
                self._add(link)

    def _pair_outputs(self) -> dict[str, tuple[str, Link]]:
        """Pairs the outputs by their links and values, and only then by name or order."""
        ranked: list[tuple[tuple[float, ...], str, str, Link]] = []
        linked = defaultdict(list)
        for link in self.links:
            linked[link.a, link.b].append(link)
        for at, (mine, a) in enumerate(self._a.graph.outputs.items()):
            for position, (theirs, b) in enumerate(self._b.graph.outputs.items()):
                if not (maps := layouts.interface_layouts(a.shape, b.shape)):
                    continue
                score, link = 1.0, Link(a, b, maps[0])
                if a.type.size and (array := self._value(b)) is not None:
                    score, link = self._best_layout(a, b, array, maps)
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

    def pairs(self) -> list[LayerPair]:
        """The two subgraphs that end at each link, other than the inputs', in A's order."""
        found = []
        for link in sorted(self.links, key=lambda link: (link.a.serial, link.b.serial)):
            earlier = [
                x for x in self.links if x.a.serial <= link.a.serial and x.b.serial <= link.b.serial
            ]
            if (link.a.node or link.b.node) and (pair := pair_up(self._a, self._b, link, earlier)):
                found.append(pair)
        return found
