"""Channel shuffles without moving channels: the convolutions after them take them in any order.

A shuffle is made of reshapes, transposes, slices and concatenations that keep each pixel's channels
together. So what a layer reads through them is a list of channels of earlier tensors. Those are cut
out in runs and joined, and the layer's weights are put in that order. Where it helps to make runs,
the convolution that computes a tensor has its outputs reordered too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Graph, Node, Value, constant
from samebits.ir.rewrite import attributed_to, fresh_parameters, reapplied, with_values
from samebits.ir.sizes import hint, surely_equal, varies

_Channel = tuple[Value, int]
_Run = tuple[Value, int, int]  # a tensor, and where its channels start and stop as it is stored
_MOST_RUNS = 2  # for each tensor that a layer reads from


@dataclass(frozen=True)
class _View:
    """For each of `pixels`, a tensor has these `channels`. `shuffles` have changed their order."""

    pixels: int
    channels: Sequence[_Channel]
    shuffles: frozenset[Node] = frozenset()

    @property
    def tensors(self) -> list[Value]:
        return list(dict.fromkeys(x for x, _ in self.channels))


def _whole(x: Value) -> _View | None:
    if x.rank != 4 or x.dtype is not DType.FLOAT32 or x.is_constant or varies(x.shape[3]):
        return None
    return _View(math.prod(x.shape[:3]), [(x, at) for at in range(x.shape[3])])


def _moved(node: Node, views: Sequence[_View]) -> _View | None:
    """What the node gives, if it does the same to each pixel."""
    op, shape, pixels = node.op, node.inputs[0].shape, views[0].pixels
    if isinstance(op, tosa.Reshape):
        return views[0]
    if isinstance(op, tosa.Concat):
        first = op.axis
    elif isinstance(op, tosa.Transpose):
        first = next((at for at, axis in enumerate(op.perm) if at != axis), 0)
    elif isinstance(op, tosa.Slice):
        first = next((at for at, n in enumerate(shape) if not surely_equal(n, op.size[at])), 0)
    else:
        return None
    outer = math.prod(shape[:first])
    rows = hint(outer) // max(hint(pixels), 1)
    if varies([x.shape[first:] for x in node.inputs], node.output.shape[first:]) or not all(
        surely_equal(outer, rows * view.pixels) for view in views
    ):
        return None
    if isinstance(op, tosa.Concat):
        op = tosa.Concat(1)
    elif isinstance(op, tosa.Transpose):
        op = tosa.Transpose((0, *(axis - first + 1 for axis in op.perm[first:])))
    elif varies(op.start):
        return None
    else:
        op = tosa.Slice((0, *op.start[first:]), (rows, *op.size[first:]))
    channels = [channel for view in views for channel in view.channels]
    numbers = np.split(
        np.arange(len(channels)), np.cumsum([len(x.channels) for x in views[:-1]], dtype=int)
    )
    (picked,) = op.run(*(n.reshape(rows, *x.shape[first:]) for n, x in zip(numbers, node.inputs)))
    shuffles = frozenset[Node]().union(*(view.shuffles for view in views))
    keeps_order = np.all(np.diff(picked.ravel()) == 1)
    return _View(
        pixels, [channels[at] for at in picked.flat], shuffles | {*[node] * (not keeps_order)}
    )


def _has_plain_weights(node: Node) -> bool:
    return isinstance(node.op, layers.Convolution) and all(
        type(x) is Value and x.literal is not None and x.dtype is DType.FLOAT32
        for x in node.inputs[1:]
    )


def _is_dense(node: Node | None) -> bool:
    return bool(
        node and _has_plain_weights(node) and node.inputs[0].shape[-1] == node.inputs[1].shape[-1]
    )


def _keeps_channels_apart(node: Node) -> bool:
    if _has_plain_weights(node):
        return node.inputs[1].shape[-1] == 1 and node.inputs[0].shape[-1] == node.output.shape[-1]
    if isinstance(node.op, tosa.Pad):
        return surely_equal(sum(node.op.padding[-1]), 0) and node.inputs[1].is_constant
    return isinstance(node.op, layers.Pooling | layers.ImageResize | layers.Clip | layers.Unary)


@dataclass
class _Plan:
    """`obstacles` are shuffles that must be written as they are, so the plan must be made again.

    Attributes:
        reads: what each layer reads, if it can take its input in any order.
        stored: for a tensor, which channel it stores at each position.
        joined: for a layer, the runs that it is given, and which of its inputs each channel is.
    """

    obstacles: set[Node] = field(default_factory=set)
    reads: dict[Node, _View] = field(default_factory=dict)
    stored: dict[Value, Array] = field(default_factory=dict)
    joined: dict[Node, tuple[list[_Run], Array]] = field(default_factory=dict)

    def follow(self, graph: Graph, kept: Set[Node]) -> set[Value]:
        """Finds `reads`. Returns the tensors that something needs in their own order."""
        views, pinned = dict[Value, _View](), set[Value]()

        def need(x: Value) -> None:
            view = views.get(x)
            pinned.update(view.tensors if view else [x])
            self.obstacles |= view.shuffles if view else set()

        for node in graph.nodes:
            x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
            is_move = isinstance(node.op, tosa.Movement) and node not in kept
            if is_move and all(found := [views.get(x) or _whole(x) for x in node.inputs]):
                if moved := _moved(node, list(filter(None, found))):
                    views[y] = moved
                    continue
            if x and (_is_dense(node) or _keeps_channels_apart(node)) and (whole := _whole(x)):
                view = views.get(x, whole)
                if len(view.channels) == x.shape[3] and (view.shuffles or _is_dense(node)):
                    self.reads[node] = view
                    if not _is_dense(node) and (result := _whole(y)):
                        views[y] = replace(result, shuffles=view.shuffles)
                    continue
            for operand in node.inputs:
                need(operand)
        for y in graph.results:
            need(y)
        return pinned

    def arrange(self, pinned: Set[Value]) -> None:
        """A convolution's outputs are sorted by the layers that read them."""
        readers: dict[_Channel, list[int]] = {}
        for node, view in self.reads.items():
            for channel in view.channels:
                readers.setdefault(channel, []).append(node.serial)
        shuffled = (x for view in self.reads.values() if view.shuffles for x in view.tensors)
        for x in dict.fromkeys(shuffled):
            if _is_dense(x.node) and x not in pinned:
                keys = [readers.get((x, at), []) for at in range(x.shape[3])]
                self.stored[x] = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        for node, view in self.reads.items():
            if view.shuffles or any(x in self.stored for x in view.tensors):
                self.joined[node] = runs, order = self._in_runs(view)
                if len(runs) > _MOST_RUNS * len(view.tensors):
                    self.obstacles |= view.shuffles
                if not _is_dense(node):
                    self.stored[node.output] = order

    def _in_runs(self, view: _View) -> tuple[list[_Run], Array]:
        tensors = view.tensors
        positions = [np.argsort(self.stored.get(x, np.arange(x.shape[3]))) for x in tensors]
        numbers = {x: number for number, x in enumerate(tensors)}
        places = [(numbers[x], int(positions[numbers[x]][at])) for x, at in view.channels]
        order = sorted(range(len(places)), key=places.__getitem__)

        def runs() -> Iterator[_Run]:
            counted = enumerate(map(places.__getitem__, order))
            for (number, _), run in itertools.groupby(counted, lambda x: (x[1][0], x[1][1] - x[0])):
                found = [at for _, (_, at) in run]
                yield tensors[number], found[0], found[-1] + 1

        return list(runs()), np.array(order)


def without_shuffles(graph: Graph) -> Graph:
    kept: set[Node] = set()
    while any(isinstance(node.op, layers.Convolution) for node in graph.nodes):
        plan = _Plan()
        plan.arrange(plan.follow(graph, kept))
        if not plan.obstacles:
            return _rebuilt(graph, plan) if plan.joined else graph
        kept |= plan.obstacles
    return graph


def _rebuilt(graph: Graph, plan: _Plan) -> Graph:
    """The shuffles are copied too, but nothing reads the copies."""
    parameters = fresh_parameters(graph)
    new = dict(zip(graph.parameters, parameters))
    for node in graph.nodes:
        operands = [new.get(x, x) for x in node.inputs]
        with attributed_to(node):
            if node in plan.joined:
                runs, order = plan.joined[node]
                pixels = node.inputs[0].shape[:3]
                parts = [
                    tosa.reshape(tosa.slice_axis(new[x], 3, start, stop), (*pixels, stop - start))
                    for x, start, stop in runs
                ]
                operands[0] = tosa.concat(parts, 3)
                if _is_dense(node):
                    operands[1] = _taken(operands[1], order, 3)
            if node.outputs[0] in plan.stored and _has_plain_weights(node):
                operands[1:] = (_taken(x, plan.stored[node.output], 0) for x in operands[1:])
            new.update(zip(node.outputs, reapplied(node, operands)))
        for y in node.outputs:
            if y not in plan.stored and not new[y].label:  # a label promises the source's order
                new[y].label = y.label
    return with_values(graph, parameters, [new.get(y, y) for y in graph.results])


def _taken(x: Value, order: Array, axis: int) -> Value:
    assert x.literal is not None
    return constant(x.literal.take(order, axis))
