"""Outputs that are listed twice, or that are an input or a constant."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from samebits import convert
from samebits.formats.tflite.schema import schema
from samebits.formats.tosa import flatbuffer
from tests.formats.tosa.tools import needs_tosa_tools
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import edited, op, tensor, tflite_model

MODEL = onnx_model(
    "(float[2] x) => (float[2] y, y, x, float[2] w, x, z) { y = Add(x, w) z = Neg(x) }",
    w=np.float32([10, 20]),
)
X = np.float32([1, 2])


def test_each_name_is_one_output_of_the_converted_file(tmp_path):
    report = convert(MODEL, path := tmp_path / "out.tflite")
    assert [y.name for y in report.outputs] == ["y", "x", "w", "z"]
    assert ["more than once" in notice for notice in report.notices] == [True, True]
    found = Interpreter(str(path)).get_signature_runner()(x=X)
    expected = {"y": [11, 22], "x": [1, 2], "w": [10, 20], "z": [-1, -2]}
    assert {name: y.tolist() for name, y in found.items()} == expected


def test_diff_does_not_blame_onnx_runtime(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    outcome = samebits("diff", f"{path}@reference", f"{path}@onnxruntime")
    assert outcome.status == 0 and outcome.stdout.startswith("IDENTICAL")


@needs_tosa_tools
def test_diff_does_not_blame_arms_model(tmp_path):
    convert(MODEL, path := tmp_path / "model.tosa")
    module = flatbuffer.decode(path.read_bytes(), "the file")
    main = replace(module.main, outputs=module.main.outputs[:1] + module.main.outputs)
    path.write_bytes(flatbuffer.encode(replace(module, main=main)))
    assert samebits("diff", f"{path}@reference", f"{path}@tosa-ref").status == 0


@pytest.mark.parametrize("listed", [1, 2])
def test_every_key_of_a_tflite_signature_survives(listed, tmp_path):
    def sign(model):
        (x,), (y,) = model.subgraphs[0].inputs, model.subgraphs[0].outputs
        model.subgraphs[0].outputs = [y] * listed + [x]
        outputs = [schema.TensorMapT(*pair) for pair in (("a", y), ("state", y), ("echo", x))]
        model.signatureDefs = [schema.SignatureDefT([schema.TensorMapT("state", x)], outputs, "go")]

    source = edited(tflite_model(op("NEG", [tensor("float32", [2])], tensor("float32", [2]))), sign)
    convert(source, path := tmp_path / "out.tflite")
    found = Interpreter(str(path)).get_signature_runner("go")(state=X)
    expected = {"a": [-1, -2], "state": [-1, -2], "echo": [1, 2]}
    assert {key: y.tolist() for key, y in found.items()} == expected
