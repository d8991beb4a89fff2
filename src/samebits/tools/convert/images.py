"""Telling which inputs and outputs are NCHW images, from where their axes go in the graph.

An axis is followed to the nearest layer that slides a window. On the way it may be split or
merged, so it is known by its *place*: the product of the sizes before it, which a reshape keeps.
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
_IN_NHWC = {1: 3, 2: 1, 3: 2}  # where a window has each axis of NCHW

Step = tuple[Node, Value, Value]
"""A node, one of its operands and one of its results."""


def enters_as_nchw(x: Value, readers: Mapping[Value, Sequence[Node]]) -> bool:
    def steps(value: Value) -> Iterable[Step]:
        return ((node, value, y) for node in readers.get(value, ()) for y in node.outputs)

    return _meets_a_window(x, steps)


def leaves_as_nchw(y: Value) -> bool:
    def steps(value: Value) -> Iterable[Step]:
        return [(value.node, x, value) for x in value.operands] if value.node else []

    return _meets_a_window(y, steps)


def _meets_a_window(image: Value, steps: Callable[[Value], Iterable[Step]]) -> bool:
    """The height and the width decide. The channels do only in an image of one pixel."""
    if image.rank != 4 or not image.type.size or image.shape[1:] == (1, 1, 1):
        return False
    axes = [axis for axis in (2, 3) if image.shape[axis] > 1] or [1]
    wanted = [_IN_NHWC[axis] for axis in axes]
    pending = [(image, tuple(math.prod(image.shape[:axis]) for axis in axes))]
    seen = set(pending)
    while pending:
        value, places = pending.pop()
        for node, x, y in steps(value):
            if isinstance(node.op, _WINDOWS):
                found = [_axis_at(place, value.shape) for place in places]
                if x is node.inputs[0] and x.rank == 4 and found == wanted:
                    return True
                continue
            moved = tuple(_moved(place, node, x, y, forwards=value is x) for place in places)
            if all(moved) and (state := (y if value is x else x, moved)) not in seen:
                seen.add(state)
                pending.append(state)
    return False


def _axis_at(place: int, shape: Shape) -> int:
    return next(axis for axis in range(len(shape)) if math.prod(shape[: axis + 1]) > place)


def _moved(place: int, node: Node, x: Value, y: Value, forwards: bool) -> int:
    """The place of an axis of `x` in `y`, or the other way round. Zero if it has none."""
    op, old, new = node.op, x.shape, y.shape
    if isinstance(op, tosa.Reshape):
        return place
    if isinstance(op, tosa.ArgMax):
        new = with_size(old, op.axis, 1)
    if len(old) != len(new) or 0 in old + new or isinstance(op, tosa.ControlFlow):
        return 0
    perm = op.perm if isinstance(op, tosa.Transpose) else tuple(range(len(old)))
    old, new, perm = (old, new, tosa.inverse(perm)) if forwards else (new, old, perm)
    axis = _axis_at(place, old)
    within, misfit = divmod(place, math.prod(old[:axis]))
    size = new[perm[axis]]
    if misfit or size == 1 or (within > 1 and size != old[axis]):
        return 0
    return math.prod(new[: perm[axis]]) * within
