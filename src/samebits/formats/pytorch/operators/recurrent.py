"""RNN, GRU and LSTM, as whole layers and as single cells."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import arrays, recurrent
from samebits.formats.ops.activations import relu
from samebits.formats.ops.arithmetic import unary
from samebits.formats.pytorch.operators import shapes
from samebits.formats.pytorch.registry import reads
from samebits.ir import Value


class _Kind(NamedTuple):
    """`order` has PyTorch's position for each of the cell's gates."""

    cell: recurrent.Cell
    order: tuple[int, ...]
    activations: tuple[recurrent.Activation, ...]


_SIGMOID, _TANH = partial(unary, "sigmoid"), partial(unary, "tanh")
_KINDS = {
    "lstm": _Kind(
        partial(recurrent.lstm_cell, None, False), (0, 3, 1, 2), (_SIGMOID, _TANH, _TANH)
    ),
    "gru": _Kind(partial(recurrent.gru_cell, True), (1, 0, 2), (_SIGMOID, _TANH)),
    "rnn_tanh": _Kind(recurrent.rnn_cell, (0,), (_TANH,)),
    "rnn_relu": _Kind(recurrent.rnn_cell, (0,), (relu,)),
}


def _layer(
    kind: _Kind, x: Value, states: Sequence[Value], directions: Sequence[Sequence[Value]]
) -> list[Value]:
    """`x[time, batch, size]` through one layer. Each direction has two weights, and any biases."""

    def stacked(parameters: Sequence[Value]) -> Value:
        gates = (shapes.chunk(parameter, len(kind.order)) for parameter in parameters)
        reordered = [tosa.concat([each[at] for at in kind.order], 0) for each in gates]
        return shapes.stack(reordered, x.dtype)

    weights, recurrence, *biases = map(stacked, zip(*directions))
    matrices = recurrent.directions(weights), recurrent.directions(recurrence)
    bias, activations = (
        tosa.concat(biases, 1) if biases else None,
        [kind.activations] * len(directions),
    )
    y, *last = recurrent.run_layer(kind.cell, x, *matrices, bias, states, activations)
    return [shapes.flatten(arrays.move_axis(y, 1, 2), 2), *last]


def _sequence(
    kind: _Kind,
    x: Value,
    /,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    support(not (train and dropout), "training on")
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    support(len(params) == num_layers * ways * each, "proj_size")
    groups = [params[at : at + each] for at in range(0, len(params), each)]
    x, finals = arrays.move_axis(x, int(batch_first), 0), []
    for first in range(0, len(groups), ways):
        states = [shapes.narrow(s, 0, first, ways) for s in ([hx] if isinstance(hx, Value) else hx)]
        x, *last = _layer(kind, x, states, groups[first : first + ways])
        finals.append(last)
    return [arrays.move_axis(x, 0, int(batch_first)), *(tosa.concat(s, 0) for s in zip(*finals))]


def _cell(
    kind: _Kind,
    x: Value,
    /,
    hx: Value | Sequence[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[Value]:
    support((b_ih is None) == (b_hh is None), "only one bias")
    step, *states = (shapes.unsqueeze(y, 0) for y in (x, *([hx] if isinstance(hx, Value) else hx)))
    parameters = [y for y in (w_ih, w_hh, b_ih, b_hh) if y]
    return [arrays.squeeze(y, [0]) for y in _layer(kind, step, states, [parameters])[1:]]


for _name, _kind in _KINDS.items():
    reads(f"{_name}.input")(partial(_sequence, _kind))
    reads(f"{_name}_cell")(partial(_cell, _kind))
