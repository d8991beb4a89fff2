"""Inputs, outputs and state, in the types that a file can have."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samebits import tosa
from samebits.formats.tosa.legalize.types import INT32, WIDE, file_dtype, from_file, to_file
from samebits.formats.tosa.legalize.wide import MustFit
from samebits.ir import DType, Graph, Label, State, TensorType, Value, constant, sources
from samebits.ir.rewrite import inline
from samebits.numerics.ranges import Range

_KEPT = (DType.INT4, DType.INT48)  # TOSA has these, though few operators take them


def _stored(dtype: DType) -> DType:
    return dtype if dtype in _KEPT else file_dtype(dtype)


def _pieces(x: Value) -> list[Value]:
    """A variable is int8 or a float, so other integers are kept a byte at a time."""
    x = to_file(x)
    if x.dtype.is_float or x.dtype.size == 1:
        return [x if x.dtype.is_float else tosa.cast(x, DType.INT8)]
    return [
        tosa.cast(tosa.ArithmeticRightShift()(x, 8 * n) if n else x, DType.INT8)
        for n in range(x.dtype.size)
    ]


def _joined(pieces: list[Value], dtype: DType) -> Value:
    *lower, x = pieces
    for piece in reversed(lower):
        x = tosa.logical_left_shift(tosa.cast(x, INT32), 8)
        x = tosa.bitwise_or(x, tosa.bitwise_and(tosa.cast(piece, INT32), 255))
    return tosa.cast(x, file_dtype(dtype))


def retype_interface(graph: Graph) -> Graph:
    """A wider input becomes an int32 one. Wider outputs and state must be shown to fit."""

    def assumed(x: Value, like: Value) -> Value:
        known = Range(max(like.dtype.min, INT32.min), INT32.max) if like.dtype in WIDE else None
        return x if x.dtype is like.dtype else from_file(x, like.dtype, known)

    def checked(y: Value, name: str) -> Value:
        with sources(name):
            return MustFit()(y) if y.dtype in WIDE and y.dtype not in _KEPT else y

    inputs = {
        name: Value(TensorType(_stored(x.dtype), x.shape)) for name, x in graph.inputs.items()
    }
    for name, x in inputs.items():
        x.set_label(Label(name))
    initial = [_pieces(constant(state.initial, state.value.dtype)) for state in graph.states]
    found = [[Value(piece.type) for piece in pieces] for pieces in initial]
    joined = (_joined(pieces, state.value.dtype) for pieces, state in zip(found, graph.states))
    results = inline(graph, list(map(assumed, [*inputs.values(), *joined], graph.parameters)))
    results = list(map(checked, results, [*graph.outputs, *(state.name for state in graph.states)]))
    updates, states = map(_pieces, results[len(graph.outputs) :]), []
    for state, starts, old_pieces, new_pieces in zip(graph.states, initial, found, updates):
        for n, (start, old, new) in enumerate(zip(starts, old_pieces, new_pieces)):
            name = f"{state.name}/byte{n}" if len(starts) > 1 else state.name
            states.append(State(name, np.asarray(start.data), old, new))
    outputs = {name: tosa.cast(y, _stored(y.dtype)) for name, y in zip(graph.outputs, results)}
    return Graph(inputs, outputs, tuple(states), tuple(_notices(graph)))


def _notices(graph: Graph) -> Iterator[str]:
    for side, values in (("input", graph.inputs), ("output", graph.outputs)):
        for name, x in values.items():
            if (stored := _stored(x.dtype)) is not x.dtype:
                notice = f"TOSA has no {x.dtype}, so {side} {name!r} is {stored}"
                yield notice + (", with the same bits." if x.dtype.bits <= 16 else ".")
