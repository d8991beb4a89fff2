"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.operators.activations import named, parameter_names
from samebits.formats.onnx.operators.microsoft import dynamic_quantize_matmul
from samebits.formats.onnx.registry import Floats, Strings, passes_attributes_to, reads
from samebits.formats.ops import arrays, recurrent
from samebits.formats.ops.operands import chosen, constant_value
from samebits.formats.ops.recurrent import (
    Activation,
    Cell,
    directions,
    rnn_cell,
)
from samebits.ir import DType, Quantization, Value, constant


def _project(x: Value, weights: Value, bias: Value | None = None) -> Value:
    if q := weights.quantization:
        parameters = constant(q.scales, DType.FLOAT32), constant(q.zero_points, q.dtype)
        columns = tosa.transpose(tosa.annotate(weights, None), (1, 0))
        return dynamic_quantize_matmul(x, columns, *parameters, bias)
    return recurrent.fully_connected(x, weights, bias)


def _activations(names: Strings, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Each activation that has an alpha or a beta takes the next value from that list."""
    supply = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        keys = [key for key in parameter_names(name) if supply.get(key)]
        yield named(name, *(supply[key].pop(0) for key in keys))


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
    count = chosen({"forward": 1, "reverse": 1, "bidirectional": 2}, "direction", direction)
    require(x.rank == 3, "the input must have rank 3")
    fits = len(recurrence) == count and hidden_size in (None, recurrence[0].shape[1])
    require(fits, "the weights do not fit")
    names, each = activations or defaults * count, len(defaults)
    functions = list(_activations(names, activation_alpha, activation_beta))
    require(len(functions) >= each * count, "it has too few activations")
    if layout:
        x, initial = arrays.move_axis(x, 1, 0), [s and arrays.move_axis(s, 1, 0) for s in initial]
    results = recurrent.run_layer(
        cell,
        *(x, weights, recurrence, bias, initial),
        [functions[index * each :][:each] for index in range(count)],
        is_reversed=direction == "reverse",
        lengths=lengths,
        clip=clip,
        project=_project,
    )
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
    matrices = directions(weights), directions(recurrence)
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
    matrices = directions(weights), directions(recurrence)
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
    operands = x, directions(weights), directions(recurrence)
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
        for matrix, *parameters in zip(directions(stored), scales, zeros, strict=True):
            q = Quantization.of(stored.dtype, parameters[0], parameters[1], 0)
            yield tosa.annotate(tosa.transpose(matrix, (1, 0)), q)

    operands = x, [*matrices(weights, w_scale, w_zero)], [*matrices(recurrence, r_scale, r_zero)]
    cell = partial(recurrent.lstm_cell, peepholes, attributes.pop("input_forget", 0) != 0)
    return _recur(cell, _LSTM, *operands, bias, lengths, [initial_h, initial_c], **attributes)
