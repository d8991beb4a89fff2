"""RNN, GRU and LSTM. The input is projected for all time steps at once, outside the loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators.activations import named, parameter_names
from samebits.formats.onnx.operators.microsoft import dynamic_quantize_matmul
from samebits.formats.onnx.registry import Floats, Strings, chosen, passes_attributes_to, reads
from samebits.formats.ops import arithmetic, arrays, checks, recurrent
from samebits.formats.ops.arithmetic import widened
from samebits.formats.ops.operands import constant_value
from samebits.formats.ops.recurrent import Activation, Cell, Direction, of_direction, rnn_cell
from samebits.ir import DType, Quantization, Value, constant


def _project(x: Value, weights: Value, bias: Value | None = None) -> Value:
    if q := weights.quantization:
        parameters = constant(q.scales, DType.FLOAT32), constant(q.zero_points, q.dtype)
        columns = tosa.transpose(tosa.annotate(weights, None), (1, 0))
        return dynamic_quantize_matmul(x, columns, *parameters, bias)
    return layers.FullyConnected()(x, weights, bias or layers.zero_bias(x, weights.shape[0]))


def _activations(names: Strings, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Each activation that has an alpha or a beta takes the next value from that list."""
    supply = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        keys = [key for key in parameter_names(name) if supply.get(key)]
        yield named(name, *(supply[key].pop(0) for key in keys))


def _directions(x: Value) -> list[Value]:
    require(x.rank == 3 and x.shape[0] in (1, 2), "the weights must be one or two matrices")
    return [of_direction(x, index) for index in range(x.shape[0])]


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
    """Every time step's output, and the last value of each state."""
    ways = chosen({"forward": [0], "reverse": [1], "bidirectional": [0, 1]}, "direction", direction)
    require(x.rank == 3, "the input must have rank 3")
    count, (gates, hidden) = len(recurrence), recurrence[0].shape
    require(count == len(ways) and hidden_size in (None, hidden), "the weights do not fit")
    names = activations or defaults * count
    functions = list(_activations(names, activation_alpha, activation_beta))
    require(len(functions) >= len(defaults) * count, "it has too few activations")
    if layout:
        x, initial = arrays.move_axis(x, 1, 0), [s and arrays.move_axis(s, 1, 0) for s in initial]
    steps, batch, _ = x.shape
    if lengths and lengths.data is not None and np.all(lengths.data == steps):
        lengths = None
    lengths = lengths and checks.within(lengths, 0, steps, "a sequence length")

    def bounded(x: Value) -> Value:
        return x if clip is None else arithmetic.clip(x, -clip, clip)

    passes = []
    for index, backward in enumerate(ways):
        biases = of_direction(bias or arrays.zeros((count, 2 * gates), x.dtype), index)
        halves = tosa.slice_axis(biases, 0, 0, gates), tosa.slice_axis(biases, 0, gates, 2 * gates)
        own = functions[index * len(defaults) :][: len(defaults)]
        parameters = Direction(index, recurrence[index], *halves, own, bounded, _project)
        input_bias, step = cell(parameters)
        states = [
            of_direction(s or arrays.zeros((count, batch, hidden), x.dtype), index) for s in initial
        ]
        projected = _project(widened(x), weights[index], input_bias)
        y, *last = recurrent.run_sequence(step, projected, states, lengths, backward != 0)
        last = [tosa.reshape(state, (1, batch, hidden)) for state in last]
        passes.append([tosa.reshape(y, (steps, 1, batch, hidden)), *last])
    outputs, *finals = zip(*passes)
    results = [tosa.concat(outputs, 1), *(tosa.concat(final, 0) for final in finals)]
    results = [tosa.cast(y, x.dtype) for y in results]
    return [arrays.move_axis(y, y.rank - 2, 0) for y in results] if layout else results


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
    matrices = _directions(weights), _directions(recurrence)
    return _recur(rnn_cell, ("Tanh",), x, *matrices, bias, lengths, [initial], **attributes)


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
    cell = partial(recurrent.gru_cell, linear_before_reset != 0)
    matrices = _directions(weights), _directions(recurrence)
    return _recur(cell, ("Sigmoid", "Tanh"), x, *matrices, bias, lengths, [initial], **attributes)


_LSTM = ("Sigmoid", "Tanh", "Tanh")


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
    cell = partial(recurrent.lstm_cell, peepholes, input_forget != 0)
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
    cell = partial(recurrent.lstm_cell, peepholes, attributes.pop("input_forget", 0) != 0)
    return _recur(cell, _LSTM, *operands, bias, lengths, [initial_h, initial_c], **attributes)
