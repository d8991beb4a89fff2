import gc
import logging
import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits import InputError, Session
from samebits.backends import cpu
from samebits.inputs.files import random_inputs
from samebits.session.executables import MAX_SPECIALIZATIONS
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

PAIR = onnx_model(
    "(float[2] b, float[2] a) => (float[2] z, float[2] y) {y = Add(a, b) z = Sub(a, b)}"
)
ANY_LENGTH = onnx_model("(float[n] x) => (float[n] y) {y = Relu(x)}")
IMAGE = onnx_model("(float[1,3,8,6] x) => (float[1,3,8,6] y) {y = Relu(x)}")
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64, 3, 3)).astype("f4")
LARGE = onnx_model(
    "(float[1,64,32,32] x) => (float[1,64,30,30] y) {y = Conv(x, w)}", w=WEIGHTS
)  # enough work for several threads
DEEP = onnx_model("(float[1,64,32,32] x) => (float[] y) {a = Conv(x, w) y = Conv(a, w)}", w=WEIGHTS)
LARGE_INPUT = {"x": np.random.default_rng(1).standard_normal((1, 64, 32, 32)).astype("f4")}


def floats(*values):
    return np.array(values, "f4")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_names_and_order_survive_and_the_caller_owns_the_outputs(backend):
    session = Session(PAIR, backend=backend)
    assert [x.name for x in (*session.inputs, *session.outputs)] == ["b", "a", "z", "y"]
    first = session.run({"a": floats(5, 7), "b": floats(1, 2)})
    session.run({"a": floats(0, 0), "b": floats(0, 0)})
    assert [(name, y.tolist()) for name, y in first.items()] == [("z", [4, 5]), ("y", [6, 9])]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype("f8"),
        lambda x: x.astype(">f4"),
        lambda x: np.asfortranarray(x, ">f8"),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.frombuffer(b"." + x.tobytes(), "f4", offset=1).reshape(x.shape),
    ],
)
@pytest.mark.parametrize(
    ("model", "backend"),
    [(LARGE, "cpu"), (IMAGE, "cpu"), (IMAGE, "reference")],
    ids=["lent", "copied", "reference"],
)
def test_arrays_are_taken_as_people_have_them(change, model, backend):
    session = Session(model, backend=backend)
    x = random_inputs(session.inputs)["x"]
    assert_same_bits(session.run({"x": change(x)}).values(), session.run({"x": x}).values())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": floats(0)}, "no input 'y'. Its inputs are 'x'"),
        ({}, "no value was given for 'x'"),
        ({"x": np.zeros((1, 8, 6, 3), "f4")}, "is NHWC, but the model wants NCHW"),
        ({"x": np.zeros((8, 6, 3), "f4")}, r"is HWC.*x.transpose\(2, 0, 1\)\[None\]"),
        ({"x": np.zeros((3, 8, 6), "f4")}, "Add a batch axis"),
        ({"x": np.zeros((1, 3, 8, 6), "u1")}, "given uint8 values"),
        (np.zeros((1, 3, 8, 6), "f4"), "pass a dict"),
    ],
)
def test_wrong_inputs_say_what_to_do(inputs, message):
    with pytest.raises(InputError, match=message):
        Session(IMAGE).run(inputs)


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "tpu"},
        {"numerics": "fast"},
        {"threads": 0},
        {"threads": "2"},
        {"shapes": {"a": "2"}},
        {"shapes": [2]},
        {"constants": [2]},
    ],
)
def test_wrong_options_are_named(option):
    with pytest.raises(samebits.SamebitsError, match=r"'tpu'|'fast'|threads is|is '2'|a dict"):
        Session(PAIR, **option)


def test_a_constant_stops_being_an_input():
    session = Session(PAIR, constants={"a": [1, 1]}, backend="reference")
    assert [x.name for x in session.inputs] == ["b"]
    assert session.run({"b": floats(3, 4)})["y"].tolist() == [4, 5]


def test_each_new_shape_is_compiled_once_and_only_so_many_are_kept(caplog):
    session = Session(ANY_LENGTH, backend="reference")

    def recompilations(lengths):
        caplog.clear()
        with caplog.at_level(logging.INFO, "samebits"):
            for length in lengths:
                assert session.run({"x": np.ones(length, "f4")})["y"].shape == (length,)
        return len(caplog.records)

    assert recompilations([1, 2, 1, 2]) == 1
    assert recompilations(range(3, MAX_SPECIALIZATIONS + 2)) == MAX_SPECIALIZATIONS - 1
    assert recompilations([1]) == 1


def test_threads_may_share_a_session():
    session = Session(LARGE, threads=2)
    inputs = [{"x": LARGE_INPUT["x"] * n} for n in range(8)]
    expected = [session.run(x)["y"].tobytes() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert [y["y"].tobytes() for y in pool.map(session.run, inputs * 5)] == expected * 5


def test_or_each_open_their_own():
    def run(threads):
        return Session(LARGE, threads=threads).run(LARGE_INPUT)["y"].tobytes()

    expected = run(1)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, [1, 2, 3] * 4)) == {expected}


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            threading.Timer(30, os._exit, [2]).start()
            os._exit(not check())
        finally:
            os._exit(3)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_session_survives_fork_even_while_another_thread_runs_it(threads):
    session, done = Session(DEEP, threads=threads), threading.Event()
    expected = session.run(LARGE_INPUT)["y"].tobytes()

    def keep_running():
        while not done.is_set():
            session.run({"x": -LARGE_INPUT["x"]})

    (other := threading.Thread(target=keep_running)).start()
    try:
        for _ in range(4):
            assert holds_in_a_child(lambda: session.run(LARGE_INPUT)["y"].tobytes() == expected)
    finally:
        done.set()
        other.join()


def held():
    """The threads, descriptors and mapped files; Python's objects; and the resident bytes."""
    gc.collect()
    threads, descriptors = (len(list(Path("/proc/self", x).iterdir())) for x in ("task", "fd"))
    files = Path("/proc/self/maps").read_text().count(" /")
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return (threads, descriptors, files), sys.getallocatedblocks(), resident


def assert_no_leak(action, times):
    for _ in range(times // 10):  # caches and free lists fill up
        action()
    handles, objects, resident = held()
    for _ in range(times):
        action()
    after = held()
    assert all(now <= before for now, before in zip(after[0], handles))
    assert after[1] - objects < times / 2 and after[2] - resident < 8 << 20


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs /proc")
def test_10000_runs_and_500_sessions_leak_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "THREADED_COST", 0)
    graph = "(float[1,64,9,9] x) => (float[1,64,9,9] y) {y = Conv(x, w)}"
    (path := tmp_path / "model.onnx").write_bytes(onnx_model(graph, w=WEIGHTS[..., :1, :1]))
    session, inputs = Session(path, threads=2), {"x": np.ones((1, 64, 9, 9), "f4")}
    assert_no_leak(lambda: session.run(inputs), 10_000)
    assert_no_leak(lambda: Session(path, threads=3).run(inputs), 500)
