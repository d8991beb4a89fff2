"""Turning outputs that feed back to inputs into state, and a cache that grows into a buffer.

This comes after every pass that decides bits, so they are those of passing the tensors by hand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.ir import Array, DType, Graph, Node, Op, Shape, TensorType, Value
from samebits.ir.rewrite import inline, reapplied, with_values
from samebits.ir.sizes import maximum, surely_equal
from samebits.ir.state import FedBack, is_placeholder


@dataclass(frozen=True)
class Append(Op):
    """`buffer`, of which `kept` positions along `axis` are in use, with `length` in use.

    `new` follows those that are kept. With `starts`, it is at another position for each index of
    the first axis, and zeros fill the rest, as in `layers.Appended`. No file holds this operator.
    """

    NAME: ClassVar = "append"
    axis: int
    kept: int
    length: int
    replaces: bool = False  # whether more than `kept` were in use

    def infer(self, buffer: TensorType, new: TensorType, *_: TensorType) -> TensorType:
        others = [(*x.shape[: self.axis], *x.shape[self.axis + 1 :]) for x in (buffer, new)]
        require(others[0] == others[1], "a state may change its size along only one axis")
        return buffer

    def evaluate(self, buffer: Array, new: Array, starts: Array | None = None) -> Array:
        result, count = buffer.copy(), new.shape[self.axis]
        rows, new = np.moveaxis(result, self.axis, 0), np.moveaxis(new, self.axis, 0)
        if starts is None:
            rows[self.kept : self.length] = new
            return result
        for at, start in enumerate(np.broadcast_to(starts, len(buffer))):
            start = np.clip(start, 0, self.length - count)
            rows[min(start, self.kept) : self.length, at] = 0
            rows[start : start + count, at] = new[:, at]
        return result


class _Growth(NamedTuple):
    """`node` adds to a state along `axis`. Its result, transposed by `perm`, is the next one."""

    node: Node
    perm: Shape
    axis: int


class _StateBuffer(NamedTuple):
    """A state with spare room along `axis`. Without `growth`, each run writes all of it again."""

    value: Value
    in_use: Value  # the SLICE that stands for the model's input
    axis: int
    growth: _Growth | None


def with_state(
    graph: Graph, pairs: Mapping[str, str], capacity: int, rooms: Mapping[str, tuple[int, int]]
) -> Graph:
    """`graph`, in which the inputs and outputs of `pairs` are `FedBack` states.

    A state that is appended to gets room for `capacity` positions, or as many as it needs. One in
    `rooms` gets the axis and the capacity that are given there, however it changes.
    """
    buffers: dict[str, _StateBuffer] = {}
    for name, output in pairs.items():
        past, present = graph.inputs[name], graph.outputs[output]
        if buffer := _buffer_for(past, present, capacity, rooms.get(name)):
            buffers[name] = buffer
    growing = {x.growth.node: (x.growth, x.value) for x in buffers.values() if x.growth}
    in_use = {graph.inputs[name]: x.in_use for name, x in buffers.items()}
    appended: dict[Node, Value] = {}

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node not in growing:
            return reapplied(node, inputs)
        ((_, perm, axis), buffer), (past, *rest) = growing[node], inputs
        if isinstance(node.op, tosa.Concat):
            rest = [tosa.transpose(tosa.concat(rest, node.op.axis), perm)]
        shape = tuple(node.output.shape[at] for at in perm)
        appended[node] = Append(axis, past.shape[perm[axis]], shape[axis])(buffer, *rest)
        return [tosa.transpose(_start_of(appended[node], shape), tosa.inverse(perm))]

    with tosa.in_any_form():
        parameters = [in_use.get(x, x) for x in graph.parameters]
        graph = with_values(graph, parameters, inline(graph, parameters, translate))
    states = (
        _state(name, graph.inputs[name], graph.outputs[output], buffers.get(name), appended)
        for name, output in pairs.items()
    )
    inputs = {name: x for name, x in graph.inputs.items() if name not in pairs}
    outputs = {name: y for name, y in graph.outputs.items() if name not in pairs.values()}
    return Graph(inputs, outputs, (*graph.states, *states), graph.notices, graph.is_portable)


def _buffer_for(
    past: Value, present: Value, capacity: int, room: tuple[int, int] | None
) -> _StateBuffer | None:
    growth = _growth(past, present)
    if (room := room or (growth and (growth.axis, capacity))) is None:
        return None
    (axis, least), shape = room, list(past.shape)
    shape[axis] = maximum(least, present.shape[axis])
    value = Value(past.type.with_shape(shape))
    growth = growth if growth and growth.axis == axis else None
    return _StateBuffer(value, _start_of(value, past.shape), axis, growth)


def _state(
    name: str,
    past: Value,
    present: Value,
    buffer: _StateBuffer | None,
    appended: Mapping[Node, Value],
) -> FedBack:
    before, axis = (buffer.value, buffer.axis) if buffer else (past, None)
    if buffer and buffer.growth:
        update = appended[buffer.growth.node]
    elif present is past or is_placeholder(past.shape, present.shape):
        update, present = before, past
    elif axis is not None:
        replaces = not surely_equal(past.shape[axis], 0)
        update = Append(axis, 0, present.shape[axis], replaces)(before, present)
    else:
        update = present
    return FedBack(name, np.empty(0), before, update, shape=present.shape, axis=axis)


def _start_of(buffer: Value, shape: Shape) -> Value:
    """The corner of a buffer that has `shape`.

    The node is made directly. Applying the operator would guard against an empty result, even if
    nothing reads it.
    """
    return Node(
        tosa.Slice((0,) * len(shape), shape), [buffer], [buffer.type.with_shape(shape)]
    ).output


def _untransposed(x: Value) -> tuple[Value, Shape]:
    if isinstance(x.op, tosa.Transpose):
        return x.operands[0], x.op.perm
    return x, tuple(range(x.rank))


def _growth(past: Value, present: Value) -> _Growth | None:
    """How `present` appends to `past`, if it does.

    The layout pass may have put a pair of transposes around a CONCAT.
    """
    joined, perm = _untransposed(present)
    if joined.node is None or not isinstance(joined.op, tosa.Concat | layers.Appended):
        return None
    first, inward = _untransposed(joined.operands[0])
    if first is not past or inward != tosa.inverse(perm):
        return None
    if past.quantization and past.dtype is DType.UINT8:  # lowering would convert the whole buffer
        return None
    if isinstance(joined.op, tosa.Concat):
        return _Growth(joined.node, perm, perm.index(joined.op.axis))
    return _Growth(joined.node, perm, 2) if joined is present else None
