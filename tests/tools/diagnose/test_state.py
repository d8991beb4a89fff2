"""Two stateful files, whose first run says nothing about how they use their state."""

import numpy as np
import pytest

from samebits import diff
from tests.formats.tflite.oracles import noise
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, op, subgraph, tensor, tflite_model


def rnn(recurrent):
    weights = [noise((4, 3)), recurrent, noise(4)]
    x, y = tensor("float32", [1, 3], name="x"), tensor("float32", [1, 4], name="y")
    state = tensor("float32", [1, 4], isVariable=True)
    operands = [x, *map(const, weights), state]
    return tflite_model(op("RNN", operands, y, fusedActivationFunction="TANH"))


def test_other_recurrent_weights_are_a_fault():
    recurrent = noise((4, 4), seed=1)
    report = diff(rnn(recurrent), rnn(recurrent.T.copy()))
    assert report.verdict == "diverged"


def test_rounding_that_the_state_carries_along_is_none():
    recurrent = noise((4, 4), seed=1)
    assert diff(rnn(recurrent), rnn(recurrent * np.float32(1 + 1e-5))).verdict == "rounding"


def streaming(updates=True):
    """The mean of this frame and the three before it, which a resource variable keeps."""
    x, y = tensor("float32", [1, 8], name="x"), tensor("float32", [8], name="y")
    handle, own = tensor("resource", []), tensor("resource", [])
    old, new, window = (tensor("float32", [rows, 8]) for rows in (3, 3, 4))
    start = subgraph(
        op("VAR_HANDLE", [], own, sharedName="frames"),
        op("ASSIGN_VARIABLE", [own, np.zeros((3, 8), "f4")], []),
    )
    update = [op("SLICE", [window, [1, 0], [3, 8]], new), op("ASSIGN_VARIABLE", [handle, new], [])]
    return tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=1),
        op("VAR_HANDLE", [], handle, sharedName="frames"),
        op("READ_VARIABLE", [handle], old),
        op("CONCATENATION", [old, x], window),
        *update * updates,
        op("MEAN", [window, [0]], y),
        subgraphs=[start],
    )


def explicit(update="Slice(window, one, four, zero)"):
    graph = f"""(float[1, 8] x, float[3, 8] cache) => (float[8] y, float[3, 8] new_cache) {{
        window = Concat<axis = 0>(cache, x)
        y = ReduceMean<keepdims = 0>(window, zero)
        new_cache = {update}
    }}"""
    return onnx_model(graph, zero=[0], one=[1], four=[4])


def causes(report):
    return [(x.cause, x.proved) for x in report.faults]


@pytest.mark.parametrize("sound", [streaming, explicit])
def test_a_lost_update(sound):
    pair = sound(), streaming(updates=False)
    assert causes(diff(*pair)) == causes(diff(*pair[::-1])) == [("state", True)]


def test_a_lost_update_on_a_given_input_needs_a_second_call():
    pair, inputs = (streaming(), streaming(updates=False)), {"x": noise((1, 8))}
    assert causes(diff(*pair, inputs=inputs)) == [("state", True)]
    assert not diff(*pair, inputs=inputs, steps=1).faults


def test_explicit_state_against_internal_state():
    for pair in ((explicit(), streaming()), (streaming(), explicit())):
        assert diff(*pair).verdict in ("identical", "rounding")
    assert causes(diff(streaming(), explicit("Identity(cache)"))) == [("state", True)]


def test_explicit_state_that_is_returned_unchanged():
    assert causes(diff(explicit(), explicit("Identity(cache)"))) == [("state", True)]


def test_a_fault_that_a_zero_state_hides_shows_once_the_state_is_fed_back():
    graph = """(float[1, 4] x, float[1, 4] state) => (float[1, 4] y, float[1, 4] stateN) {
        r = Gemm(state, w) s = Add(r, x) stateN = Tanh(s) y = Neg(stateN)
    }"""
    w, inputs = noise((4, 4)), {"x": noise((1, 4)), "state": np.zeros((1, 4), "f4")}
    report = diff(onnx_model(graph, w=w), onnx_model(graph, w=w.T), inputs=inputs)
    assert causes(report) == [("weight-layout", True)] and "stateN to state" in str(report)


def test_a_cache_that_grows_is_fed_back():
    graph = """(float[1, 4] x, float[P, 4] past_key) => (float[4] y, float[Q, 4] present_key) {{
        present_key = Concat<axis = 0>(past_key, x) k = {}(past_key)
        y = ReduceSum<keepdims = 0>(k, zero)
    }}"""
    a, b = (onnx_model(graph.format(function), zero=[0]) for function in ("Tanh", "Sin"))
    report = diff(a, b, inputs={"x": noise((1, 4)), "past_key": np.zeros((5, 4), "f4")})
    assert report.verdict == "diverged" and "present_key to past_key" in str(report)


def test_a_sequence_operator_is_reset_against_a_file_without_state():
    """TFLite's operator keeps its last state, though the model was not meant to."""
    w, r, zero = noise((4, 3)), noise((4, 4), seed=1) / 2, np.zeros(4, "f4")
    x, y = tensor("float32", [5, 1, 3], name="x"), tensor("float32", [5, 1, 4], name="y")
    operands = [x, w, r, zero, tensor("float32", [1, 4], isVariable=True)]
    options = {"timeMajor": True, "fusedActivationFunction": "TANH"}
    fused = tflite_model(op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, y, **options))
    graph = """(float[5, 1, 3] x) => (float[5, 1, 4] y) {
        h = RNN<hidden_size = 4>(x, w, r) y = Squeeze(h, one)
    }"""
    report = diff(onnx_model(graph, w=w[None], r=r[None], one=[1]), fused)
    assert report.verdict in ("identical", "rounding") and "reset before each" in str(report)


def test_state_under_portable_floats(saved):
    sound, stuck = saved("a.tflite", streaming()), saved("b.tflite", streaming(updates=False))
    assert not diff(f"{sound}@reference", "@litert", floats="portable").faults
    report = diff(f"{sound}@reference", f"{stuck}@reference", floats="portable")
    assert causes(report) == [("state", True)]
