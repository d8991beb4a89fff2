"""`samebits compile`: what it writes, what it prints and what it refuses."""

import json
import re
from urllib.parse import unquote

import numpy as np
import pytest

from samebits.errors import BackendError
from samebits.runners.litert import Micro
from samebits.tools.compile import android, package, sources
from samebits.tools.compile.platforms import PLATFORMS
from tests.support import corpus
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.compile.building import declared_functions, tool
from tests.tools.compile.machines import MACHINES, execute
from tests.tools.compile.test_sources import build_example


def compile_json(*arguments):
    outcome = samebits("compile", *arguments, "--json")
    assert outcome.status == 0, outcome.stderr
    return outcome.json


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_android_library_is_fit_for_a_phone(classifier, tmp_path):
    compile_json(classifier, "--target", "android-arm64", "--isa", "neon", "-o", tmp_path)
    library = tmp_path / "lib/libclassifier.so"
    headers = execute(tool("readelf"), "-W", "-l", "-d", library)
    assert set(re.findall(r"LOAD .* (0x\w+)$", headers, re.MULTILINE)) == {"0x4000"}
    assert {*re.findall(r"NEEDED.*\[lib(\w+)\.so\]", headers)} <= {"c", "m", "dl", "log"}
    assert "TEXTREL" not in headers

    rows = [line.split() for line in execute("readelf", "-W", "--dyn-syms", library).splitlines()]
    symbols = {row[7]: row[6] for row in rows if len(row) == 8 and row[4] in ("GLOBAL", "WEAK")}
    imported = {name for name, section in symbols.items() if section == "UND"}
    assert symbols.keys() - imported == declared_functions(tmp_path)
    assert imported <= set(" ".join(android.IMPORTS.values()).split())


@pytest.mark.parametrize(("name", "flash", "ram"), [("kws_int8", 50, 20), ("vww_int8", 300, 64)])
def test_cortex_m4_firmware_fits_and_runs(name, flash, ram, tmp_path):
    report = compile_json(corpus.model(name), "--target", "cortex-m4", "-o", tmp_path)
    assert report["weights"] < report["flash"] <= flash * 1000
    assert report["models"][0]["arena"] + report["stack"] <= report["ram"] <= ram * 1000
    board = MACHINES["cortex-m4"]
    said = execute(tool(board.command[0]), *board.command[1:], tmp_path / "examples/firmware.elf")
    assert said == f"{name}: same bits\n"


def dumped(model, x, folder):
    compile_json(model, "--target", "c", "--trace", "-o", folder)
    (folder / "x").write_bytes(x.tobytes())
    (folder / "dump").mkdir()
    execute(build_example(folder), "--dump", folder / "dump", folder / "x", folder / "y")
    return {unquote(path.stem): np.load(path) for path in (folder / "dump").iterdir()}


def test_a_trace_has_micros_tensors(classifier, tmp_path):
    pytest.importorskip("tflite_micro")
    image = np.random.default_rng(0).integers(-128, 128, (1, 12, 12, 3), np.int8)
    micro = Micro(classifier.read_bytes(), ["block/edges", "block/spread", "mixed", "scores"])
    micro.run({"image": image})
    found, expected = dumped(classifier, image, tmp_path), micro.watched() | {"image": image}
    np.testing.assert_equal(found, expected)


def test_a_trace_has_the_files_layout(tmp_path):
    weights = np.arange(6, dtype=np.float32).reshape(3, 2, 1, 1)
    text = "(float[1,2,4,5] x) => (float[1,3,2,2] y) { c = Conv(x, w)\n"
    text += "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) }"
    (model := tmp_path / "net.onnx").write_bytes(onnx_model(text, w=weights))
    x = np.arange(40, dtype=np.float32).reshape(1, 2, 4, 5)
    found = dumped(model, x, tmp_path / "library")["c"]
    np.testing.assert_array_equal(found, np.einsum("nchw,oc->nohw", x, weights[..., 0, 0]))


def test_options_reach_the_models_that_have_the_input(classifier, tmp_path):
    text = "(float[n,m] x, float k) => (float[n,m] y) { y = Mul(x, k) }"
    (other := tmp_path / "scale.onnx").write_bytes(onnx_model(text))
    fixed = "--shape", "x=2x3", "--shape", "x=4x1", "--const", "k=2"
    report = compile_json(classifier, other, *fixed, "--target", "c", "-o", tmp_path / "out")
    shapes = {model["name"]: [x["shape"] for x in model["inputs"]] for model in report["models"]}
    assert shapes == {"classifier": [[1, 12, 12, 3]], "scale": [[2, 3]], "scale_2": [[4, 1]]}
    outcome = samebits("compile", other, "-o", tmp_path / "open")
    assert outcome.status == 2 and "--shape" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--target", "z80"], "Use one of host, linux-x86_64"),
        (["--name", "../up"], "letters, digits"),
        (["--name", "m"], "Choose another --name"),
        (["--target", "wasm", "--isa", "avx2"], "Use one of simd128"),
        (["--shape", "picture=1x2"], "names no input"),
        (["--shape", "image"], "Write it as"),
        (["--shape", "image=1x2"], "was given the shape"),
    ],
)
def test_bad_options(arguments, advice, classifier, tmp_path):
    outcome = samebits("compile", classifier, *arguments, "-o", tmp_path / "out")
    assert outcome.status == 2 and advice in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_too_many_weights_are_refused_before_linking(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_WEIGHTS", 1000)
    outcome = samebits("compile", classifier, "--target", "c", "-o", tmp_path / "out")
    assert outcome.status == 2 and "Compile fewer models" in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_the_help_names_every_target():
    assert set(PLATFORMS) <= set(re.findall(r"[\w-]+", samebits("compile", "--help").stdout))


def test_a_second_build_replaces_only_its_own_files(classifier, tmp_path):
    folder, outside = tmp_path / "out", tmp_path / "outside"
    compile_json(classifier, "--target", "c", "--name", "old", "-o", folder)
    for path in (outside, folder / "src/notes.txt"):
        path.write_text("mine")
    (manifest := json.loads((folder / "samebits.json").read_text()))["files"]["../outside"] = 4
    (folder / "samebits.json").write_text(json.dumps(manifest))
    compile_json(classifier, "--target", "c", "--name", "new", "-o", folder)
    assert [path.name for path in (folder / "lib/cmake").iterdir()] == ["new"]
    assert outside.read_text() == (folder / "src/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("path", ["CMakeLists.txt", "src", "."])
def test_other_peoples_files_are_left_alone(path, classifier, tmp_path):
    folder = tmp_path / "out"
    (folder / path).parent.mkdir(exist_ok=True)
    (folder / path).write_text("mine")
    outcome = samebits("compile", classifier, "--target", "c", "-o", folder)
    assert outcome.status == 2 and "did not write it" in outcome.stderr
    assert contents(tmp_path) == {folder / path: b"mine"}


def test_a_failed_build_changes_nothing(classifier, tmp_path, monkeypatch):
    compile_json(classifier, "--target", "c", "-o", tmp_path)
    before = contents(tmp_path)

    def fail(*_):
        raise BackendError("the C compiler failed")

    monkeypatch.setattr(package, "build_binaries", fail)
    assert samebits("compile", classifier, "--target", "wasm", "-o", tmp_path).status == 2
    assert contents(tmp_path) == before
