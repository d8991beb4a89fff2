import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

from samebits.cli.demo.model import keyword_model
from samebits.formats.model import SignatureKeys
from samebits.formats.tflite.writer import write_tflite
from samebits.inputs.datasets import open_data
from samebits.loader import Source
from samebits.tools.bench import driver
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


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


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
        ({"x": X.transpose(0, 2, 3, 1)}, "The array is NHWC, but the model wants NCHW"),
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
        ("float64.npy", lambda path: np.save(path, X.astype("f8"))),
        ("big-endian.npz", lambda path: np.savez_compressed(path, x=X.astype(">f4"))),
        ("fortran.npy", lambda path: np.save(path, np.asfortranarray(X, ">f8"))),
        ("入力 1.NPY", lambda path: path.write_bytes(npy_bytes(X))),
        ("no suffix", lambda path: path.write_bytes(npy_bytes(X))),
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


@pytest.mark.parametrize("name", ["y.npy", "y.pb", "Y.BIN"])
def test_the_archive_of_outputs_is_not_named_as_another_format(folder, name):
    done = samebits("run", "relu.onnx", "-o", name, *REFERENCE)
    assert done.status == 2 and "End its name with .npz" in done.stderr
    assert not (folder / name).exists()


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
    np.testing.assert_allclose(np.load("out.npz")["y"][0, :, 1, 1], [2, 1, 0], atol=1e-6)  # float32


def test_raw_bytes_may_start_like_an_archive(folder):
    (folder / "in.bin").write_bytes(b"PK" + X.tobytes()[2:])
    assert samebits("run", "relu.onnx", "--input", "in.bin", *REFERENCE).status == 0


def test_an_archive_of_other_files():
    with zipfile.ZipFile("in.pt", "w") as archive:
        archive.writestr("x", "no array")
    assert_refused(samebits("run", "relu.onnx", "--input", "in.pt"), "no NumPy array")


def test_an_array_with_a_damaged_header(folder):
    (folder / "in.npy").write_bytes(npy_bytes(X).replace(b"}", b" "))
    assert_refused(samebits("run", "relu.onnx", "--input", "in.npy"), "cannot read the arrays")


def test_an_archive_may_use_the_signature_key(folder):
    graph = Source(RELU).model.read()
    keys = SignatureKeys(
        "serving_default", {"picture": "x"}, {name: name for name in graph.outputs}
    )
    (folder / "relu.tflite").write_bytes(write_tflite(graph, signatures=[keys]).content)
    np.savez("in.npz", picture=X)
    assert samebits("run", "relu.tflite", "--input", "in.npz", *REFERENCE).status == 0


@pytest.mark.parametrize("name", ["in.PNG", "in.pgm", "in.tif"])
def test_a_16_bit_image_is_scaled_and_not_clipped(name):
    Image.fromarray(np.full((2, 4), 51 << 8, "u2")).save(name)
    samebits("run", "relu.onnx", "--input", name, "--layout", "nchw", "-o", "out.npz", *REFERENCE)
    np.testing.assert_allclose(np.load("out.npz")["y"], 0.2, rtol=1e-6)  # float32 rounds it


def test_an_image_of_floats_is_not_taken_for_bytes():
    Image.fromarray(np.full((2, 4), 0.5, "f4")).save("in.tif")
    assert_refused(samebits("run", "relu.onnx", "--input", "in.tif", "--layout", "nchw"), ".npy")


def test_a_folder_named_by_macos_finds_its_label(folder):
    (cafe := folder / "data" / "cafe\u0301").mkdir(parents=True)
    np.save(cafe / "1.npy", X)
    (sample,) = open_data("data", ["x"], ["tea", "caf\xe9"]).samples()
    assert sample.label == 1


def test_an_unclear_layout_is_not_guessed():
    Image.new("RGB", (4, 4)).save("in.png")
    assert_refused(samebits("run", "relu.onnx", "--input", "in.png"), "--layout")


@pytest.mark.parametrize(
    ("start", "newline"),
    [("", "\n"), ("\ufeff", "\r\n"), ("background\n", "\n"), ("\n", "\r\r\n"), ("", " \r")],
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_labels_in_utf_16_are_not_misread(folder, encoding):
    (folder / "labels.txt").write_bytes("\n".join("a" * X.size).encode(encoding))
    assert_refused(samebits("run", "relu.onnx", "--labels", "labels.txt", *REFERENCE), "not UTF-8")


def test_scores_with_nan_are_not_ranked(folder):
    np.save("in.npy", X * np.nan)
    (folder / "labels.txt").write_text("label\n" * X.size)
    done = samebits(
        "run", "relu.onnx", "--input", "in.npy", "--labels", "labels.txt", "--json", *REFERENCE
    )
    assert "top" not in done.json["outputs"][0] and "holds NaN" in done.stderr


@pytest.mark.parametrize("name", ["relu.onnx", "a=b.npz", "labels.txt"])
def test_an_input_is_never_overwritten(folder, name):
    np.savez("a=b.npz", x=X)
    (folder / "labels.txt").write_text("label\n" * X.size)
    before = (folder / name).read_bytes()
    done = samebits(
        "run", "relu.onnx", "--input", "x=a=b.npz", "--labels", "labels.txt", "-o", name
    )
    assert_refused(done, "would overwrite an input")
    assert (folder / name).read_bytes() == before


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


def test_inspect_lists_the_operators_without_shapes(folder):
    graph = "(float[N,T] x) => (float[N,T] y) {a = Relu(x)  b = Exp(a)  y = Relu(b)}"
    (folder / "open.onnx").write_bytes(onnx_model(graph))
    done = samebits("inspect", "open.onnx")
    assert done.status == 0 and "operators: Relu 2, Exp 1" in done.stdout
    assert "--shape" in done.stderr and "--input" not in done.stderr
    assert samebits("inspect", "open.onnx", "--json").json["source_operators"]["Relu"] == 2


def test_bench_checks_each_peer_and_accounts_for_all_the_time(folder):
    (folder / "model.onnx").write_bytes(keyword_model())
    report = samebits("bench", "model.onnx", "--vs", "--seconds", "0", "--json").json
    peers = {peer["name"]: peer for peer in report["peers"]}
    for peer in (peers["ONNX Runtime"], peers["XNNPACK, on our conversion"]):
        assert peer["failure"] is None and peer["ratio"] == peer["seconds"] / report["seconds"]
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)


def test_bench_outlives_a_peer_that_crashes(monkeypatch):
    monkeypatch.setattr(driver, "peers", lambda *_: [("Fragile", os.abort)])
    (peer,) = samebits("bench", "relu.onnx", "--vs", "--seconds", "0", "--json").json["peers"]
    assert "it died" in peer["failure"] and peer["ratio"] is None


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
