"""Two stateful files, whose first run says nothing about how they use their state."""

import numpy as np

import samebits
from tests.formats.tflite.oracles import noise
from tests.support.tflite_models import const, op, tensor, tflite_model


def rnn(recurrent):
    weights = [noise((4, 3)), recurrent, noise(4)]
    x, y = tensor("float32", [1, 3], name="x"), tensor("float32", [1, 4], name="y")
    state = tensor("float32", [1, 4], isVariable=True)
    operands = [x, *map(const, weights), state]
    return tflite_model(op("RNN", operands, y, fusedActivationFunction="TANH"))


def test_other_recurrent_weights_are_a_fault():
    recurrent = noise((4, 4), seed=1)
    report = samebits.diff(rnn(recurrent), rnn(recurrent.T.copy()))
    assert report.verdict == "diverged"


def test_rounding_that_the_state_carries_along_is_none():
    recurrent = noise((4, 4), seed=1)
    assert (
        samebits.diff(rnn(recurrent), rnn(recurrent * np.float32(1 + 1e-5))).verdict == "rounding"
    )
