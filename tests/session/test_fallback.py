import warnings

import numpy as np
import pytest

from samebits import (
    BackendError,
    InputError,
    SamebitsWarning,
    Session,
    UnsupportedError,
    onnx_backend,
)
from samebits.formats.onnx import registry
from samebits.formats.onnx.reader import parse_proto
from samebits.formats.tflite.call import READERS
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from tests.formats.onnx.nodes import floats
from tests.support import corpus
from tests.support.checks import assert_floats_agree
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model

pytestmark = pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")

PICKING = onnx_model(
    """(float[6] x) => (float[N] y, float[6] z, float[1] k) {
        k = Constant<value_floats=[2.0]>()
        z = Mul(x, k)
        positive = Relu(z)
        found = NonZero(positive)
        flat = Squeeze(found, first)
        picked = Gather(z, flat)
        y = Add(picked, k)
    }""",
    first=[0],
)


@pytest.fixture(autouse=True)
def _without_selection(monkeypatch):
    """These operators stand for any that samebits lacks, since their shapes vary the most."""
    for name in ("Compress", "NonZero", "Unique"):
        monkeypatch.delitem(registry.READERS, name)


def operators(session):
    return [node.operator for node in session.fallbacks]


def test_a_failed_run_draws_no_random_numbers():
    model = onnx_model(
        """(float[3] x, int64 at) => (float[3] noise, int64[1] y) {
            noise = RandomUniformLike(x)  found = NonZero(noise)  y = Gather<axis = 1>(found, at)
        }"""
    )
    failing, other = (Session(model, backend="reference", fallback=True) for _ in range(2))
    inputs = {"x": floats(3), "at": 0}
    with pytest.raises(InputError, match="got 7"):
        failing.run(inputs | {"at": 7})
    assert failing.run(inputs)["noise"].tolist() == other.run(inputs)["noise"].tolist()


def test_nothing_falls_back_unless_asked():
    with pytest.raises(UnsupportedError, match=r"(?s)NonZero.*'found'.*--fallback"):
        Session(PICKING)
    with pytest.raises(UnsupportedError):
        onnx_backend.prepare(parse_proto(PICKING, "model"), fallback=True)


def test_only_the_refused_node_runs_elsewhere():
    with pytest.warns(SamebitsWarning, match="ONNX Runtime .* NonZero at 'found'"):
        session = Session(PICKING, fallback=True, threads=1)
    assert [(node.node, node.runtime) for node in session.fallbacks] == [("found", "ONNX Runtime")]
    for count in (3, 0, 6, 3):
        inputs = {"x": np.where(np.arange(6) < count, 1.5, -1).astype(np.float32)}
        found = session.run(inputs)
        assert list(found) == ["y", "z", "k"]
        assert_floats_agree(list(found.values()), OnnxRuntime(PICKING).run(inputs), 0)


def test_a_supported_model_is_not_split():
    model = onnx_model("(float[2] x) => (float[2] y) { y = Relu(x) }")
    with warnings.catch_warnings(action="error"):
        assert Session(model, backend="reference", fallback=True).fallbacks == ()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (
            "u = Unique(a) s = SplitToSequence(u) b = ConcatFromSequence<axis=0>(s)",
            ["Unique", "SplitToSequence", "ConcatFromSequence"],
        ),
        ("narrow = Cast<to=17>(a) b = Cast<to=1>(narrow)", ["Cast", "Cast"]),
        ("text = Cast<to=8>(a) b = Cast<to=1>(text)", ["Cast", "Cast"]),
        ("u = Unique(a) c = Greater(u, zero) b = Compress(u, c)", ["Unique", "Compress"]),
        # The second refusal shows only once the first node's result has a shape.
        ("u = Unique(a) d = Cast<to=11>(u) s = Sin(d) b = Cast<to=1>(s)", ["Unique", "Sin"]),
        (
            """top = ReduceMax(a) c = Greater(top, zero) b = If(c) <
            then_branch = g () => (float[N] u) { u = Unique(a) },
            else_branch = h () => (float[N] v) { v = Neg(a) }>""",
            ["If"],
        ),
    ],
)
def test_what_tosa_cannot_express(nodes, expected):
    graph = f"(float[N] x) => (float[M] y) {{ a = Floor(x) {nodes} y = Exp(b) }}"
    model, inputs = onnx_model(graph, zero=np.float32(0)), {"x": floats(40)}
    session = Session(model, backend="reference", fallback=True)
    assert_floats_agree([session.run(inputs)["y"]], OnnxRuntime(model).run(inputs))
    assert operators(session) == expected


def test_strings_and_sequences_at_the_edges():
    graph = (
        "(string[2] x) => (seq(float[1]) y) { a = Cast<to=1>(x) b = Neg(a) y = SplitToSequence(b) }"
    )
    with pytest.raises(UnsupportedError, match=r"(?s)string.*sequence"):
        Session(onnx_model(graph))
    session = Session(onnx_model(graph), backend="reference", fallback=True)
    assert np.array_equal(session.run({"x": ["1", "2.5"]})["y"], [[-1], [-2.5]])
    assert operators(session) == ["Cast", "SplitToSequence"]


def test_an_operator_that_nobody_knows():
    model = onnx_model("(float[2] x) => (float[2] y) { y = com.microsoft.Missing(x) }")
    with pytest.raises(BackendError, match=r"ONNX Runtime cannot run com\.microsoft\.Missing"):
        Session(model, fallback=True).run({"x": floats(2)})


def test_the_command_reports_the_nodes(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PICKING)
    assert samebits("run", path).status == 2
    outcome = samebits("run", path, "--fallback", "--json", "--backend", "reference")
    assert [node["operator"] for node in outcome.json["fallback"]] == ["NonZero"]


def test_tflite(monkeypatch):
    content, inputs = (
        corpus.model("resnet8_float").read_bytes(),
        {"input_1": floats(1, 32, 32, 3) * 99},
    )
    Session(content, backend="reference")  # fills the table of operators
    monkeypatch.delitem(READERS, "ADD")
    session = Session(content, backend="reference", fallback=True)
    assert_floats_agree(list(session.run(inputs).values()), LiteRt(content).run(inputs))
    assert operators(session) == ["ADD"] * 3


def test_the_command_shows_and_saves_maps(tmp_path):
    (path := tmp_path / "model.onnxtxt").write_text(
        """<ir_version: 10, opset_import: ["": 19, "ai.onnx.ml": 1]>
        classifier (float[1,2] x) => (seq(map(int64, float)) y) {
            p = Softmax(x)
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(p)
        }"""
    )
    saved = tmp_path / "out.npz"
    assert samebits("run", path, "--fallback", "--backend", "reference", "-o", saved).status == 0
    assert np.load(saved)["y"][0].startswith("{4: 0.")
