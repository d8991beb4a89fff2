"""Views and in-place operators, turned into pure values.

A view remembers how it is taken from its base. Writing to it gives the base a new value, and any
other view of that base is taken again when it is next read.
"""

from __future__ import annotations

from collections.abc import Callable

from samebits import tosa
from samebits.formats.ops import arrays
from samebits.ir import Shape, Value
from samebits.ir.graph import nodes_between

View = Callable[[Value], Value]


class MutableTensor:
    def __init__(self, value: Value, base: MutableTensor | None = None, view: View = lambda x: x):
        self._value, self._base, self._view = value, base, view
        self._seen = base and base.read()

    def _chain(self) -> list[MutableTensor]:
        chain = [self]
        while chain[-1]._base:
            chain.append(chain[-1]._base)
        return chain

    def read(self) -> Value:
        root, *views = reversed(self._chain())
        value = root._value
        for x in views:
            if x._seen is not value:
                x._seen, x._value = value, x._view(value)
            value = x._value
        return value

    def write(self, value: Value) -> None:
        self.read()
        for x in self._chain():
            x._value = value
            if x._seen:
                x._seen = value = written_through(x._seen, x._view, value)


def written_through(base: Value, view: View, new: Value) -> Value:
    """`base` with `new` in place of `view(base)`."""
    start = Value(base.type)
    nodes = nodes_between([start], [end := view(start)])
    if not end.type.size:
        return base
    if not all(isinstance(x.op, tosa.Reshape | tosa.Transpose | tosa.Slice) for x in nodes):
        size = base.type.size
        positions = view(tosa.reshape(tosa.arange(size), base.shape))
        old, at, updates = (tosa.reshape(x, (x.type.size,)) for x in (base, positions, new))
        return tosa.reshape(arrays.scatter_elements(old, at, updates, 0), base.shape)
    before = [base]
    for node in nodes[:-1]:
        before.append(node.op(before[-1]))
    for node, old in reversed(list(zip(nodes, before))):
        if isinstance(node.op, tosa.Slice):
            new = _inserted(old, new, node.op.start)
        elif isinstance(node.op, tosa.Transpose):
            new = tosa.transpose(new, tosa.inverse(node.op.perm))
        else:
            new = tosa.reshape(new, old.shape)
    return new


def _inserted(whole: Value, part: Value, start: Shape, axis: int = 0) -> Value:
    if axis == whole.rank:
        return part
    first, end = start[axis], start[axis] + part.shape[axis]
    middle = _inserted(tosa.slice_axis(whole, axis, first, end), part, start, axis + 1)
    if end - first == whole.shape[axis]:
        return middle
    before, after = (
        tosa.slice_axis(whole, axis, *x) for x in ((0, first), (end, whole.shape[axis]))
    )
    return tosa.concat([before, middle, after], axis)
