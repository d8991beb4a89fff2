"""Telling which inputs and outputs are images in a given layout, from where their axes go.

An axis is followed to the nearest layer that slides a window. On the way, reshapes may split or
merge it, so it is identified by its *outer size*: the product of the sizes of the axes before it,
which a reshape keeps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from samebits import layers, tosa
from samebits.formats.ops.arrays import with_size
from samebits.ir import Node, Shape, Value

_WINDOWS = (
    *(layers.Convolution, layers.TransposeConvolution, layers.Pooling, layers.ImageResize),
    *(tosa.Conv, tosa.DepthwiseConv, tosa.TransposeConv, tosa.MaxPool, tosa.AvgPool, tosa.Resize),
)

Edge = tuple[Node, Value, Value]
"""A node, one of its operands and one of its results."""


def enters_as_image(x: Value, layout: str, readers: Mapping[Value, Sequence[Node]]) -> bool:
    def edges(value: Value) -> Iterable[Edge]:
        return ((node, value, y) for node in readers.get(value, ()) for y in node.outputs)

    return _meets_a_window(x, layout, edges)


def leaves_as_image(y: Value, layout: str) -> bool:
    def edges(value: Value) -> Iterable[Edge]:
        return [(value.node, x, value) for x in value.operands] if value.node else []

    return _meets_a_window(y, layout, edges)


def _meets_a_window(image: Value, layout: str, edges: Callable[[Value], Iterable[Edge]]) -> bool:
    """Whether its height and width (its channels, if it has one pixel) become a window's."""
    if image.rank != 4 or not image.type.size or image.shape[1:] == (1, 1, 1):
        return False
    letters = [letter for letter in "hw" if image.shape[layout.index(letter)] > 1] or ["c"]
    axes, wanted = (list(map(order.index, letters)) for order in (layout, "nhwc"))
    pending = [(image, tuple(math.prod(image.shape[:axis]) for axis in axes))]
    seen = set(pending)
    while pending:
        value, outer_sizes = pending.pop()
        for node, x, y in edges(value):
            if isinstance(node.op, _WINDOWS):
                found = [_axis_at(outer, value.shape) for outer in outer_sizes]
                if x is node.inputs[0] and x.rank == 4 and found == wanted:
                    return True
                continue
            moved = tuple(_moved(outer, node, x, y, forwards=value is x) for outer in outer_sizes)
            if all(moved) and (state := (y if value is x else x, moved)) not in seen:
                seen.add(state)
                pending.append(state)
    return False


def _axis_at(outer: int, shape: Shape) -> int:
    return next(axis for axis in range(len(shape)) if math.prod(shape[: axis + 1]) > outer)


def _moved(outer: int, node: Node, x: Value, y: Value, forwards: bool) -> int:
    """The outer size in `y` of an axis of `x`, or the other way round. Zero if the axis is lost."""
    op, old, new = node.op, x.shape, y.shape
    if isinstance(op, tosa.Reshape):
        return outer
    if isinstance(op, tosa.ArgMax):
        new = with_size(old, op.axis, 1)
    if len(old) != len(new) or 0 in old + new or isinstance(op, tosa.ControlFlow):
        return 0
    perm = op.perm if isinstance(op, tosa.Transpose) else tuple(range(len(old)))
    old, new, perm = (old, new, tosa.inverse(perm)) if forwards else (new, old, perm)
    axis = _axis_at(outer, old)
    within, remainder = divmod(outer, math.prod(old[:axis]))
    size = new[perm[axis]]
    if remainder or size == 1 or (within > 1 and size != old[axis]):
        return 0
    return math.prod(new[: perm[axis]]) * within
