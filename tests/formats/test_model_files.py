"""Model files as people have them, and the files that samebits writes."""

import os
import stat

import numpy as np
import onnx
import pytest

from samebits import InputError, InvalidModelError, Session
from samebits.files import write_file
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model

MODELS = {
    "onnx": onnx_model("(float[2] x) => (float[2] y) {y = Neg(x)}"),
    "tflite": tflite_model(op("NEG", [tensor("float32", [2], name="x")], tensor("float32", [2]))),
}


@pytest.mark.parametrize("name", ["MODEL.ONNX", "Model.TFLite", "model", "мой 模型 (1).bin"])
@pytest.mark.parametrize("format", MODELS)
def test_a_file_may_have_any_name(format, name, tmp_path):
    (path := tmp_path / name).write_bytes(MODELS[format])
    (y,) = Session(str(path)).run({"x": [1.0, -2.0]}).values()
    assert y.tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n" * 300 + b"<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"\xef\xbb\xbf<!-- a comment --><html>", "an HTML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "error page"),
        (b'{"error": "Repository not found"}', "JSON"),
        (b'\x20\x01\0\0\0\0\0\0{"__metadata__"', "safetensors"),
        (b"PK\x03\x04", "zip archive"),
        (b"Entry not found", "not a model"),
        (b"", "is empty"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_a_model_is_called_what_it_is(content, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=message):
        Session(path)


@pytest.mark.parametrize("name", ["missing.onnx", "."])
def test_so_is_a_path_that_cannot_be_read(name, tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        Session(tmp_path / name)


def test_external_data_is_found_after_a_change_of_folder(tmp_path, monkeypatch):
    model = onnx_model("(float[n] x) => (float[n] y) {y = Add(x, w)}", w=np.float32(2))
    monkeypatch.chdir(tmp_path)
    options = {"save_as_external_data": True, "location": "веса 1", "size_threshold": 0}
    onnx.save(onnx.load_from_string(model), "model.onnx", **options)
    session = Session("model.onnx", backend="reference")
    monkeypatch.chdir(tmp_path.parent)
    assert session.run({"x": [1.0]})["y"] == 3


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_an_output_is_written_through_a_link_or_a_pipe(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    write_file(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"new")
        assert stat.S_ISFIFO(pipe.stat().st_mode) and reader.read() == b"new"
