"""Finding the tensors that two graphs have in common, without using their names.

B's layers are evaluated in order, each on A's values, so a fault in one layer does not disturb the
next. Each result is linked to a tensor of A in the first of three ways that works:

1. By values: A's tensor holds the same numbers, in some layout.
2. By structure: the same kind of layer computes it from the same inputs. This finds a faulty layer.
3. By weights: its layer has the same weights. This finds the layer after a faulty one that the
   files spell differently, and all that lies between becomes one pair.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value
from samebits.ir.graph import nodes_between
from samebits.numerics.agreement import outliers
from samebits.tools.diagnose.graph import layouts
from samebits.tools.diagnose.graph.dequantized import quantize, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.pairs import LayerPair, Link, Links, pair_up
from samebits.tools.diagnose.graph.weight_matching import match_by_weights
from samebits.tools.diagnose.measures import rms, row_gains

Lookup = Callable[[Value], Array]
_CHANNELS_LAST = layers.Linear | layers.Pooling | layers.ImageResize
_SAMPLES = 2048  # tensors are compared at this many positions
_SAME = 0.02  # of a tensor's standard deviation: the error that requantised weights may add
_PROPORTIONAL = 1e-6  # a `_dissimilarity` below this means that one is a multiple of the other
_FEW = 8  # so few values may be proportional by chance
_BEYOND_ROUNDING = 1e-3  # the most `_dissimilarity` that rounding gives
_ROUNDED_WEIGHTS = 0.3  # the most `_weight_gap` that rounding to int8 gives: 3% of their RMS
_TIE = 0.02  # added to `_dissimilarity` for each fusable node that only one subgraph has
_OPPOSITE = 2  # the greatest `_dissimilarity`
_CANDIDATES = 16  # how many of A's next unlinked tensors are tried for each tensor of B


def _kind(node: EditableNode) -> object:
    """What two layers must share to be the same: the number of weights, or else the operator."""
    if node.is_linear:
        return node.weights.values.size
    if node.is_recurrent:
        return "recurrent"
    return "pool" if isinstance(node.op, layers.Pooling | layers.Mean) else node.op.name


def _is_split(whole: Sequence[EditableNode], parts: Sequence[EditableNode]) -> bool:
    """Whether `parts` are the one layer in `whole` split up, as a grouped convolution may be."""
    if len(whole) != 1 or not whole[0].is_linear or len(parts) < 3:
        return False
    *pieces, last = parts
    sizes = [node.weights.values.size if node.is_linear else math.inf for node in pieces]
    return isinstance(last.op, tosa.Concat) and sum(sizes) == whole[0].weights.values.size


def _have_other_heads(a: EditableNode | None, b: EditableNode | None) -> bool:
    """Whether two matrix products differ in shape so that no layout turns one into the other."""
    if not (a and b and isinstance(a.op, layers.BatchMatMul) and a.op.name == b.op.name):
        return False
    return {*a.output.shape[-2:]} != {*b.output.shape[-2:]}


def _have_same_layers(pair: LayerPair) -> bool:
    """Whether both subgraphs have the same anchors, or at least the same ones with weights."""
    mine, theirs = pair.a.anchors, pair.b.anchors
    if _is_split(mine, theirs) or _is_split(theirs, mine):
        return True
    if not mine or not theirs or _kind(mine[-1]) != _kind(theirs[-1]):
        return False
    if mine[-1].is_recurrent or mine[-1].is_linear:
        sides = pair.a.expanded().all_nodes, pair.b.expanded().all_nodes
        mine, theirs = ([node for node in nodes if node.is_linear] for nodes in sides)
        return sum(x.weights.values.size for x in mine) == sum(
            x.weights.values.size for x in theirs
        )
    if mine[-1].is_lookup and theirs[-1].is_lookup:  # formats differ in how they check an index
        return True
    return list(map(_kind, mine)) == list(map(_kind, theirs))


@functools.lru_cache
def _positions(size: int) -> Array:
    return np.random.default_rng(0).integers(size, size=_SAMPLES)


def _sample(x: Array) -> Array:
    picked = _positions(x.size) if x.size > _SAMPLES else ...
    return np.nan_to_num(x.flat[picked].astype(np.float64), posinf=0, neginf=0)


def _dissimilarity(x: Array, y: Array) -> float:
    """One minus the correlation: 0 for proportional samples, and 1 for unrelated ones."""
    x, y = x - x.mean(), y - y.mean()
    return 1 - float(np.mean(x * y)) / (rms(x) * rms(y) or math.inf)


def _weight_gap(mine: EditableNode | None, theirs: EditableNode | None) -> float:
    """Compares the sorted weights, to tell parallel branches apart when the values cannot."""
    if not (mine and theirs and mine.is_linear and theirs.is_linear):
        return 0.0
    if mine.weights.values.size != theirs.weights.values.size:
        return 1.0
    x, y = (np.sort(node.weights.values, axis=None) for node in (mine, theirs))
    return min(10 * rms(x - y) / (rms(x) or 1), 1)


def _extra_nodes(pair: LayerPair) -> float:
    """A penalty for the nodes that only one side has.

    A small one breaks the tie between a tensor and a requantised copy of it. A large one keeps the
    two directions of a recurrent layer apart.
    """
    mine, theirs = (sum(node.is_fusable for node in x.nodes) for x in (pair.a, pair.b))
    backward = {any(isinstance(n.op, tosa.Reverse) for n in x.nodes) for x in (pair.a, pair.b)}
    return _TIE * abs(mine - theirs) + _OPPOSITE * (len(backward) - 1)


class Alignment:
    """Links the tensors of B to those of A, starting from the linked `inputs`.

    `a_values` gives the dequantised value of any tensor of A.

    Attributes:
        links: all the links that were found, and `inputs`.
        total_dissimilarity: the sum over the links whose tensors differ by more than rounding.
    """

    def __init__(
        self, a: EditableNetwork, b: EditableNetwork, inputs: Sequence[Link], a_values: Lookup
    ):
        self._a, self._b, self._a_values = a, b, a_values
        self.links = Links(inputs)
        self.total_dissimilarity = 0.0
        ends = a.boundaries(), (boundaries := b.boundaries())
        self._unlinked, self._boundaries = dict.fromkeys(ends[0]), {*ends[0], *boundaries}
        self._by_weights = match_by_weights(a, b, ends)
        self._matched_by_weights = set(self._by_weights.values())
        self._magnitudes: dict[Value, float] = {}
        self._linked = {link.b: link for link in inputs}
        self._computed = {state.value: state.initial for state in b.graph.states}
        for position, value in enumerate(boundaries):
            if value not in self._linked:
                self._link(value, boundaries[position + 1 :])
        self._link_outputs()

    def _value(self, value: Value) -> Array | None:
        """A tensor of B, computed from A's values. None if a link before it has unequal sizes."""
        if link := self._linked.get(value):
            if link.layout is None:
                return None
            array = link.layout(self._a_values(link.a))
            plain = value.quantization is None and not value.dtype.is_float
            return quantize(array, value.type) if plain else array.astype(np.float32, copy=False)
        if value not in self._computed:
            subgraph = self._b.subgraph(value, ChainMap[Value, Any](self._linked, self._computed))
            inputs = [self._value(x) for x in subgraph.inputs if x is not value and x.data is None]
            known = [x for x in inputs if x is not None]
            if len(known) < len(subgraph.inputs):
                return None
            self._computed[value] = subgraph.evaluate(known)
        return self._computed[value]

    def _candidates_for(self, value: Value) -> list[Value]:
        fitting = (x for x in self._unlinked if x.type.size == value.type.size)
        found, partner = list(islice(fitting, _CANDIDATES)), self._by_weights.get(value)
        return (
            [*found, partner]
            if partner and partner in self._unlinked and partner not in found
            else found
        )

    def _link(self, value: Value, later: Sequence[Value]) -> None:
        """Links the end of one of B's layers, or leaves it to be compared with the `later` ones."""
        # Files mask with different large numbers, so such tensors are compared after their softmax.
        if (array := self._value(value)) is None or outliers(array) is not None:
            return
        if self._link_by_values(value, array):
            return
        # Link parallel branches first, so that a faulty layer cannot take a sound one's partner.
        for sibling in self._siblings(value, later):
            if (theirs := self._value(sibling)) is not None:
                self._link_by_values(sibling, theirs)
        pair = self._match_by_structure(value, array) or self._match_by_weights(value, array)
        if pair is None or self._is_equalized(pair.output, array, later):
            return
        dissimilarity = self._dissimilarity_of(pair.output, array)
        if dissimilarity < _PROPORTIONAL and array.size > _FEW:
            return  # a converter may have moved a factor into the next layer
        self._link_operands(pair)
        if not (self._ends_early(pair, self._a) or self._ends_early(pair.swapped, self._b)):
            self._add(pair.output, dissimilarity)

    def _is_equalized(self, link: Link, array: Array, later: Sequence[Value]) -> bool:
        """Whether B's channels are multiples of A's, by factors that a later layer takes out."""
        if link.layout is None or not array.ndim:
            return False
        theirs, mine = (
            np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0).reshape(-1, array.shape[-1])
            for x in (link.layout(self._a_values(link.a)), array)
        )
        factors = row_gains(theirs.T, mine.T)
        if factors.min() < 0 or not rms(theirs * factors - mine) < rms(theirs - mine) / 4:
            return False
        reached = {link.b}
        for node in nodes_between(self._linked.keys(), later[:_CANDIDATES]):
            if reached.intersection(node.inputs):
                reached.update(node.outputs)
        # Later layers may just damp a wrong scale. Ones that take it out are wrong without it, or,
        # where their results are too coarse to show that, have other weights than A's.
        unscaled = link.layout(self._a_values(link.a)).astype(np.float32)
        return any(
            (equal := self._equal_link_if(x, link.b, array))
            and (not self._equal_link_if(x, link.b, unscaled) or self._is_reweighted(equal, link))
            for x in later[:_CANDIDATES]
            if x in reached
        )

    def _equal_link_if(self, value: Value, earlier: Value, array: Array) -> Link | None:
        """The `_equal_link` that B's `value` would have, if its `earlier` tensor were `array`."""
        known, self._computed = self._computed, self._computed | {earlier: array}
        found = self._value(value)
        self._computed = known
        return None if found is None else self._equal_link(value, found)

    def _is_reweighted(self, link: Link, earlier: Link) -> bool:
        """Whether the layer between two links has weights that differ by more than rounding."""
        mine = self._a.subgraph(link.a, {earlier.a, *self.links.by_a}).main
        theirs = self._b.subgraph(link.b, {earlier.b, *self._linked}).main
        return _weight_gap(mine, theirs) > _ROUNDED_WEIGHTS

    @staticmethod
    def _ends_early(pair: LayerPair, network: EditableNetwork) -> bool:
        """Whether `pair.a` has its activation function yet to come, while `pair.b` has a clamp."""
        mine, theirs = (side.final_clamp(saturating=False) for side in (pair.a, pair.b))
        readers = network.readers[pair.a.output]
        follows = any(isinstance(x.op, layers.Unary) or x.op.name == "Prelu" for x in readers) or (
            len(readers) == 2 and any(x.op.name == "Mul" and not x.constants for x in readers)
        )
        return follows and mine == layers.UNBOUNDED != theirs

    def _dissimilarity_of(self, link: Link, array: Array) -> float:
        if link.layout is None:
            return 1.0
        return _dissimilarity(
            _sample(link.layout.transposed(self._a_values(link.a))), _sample(array)
        )

    def _siblings(self, value: Value, later: Sequence[Value]) -> list[Value]:
        """The later tensors of B that parallel layers compute from the same inputs as `value`."""
        if len((own := self._b.subgraph(value, self._linked)).anchors) > _CANDIDATES:
            return []
        alike = (x for x in later if x.type.size == value.type.size and x not in self._linked)
        subgraphs = (self._b.subgraph(x, self._linked) for x in islice(alike, _CANDIDATES))
        parallel = (x for x in subgraphs if x.inputs == own.inputs and len(x.anchors) == 1)
        return [x.output for x in parallel if value.node not in [n.original for n in x.nodes]]

    def _add(self, link: Link, dissimilarity: float = 0.0) -> None:
        # A tensor that only feeds a linked one can no longer be the partner of a later one.
        passed = self._a.subgraph(link.a, self.links.by_a)
        nodes = set(passed.nodes)
        for x in (link.a, *passed.inputs, *passed.results):
            if x is link.a or ((readers := self._a.readers.get(x)) and nodes.issuperset(readers)):
                self._unlinked.pop(x, None)
        self.links.add(link)
        self._linked[link.b] = link
        self._computed.pop(link.b, None)
        self.total_dissimilarity += dissimilarity if dissimilarity > _BEYOND_ROUNDING else 0

    def _magnitude(self, value: Value) -> float:
        if value not in self._magnitudes:
            self._magnitudes[value] = rms(_sample(self._a_values(value)))
        return self._magnitudes[value]

    def _link_by_values(self, value: Value, array: Array) -> bool:
        if link := self._equal_link(value, array):
            self._add(link)
        return link is not None

    def _equal_link(self, value: Value, array: Array) -> Link | None:
        """From B's `value` to a tensor of A that equals `array` in some layout, if one does."""
        sample, found = _sample(array), []
        spread, magnitude = sample.std(), rms(sample)
        for candidate in self._candidates_for(value):
            allowed = _SAME * spread + 0.6 * max(scale_of(value), scale_of(candidate))
            if abs(self._magnitude(candidate) - magnitude) > allowed + 0.25 * magnitude:
                continue
            theirs = self._a_values(candidate)
            for layout in layouts.all_layouts(candidate.shape, value.shape):
                if (apart := rms(_sample(layout.transposed(theirs)) - sample)) <= allowed:
                    found.append((apart / (allowed or 1), Link(candidate, value, layout)))
        # Equal values are weak evidence in a tensor that is almost constant.
        informative = spread > 2 * scale_of(value) and sample.size > 2
        ranked: list[tuple[bool, float, int, Link]] = []
        for apart, link in found:
            if pair := pair_up(self._a, self._b, link, self.links):
                same_layers = _have_same_layers(pair) or not (pair.a.anchors or pair.b.anchors)
                if same_layers or informative:
                    ranked.append((not same_layers, round(apart, 1), len(ranked), link))
        return min(ranked)[-1] if ranked else None

    def _best_layout(
        self, a: Value, b: Value, array: Array, maps: Sequence[LayoutMap]
    ) -> tuple[float, Link]:
        """The best score and its link. The first layout wins unless another is twice as good.

        One that converters do not use must be twice as good again: a smooth image is somewhat like
        its own transpose.
        """
        theirs, sample = self._a_values(a), _sample(array)
        scores = [_dissimilarity(_sample(layout.transposed(theirs)), sample) for layout in maps]
        usual = layouts.interface_layouts(a.shape, b.shape)
        handicaps = [1, *(2 if layout in usual else 4 for layout in maps[1:])]
        best = int(np.argmin(np.maximum(scores, 0) * handicaps))
        return scores[best], Link(a, b, maps[best])

    def _likeliest_link(self, a: Value, b: Value, array: Array) -> tuple[float, Link]:
        is_flattened = min(a.rank, b.rank) <= 2 < max(a.rank, b.rank)
        maps = (layouts.all_layouts if is_flattened else layouts.transposes)(a.shape, b.shape)
        is_fixed = a.shape == b.shape and isinstance(b.op, _CHANNELS_LAST)
        return self._best_layout(a, b, array, maps[:1] if is_fixed else maps)

    def _match_by_weights(self, value: Value, array: Array) -> LayerPair | None:
        """Pairs B's layer with the one of A that has its weights, with all that precedes them."""
        if (partner := self._by_weights.get(value)) is None or partner not in self._unlinked:
            return None
        _, link = self._likeliest_link(partner, value, array)
        return pair_up(self._a, self._b, link, self.links, loose=True)

    def _match_by_structure(self, value: Value, array: Array) -> LayerPair | None:
        """Finds the layer of A that is of the same kind, and has the same inputs, as B's."""
        if (own := self._b.anchor_of(value)) is None:
            return None

        def may_match(candidate: Value) -> bool:
            if (node := self._a.anchor_of(candidate)) is None:
                return False
            if (
                candidate in self._matched_by_weights
                and own.is_linear
                and value not in self._by_weights
            ):
                return False
            if _have_other_heads(node, own):
                return False
            return _kind(node) == _kind(own) or "CONCAT" in (node.op.name, own.op.name)

        ranked: list[tuple[float, int, LayerPair]] = []
        for candidate in filter(may_match, self._candidates_for(value)):
            score, link = self._likeliest_link(candidate, value, array)
            if (pair := pair_up(self._a, self._b, link, self.links)) and _have_same_layers(pair):
                ranked.append(
                    (
                        score + _weight_gap(pair.a.main, pair.b.main) + _extra_nodes(pair),
                        len(ranked),
                        pair,
                    )
                )
        if ranked:
            return min(ranked)[-1]
        if not hasattr(own.op, "window"):
            return None
        # Other padding or strides can change the size.
        for candidate in filter(may_match, islice(self._unlinked, _CANDIDATES)):
            pair = pair_up(self._a, self._b, Link(candidate, value, None), self.links)
            if pair and len(pair.a.anchors) == 1 and _have_same_layers(pair):
                windowed = all(hasattr(side.anchors[-1].op, "window") for side in (pair.a, pair.b))
                if (
                    windowed
                    and candidate.shape[-1] == value.shape[-1]
                    and _weight_gap(pair.a.main, pair.b.main) < 1
                ):
                    return pair
        return None

    def _link_operands(self, pair: LayerPair) -> None:
        """Links the inputs of two matched layers, so that an earlier fault is not put on them."""

        def start(network: EditableNetwork, x: Value) -> Value:
            while x not in self._boundaries and x.node and x.node in network.nodes:
                x = network.nodes[x.node].variables[0]
            return x

        last = pair.a.anchors[-1], pair.b.anchors[-1]
        mine, theirs = (
            [start(n, x) for x in node.variables] for n, node in zip((self._a, self._b), last)
        )
        if last[0].is_recurrent or len(mine) != len(theirs):
            mine, theirs = mine[:1], theirs[:1]
        left = [x for x in mine if x in self._unlinked], [x for x in theirs if x in self._computed]
        for a, b in zip(*left) if len(left[0]) == len(left[1]) else ():
            array, maps = self._computed.get(b), layouts.transposes(a.shape, b.shape)
            if array is None or not maps or a not in self._unlinked:
                continue
            if _have_other_heads(self._a.anchor_of(a), self._b.anchor_of(b)):
                continue
            if outliers(array) is None and outliers(self._a_values(a)) is None:
                score, link = self._best_layout(a, b, array, maps)
                if pair_up(self._a, self._b, link, self.links, loose=True):
                    self._add(link, score)

    def _link_outputs(self) -> None:
        """Links the outputs by earlier links and by values, and only then by name or order.

        `OutputPairing` has only the results, which a fault may have made unrecognisable.
        """
        ranked: list[tuple[tuple[float, ...], str, str, Link]] = []
        linked, scores = {(link.a, link.b) for link in self.links}, {}
        for at, (mine, a) in enumerate(self._a.graph.outputs.items()):
            for position, (theirs, b) in enumerate(self._b.graph.outputs.items()):
                if not (maps := layouts.interface_layouts(a.shape, b.shape)):
                    continue
                score, link = 1.0, Link(a, b, maps[0])
                if a.type.size and (array := self._value(b)) is not None:
                    score, link = self._best_layout(a, b, array, maps)
                scores[link], pair = score, pair_up(self._a, self._b, link, self.links, loose=True)
                depth = len(pair.a.anchors) + len(pair.b.anchors) if pair else math.inf
                order = (a, b) not in linked, depth, round(score, 2), mine != theirs
                ranked.append(((*order, abs(at - position), len(ranked)), mine, theirs, link))
        partners: dict[str, str] = {}
        for _, mine, theirs, link in sorted(ranked):
            if mine not in partners and theirs not in partners.values():
                partners[mine] = theirs
                same = [x for x in self.links.by_a.get(link.a, ()) if x.b is link.b]
                stale = [x for x in same if x.a.node or x.b.node]
                self.links = Links([*(x for x in self.links if x not in stale), link])
                self.total_dissimilarity += (
                    scores[link] if not same and scores[link] > _BEYOND_ROUNDING else 0
                )

    def pairs(self) -> list[LayerPair]:
        """The two subgraphs that end at each link, other than the inputs', in A's order."""
        ordered = sorted(self.links, key=lambda link: (link.a.serial, link.b.serial))
        ends = (link for link in ordered if link.a.node or link.b.node)
        found = (pair_up(self._a, self._b, link, self.links, loose=True) for link in ends)
        # What follows a layer whose result has another size cannot be compared.
        resized = {link.a for link in self.links if link.layout is None}
        return [x for x in found if x and (resized - {x.output.a}).isdisjoint(x.a.results)]
