"""`state=` gives the bytes of passing each output back by hand."""

import json
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from samebits import InputError, Session
from samebits.backends import native
from tests.support import corpus
from tests.support.command import samebits
from tests.support.fed_back_models import CASES, CONCAT, GROUP_QUERY, RECURRENT, SCATTER, floats
from tests.support.marks import slow_case
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model

COUNTS = (3, 1, 1, 1, 1)


def contents(tensors):
    return {name: (x.shape, x.tobytes()) for name, x in tensors.items()}


def check_against_hand(case, ours, batch, counts=COUNTS):
    wanted, state = case.by_hand(Session(case.model, backend="reference").run, batch, counts)
    for inputs, outputs in zip(case.runs(batch, counts), wanted):
        assert contents(ours.run(inputs)) == contents(outputs)
    assert contents(ours.state) == contents(state)


@pytest.mark.parametrize("backend", ["reference", slow_case("cpu"), slow_case("gpu")])
@pytest.mark.parametrize("name", CASES)
def test_the_bytes_are_those_of_passing_the_tensors_by_hand(name, backend, request):
    if backend == "gpu":
        request.getfixturevalue("device")
    case = CASES[name]
    ours = Session(case.model, backend=backend, state=case.state)
    assert not {x.name for x in ours.inputs} & case.state.keys()
    assert not {y.name for y in ours.outputs} & set(case.state.values())
    for batch in (2, 3):
        check_against_hand(case, ours, batch)
        ours.reset()
        assert ours.state == {}


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_agrees(name):
    case = CASES[name]
    theirs = onnxruntime.InferenceSession(case.model)
    names = [y.name for y in theirs.get_outputs()]
    wanted, _ = case.by_hand(lambda x: dict(zip(names, theirs.run(None, x))), 2, COUNTS)
    ours = Session(case.model, backend="reference", state=case.state)
    for inputs, outputs in zip(case.runs(2, COUNTS), wanted):
        # It sums in another order, and has another exponential.
        np.testing.assert_allclose(ours.run(inputs)["y"], outputs["y"], atol=2e-5)


def test_a_pattern_names_many_pairs():
    ours = Session(CONCAT.model, backend="reference", state={"past.*": "present.*"})
    check_against_hand(CONCAT, ours, 1)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_saved_state_is_taken_up_again(backend):
    ours = Session(GROUP_QUERY.model, backend=backend, state=GROUP_QUERY.state)
    first, second, third = GROUP_QUERY.runs(2, COUNTS[:3])
    ours.run(first)
    saved, wanted = ours.state, ours.run(second)
    ours.run(third)
    ours.reset(saved)
    assert contents(ours.run(second)) == contents(wanted)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("case", "name"), [(GROUP_QUERY, "ids"), (SCATTER, "pick")])
def test_a_failed_check_leaves_the_state(case, name, backend):
    ours = Session(case.model, backend=backend, state=case.state)
    for inputs in case.runs(2, COUNTS):
        before = contents(ours.state)
        with pytest.raises(InputError, match="got 99"):
            ours.run(inputs | {name: np.full_like(inputs[name], 99)})
        assert contents(ours.state) == before
        ours.run(inputs)


def test_group_query_attention_says_that_it_needs_a_new_token():
    ours = Session(GROUP_QUERY.model, backend="reference", state=GROUP_QUERY.state)
    for past in (0, 3):
        with pytest.raises(InputError, match="no new tokens"):
            ours.run(GROUP_QUERY.step(1, past, 0))
        ours.run(GROUP_QUERY.step(1, past, 3))


def test_another_batch_needs_a_reset():
    ours = Session(CONCAT.model, backend="reference", state=CONCAT.state)
    ours.run(CONCAT.step(2, 0, 1))
    with pytest.raises(InputError, match=r"b is 2 in 'past.key', and not 1.*reset\(\)"):
        ours.run(CONCAT.step(1, 1, 1))
    with pytest.raises(InputError, match=r"'past\.key' is held as state"):
        ours.run(CONCAT.step(2, 1, 1) | CONCAT.first(2))
    with pytest.raises(InputError, match="as a dict"):
        ours.reset(ours.state["past.key"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"present.key": "past.key"}, "has no input 'present.key'"),
        ({"past.key": "key"}, "has no output 'key'"),
        ({"ids": "y"}, "cannot feed input 'ids'"),
        ({"past.*": "present.key"}, r"one \* in each"),
        ({"past_*": "present.*"}, "no input and output match"),
        ({"past.*": "present.*", "past.key": "y"}, "in the state twice"),
        (["past.key"], "as a dict"),
    ],
)
def test_wrong_pairs_are_refused(state, message):
    with pytest.raises(InputError, match=message):
        Session(CONCAT.model, state=state)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_output_that_outgrows_its_input_is_refused(backend):
    model = onnx_model("(float[n] x, float[2] s) => (float[?] t) { t = Concat<axis=0>(s, x) }")
    with pytest.raises(InputError, match=r"'t' is float32\[5\], so it cannot feed input 's'"):
        Session(model, backend=backend, state={"s": "t"}).run({"x": floats(3)})


def test_shapes_says_how_the_state_starts():
    ours = Session(
        RECURRENT.model, backend="reference", state={"h": "next"}, shapes={"h": (1, 5, 3)}
    )
    check_against_hand(RECURRENT, ours, 5)


@pytest.mark.parametrize("name", ["group query", "concat", "scatter"])
def test_a_cache_is_updated_in_place_and_seldom_moves(name):
    case, counts = CASES[name], (3, 1, 1, 58, 1, 1, 1, 70, 1, 119, 1, 1)
    ours = Session(case.model, state=case.state)
    check_against_hand(case, ours, 2, counts)
    ours.reset()
    buffers = []  # which keeps them alive, so that each has its own id
    for inputs in case.runs(2, counts):
        ours.run(inputs)
        buffers.append(ours._planner.held.contents.buffers[0])
    assert len(set(map(id, buffers[1:]))) == (1 if case is SCATTER else 3)


def test_sequences_of_a_batch_may_differ_in_length():
    def padded(batch, past, count):
        inputs = GROUP_QUERY.step(batch, past, count)
        inputs["mask"][0, 1:3] = 0
        return inputs

    case = GROUP_QUERY._replace(step=padded)
    check_against_hand(case, Session(case.model, state=case.state), 2)


@pytest.mark.parametrize("name", ["group query", "concat", slow_case("window"), "scatter"])
@pytest.mark.parametrize("signal", [KeyboardInterrupt, TimeoutError])
def test_an_interruption_never_leaves_half_a_step(name, signal):
    """A signal is noticed when compiled code returns. What was overwritten is lost by then."""
    case = CASES[name]
    ours = Session(case.model, state=case.state)
    *earlier, last = case.runs(2, COUNTS)
    if case is GROUP_QUERY:
        last["mask"][0, 2:] = 0  # so this sequence goes back, and loses its later rows
    for inputs in earlier:
        ours.run(inputs)
    execute = ours.plan.last_run.execute

    def interrupted(*arguments):
        execute(*arguments)
        raise signal

    ours.plan.last_run.execute = interrupted
    with pytest.raises(signal):
        ours.run(last)
    other = Session(case.model, backend="reference", state=case.state)
    for inputs in [*earlier, last] if case in (SCATTER, GROUP_QUERY) else earlier:
        other.run(inputs)
    assert contents(ours.state) == contents(other.state)


def test_a_check_on_the_updated_cache_can_still_fail():
    model = onnx_model(
        """(int64[1, 1] at, int64[1] x, int64[4] s) => (int64[4] y, int64[4] t) {
            t = ScatterND(s, at, x)
            y = Gather(table, t)
        }""",
        table=[5, 6, 7],
    )
    ours = Session(model, state={"s": "t"})
    assert ours.run({"at": [[0]], "x": [2]})["y"].tolist() == [7, 5, 5, 5]
    with pytest.raises(InputError, match="got 3"):
        ours.run({"at": [[1]], "x": [3]})
    assert ours.run({"at": [[2]], "x": [1]})["y"].tolist() == [7, 5, 6, 5]


def test_the_old_value_may_be_read_after_its_update_and_states_may_swap():
    model = onnx_model(
        """(int64[1, 1] at, int64[2] a, int64[2] b) => (int64[2] y, int64[2] a2, int64[2] b2) {
            a2 = ScatterND <reduction = "add"> (a, at, one)
            b2 = Identity(a)
            change = Sub(a2, a)
            y = Add(change, b)
        }""",
        one=[1],
    )
    ours = Session(model, state={"a": "a2", "b": "b2"})
    found = [ours.run({"at": [[at]]})["y"].tolist() for at in (0, 1, 0, 0)]
    assert found == [[1, 0], [0, 1], [2, 0], [2, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "t = Add(s, one)  y = Tile(x, t)",
        "t = Add(s, one)  kept = NonZero(x)  flat = Reshape(kept, all)  y = Mul(flat, t)",
        "t = Add(s, one)  kept = Greater(x, s)  y = Compress(x, kept)",
    ],
)
def test_the_state_and_the_data_may_decide_sizes(body):
    graph = f"(int64[3] x, int64[1] s) => (int64[?] y, int64[1] t) {{ {body} }}"
    model, x = onnx_model(graph, one=[1], all=[-1]), np.array([0, 1, 2])
    ours, theirs = Session(model, state={"s": "t"}), onnxruntime.InferenceSession(model)
    for step in range(2):
        wanted, _ = theirs.run(None, {"x": x, "s": np.array([step])})
        assert contents(ours.run({"x": x})) == contents({"y": wanted})


@pytest.mark.slow
def test_the_commands_take_state(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(CONCAT.model)
    options = path, "--state", "past.*=present.*", "--shape", "ids=1x2", "--shape", "mask=1x2"
    ran = json.loads(samebits("run", *options, "--backend", "reference", "--json").stdout)
    assert [(y["name"], y["shape"]) for y in ran["outputs"]] == [("y", [1, 2, 2, 16])]
    seen = json.loads(samebits("inspect", *options, "--json").stdout)
    assert seen["fed_back"] == CONCAT.state and seen["macs"] == 2 * 2 * 2 * 2 * 16
    assert "the state grows" in samebits("bench", *options, "--backend", "reference").stderr
    path.write_bytes(SCATTER.model)
    options = path, "--state", "cache=filled", "--seconds", "0", "--json"
    assert json.loads(samebits("bench", *options).stdout)["kernels"]


def test_a_loop_that_is_interrupted_comes_before_the_scatter():
    model = onnx_model(
        """(int64[1, 1] at, int64 n, int64[4] s) => (int64 y, int64[4] t) {
            t = ScatterND <reduction = "add"> (s, at, one)
            y = Loop(n, , n) <body = sum (int64 i, bool go, int64 a) => (bool on, int64 b) {
                on = Identity(go)  b = Add(a, i)
            }>
        }""",
        one=[1],
    )
    ours = Session(model, state={"s": "t"})
    ours.run({"at": [[0]], "n": 1})
    execute = ours.plan.last_run.execute

    def interrupted(*arguments):
        assert execute(*arguments) == native.PAUSED
        raise KeyboardInterrupt

    with (
        mock.patch.object(ours.plan.last_run, "execute", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        ours.run({"at": [[1]], "n": 1000})
    assert ours.run({"at": [[2]], "n": 4})["y"] == 10
    assert ours.state["s"].tolist() == [1, 0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3])
def test_silero_hears_what_onnx_runtime_does(batch):
    path, rate = corpus.model("silero_vad"), np.array(16000)
    ours, theirs = Session(path, state={"state": "stateN"}), onnxruntime.InferenceSession(path)
    state = np.zeros((2, batch, 128), "f4")
    for frame in floats(4, batch, 576) / 8:
        wanted, state = theirs.run(None, {"input": frame, "state": state, "sr": rate})
        found = ours.run({"input": frame, "sr": rate})["output"]
        np.testing.assert_allclose(found, wanted, atol=2e-5)  # as above


@pytest.mark.slow
def test_other_ways_to_grow():
    """In other types and layouts, at the front, by two parts, and with the past read afterwards."""
    model = onnx_model(
        """(float[b, s, 4] x, float[b, 4, p] across, float16[b, q, 4] half, float[b, r, 4] front,
            int8[b, u, 4] twice, bool[b, v, 4] signs, float[b, w, 4] inside, float[b, 3] same)
        => (float[b, 1, 4] y, float[b, 4, ?] across2, float16[b, ?, 4] half2, float[b, ?, 4] front2,
            int8[b, ?, 4] twice2, bool[b, ?, 4] signs2, float[b, ?, 4] inside2, float[b, 3] same2) {
            turned = Transpose <perm = [0, 2, 1]> (x)
            across2 = Concat <axis = 2> (across, turned)
            x16 = Cast <to = 10> (x)
            half2 = Concat <axis = 1> (half, x16)
            front2 = Concat <axis = 1> (x, front)
            x8 = Cast <to = 3> (x)
            twice2 = Concat <axis = 1> (twice, x8, x8)
            positive = Greater(x, zero)
            signs2 = Concat <axis = 1> (signs, positive)
            past = Transpose <perm = [0, 2, 1]> (inside)
            joined = Concat <axis = 2> (past, turned)
            inside2 = Transpose <perm = [0, 2, 1]> (joined)
            same2 = Identity(same)
            now = ReduceSum(inside2, one)
            before = ReduceSum(inside, one)
            y = Sub(now, before)
        }""",
        one=[1],
        zero=np.float32(0),
    )
    inputs = Session(model, backend="reference").inputs[1:]

    def first(batch):
        sizes = [(batch, *(0 if isinstance(n, str) else n for n in x.shape[1:])) for x in inputs]
        return {x.name: np.zeros(shape, x.dtype) for x, shape in zip(inputs, sizes)}

    case = RECURRENT._replace(
        model=model, state={x.name: f"{x.name}2" for x in inputs}, first=first
    )
    ours = Session(model, state={"*": "*2"})
    check_against_hand(case, ours, 2, (2, 1, 40, 30, 1))
    in_place = [
        ours.plan.last_run.state_forms[at].in_place for at in ours.plan.last_run.state_form_of
    ]
    assert [x.name for x, kept in zip(inputs, in_place) if not kept] == ["front"]


@pytest.mark.parametrize("batch", [1, 4])
def test_a_tflite_state_follows_a_resizable_batch(batch):
    x, h, total, y = (tensor("float32", [1, 3], name=n, shapeSignature=[-1, 3]) for n in "xhty")
    model = tflite_model(op("ADD", [x, h], total), op("NEG", [total], y), outputs=[y, total])
    session = Session(model, backend="reference", state={"h": "t"})
    for _ in range(2):
        session.run({"x": np.ones((batch, 3), "f4")})
    assert session.state["h"].tolist() == [[2] * 3] * batch
