"""RNN, GRU and LSTM. The input is projected for all steps at once, outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators import common
from samebits.formats.onnx.operators.activations import named, parameter_names
from samebits.formats.onnx.operators.common import add, chosen, mul, sub, widened
from samebits.formats.onnx.operators.indexing import reversed_prefixes
from samebits.formats.onnx.operators.microsoft import dynamic_quantize_matmul
from samebits.formats.onnx.registry import Floats, Strings, passes_attributes_to, reads
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.operands import constant_value
from samebits.ir import DType, Quantization, Value, constant
from samebits.layers.scanning import scan

Activation = Callable[[Value], Value]
Step = Callable[..., list[Value]]
"""From the projected input and the states, of which the first is the output, to new states."""


@dataclass(frozen=True)
class Direction:
    """The parameters of one pass over the sequence. Gates are stacked along the first axis."""

    index: int
    recurrence: Value
    input_bias: Value
    recurrence_bias: Value
    activations: Sequence[Activation]
    clip: Activation

    def part(self, x: Value, first: int, count: int = 1, axis: int = -1) -> Value:
        size = self.recurrence.shape[1]
        return tosa.slice_axis(x, axis % x.rank, first * size, (first + count) * size)

    @property
    def bias(self) -> Value:
        return add(self.input_bias, self.recurrence_bias)


Cell = Callable[[Direction], tuple[Value, Step]]
"""Gives the bias of the input's projection, and the step."""


def _project(x: Value, weights: Value, bias: Value | None = None) -> Value:
    if q := weights.quantization:
        parameters = constant(q.scales, DType.FLOAT32), constant(q.zero_points, q.dtype)
        columns = tosa.transpose(tosa.annotate(weights, None), (1, 0))
        return dynamic_quantize_matmul(x, columns, *parameters, bias)
    return layers.FullyConnected()(x, weights, bias or layers.zero_bias(x, weights.shape[0]))


def _activations(names: Strings, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    supply = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        keys = [key for key in parameter_names(name) if supply.get(key)]
        yield named(name, *(supply[key].pop(0) for key in keys))


def _row(x: Value, index: int) -> Value:
    return widened(arrays.gather(x, constant(index), 0))


def _directions(x: Value) -> list[Value]:
    require(x.rank == 3 and x.shape[0] in (1, 2), "the weights must be one or two matrices")
    return [_row(x, index) for index in range(x.shape[0])]


def _recur(
    cell: Cell,
    defaults: Strings,
    x: Value,
    weights: Sequence[Value],
    recurrence: Sequence[Value],
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """Every step's output, and the last value of each state."""
    ways = chosen({"forward": [0], "reverse": [1], "bidirectional": [0, 1]}, "direction", direction)
    require(x.rank == 3, "the input must have rank 3")
    count, (gates, hidden) = len(recurrence), recurrence[0].shape
    require(count == len(ways) and hidden_size in (None, hidden), "the weights do not fit")
    functions = list(
        _activations(activations or defaults * count, activation_alpha, activation_beta)
    )
    require(len(functions) >= len(defaults) * count, "it has too few activations")
    if layout:
        x, initial = arrays.move_axis(x, 1, 0), [s and arrays.move_axis(s, 1, 0) for s in initial]
    steps, batch, _ = x.shape
    if lengths and lengths.data is not None and np.all(lengths.data == steps):
        lengths = None
    lengths = lengths and checks.within(lengths, 0, steps, "a sequence length")

    def bounded(x: Value) -> Value:
        return x if clip is None else common.clip(x, -clip, clip)

    passes = []
    for index, backward in enumerate(ways):
        biases = _row(bias or arrays.zeros((count, 2 * gates), x.dtype), index)
        halves = tosa.slice_axis(biases, 0, 0, gates), tosa.slice_axis(biases, 0, gates, 2 * gates)
        own = functions[index * len(defaults) :][: len(defaults)]
        input_bias, step = cell(Direction(index, recurrence[index], *halves, own, bounded))
        states = [_row(s or arrays.zeros((count, batch, hidden), x.dtype), index) for s in initial]
        projected = _project(widened(x), weights[index], input_bias)
        y, *last = _one_pass(step, projected, states, lengths, backward)
        last = [tosa.reshape(state, (1, batch, hidden)) for state in last]
        passes.append([tosa.reshape(y, (steps, 1, batch, hidden)), *last])
    outputs, *finals = zip(*passes)
    results = [tosa.concat(outputs, 1), *(tosa.concat(final, 0) for final in finals)]
    results = [tosa.cast(y, x.dtype) for y in results]
    return [arrays.move_axis(y, y.rank - 2, 0) for y in results] if layout else results


def _one_pass(
    step: Step, projected: Value, states: Sequence[Value], lengths: Value | None, backward: int
) -> list[Value]:
    def in_order(x: Value) -> Value:
        if not backward:
            return x
        return reversed_prefixes(x, lengths) if lengths else tosa.Reverse(0)(x)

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
        sequences.append(tosa.greater(ends, np.arange(projected.shape[0]).reshape(-1, 1, 1)))
    last, (outputs,) = scan(advance, states, sequences)
    if lengths:
        last = [tosa.select(tosa.greater(ends, 0), state, 0) for state in last]
    return [in_order(outputs), *last]


@reads("RNN")
@passes_attributes_to(_recur)
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(d: Direction) -> tuple[Value, Step]:
        (activate,) = d.activations
        return d.bias, lambda row, h: [activate(d.clip(add(row, _project(h, d.recurrence))))]

    matrices = _directions(weights), _directions(recurrence)
    return _recur(cell, ("Tanh",), x, *matrices, bias, lengths, [initial], **attributes)


@reads("GRU")
@passes_attributes_to(_recur)
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(d: Direction) -> tuple[Value, Step]:
        gate, activate = d.activations

        def recurrent(h: Value, first: int, count: int) -> Value:
            rows = (d.part(x, first, count, 0) for x in (d.recurrence, d.recurrence_bias))
            return _project(h, *rows)

        def step(row: Value, h: Value) -> list[Value]:
            back = recurrent(h, 0, 3 if linear_before_reset else 2)
            update, reset = (gate(d.clip(add(d.part(row, n), d.part(back, n)))) for n in (0, 1))
            if linear_before_reset:
                recalled = mul(reset, d.part(back, 2))
            else:
                recalled = recurrent(mul(reset, h), 2, 1)
            candidate = activate(d.clip(add(d.part(row, 2), recalled)))
            return [add(mul(sub(1, update), candidate), mul(update, h))]

        return d.input_bias, step

    matrices = _directions(weights), _directions(recurrence)
    return _recur(cell, ("Sigmoid", "Tanh"), x, *matrices, bias, lengths, [initial], **attributes)


_LSTM = ("Sigmoid", "Tanh", "Tanh")


def _lstm_cell(peepholes: Value | None, input_forget: int, d: Direction) -> tuple[Value, Step]:
    sigmoid, squash_input, squash_cell = d.activations

    def step(row: Value, h: Value, c: Value) -> list[Value]:
        totals = add(row, _project(h, d.recurrence))  # input, output, forget, cell

        def gate(number: int, seen: Value) -> Value:
            total = d.part(totals, number)
            if peepholes:
                total = add(total, mul(d.part(_row(peepholes, d.index), number), seen))
            return sigmoid(d.clip(total))

        admitted = gate(0, c)
        kept = sub(1, admitted) if input_forget else gate(2, c)
        c = add(mul(kept, c), mul(admitted, squash_input(d.clip(d.part(totals, 3)))))
        return [mul(gate(1, c), squash_cell(c)), c]

    return d.bias, step


@reads("LSTM")
@passes_attributes_to(_recur)
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = partial(_lstm_cell, peepholes, input_forget)
    operands = x, _directions(weights), _directions(recurrence)
    return _recur(cell, _LSTM, *operands, bias, lengths, [initial_h, initial_c], **attributes)


@reads("com.microsoft.DynamicQuantizeLSTM")
@passes_attributes_to(lstm)
def dynamic_quantize_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Its weights are transposed, with a scale for each direction or for each of their columns."""

    def matrices(stored: Value, scale: Value, zero_point: Value) -> Iterator[Value]:
        scales, zeros = constant_value(scale, "a scale"), constant_value(zero_point, "a zero point")
        for matrix, *parameters in zip(_directions(stored), scales, zeros, strict=True):
            q = Quantization.of(stored.dtype, parameters[0], parameters[1], 0)
            yield tosa.annotate(tosa.transpose(matrix, (1, 0)), q)

    operands = x, [*matrices(weights, w_scale, w_zero)], [*matrices(recurrence, r_scale, r_zero)]
    cell = partial(_lstm_cell, peepholes, attributes.pop("input_forget", 0))
    return _recur(cell, _LSTM, *operands, bias, lengths, [initial_h, initial_c], **attributes)
