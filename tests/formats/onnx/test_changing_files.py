"""Whatever happens to a model's files or buffers once it is open, no answer changes."""

import hashlib
import os
import tempfile
import time

import numpy as np
import onnx
import pytest

from samebits import BackendError, InputError, Session, content, files, formats, snapshot
from samebits.backends.toolchain import digests
from samebits.loader import Source
from samebits.runners.runtime import Job
from tests.support.onnx_models import onnx_model

TABLE = np.arange(1 << 19, dtype="f4")  # large enough to be mapped
LAST = {"i": [TABLE.size - 1]}


def saved(folder, length=1, nodes="y = Gather(w, i)"):
    model = onnx.load_from_string(onnx_model(f"(int64[{length}] i) => (y) {{{nodes}}}", w=TABLE))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data")
    return folder / "model.onnx", folder / "data"


def rewrite(path):
    """In place, and leaving the size and time as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def has_stamp(path):
    with path.open("rb") as file:
        return files.stamp_of(file) is not None


def truncate(path):
    os.truncate(path, 0)


changes = pytest.mark.parametrize("change", [rewrite, truncate, os.unlink])


@changes
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_open_session_keeps_its_weights(backend, change, tmp_path):
    session = Session(saved(tmp_path)[0], backend=backend)
    for path in tmp_path.iterdir():
        change(path)
    assert session.run(LAST)["y"] == TABLE[-1]


@changes
def test_a_first_compilation_does_not_take_other_weights(change, tmp_path):
    model, data = saved(tmp_path, "n")
    session = Session(model, backend="reference")
    change(data)
    with pytest.raises(InputError, match=r"data has changed|cannot read .*data"):
        session.run(LAST)


@changes
def test_a_change_during_compilation(change, tmp_path, monkeypatch):
    (model, data), to_tosa = saved(tmp_path), Source.to_tosa
    monkeypatch.setattr(Source, "to_tosa", lambda *given: change(data) or to_tosa(*given))
    assert Session(model, backend="reference").run(LAST)["y"] == TABLE[-1]


@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
@pytest.mark.parametrize("nodes", ["j = Unique(i)", "text = Cast<to=8>(i) j = Cast<to=7>(text)"])
def test_a_split_model_keeps_its_weights(tmp_path, nodes):
    model, data = saved(tmp_path, nodes=f"{nodes} a = Gather(w, j) y = Neg(a)")
    session = Session(model, backend="reference", fallback=True)
    assert session.run(LAST)["y"] == -TABLE[-1]
    truncate(data)
    session.reset()
    assert session.run(LAST)["y"] == -TABLE[-1]


def test_a_worker_does_not_open_another_model(tmp_path):
    model, data = saved(tmp_path)
    job = Job.of(Source(model))
    assert job.open().files == (model, data)
    rewrite(data)
    with pytest.raises(InputError, match="has changed"):
        job.open()


def test_a_start_from_the_cache_needs_no_room_for_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "HELD_BYTES", 1 << 20)
    model, _ = saved(tmp_path)
    Session(model)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert Session(model).run(LAST)["y"] == TABLE[-1]
    with pytest.raises(BackendError, match="TMPDIR"):
        Session(model, backend="reference")


def test_the_callers_buffers_and_the_outputs_are_not_shared():
    graph = "(float[n] x, float[1] k) => (y, w, k, x) {y = Add(x, k)}"
    given, k, x = bytearray(onnx_model(graph, w=TABLE[:2])), np.ones(1, "f4"), np.ones(1, "f4")
    session = Session(given, backend="reference", constants={"k": k})
    given[:], k[:] = bytes(len(given)), 9
    for _ in range(2):
        outputs = session.run({"x": x}).values()
        assert [y.tolist() for y in outputs] == [[2], [0, 1], [1], [1]]
        for y in outputs:
            y[:] = 7


def test_a_start_from_the_cache_parses_nothing_and_notices_other_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "HELD_BYTES", 0)
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    model, data = saved(tmp_path)
    weights = np.memmap(data, "f4", "r+")
    for value in (1, 2):  # the second write finds its page mapped already
        weights[-1] = value
        assert Session(model).run(LAST)["y"] == value
    with monkeypatch.context() as patches:
        patches.delattr(formats, "parse")
        if has_stamp(data):
            patches.delattr(hashlib, "file_digest")
            patches.delattr(snapshot, "_copy")
        assert Session(model).run(LAST)["y"] == 2
    rewrite(data)
    assert Session(model).run(LAST)["y"] == 0


def test_a_relative_path_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    saved(tmp_path, "n")
    monkeypatch.chdir(tmp_path)
    sessions = [Session("model.onnx", backend="reference") for _ in range(2)]
    monkeypatch.chdir(tmp_path.parent)
    assert [session.run(LAST)["y"] for session in sessions] == [TABLE[-1]] * 2


def test_the_hash_of_a_file_that_was_just_written_is_not_kept(tmp_path, monkeypatch):
    """Another write in the same tick of the clock would leave all its times as they are."""
    monkeypatch.setattr(content, "HELD_BYTES", 0)
    (path := tmp_path / "weights").write_bytes(b"0")
    monkeypatch.setattr(files.time, "time_ns", lambda: path.stat().st_ctime_ns + 4_000_000)
    with path.open("rb") as file:
        assert [digests.recalled_digest(file, x.encode)[0] for x in "ab"] == [b"a", b"b"]


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    """A model in one file, whose hash has been kept."""
    monkeypatch.setattr(content, "HELD_BYTES", 1000)
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    (path := tmp_path / "model.onnx").write_bytes(
        onnx_model("(int64[n] i) => (y) {y = Gather(w, i)}", w=TABLE)
    )
    if not has_stamp(path):
        pytest.skip("this file system's times do not show every write")
    Source(path)
    time.sleep(0.02)  # the next write gets another time
    return path


@changes
def test_a_large_file_is_not_read_until_it_is_needed(large_file, change):
    early, late = (Session(large_file, backend="reference") for _ in range(2))
    assert early.run(LAST)["y"] == TABLE[-1]
    change(large_file)
    assert early.run({"i": [1, 2]})["y"].tolist() == [1, 2]
    if change is os.unlink:
        assert late.run(LAST)["y"] == TABLE[-1]
    else:
        with pytest.raises(InputError, match=r"model\.onnx has changed"):
            late.run(LAST)


def test_nor_is_a_write_missed_while_it_is_copied(large_file, monkeypatch):
    session, copy = Session(large_file, backend="reference"), snapshot._copy
    monkeypatch.setattr(snapshot, "_copy", lambda *given: rewrite(large_file) or copy(*given))
    with pytest.raises(InputError, match="has changed"):
        session.run(LAST)


def test_its_hash_is_not_recalled_for_other_contents(large_file):
    before = large_file.stat()
    with large_file.open("r+b") as file:
        file.seek(file.read().index(TABLE[-2:].tobytes()) + 4)
        file.write(np.float32(7).tobytes())
    os.utime(large_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Source(large_file).file_digest == hashlib.sha256(large_file.read_bytes()).digest()
    assert Session(large_file, backend="reference").run(LAST)["y"] == 7
