"""RNN, GRU and LSTM cells, and the loop over time steps that runs one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.formats.ops import arrays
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
