"""Files that are too large for memory or for one message, with both limits lowered."""

import errno
import io
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import samebits
from samebits import InputError, Session, content, files, formats
from samebits.content import DistinctPieces, Mapped, chunks_of, joined
from samebits.formats import model
from samebits.formats.onnx import for_onnxruntime
from samebits.formats.onnx.writer import onnx_file
from samebits.formats.tflite.schema import unpack
from samebits.formats.tflite.writer import write_tflite
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.onnx_models import onnx_model

# Small whole numbers, so that every order of summation gives the same bits.
RANDOM = np.random.default_rng(0)
X, A, B = (RANDOM.integers(-4, 5, x).astype("f4") for x in [(2, 129), (129, 131), (131, 133)])
A[0, 0] = B[1, 1] = 2049  # which no narrower type holds
MODEL = onnx_model(
    "(float[2,129] x) => (float[2,133] y) {h = MatMul(x, a) y = MatMul(h, b)}", a=A, b=B
)
Y = X @ A @ B


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(content, "HELD_BYTES", 1000)
    monkeypatch.setattr(content, "_CHUNK_BYTES", 512)


@pytest.fixture
def small_messages(monkeypatch):
    monkeypatch.setattr(model, "MESSAGE_BYTES", 100_000)


@pytest.mark.parametrize("array", [A, A.T, A[::2, ::3], A[None].T, A[0, 0, ...], A[:0], A[:, :0]])
def test_an_array_is_written_in_order_and_in_chunks(array):
    assert joined([b"x", array]) == b"x" + array.tobytes()
    assert all(len(chunk) <= 512 for chunk in chunks_of(array))


def test_a_map_stands_for_bytes():
    mapped = joined([A])
    assert isinstance(mapped, Mapped) and len({mapped, joined([A]), joined([-A])}) == 2
    assert A.tobytes() in pickle.dumps(mapped)  # which may go to another machine
    with content.lending_maps():
        pickled = pickle.dumps(mapped)
    assert pickle.loads(pickled) == A.tobytes()
    assert len(pickled) < 1000 or not Path("/proc/self/fd").exists()


def test_shared_weights_that_the_cache_has_no_room_for_go_elsewhere(tmp_path, monkeypatch, caplog):
    def move(source, destination, usual=shutil.move):
        if tmp_path in destination.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        usual(source, destination)

    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "move", move)
    product = onnx_model("(float[n,129] x) => (float[n,131] y) {y = MatMul(x, a)}", a=A)
    np.testing.assert_array_equal(Session(product).run({"x": X})["y"], X @ A)
    assert "No space left" in caplog.text


def test_tensors_that_differ_only_at_their_ends_are_told_apart():
    other, distinct = A.copy(), DistinctPieces()
    other[-1, -1] += 1
    arrays = A, other, np.asfortranarray(A), other.ravel(), A[0], A[0].tobytes()
    assert list(map(distinct.number, arrays)) == [0, 1, 0, 1, 2, 2]


@pytest.mark.parametrize("limit", [100_000, model.MESSAGE_BYTES])
def test_tflite_has_its_buffers_outside_only_if_it_must(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "MESSAGE_BYTES", limit)
    written = write_tflite(formats.parse(MODEL).read()).content
    with zipfile.ZipFile(labelled := io.BytesIO(written[:]), "a") as archive:
        archive.writestr("labels.txt", "cat")
    samebits.convert(labelled.getvalue(), path := tmp_path / "model.tflite")
    assert zipfile.ZipFile(path).read("labels.txt") == b"cat"
    outside = [x for x in unpack(path.read_bytes(), "").buffers if x.offset]
    assert len(outside) == 2 * (limit < len(written)) and not any(x.offset % 16 for x in outside)
    assert np.array_equal(LiteRt(path.read_bytes()).run({"x": X})[0], Y)
    assert np.array_equal(Session(path, backend="reference").run({"x": X})["y"], Y)
    (watching := LiteRt(written, watch=["h"])).run({"x": X})
    assert np.array_equal(watching.watched()["h"].reshape(2, -1), X @ A)


def test_onnx_gets_external_data(small_messages, tmp_path):
    written = onnx_file(formats.parse(MODEL).read()).content
    for _ in range(2):
        formats.write_model(path := tmp_path / "model.onnx", written)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 2000
    onnx.checker.check_model(path)
    for given in path, written:
        assert np.array_equal(OnnxRuntime(given).run({"x": X})[0], Y)
        assert np.array_equal(Session(given, backend="reference").run({"x": X})["y"], Y)


def test_both_files_are_written_or_neither(small_messages, tmp_path, monkeypatch):
    def fill_the_disk(piece):
        if b"model.onnx.data" in bytes(piece):  # the second of the two
            raise OSError(28, "No space left on device")
        return chunks_of(piece)

    formats.write_model(path := tmp_path / "model.onnx", MODEL)
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    monkeypatch.setattr(files, "chunks_of", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        formats.write_model(path, MODEL.replace(A.tobytes(), (-A).tobytes()))
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_the_data_of_another_model_is_kept(small_messages, tmp_path):
    (data := tmp_path / "model.onnx.data").write_bytes(b"weights")
    with pytest.raises(InputError, match="needs a second file"):
        formats.write_model(path := tmp_path / "model.onnx", MODEL)
    path.touch()
    with pytest.raises(InputError, match="would overwrite an input"):
        formats.write_model(path, MODEL, [data])
    assert data.read_bytes() == b"weights"


def test_tosa_has_its_large_tensors_last(tmp_path):
    assert samebits.convert(MODEL, path := tmp_path / "model.tosa").verification.passed
    assert path.read_bytes().endswith((B.tobytes(), B.T.tobytes()))
    assert np.array_equal(Session(path, backend="reference").run({"x": X})["y"], Y)


def test_a_runtime_is_given_each_weight_just_before_its_layer():
    nodes = "u = Neg(a) v = Neg(b) w = Abs(b) h = MatMul(x, u) y = MatMul(h, v)"
    early = onnx_model(
        f"(float[2,129] x) => (float[2,133] y, float[131,133] w) {{{nodes}}}", a=A, b=B
    )
    late = onnx.load_from_string(for_onnxruntime.with_late_weights(early))
    assert [node.output[0] for node in late.graph.node] == list("uhvyw")
    y, w = OnnxRuntime(joined([early]), level="ORT_DISABLE_ALL").run({"x": X})
    assert np.array_equal(y, Y) and np.array_equal(w, abs(B))
