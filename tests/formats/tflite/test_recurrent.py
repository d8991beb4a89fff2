"""LSTM, RNN and SVDF against the runtimes, over several runs so that the state matters."""

from dataclasses import replace

import numpy as np
import pytest

from samebits import Session, layers
from samebits.ir import interpret
from samebits.layers.lstm import PARAMETERS
from samebits.loader import Source
from samebits.numerics.profiles import LITERT_REF
from tests.formats.tflite.oracles import (
    Case,
    assert_compiled_like_reference,
    f,
    feeds,
    noise,
    theirs,
)
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import const, op, tensor, tflite_model

BATCH, STEPS, INPUTS, CELLS = 3, 7, 10, 16
HYBRID = 1e-2  # a value near a tie is quantised the other way


def parameter(name, form, seed, outputs, gain):
    kind = name.split()[0]
    shape = {
        "weights": (CELLS, INPUTS),
        "recurrent": (CELLS, outputs),
        "projection": (outputs,) if "bias" in name else (outputs, CELLS),
    }.get(kind, (CELLS,))
    if form == "float32" or (form == "hybrid" and (kind == "norm" or "bias" in name)):
        return const(noise(shape, seed=seed) * np.float32(0.4))
    if "bias" in name:
        return const(
            (noise(shape, seed=seed) * 3000).astype("int64" if form == "int16" else "int32")
        )
    if kind in ("peephole", "norm") and form != "hybrid":
        return const(noise(shape, "int16", seed), 2.3e-5)
    return const(np.maximum(noise(shape, "int8", seed), -127), gain * (0.0031 + seed * 1e-4))


def lstm_operands(form, without=(), outputs=CELLS, cell_power=-11, gain=1):
    """The parameters, and the two states."""
    parameters = [
        None if any(word in name for word in without) else parameter(name, form, at, outputs, gain)
        for at, name in enumerate(PARAMETERS)
    ]
    hidden = activations(form, BATCH, outputs, isVariable=True)
    if form in ("float32", "hybrid"):
        return parameters, [hidden, activations(form, BATCH, CELLS, isVariable=True)]
    return parameters, [hidden, tensor("int16", [BATCH, CELLS], 2.0**cell_power, isVariable=True)]


def activations(form, *shape, **fields):
    scales = {"int8": (0.0078, -3), "int16": (3.1e-5, 0)}.get(form, ())
    return tensor(form if scales else "float32", shape, *scales, **fields)


PLAIN = ("peephole", "projection", "norm")


def lstm(
    home,
    form,
    without=PLAIN,
    kind="UNIDIRECTIONAL_SEQUENCE_LSTM",
    outputs=CELLS,
    cell_power=-11,
    gain=1,
    **options,
):
    parameters, states = lstm_operands(form, without, outputs, cell_power, gain)
    leading = (
        (BATCH,)
        if kind == "LSTM"
        else (STEPS, BATCH)
        if options.get("timeMajor")
        else (BATCH, STEPS)
    )
    between = [tensor("int16", [0], 2.0**-11 + n * 1e-5) for n in range(4)]
    between.append(
        tensor("int8", [0], *((0.0078, -3) if "projection" in without else (0.004, -60)))
    )
    operator = op(
        kind,
        [activations(form, *leading, INPUTS), *parameters[:17], *states, *parameters[17:]],
        activations(form, *leading, outputs),
        between if form in ("int8", "int16") else (),
        **{"fusedActivationFunction": "TANH"} | options,
    )
    return Case(home, operator, runs=3, factor=HYBRID if form == "hybrid" else 1e-4)


def bidirectional_lstm(merge):
    """LiteRT merges correctly only where time is the first axis."""
    leading = (STEPS, BATCH) if merge else (BATCH, STEPS)
    (forward, forward_states), (backward, backward_states) = (
        lstm_operands("float32", without) for without in (PLAIN, ("projection", "norm", "input"))
    )
    operands = [*forward[:17], *backward[:17], *forward_states, *backward_states, *[None] * 9]
    results = [f(*leading, 2 * CELLS)] if merge else [f(*leading, CELLS) for _ in "fb"]
    options = {"fusedActivationFunction": "TANH", "mergeOutputs": merge, "timeMajor": merge}
    operator = op(
        "BIDIRECTIONAL_SEQUENCE_LSTM", [f(*leading, INPUTS), *operands], results, **options
    )
    return Case("litert-ref", operator, runs=2)


def rnn(kind, leading, form="float32", directions=1, **options):
    operands = [f(*leading, INPUTS)]
    for seed in range(directions):
        names = ("weights", "recurrent", "bias")
        operands += [parameter(name, form, seed, CELLS, 1) for name in names]
        operands.append(f(BATCH, CELLS, isVariable=True))
    results = [f(*leading, CELLS) for _ in range(directions)]
    operator = op(kind, operands + [None] * 3 * (directions - 1), results, **options)
    return Case("litert-ref", operator, runs=3, factor=HYBRID if form == "hybrid" else 1e-4)


def svdf(home, form, state="float32", activation="RELU"):
    rank, units, memory = 2, 50, 4
    shapes = (units * rank, INPUTS), (units * rank, memory)
    if form == "float32":
        features, times = (const(noise(shape)) for shape in shapes)
    else:
        features = const(noise(shapes[0], "int8"), 0.013)
        wide = state == "int16"
        times = (
            const(noise(shapes[1], "int16") >> 3, 3e-5)
            if wide
            else const(noise(shapes[1], "int8"), 0.001)
        )
    scales = {"int16": (0.0003,), "int8": (0.04, 0)}.get(state, ())
    operands = [
        activations(form, BATCH, INPUTS),
        features,
        times,
        const(noise(units, "int32") * 99, scales[0] * times.scale) if scales else noise(units),
        tensor(state, [BATCH, units * rank * memory], *scales, isVariable=True),
    ]
    y = activations(form, BATCH, units)
    operator = op("SVDF", operands, y, rank=rank, fusedActivationFunction=activation)
    return Case(home, operator, runs=6, factor=HYBRID if form == "hybrid" else 1e-4)


CASES = {
    "lstm-float32": lstm("both", "float32", cellClip=0.8),
    "lstm-float32-time-major": lstm("both", "float32", timeMajor=True),
    "lstm-float32-relu": lstm("litert-ref", "float32", fusedActivationFunction="RELU"),
    "lstm-hybrid-asymmetric": lstm("litert-ref", "hybrid", asymmetricQuantizeInputs=True),
    "lstm-int8": lstm("both", "int8", cellClip=1.3),
    "lstm-int8-saturating": lstm("both", "int8", gain=20),
    "lstm-int16": lstm("micro", "int16", timeMajor=True),
    **{
        f"lstm-int8-cell{n}": lstm("both", "int8", cell_power=n, gain=3)
        for n in (-15, -13, -12, -9)
    },
    "lstm-bidirectional": bidirectional_lstm(merge=False),
    "lstm-bidirectional-merged": bidirectional_lstm(merge=True),
    "rnn": rnn("RNN", [BATCH], fusedActivationFunction="RELU"),
    "rnn-sequence": rnn(
        "UNIDIRECTIONAL_SEQUENCE_RNN", [BATCH, STEPS], fusedActivationFunction="TANH"
    ),
    "rnn-hybrid": rnn("UNIDIRECTIONAL_SEQUENCE_RNN", [STEPS, BATCH], "hybrid", timeMajor=True),
    "rnn-bidirectional": rnn(
        "BIDIRECTIONAL_SEQUENCE_RNN", [BATCH, STEPS], directions=2, fusedActivationFunction="TANH"
    ),
    "svdf-float32": svdf("both", "float32"),
    "svdf-float32-tanh": svdf("both", "float32", activation="TANH"),
    "svdf-hybrid": svdf("litert-ref", "hybrid"),
    "svdf-int16-state": svdf("both", "int8", "int16"),
    "svdf-int8-state": svdf("micro", "int8", "int8"),
}
for form in ("float32", "hybrid", "int8"):
    CASES |= {
        f"lstm-{form}-one-step": lstm("litert-ref", form, kind="LSTM"),
        f"lstm-{form}-coupled": lstm("litert-ref", form, (*PLAIN, "input")),
        f"lstm-{form}-peephole": lstm("litert-ref", form, ("projection", "norm")),
        f"lstm-{form}-normalized": lstm("litert-ref", form, ("projection", "peephole")),
        f"lstm-{form}-projected": lstm("litert-ref", form, ("peephole",), outputs=5, projClip=0.7),
    }


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_its_runtimes(name):
    CASES[name].check()


@pytest.mark.slow
def test_compiled_operators_give_the_same_bits():
    assert_compiled_like_reference(CASES.values())


def test_reset_returns_to_the_first_run():
    model = tflite_model(*CASES["lstm-int8"].operators)
    session, (inputs,) = Session(model), feeds(model)
    first, second = ([*session.run(inputs).values()] for _ in range(2))
    session.reset()
    assert_same_bits([*session.run(inputs).values()], first)
    assert_same_bits(first + second, theirs("micro", model, [inputs] * 2))
    assert not np.array_equal(first, second)


def test_micros_saturation_is_a_rule_of_its_own():
    model = tflite_model(*CASES["lstm-int8-saturating"].operators)
    graph, (inputs,) = Source(model).model.read(), feeds(model)
    arguments = [*inputs.values(), *(state.initial for state in graph.states)]
    wide, saturated = (
        interpret(layers.lower(graph, replace(LITERT_REF, lstm_sum=rule)), arguments)[0]
        for rule in ("wide", "saturated")
    )
    assert_same_bits([wide], theirs("litert-ref", model, [inputs]))
    assert not np.array_equal(wide, saturated)
