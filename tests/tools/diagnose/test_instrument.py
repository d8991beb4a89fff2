"""`samebits instrument`, and the rounds that `diff` advises with it."""

import io
import shlex
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

from samebits import InputError, SamebitsWarning, diff, instrument
from samebits.formats.tflite.schema import schema
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.formats.tflite.writer import write_tflite
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.diagnose import networks, rounds

HOSTILE = 'it\'s $(a) `b` "c" -o'


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def deep_model(blocks):
    """Residual blocks of two layers, and a skip connection from the first to the last."""
    rng, lines, weights = np.random.default_rng(0), [], {}
    for n in range(blocks):
        lines.append(
            f"a{n} = Gemm(x{n}, u{n}, zero) r{n} = Relu(a{n}) b{n} = Gemm(r{n}, v{n}, zero) "
            f"x{n + 1} = Add(x{n}, b{n})"
        )
        weights |= {f"{w}{n}": rng.normal(0, 0.15, (8, 8)).astype("f4") for w in "uv"}
    graph = f"(float[4, 8] x0) => (float[4, 8] y) {{ {' '.join(lines)} y = Add(x1, x{blocks}) }}"
    return onnx_model(graph, zero=np.zeros(8, "f4"), **weights)


def as_tflite(model):
    source = Source(model)
    return write_tflite(source.legalized(source.model.read())).content


def renamed(content):
    model = onnx.ModelProto.FromString(content)
    for node in model.graph.node:
        for names in (node.input, node.output):
            prefixes = {"r": HOSTILE, "b": "\x1b"}
            names[:] = [prefixes.get(name[0], "") + name for name in names]
    return model.SerializeToString()


@pytest.mark.parametrize(("format", "layer"), [("onnx", 36), ("tflite", 57)])
def test_the_printed_commands_find_the_layer_in_three_rounds(format, layer):
    (path := Path("my model.onnx")).write_bytes(renamed(deep_model(40)))
    if format == "tflite":
        (path := Path("my model.tflite")).write_bytes(as_tflite("my model.onnx"))
    device, x = rounds.device_for(path), np.random.default_rng(1).normal(size=(4, 8)).astype("f4")
    count, text = rounds.follow(path, device, layer, {"x0": x})
    expected = {name.replace("\x1b", "\\x1b") for name in device.layers[layer]}
    assert count == 3 and set() < rounds.blamed(text) <= expected


def test_the_default_tensors_cut_a_deep_model_evenly():
    added = instrument(deep_model(100), "out.onnx").added
    assert all(name[0] == "x" for name in added)  # never inside a residual block
    assert max(np.diff([0, *(int(name[1:]) for name in added), 100])) <= 10 and len(added) <= 17


def test_a_tflite_file_keeps_its_signature_metadata_and_outputs(saved):
    Path("plain.tflite").write_bytes(as_tflite(networks.as_onnx()))
    model = opened(Path("plain.tflite").read_bytes())
    names = (b"note", b"OfflineMemoryAllocation")
    model.metadata = [schema.MetadataT(name, len(model.buffers)) for name in names]
    model.buffers.append(AlignedBuffer(np.frombuffer(b"kept", np.uint8)))
    with zipfile.ZipFile(content := io.BytesIO(pack(model)), "a") as archive:
        archive.writestr("labels.txt", "cat")
    with pytest.warns(SamebitsWarning, match="memory plan"):
        assert instrument(content.getvalue(), "out.tflite", tensors=["dw", "scores"]).added == [
            "dw"
        ]

    before, after = (
        Interpreter(name).get_signature_runner()(image=networks.IMAGE)
        for name in ("plain.tflite", "out.tflite")
    )
    np.testing.assert_array_equal(after.pop("scores"), before["scores"])
    assert [y.size for y in after.values()] == [128]
    assert zipfile.ZipFile("out.tflite").read("labels.txt") == b"cat"
    written = opened(Path("out.tflite").read_bytes())
    assert bytes(written.buffers[written.metadata[0].buffer].data) == b"kept"
    assert names[1] not in [entry.name for entry in written.metadata]

    np.savez("dump.npz", image=networks.IMAGE, **after, **before)
    for a in ("out.tflite@reference", saved("a.onnx", networks.as_onnx())):
        report = diff(a, "out.tflite@dump:dump.npz")
        assert report.verdict == "rounding" and "goes with" not in str(report)


def test_an_onnx_file_with_external_data_becomes_one_valid_file():
    model = onnx.ModelProto.FromString(networks.as_onnx())
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=64)
    Path("away").mkdir()
    assert samebits("instrument", "m.onnx", "--tensor", "dw", "-o", "away/m.onnx").status == 0
    onnx.checker.check_model("away/m.onnx", full_check=True)
    scores, dw = OnnxRuntime(Path("away/m.onnx")).run({"image": networks.IMAGE})
    assert (scores.shape, dw.shape) == ((1, 5), (1, 8, 4, 4))
    for target in ("m.onnx", "m.data"):
        assert "would overwrite" in samebits("instrument", "m.onnx", "-o", target).stderr


def test_a_tensor_that_onnx_cannot_infer_is_declared_all_the_same():
    graph = "(float[2, 3] x) => (float[2, 3] y) { g = com.microsoft.Gelu(x) y = Neg(g) }"
    instrument(onnx_model(graph), "out.onnx")
    assert onnx.load("out.onnx").graph.output[1] == onnx.helper.make_tensor_value_info(
        "g", 1, [2, 3]
    )


def test_only_the_integers_of_a_qdq_model_are_chosen():
    assert instrument(networks.with_a_wrong_bias_scale(), "out.onnx").added == ["q", "r"]


@pytest.mark.parametrize(
    ("tensor", "output", "message"),
    [
        ("t_stemm", "out.tflite", "Did you mean 't_stem'"),
        ("#1", "out.tflite", "no operator computes"),
        ("t_stem", "out.onnx", r"Name it \*.tflite"),
    ],
)
def test_a_bad_request_writes_nothing(tensor, output, message):
    with pytest.raises(InputError, match=message):
        instrument(networks.as_tflite(), output, tensors=[tensor])
    assert not Path(output).exists()


def test_the_step_for_a_format_without_added_outputs_works():
    Path("plain.onnx").write_bytes(deep_model(1))
    assert samebits("convert", "plain.onnx", "-o", "my model.tosa").status == 0
    refusal = samebits("instrument", "my model.tosa", "-o", "traced.onnx").stderr
    _, *command = shlex.split(" ".join(refusal.split()).split("`")[1])
    assert samebits(*command).status == 0
    assert samebits("instrument", command[-1], "-o", "traced.onnx").status == 0
