"""`samebits diff` as a user meets it."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from samebits import convert, diff
from samebits.runners.litert import LiteRt
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import edited, op, tensor, tflite_model
from tests.tools.diagnose import networks

MARKUP = '<img src=x onerror="document.title=1"><script>alert(1)</script>[red]{{7*7}}\x1b[2J'


def without_bias(content):
    def spoil(model):
        graph = model.subgraphs[0]
        model.buffers[graph.tensors[graph.operators[2].inputs[2]].buffer].data = np.zeros(32, "u1")

    return edited(content, spoil)


@pytest.fixture
def faulty(saved):
    return saved("a.onnx", networks.as_onnx()), saved("b.tflite", without_bias(networks.as_int8()))


def test_exit_status_follows_the_verdict(faulty, saved):
    sound = saved("sound.tflite", networks.as_int8())
    assert samebits("diff", *faulty).status == 1
    assert samebits("diff", faulty[0], sound).status == 0
    assert samebits("diff", faulty[0], sound, "--exact").status == 1
    same = samebits("diff", f"{sound}@litert-ref", "@litert-ref", "--exact")
    assert (same.status, same.stdout.split()[0]) == (0, "IDENTICAL")


def test_json_has_faults_first(faulty):
    document = samebits("diff", *faulty, "--json").json
    first, *others = document["findings"]
    assert document["verdict"] == "diverged"
    assert {"a_tensor": "dw", "b_tensor": "t_dw", "cause": "bias-missing"}.items() <= first.items()
    assert first["proved"] and {finding["cause"] for finding in others} == {"rounding"}


def test_the_repro_is_one_layer_with_the_same_fault(faulty, tmp_path):
    samebits("diff", *faulty, "--repro", folder := tmp_path / "new" / "repro")
    files = folder / "a.onnx", folder / "b.tflite"
    document = samebits("diff", *files, "--input", folder / "input.npz", "--json").json
    assert [x["cause"] for x in document["findings"]] == ["bias-missing"]
    assert [x["operator"] for x in document["layers"]] == ["Convolution", "TRANSPOSE"]


def test_the_repro_of_a_format_that_cannot_be_cut_is_onnx(saved, tmp_path):
    convert(networks.as_onnx(), tmp_path / "a.tosa")
    spoiled = networks.as_onnx().replace(networks.BIASES["mix"].tobytes(), bytes(32))
    report = diff(tmp_path / "a.tosa", saved("b.onnx", spoiled))
    a, b, inputs = report.write_repro(tmp_path / "repro")
    alone = diff(a, b, inputs=dict(np.load(inputs)))
    assert a.name == "a.onnx" and alone.layers[0].b_tensor == "mix"
    assert [x.cause for x in alone.faults] == ["bias-missing"]


def test_outputs_never_replace_inputs(faulty, tmp_path):
    before = [path.read_bytes() for path in faulty]
    for option, target in (("--html", faulty[1]), ("--repro", tmp_path)):
        outcome = samebits("diff", *faulty, option, target)
        assert outcome.status == 2 and "would overwrite an input" in outcome.stderr
    assert [path.read_bytes() for path in faulty] == before


@pytest.mark.parametrize(
    ("runner", "message"),
    [("nope", "there is no runner"), ("micro", "does not run onnx"), ("dump:none", "not a folder")],
)
def test_a_bad_runner(faulty, runner, message):
    outcome = samebits("diff", f"{faulty[0]}@{runner}", faulty[1])
    assert outcome.status == 2 and message in outcome.stderr


def test_one_model_shows_who_agrees_and_who_refuses(saved):
    x, y = tensor("float32", [1, 64]), tensor("float32", [1, 64])
    outcome = samebits("diff", saved("m@1.tflite", tflite_model(op("RELU_N1_TO_1", [x], y))))
    assert outcome.status == 0
    assert "reference = litert = litert-opt = litert-ref" in outcome.stdout
    assert re.search(r"micro: (refused|missing)", outcome.stdout)


def test_a_model_that_samebits_cannot_read_is_compared_by_its_outputs(saved):
    path = saved("m.onnx", onnx_model("(float[3, 3] x) => (float y) { y = Inverse_(x) }"))
    assert samebits("diff", path).status == 2
    graph = "(float[3, 3] x) => (float[3, 3] y) { y = com.microsoft.Inverse(x) }"
    path = saved("m.onnx", onnx_model(graph))
    document = samebits("diff", path, f"{path}@onnxruntime-plain", "--json").json
    assert document["verdict"] == "identical" and "cannot read" in document["unaligned"][0]


class TestDump:
    @pytest.fixture
    def captured(self, saved, tmp_path):
        """The path of a sound model, and what a device that loses one bias makes of it."""
        sound = networks.as_int8()
        names = [f"t_{name}" for name in ("image", "stem", "dw", "mix", "joined", "head")]
        runtime = LiteRt(without_bias(sound), kernels="reference", watch=names)
        runtime.run({"x": networks.PIXELS})
        (tmp_path / "dump").mkdir()
        tensors = runtime.watched() | {"t_pixels": networks.PIXELS}
        return f"{saved('m.tflite', sound)}@dump:{tmp_path}/dump", tensors

    def test_raw_files_by_name(self, captured, tmp_path):
        for name, x in captured[1].items():
            x.tofile(tmp_path / "dump" / f"{name}.bin")
        document = samebits("diff", captured[0], "--json").json
        assert [(x["cause"], x["b_tensor"]) for x in document["findings"] if x["fault"]] == [
            ("bias-missing", "t_dw")
        ]
        assert "t_scores" in document["unaligned"][0]

    def test_a_partial_dump_still_finds_the_layer(self, captured, tmp_path):
        for name in ("t_pixels", "t_stem", "t_joined"):
            np.save(tmp_path / "dump" / f"{name}.npy", captured[1][name])
        first = samebits("diff", captured[0], "--json").json["findings"][0]
        assert (first["cause"], first["b_tensor"]) == ("bias-missing", "t_dw")

    def test_an_unexplained_stretch_says_what_to_capture(self, captured, tmp_path):
        for name in ("t_pixels", "t_stem"):
            np.save(tmp_path / "dump" / f"{name}.npy", captured[1][name])
        np.save(tmp_path / "dump" / "t_joined.npy", captured[1]["t_joined"][:, ::-1])
        first = samebits("diff", captured[0], "--json").json["findings"][0]
        assert not first["proved"] and "3 layers after t_stem" in first["explanation"]
        assert "samebits instrument" in first["fix"]

    @pytest.mark.parametrize(
        ("files", "message"),
        [
            ({"other.bin": 4}, "no file in"),
            ({"t_dw.bin": 128}, "pass it with --input"),
            ({"t_pixels.bin": 768, "t_dw.bin": 5}, "has 5 bytes"),
        ],
    )
    def test_a_bad_dump(self, captured, tmp_path, files, message):
        for name, size in files.items():
            (tmp_path / "dump" / name).write_bytes(bytes(size))
        outcome = samebits("diff", captured[0])
        assert outcome.status == 2 and message in outcome.stderr


class TestNamesStayText:
    @pytest.fixture
    def outcome(self, faulty, saved, tmp_path):
        b = saved("markup.tflite", without_bias(networks.as_int8(prefix=MARKUP)))
        return samebits("diff", faulty[0], b, "--html", tmp_path / "page.html")

    def test_in_the_terminal(self, outcome):
        assert MARKUP.replace("\x1b", "\\x1b") + "dw" in outcome.stdout
        assert "\x1b" not in outcome.stdout

    @pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
    def test_in_a_browser(self, outcome, tmp_path):
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
        flags += " disable-component-update disable-sync dump-dom"
        flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = ["chromium", *(f"--{flag}" for flag in flags.split())]
        command += [f"--user-data-dir={tmp_path}/profile", (tmp_path / "page.html").as_uri()]
        page = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
        assert "<title>samebits diff: diverged</title>" in page
        assert "&lt;script&gt;alert(1)&lt;/script&gt;[red]{{7*7}}" in page
        assert "<script" not in page and "<img" not in page
        assert page.count('<rect class="faulty"') == 1
        assert page.count("<title>channel ") == 8
        assert re.search(r'class="differs"><th>bias: values</th>', page)
