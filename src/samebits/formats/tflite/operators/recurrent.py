"""Operators that keep their state in variable tensors: LSTM, RNN and SVDF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.tflite.call import BEFORE_LSTM_STATE, Call, reads
from samebits.formats.tflite.operators.linear import weights_for
from samebits.ir import Value
from samebits.layers.lstm import PARAMETERS, Lstm
from samebits.layers.scanning import scan
from samebits.layers.svdf import Svdf


def _time_first(call: Call, x: Value) -> Value:
    """From the file's order of axes to time-major, or back."""
    require(x.rank == 3, "the input must have rank 3")
    return x if call.option("timeMajor") else tosa.transpose(x, (1, 0, 2))


def _lstm(
    call: Call,
    x: Value,
    parameters: Sequence[Value | None],
    operands: Sequence[Value | None],
    state_position: int,
    sequence: bool = True,
) -> Value:
    """`operands` are all of the operator's, and the hidden state is at `state_position`."""
    hidden, cell = operands[state_position : state_position + 2]
    require(hidden and cell, "it has no state")
    assert hidden and cell
    named = {name: p for name, p in zip(PARAMETERS, parameters) if p and p.type.size}
    layer = Lstm(
        tuple(named),
        None if call.activation_name() == "TANH" else call.activation(),
        call.option("cellClip"),
        call.option("projClip"),
        call.option("asymmetricQuantizeInputs"),
        tuple(call.intermediates) if call.output else (),
        sequence,
        output=call.output,
    )
    states = (tosa.reshape(state, (x.shape[1], -1)) for state in (hidden, cell))
    y, *last = layer.apply(x, *states, *(weights_for(x, p) for p in named.values()))
    for position, old, new in zip((state_position, state_position + 1), (hidden, cell), last):
        call.overwrite(position, tosa.reshape(new, old.shape))
    return y


def _one_way(call: Call, x: Value, others: Sequence[Value | None], sequence: bool) -> Value:
    require(len(others) + 1 in (20, 24), f"it cannot have {len(others) + 1} operands")
    parameters = [*others[:BEFORE_LSTM_STATE], *others[BEFORE_LSTM_STATE + 2 :]]
    return _lstm(call, x, parameters, [x, *others], BEFORE_LSTM_STATE + 1, sequence)


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(call: Call, x: Value, *others: Value | None) -> Value:
    support(not call.option("diagonalRecurrentTensors"), "diagonal recurrent weights")
    return _time_first(call, _one_way(call, _time_first(call, x), others, sequence=True))


@reads("LSTM")
def lstm(call: Call, x: Value, *others: Value | None) -> Value:
    support(not call.option("kernelType"), "the basic kernel")
    support(len(call.intermediates) != 12, "8-bit gates")
    require(x.rank == 2, "the input must have rank 2")
    y = _one_way(call, tosa.reshape(x, (1, *x.shape)), others, sequence=False)
    return tosa.reshape(y, y.shape[1:])


def _both_ways(call: Call, forward: Value, backward: Value) -> list[Value]:
    results = [_time_first(call, y) for y in (forward, tosa.Reverse(0)(backward))]
    return [tosa.concat(results, 2)] if call.option("mergeOutputs") else results


def _backward_input(call: Call, x: Value, auxiliary: Sequence[Value | None]) -> Value:
    """The backward direction reads the auxiliary input if there is one, and else `x`."""
    second, *weights = (x if x and x.type.size else None for x in auxiliary)
    support(not any(weights), "weights for an auxiliary input")
    return tosa.Reverse(0)(_time_first(call, second or x))


@reads("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: Call, x: Value, *others: Value | None) -> list[Value]:
    require(len(others) == 47, f"it cannot have {len(others) + 1} operands")
    operands, count = [x, *others], BEFORE_LSTM_STATE
    reversed_x = _backward_input(call, x, others[2 * count + 4 :])
    forward = _lstm(call, _time_first(call, x), others[:count], operands, 2 * count + 1)
    backward = _lstm(call, reversed_x, others[count : 2 * count], operands, 2 * count + 3)
    return _both_ways(call, forward, backward)


def _rnn(call: Call, x: Value, operands: Sequence[Value | None], state_position: int) -> Value:
    """`operands` are the weights, the recurrent weights, the bias and the state."""
    require(len(operands) == 4 and all(operands), "an operand is missing")
    weights, recurrent, bias, state = (weights_for(x, p) for p in operands if p)
    support(x.dtype.is_float, f"{x.dtype} input")
    require(state.rank == 2, "the state must have rank 2")
    product = layers.FullyConnected(call.option("asymmetricQuantizeInputs"))

    def step(hidden: Value, from_input: Value) -> list[Value]:
        from_hidden = product(hidden, recurrent, layers.zero_bias(x, hidden.shape[1]))
        return [call.activated(layers.binary("add", from_input, from_hidden))] * 2

    (last,), (y,) = scan(step, [state], [product(x, weights, bias)])
    call.overwrite(state_position, last)
    return y


@reads("RNN")
def rnn(call: Call, x: Value, *others: Value) -> Value:
    y = _rnn(call, tosa.reshape(x, (1, *x.shape)), others, 4)
    return tosa.reshape(y, y.shape[1:])


@reads("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(call: Call, x: Value, *others: Value) -> Value:
    return _time_first(call, _rnn(call, _time_first(call, x), others, 4))


@reads("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: Call, x: Value, *others: Value | None) -> list[Value]:
    require(len(others) == 11, f"it cannot have {len(others) + 1} operands")
    reversed_x = _backward_input(call, x, others[8:])
    forward = _rnn(call, _time_first(call, x), others[:4], 4)
    return _both_ways(call, forward, _rnn(call, reversed_x, others[4:8], 8))


@reads("SVDF")
def svdf(
    call: Call, x: Value, features: Value, times: Value, bias: Value | None, state: Value
) -> Value:
    rank, smooth = call.option("rank"), call.activation_name() == "TANH"
    require(rank > 0 and times.rank == 2, "a rank is wrong")
    layer = Svdf(rank, call.option("asymmetricQuantizeInputs"), output=call.output)
    layer = layer if smooth else replace(layer, activation=call.activation())
    bias = bias or layers.zero_bias(x, times.shape[0] // rank)
    y, state = layer.apply(x, weights_for(x, features), weights_for(x, times), bias, state)
    call.overwrite(4, state)
    return call.activated(y) if smooth else y
