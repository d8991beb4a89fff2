"""State under portable floats has the bytes of `reference` on every back end."""

import numpy as np
import pytest

from samebits import Session
from tests.support.checks import assert_same_bits
from tests.support.fed_back_models import CASES, floats
from tests.support.tflite_models import op, tensor, tflite_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
slow = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=slow)])
def backend(request):
    if request.param == "gpu":
        request.getfixturevalue("like_a_phone")
    return request.param


def results(model, runs, start=None, **options):
    """Every run's outputs, and then the state."""
    session = Session(model, **options)
    session.reset(start)
    return [*(y for x in runs for y in session.run(x).values()), *session.state.values()]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (x != "group query")) for x in CASES]
)
def test_held_state(name, backend):
    case = CASES[name]
    runs, options = case.runs(2, (3, 1, 1)), {"state": case.state, "floats": "portable"}
    by_hand = Session(case.model, backend="reference", floats="portable")
    outputs, state = case.by_hand(by_hand.run, 2, (3, 1, 1))
    expected = [*(y for each in outputs for y in each.values()), *state.values()]
    assert_same_bits(results(case.model, runs, backend=backend, **options), expected)


@slow
@pytest.mark.parametrize("name", ["group query", "concat"])
def test_a_given_cache_with_denormals_and_tiny_numbers(name, backend):
    case, scales = CASES[name], np.float32(2) ** np.arange(-140, 4, 9)
    start = {x: floats(2, 2, 3, 16) * scales for x in case.state}
    runs = [case.step(2, past, 1) for past in (3, 4)]
    expected, found = (
        results(case.model, runs, start, backend=x, state=case.state, floats="portable")
        for x in ("reference", backend)
    )
    assert_same_bits(found, expected)


def test_a_tflite_variable_that_decays_to_zero(backend):
    x, y = (tensor("float32", [1, 4], name=name) for name in "xy")
    state, decay = tensor("float32", [1, 4], isVariable=True), floats(4, 4) * np.float32(2.0**-30)
    model = tflite_model(op("RNN", [x, floats(4, 4), decay, np.zeros(4, "f4"), state], y))
    runs = [{"x": floats(1, 4) * (at == 0)} for at in range(4)]
    expected = results(model, runs, backend="reference", floats="portable")
    assert not expected[-1].any() and results(model, runs, backend="reference")[-1].all()
    assert_same_bits(results(model, runs, backend=backend, floats="portable"), expected)
