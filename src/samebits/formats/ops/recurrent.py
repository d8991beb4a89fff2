"""RNN, GRU and LSTM layers, with ONNX's order of axes and gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.ops import arithmetic, arrays, checks
from samebits.formats.ops.arithmetic import add, mul, sub, widened
from samebits.ir import DType, Value, constant
from samebits.layers.arranging import positions_along
from samebits.layers.scanning import scan

Activation = Callable[[Value], Value]
TimeStep = Callable[..., list[Value]]
"""One time step, from the projected input and the states to new states. The first is the output."""


@dataclass(frozen=True)
class Direction:
    """The parameters of one pass over the sequence. Gates are stacked along the first axis."""

    index: int
    recurrence: Value
    input_bias: Value
    recurrence_bias: Value
    activations: Sequence[Activation]
    clip: Activation
    project: Callable[..., Value]  # (x, weights, optional bias)

    def gates(self, x: Value, first: int, count: int = 1, axis: int = -1) -> Value:
        size = self.recurrence.shape[1]
        return tosa.slice_axis(x, axis % x.rank, first * size, (first + count) * size)

    @property
    def bias(self) -> Value:
        return add(self.input_bias, self.recurrence_bias)


Cell = Callable[[Direction], tuple[Value, TimeStep]]
"""Returns the bias for the input's projection, and the function for one time step."""


def of_direction(x: Value, index: int) -> Value:
    """One direction's entry in a tensor that stacks those of all directions."""
    return widened(arrays.gather(x, constant(index), 0))


def directions(x: Value) -> list[Value]:
    require(x.rank == 3 and x.shape[0] in (1, 2), "the weights must be one or two matrices")
    return [of_direction(x, index) for index in range(x.shape[0])]


def fully_connected(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return layers.FullyConnected()(x, weights, bias or layers.zero_bias(x, weights.shape[0]))


def rnn_cell(d: Direction) -> tuple[Value, TimeStep]:
    (activate,) = d.activations
    return d.bias, lambda row, h: [activate(d.clip(add(row, d.project(h, d.recurrence))))]


def gru_cell(linear_before_reset: bool, d: Direction) -> tuple[Value, TimeStep]:
    """The gates are stacked as update, reset, candidate."""
    gate, activate = d.activations

    def recurrent(h: Value, first: int, count: int) -> Value:
        rows = (d.gates(x, first, count, 0) for x in (d.recurrence, d.recurrence_bias))
        return d.project(h, *rows)

    def step(row: Value, h: Value) -> list[Value]:
        back = recurrent(h, 0, 3 if linear_before_reset else 2)
        update, reset = (gate(d.clip(add(d.gates(row, n), d.gates(back, n)))) for n in (0, 1))
        if linear_before_reset:
            recalled = mul(reset, d.gates(back, 2))
        else:
            recalled = recurrent(mul(reset, h), 2, 1)
        candidate = activate(d.clip(add(d.gates(row, 2), recalled)))
        return [add(mul(sub(1, update), candidate), mul(update, h))]

    return d.input_bias, step


def lstm_cell(peepholes: Value | None, coupled: bool, d: Direction) -> tuple[Value, TimeStep]:
    """The gates are stacked as input, output, forget, cell. `coupled` makes forget = 1 - input."""
    sigmoid, activate, activate_cell = d.activations

    def step(row: Value, h: Value, c: Value) -> list[Value]:
        totals = add(row, d.project(h, d.recurrence))

        def gate(number: int, seen: Value) -> Value:
            total = d.gates(totals, number)
            if peepholes:
                total = add(total, mul(d.gates(of_direction(peepholes, d.index), number), seen))
            return sigmoid(d.clip(total))

        input_gate = gate(0, c)
        forget_gate = sub(1, input_gate) if coupled else gate(2, c)
        kept = mul(forget_gate, c)
        c = add(kept, mul(input_gate, activate(d.clip(d.gates(totals, 3)))))
        return [mul(gate(1, c), activate_cell(c)), c]

    return d.bias, step


def run_sequence(
    step: TimeStep, projected: Value, states: Sequence[Value], lengths: Value | None, backward: bool
) -> list[Value]:
    """The outputs of all time steps of `projected[time, batch, gates]`, then the last states."""

    def in_order(x: Value) -> Value:
        if not backward:
            return x
        return arrays.reverse_sequence(x, lengths) if lengths else tosa.Reverse(0)(x)

    def advance(*values: Value) -> list[Value]:
        old, (row, *live) = values[: len(states)], values[len(states) :]
        new = step(row, *old)
        if not live:
            return [*new, new[0]]
        kept = (tosa.select(live[0], after, before) for after, before in zip(new, old))
        return [*kept, tosa.select(live[0], new[0], 0)]

    sequences = [in_order(projected)]
    if lengths:
        ends = tosa.reshape(tosa.cast(lengths, DType.INT32), (projected.shape[1], 1))
        sequences.append(tosa.greater(ends, positions_along(0, 3, projected.shape[0])))
    last, (outputs,) = scan(advance, states, sequences)
    if lengths:
        last = [tosa.select(tosa.greater(ends, 0), state, 0) for state in last]
    return [in_order(outputs), *last]


def run_layer(
    cell: Cell,
    x: Value,
    weights: Sequence[Value],
    recurrence: Sequence[Value],
    bias: Value | None,
    initial: Sequence[Value | None],
    activations: Sequence[Sequence[Activation]],
    *,
    is_reversed: bool = False,
    lengths: Value | None = None,
    clip: float | None = None,
    project: Callable[..., Value] = fully_connected,
) -> list[Value]:
    """The outputs `[time, direction, batch, size]` for `x[time, batch, size]`, and the last states.

    `weights`, `recurrence` and `activations` have an entry for each direction, and the bias and the
    `initial` states stack theirs. A second direction runs backward. The input is projected for all
    time steps at once, outside the loop.
    """
    (steps, batch, _), count, (gates, hidden) = x.shape, len(recurrence), recurrence[0].shape
    if lengths and lengths.data is not None and np.all(lengths.data == steps):
        lengths = None
    lengths = lengths and checks.within(lengths, 0, steps, "a sequence length")

    def bounded(x: Value) -> Value:
        return x if clip is None else arithmetic.clip(x, -clip, clip)

    passes = []
    for index, own in enumerate(activations):
        biases = of_direction(bias or arrays.zeros((count, 2 * gates), x.dtype), index)
        halves = tosa.slice_axis(biases, 0, 0, gates), tosa.slice_axis(biases, 0, gates, 2 * gates)
        input_bias, step = cell(Direction(index, recurrence[index], *halves, own, bounded, project))
        states = [
            of_direction(s or arrays.zeros((count, batch, hidden), x.dtype), index) for s in initial
        ]
        projected = project(widened(x), weights[index], input_bias)
        y, *last = run_sequence(step, projected, states, lengths, is_reversed or index > 0)
        last = [tosa.reshape(state, (1, batch, hidden)) for state in last]
        passes.append([tosa.reshape(y, (steps, 1, batch, hidden)), *last])
    outputs, *finals = zip(*passes)
    results = [tosa.concat(outputs, 1), *(tosa.concat(final, 0) for final in finals)]
    return [tosa.cast(y, x.dtype) for y in results]
