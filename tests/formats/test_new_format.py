"""A format that only builds a graph works in every command, once `READERS` has its row."""

import numpy as np
import pytest

import samebits
from samebits import formats, layers
from samebits.formats.model import Model
from samebits.formats.refusals import Refusals
from samebits.ir import Graph, Label, TensorInfo, constant
from tests.support.command import samebits as command

WEIGHTS = np.float32([[1, 2, 3], [-4, 5, -6]])
X = np.float32([[1, 2, 4]])
Y = [[17, -18]]


class TinyModel(Model):
    """The file is b"TINY", and then the float32 weights of one fully connected layer."""

    format = "tiny"
    default_numerics = "onnx"

    def __init__(self, content, path):
        super().__init__(content, path)
        self.weights = np.frombuffer(content, np.float32, offset=4).reshape(2, 3)
        self.inputs = [TensorInfo("x", (1, 3), np.dtype(np.float32))]
        self.outputs = [TensorInfo("y", (1, 2), np.dtype(np.float32))]

    def operator_names(self):
        return ["Dense"]

    def build(self, inputs):
        refusals = Refusals()
        with refusals.reading("Dense", "dense"):
            if np.isnan(self.weights).any():
                raise samebits.UnsupportedError("NaN weights")
            bias = constant(np.zeros(2, np.float32))
            y = layers.FullyConnected()(inputs["x"], constant(self.weights), bias)
            y.set_label(Label("y"))
        refusals.check()
        return Graph(dict(inputs), {"y": y})


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setitem(formats.READERS, b"TINY", f"{__name__}:TinyModel")
    return written(tmp_path / "model.tiny", WEIGHTS)


def written(path, weights):
    path.write_bytes(b"TINY" + weights.tobytes())
    return path


def run(path, **options):
    return samebits.Session(path, backend="reference", **options).run({"x": X})["y"].tolist()


def test_it_runs(model):
    assert run(model) == Y


def test_it_is_inspected(model):
    report = command("inspect", model, "--json").json
    assert (report["format"], report["source_operators"]) == ("tiny", {"Dense": 1})
    assert report["macs"] == WEIGHTS.size


def test_it_is_converted_and_verified(model, tmp_path):
    report = samebits.convert(model, tmp_path / "model.tflite")
    assert "against samebits' reference back end" in report.verification.method
    assert run(report.path) == Y


@pytest.mark.parametrize(("error", "verdict"), [(0, "identical"), (5, "diverged")])
def test_it_is_compared_with_a_dump(model, tmp_path, error, verdict):
    (dump := tmp_path / "dump").mkdir()
    np.save(dump / "y.npy", np.float32(Y) + error)
    assert samebits.diff(model, f"@dump:{dump}", inputs={"x": X}).verdict == verdict


def test_it_is_checked(model, tmp_path):
    report = samebits.check(model, "litert", fix=tmp_path / "copy.tiny")
    assert not report.hazards
    assert report.notes == ("The operators were checked as `samebits convert` would write them.",)
    assert run(tmp_path / "copy.tiny") == Y


def test_it_is_evaluated(model):
    report = samebits.evaluate(f"{model}@reference", {"x": [X, -X, X], "y": [0, 1, 1]})
    assert report.results[0].correct == 2


def test_what_needs_more_than_a_graph_is_refused(model, tmp_path):
    with pytest.raises(samebits.UnsupportedError, match="Dense with NaN weights, at 'dense'"):
        run(written(tmp_path / "nan.tiny", WEIGHTS * np.nan), fallback=True)
    with pytest.raises(samebits.InputError, match="onnxruntime does not run tiny files"):
        samebits.diff(f"{model}@onnxruntime")


def test_a_faulty_layer_is_written_as_onnx(model, tmp_path):
    report = samebits.diff(model, written(tmp_path / "other.tiny", WEIGHTS[::-1] * 2))
    a, b, _ = report.write_repro(tmp_path / "repro")
    assert (a.name, b.name) == ("a.onnx", "b.onnx") and samebits.diff(a, b).faults
