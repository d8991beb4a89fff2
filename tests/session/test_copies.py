"""A pickled or copied session goes on with the bits that the original gives."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import samebits
from samebits import InputError, Session, Variables
from samebits.formats.onnx import registry
from samebits.formats.onnx.custom import CUSTOM_OPERATORS
from samebits.formats.tflite.call import READERS
from samebits.loader import Source
from tests.support.checks import assert_same_bits
from tests.support.clusters import loopback_cluster
from tests.support.fed_back_models import CASES, floats
from tests.support.onnx_models import onnx_model
from tests.support.signature_models import KEYS, STORY, accumulator, arguments
from tests.support.stateful_models import running_total, sequence, summing_rnn
from tests.support.tflite_models import op, tflite_model

pytestmark = pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")

PRODUCT = onnx_model("(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=floats(8, 8))
NOISY_PICKS = onnx_model(
    """(float[n] x) => (float[m] y) {
        noise = RandomNormalLike(x)  sum = Add(x, noise)  kept = Greater(sum, x)
        y = Compress(sum, kept)
    }"""
)
CUSTOM = onnx_model("(float[n] x) => (float[n] y) { y = com.microsoft.Scaled(x) }")
X = {"x": floats(2, 8)}


def pickled(item):
    return pickle.loads(pickle.dumps(item))


def assert_goes_on(session, runs, duplicate=pickled):
    """A copy that is made before any one of the runs gives that run's bytes, and all later ones."""
    copies, expected = [], []
    for inputs in runs:
        copies.append(duplicate(session))
        expected.append(session.run(inputs))
    for first, other in enumerate(copies):
        assert (other.inputs, other.outputs) == (session.inputs, session.outputs)
        for inputs, outputs in zip(runs[first:], expected[first:]):
            assert_same_bits(other.run(inputs).values(), outputs.values())


def save_with_external_data(path):
    model = onnx.load_from_string(PRODUCT)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


@pytest.mark.parametrize("kind", ["bytes", "large bytes", "proto", "path", "external data"])
def test_every_kind_of_source(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").write_bytes(PRODUCT)
    if kind == "large bytes":
        monkeypatch.setattr("samebits.content.HELD_BYTES", 0)
    sources = {"proto": onnx.load_from_string(PRODUCT), "path": "model"}
    sources["external data"] = save_with_external_data("outline.onnx")
    session = Session(sources.get(kind, PRODUCT), backend="reference")
    monkeypatch.chdir(tmp_path.parent)
    assert_goes_on(session, [X])


@pytest.mark.slow
def test_an_exported_program_with_a_buffer():
    torch = pytest.importorskip("torch")

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2, 8))

        def forward(self, x):
            return self.total.add_(x) * 2

    assert_goes_on(Session(torch.export.export(Total(), (torch.zeros(2, 8),))), [X] * 3)


def test_the_options_are_kept():
    model = onnx_model("(float[n,8] x, float[8,8] w) => (float[n,8] y) { y = MatMul(x, w) }")
    options = {"backend": "reference", "shapes": {"x": (2, 8)}, "constants": {"w": floats(8, 8)}}
    session = Session(model, floats="portable", **options)
    assert (session.run(X)["y"] != Session(model, **options).run(X)["y"]).any()
    assert_goes_on(session, [X])


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_models_own_state(backend, duplicate):
    runs = [{"x": np.arange(length, dtype="i4")} for length in (2, 3, 2)]
    assert_goes_on(Session(running_total(), backend=backend), runs, duplicate)


def test_a_copy_resets_to_the_initial_state_and_can_be_copied_unopened():
    session = Session(running_total(), backend="reference")
    first = session.run({"x": [1, 2]})["y"].tolist()
    other = pickled(pickled(session))
    assert other.run({"x": [1, 2]})["y"].tolist() == [4, 5]
    other.reset()
    assert other.run({"x": [1, 2]})["y"].tolist() == first == [1, 2]


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "reference") for name in CASES), ("group query", "cpu"), ("scatter", "cpu")],
)
def test_held_state(name, backend):
    case = CASES[name]
    assert_goes_on(Session(case.model, backend=backend, state=case.state), case.runs(2, (3, 1, 1)))


@pytest.mark.parametrize("fallback", [False, True], ids=["stages", "fallback"])
def test_random_numbers(fallback, monkeypatch):
    if fallback:
        monkeypatch.delitem(registry.READERS, "Compress")
    session = Session(NOISY_PICKS, backend="reference", seed=2**64 - 5, fallback=fallback)
    assert_goes_on(session, [{"x": floats(9)}] * 3)
    assert bool(session.fallbacks) == fallback


def test_sessions_in_one_pickle_share_their_variables():
    shared = Variables()
    sessions = {
        key: Session(accumulator(), signature=key, variables=shared, backend="reference")
        for key in KEYS
    }
    for turn, key in enumerate(STORY):
        if turn % 3 == 0:
            copies = pickled(sessions)
        found, expected = (x[key].run(arguments(key, turn)) for x in (copies, sessions))
        assert_same_bits(found.values(), expected.values())


def test_state_under_fallback_is_refused_until_a_reset(monkeypatch):
    Session(running_total(), backend="reference")  # fills the table of operators
    monkeypatch.delitem(READERS, "ABS")
    rnn = summing_rnn(sequence("x"), inner := sequence())
    model, ones = tflite_model(rnn, op("ABS", [inner], sequence("y"))), np.ones((1, 2, 1), "f4")
    session = Session(model, backend="reference", fallback=True)
    session.run({"x": ones})
    with pytest.raises(InputError, match=r"cannot be copied.*reset\(\)"):
        pickle.dumps(session)
    session.reset()
    assert pickled(session).run({"x": ones})["y"].ravel().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.onnx", lambda path: path.write_bytes(CUSTOM), "model.onnx has changed"),
        ("model.onnx", Path.unlink, "no such file.*from bytes"),
        ("data", lambda path: path.write_bytes(path.read_bytes()[::-1]), "data of .* has changed"),
    ],
)
def test_a_file_that_has_changed_is_an_error_on_first_use(name, change, message, tmp_path):
    sent = pickle.dumps(Session(save_with_external_data(tmp_path / "model.onnx")))
    change(tmp_path / name)
    other = pickle.loads(sent)
    with pytest.raises(InputError, match=message):
        other.run(X)


@pytest.fixture
def define(monkeypatch):
    monkeypatch.setitem(CUSTOM_OPERATORS, "com.microsoft.Scaled", None)  # to remove it afterwards
    return samebits.custom_operator("com.microsoft", "Scaled")


def test_a_custom_operator_stays_as_it_was_when_the_session_opened(define):
    define(lambda ops, x: ops.Mul(x, 2))
    session = Session(CUSTOM, backend="reference")
    define(lambda ops, x: ops.Mul(x, 3))
    for each in (session, pickled(session)):
        assert each.run({"x": [1, 2]})["y"].tolist() == [2, 4]
    assert Session(CUSTOM, backend="reference").run({"x": [1]})["y"].tolist() == [3]


def test_a_custom_operator_that_cannot_be_pickled(define):
    lock = threading.Lock()
    define(lambda ops, x: ops.Mul(x, 1 + lock.locked()))
    with pytest.raises(InputError, match=r"custom operator .* cannot be pickled"):
        pickle.dumps(Session(CUSTOM, backend="reference"))


def test_in_a_spawned_worker(define, tmp_path):
    define(lambda ops, x: ops.Mul(x, 2))
    (path := tmp_path / "total.tflite").write_bytes(running_total())
    custom, total = Session(CUSTOM, backend="reference"), Session(path)
    total.run(inputs := {"x": [1, 2]})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(custom.run, inputs).result()["y"].tolist() == [2, 4]
        assert pool.submit(total.run, inputs).result()["y"].tolist() == [4, 5]
        path.unlink()
        with pytest.raises(InputError, match="no such file"):
            pool.submit(total.run, inputs).result()


@pytest.mark.slow
def test_on_dask():
    session, inputs = Session(NOISY_PICKS, seed=1), {"x": floats(9)}
    session.run(inputs)
    with loopback_cluster(workers=1) as cluster, cluster.get_client() as client:
        found = client.submit(Session.run, client.scatter(session), inputs).result()
    assert_same_bits(found.values(), session.run(inputs).values())


def test_a_self_contained_source_needs_no_file(tmp_path):
    content = onnx_model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    (path := tmp_path / "model.onnx").write_bytes(content)
    pickled = pickle.dumps(Source(path).self_contained())
    path.unlink()
    assert pickle.loads(pickled).content == content
