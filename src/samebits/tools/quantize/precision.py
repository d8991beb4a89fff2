"""Choosing the layers to take out of integers: those that remove the most noise for their cost."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from samebits import layers
from samebits.ir import Node
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.selection import select, weights_of
from samebits.tools.quantize.sensitivity import Sensitivity, touched
from samebits.tools.quantize.statistics import TensorStats

SENSITIVE = "the outputs are sensitive to it"

_ELEMENT = 16  # multiply-adds take as long as storing one element does
_SIZE = 20  # how much dearer a share of the weights in float is than a share of the work
_SMALL = 0.02  # of the weights, which can stay float at no real cost


@dataclass(frozen=True)
class Precision:
    """Layers that stay in float and why, and those of them whose weights are int8 all the same."""

    kept: Mapping[Node, str]
    int8_weights: frozenset[Node]


def multiply_adds(node: Node) -> int:
    if isinstance(node.op, layers.BatchMatMul):
        return node.output.type.size * node.inputs[0].shape[-1]
    if not isinstance(node.op, layers.Linear):
        return 0
    x, weights, _ = node.inputs
    image = x if isinstance(node.op, layers.TransposeConvolution) else node.output
    return math.prod(image.shape[:-1]) * weights.type.size


def _work(nodes: Iterable[Node]) -> int:
    return sum(multiply_adds(node) + _ELEMENT * node.outputs[0].type.size for node in nodes)


def _size(nodes: Iterable[Node]) -> int:
    return sum(weights.type.size for node in nodes if (weights := weights_of(node)))


@dataclass(frozen=True)
class Widening:
    """The ways to widen `base`, in order of their worth. Step `n` takes the first `n` of them."""

    network: FloatNetwork
    stats: TensorStats
    sensitivity: Sensitivity
    base: Precision
    moves: list[tuple[list[Node], bool]]
    """Layers that become float ones, and whether their weights do too."""

    @staticmethod
    def of(
        network: FloatNetwork, stats: TensorStats, sensitivity: Sensitivity, base: Precision
    ) -> Widening:
        work, size = _work(network.graph.nodes), _size(network.graph.nodes)
        chosen, moves = set(select(network, stats, base.kept)[0]), []
        for (x, reader), noise in sensitivity.activations.items():
            if nodes := [node for node in touched(x, reader) if node in chosen]:
                moves.append((noise * work / _work(nodes), nodes, False))
        for node, noise in sensitivity.weights.items():
            cost = _work([node]) / work + _SIZE * _size([node]) / size
            moves.append((noise / cost, [node], True))
        moves.sort(key=lambda move: -move[0])
        found = Widening(network, stats, sensitivity, base, [move[1:] for move in moves])
        # The last layer with int8 weights keeps them, or the model would not be quantised at all.
        if last := next((move[1:] for move in reversed(moves) if move[2]), None):
            found.moves[found.moves.index(last)] = last[0], False
        return found

    def precision(self, step: int) -> Precision:
        nodes = dict.fromkeys((x for nodes, _ in self.moves[:step] for x in nodes), SENSITIVE)
        whole = {nodes[0] for nodes, with_weights in self.moves[:step] if with_weights}
        room = _SMALL * _size(self.network.graph.nodes)
        for node in sorted(nodes, key=lambda node: _size([node])):
            if (room := room - _size([node])) >= 0:
                whole.add(node)
        narrow = self.base.int8_weights.union(filter(weights_of, nodes)) - whole
        return Precision({**nodes, **self.base.kept}, narrow)

    def noise(self, step: int) -> float:
        """The estimate of what is left."""
        precision = self.precision(step)
        chosen = set(select(self.network, self.stats, precision.kept)[0])
        edges, weights = self.sensitivity.activations.items(), self.sensitivity.weights.items()
        return math.fsum(
            [noise for (x, reader), noise in edges if x.node in chosen or reader in chosen]
            + [noise for node, noise in weights if node in chosen or node in precision.int8_weights]
        )

    def first_within(self, budget: float, after: int) -> int:
        steps = range(len(self.moves))
        return bisect.bisect_left(steps, True, after + 1, key=lambda n: self.noise(n) <= budget)
