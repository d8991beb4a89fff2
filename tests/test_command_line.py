import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from samebits.demo.model import keyword_model
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model

RELU = onnx_model("(float[1,3,2,4] x) => (float[1,3,2,4] y) {y = Relu(x)}")
X = np.linspace(-1, 1, 24, dtype="f4").reshape(1, 3, 2, 4)
REFERENCE = "--backend", "reference"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "relu.onnx").write_bytes(RELU)
    return tmp_path


def assert_refused(done, message):
    assert done.status == 2
    assert message in done.stderr
    assert done.stderr.count("error: ") == 1 and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["run", "inspect", "bench"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (RELU[:-20], "truncated"),
        (b"Some notes.\n" * 9, "not a model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"\x1c\0\0\0TFL3\x14\0 \0", "truncated or damaged TFLite"),
    ],
    ids=["empty", "truncated", "text", "lfs", "html", "tflite"],
)
def test_a_file_that_is_no_model(folder, command, content, message):
    (folder / "model.onnx").write_bytes(content)
    assert_refused(samebits(command, "model.onnx"), message)


def test_a_missing_file():
    assert_refused(samebits("run", "absent.onnx"), "cannot read absent.onnx")


def test_everything_unsupported_is_named_at_once(folder):
    graph = """(float[2] x) => (float[2] y, float[2] z) {
        a = com.microsoft.Bend(x)  y = com.microsoft.Fold(a)  z = Relu<colour = 3>(x) }"""
    (folder / "odd.onnx").write_bytes(onnx_model(graph))
    done = samebits("run", "odd.onnx", "--json")
    for part in ("com.microsoft.Bend", "com.microsoft.Fold", "Relu with the attribute colour"):
        assert_refused(done, part)
        assert part in done.json["error"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": X}, "holds 'z', but the input is called 'x'"),
        ({"x": X[..., :3]}, "given the shape [1, 3, 2, 3]"),
        ({"x": X.astype("i4")}, "given int32 values"),
    ],
)
def test_a_wrong_input(arrays, message):
    np.savez("in.npz", **arrays)
    assert_refused(samebits("run", "relu.onnx", "--input", "in.npz"), message)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.npy", lambda path: np.save(path, X)),
        ("in.npz", lambda path: np.savez(path, x=X)),
        ("unnamed.npz", lambda path: np.savez(path, X)),
        ("IN.BIN", X.tofile),
        (
            "a=b é.pb",
            lambda path: path.write_bytes(onnx.numpy_helper.from_array(X).SerializeToString()),
        ),
    ],
)
@pytest.mark.parametrize("prefix", ["", "x="])
def test_each_kind_of_input_file(folder, name, save, prefix):
    save(folder / name)
    assert (
        samebits("run", "relu.onnx", "--input", prefix + name, "-o", "out.npz", *REFERENCE).status
        == 0
    )
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.maximum(X, 0))


@pytest.mark.parametrize(
    "options", [["--mean", "0.2", "--std", "0.4,0.2,0.1"], ["--mean", "51", "--std", "102,51,25.5"]]
)
def test_an_image_is_resized_and_normalised(options):
    Image.new("RGBA", (9, 7), (255, 102, 51, 255)).save("in.png")
    samebits(
        "run",
        "relu.onnx",
        "--input",
        "in.png",
        "--layout",
        "nchw",
        *options,
        "-o",
        "out.npz",
        *REFERENCE,
    )
    np.testing.assert_allclose(np.load("out.npz")["y"][0, :, 1, 1], [2, 1, 0], atol=1e-6)


def test_an_unclear_layout_is_not_guessed():
    Image.new("RGB", (4, 4)).save("in.png")
    assert_refused(samebits("run", "relu.onnx", "--input", "in.png"), "--layout")


@pytest.mark.parametrize(
    ("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("background\n", "\n")]
)
def test_labels(folder, start, newline):
    np.save("in.npy", X[::-1, ::-1, ::-1, ::-1])
    (folder / "labels.txt").write_bytes(
        (start + "".join(f"é{n}{newline}" for n in range(24))).encode()
    )
    done = samebits(
        "run", "relu.onnx", "--input", "in.npy", "--labels", "labels.txt", "--json", *REFERENCE
    )
    assert [entry["label"] for entry in done.json["outputs"][0]["top"]] == [
        f"é{n}" for n in range(5)
    ]


def test_an_input_is_never_overwritten(folder):
    assert_refused(samebits("run", "relu.onnx", "-o", "relu.onnx"), "would overwrite an input")
    assert (folder / "relu.onnx").read_bytes() == RELU


def test_names_stay_text_in_c_and_in_the_terminal(folder):
    name = '*/ [bold]"\\\x1b[2J??/\n#error'
    model = onnx.ModelProto.FromString(RELU)
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, folder / "named.onnx")
    done = samebits("run", "named.onnx")
    assert done.status == 0 and "[bold]" in done.stdout and "\x1b" not in done.stdout
    assert samebits("run", "named.onnx", "--json").json["outputs"][0]["name"] == name


def test_inspect_counts_the_work(folder):
    graph = "(float[1,4,5,5] x) => (float[1,2,3,3] y) {y = Conv(x, w)}"
    (folder / "conv.onnx").write_bytes(onnx_model(graph, w=np.ones((2, 4, 3, 3), "f4")))
    assert samebits("inspect", "conv.onnx", "--json").json["macs"] == 18 * 36
    assert "CONV2D(" in samebits("inspect", "conv.onnx", "--ir").stdout


def test_bench_checks_each_peer_and_accounts_for_all_the_time(folder):
    (folder / "model.onnx").write_bytes(keyword_model())
    report = samebits("bench", "model.onnx", "--vs", "--seconds", "0", "--json").json
    peers = {peer["name"]: peer for peer in report["peers"]}
    for peer in (peers["ONNX Runtime"], peers["XNNPACK, on our conversion"]):
        assert peer["failure"] is None and peer["ratio"] == peer["seconds"] / report["seconds"]
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)


def test_as_a_process_json_is_alone_on_standard_output():
    command = [sys.executable, "-m", "samebits", "run", "relu.onnx", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["outputs"][0]["shape"] == [1, 3, 2, 4]
    assert "seeded random data" in done.stderr


def test_an_ascii_terminal_gets_escapes(folder):
    (folder / "é.onnx").write_bytes(RELU)
    command = [sys.executable, "-m", "samebits", "inspect", "é.onnx"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output.startswith(rb"\xe9.onnx")
