"""Real models: they convert and verify, and the quantised ones suit microcontrollers and NPUs."""

import re
import subprocess
import sys

import numpy as np
import pytest

from samebits import Session, convert
from samebits.formats.tflite.schema import operator_name, schema, unpack
from samebits.inputs.files import random_inputs
from samebits.runners import RUNNERS, Job, execute
from tests.support import corpus
from tests.support.checks import assert_outputs_agree, assert_same_bits

SMALL = ["micro_kws_qdq_int8", "micro_kws_qop_int8"]
IMAGENET = ["mobilenet_v2_224_qdq_int8", "resnet18_224_qdq_int8"]
QUANTISED = SMALL + [
    pytest.param(name, marks=pytest.mark.slow) for name in (*IMAGENET, "shufflenet_v2_qop_int8")
]


# Shapes that depend on values cannot be converted.
NOT_VERIFIABLE = {"gqa-shared-cache", "masked-assignment"}


@pytest.mark.parametrize("name", corpus.onnx_cases(but=NOT_VERIFIABLE))
def test_every_case_converts_and_gives_the_expected_outputs(name, tmp_path):
    folder = corpus.shared("cases") / name
    inputs, expected = (dict(np.load(folder / f"{x}.npz")) for x in ("input", "expected"))
    report = convert(folder / "model.onnx", path := tmp_path / "out.tflite", inputs=inputs)
    ordered = {info.name: inputs[info.name] for info in report.inputs}
    (result,) = execute(RUNNERS["litert"], Job(path.read_bytes()), [ordered])
    assert_outputs_agree(result.outputs, [expected[info.name] for info in report.outputs])


@pytest.mark.parametrize("name", ["mnist_lstm_int8", "mnist_lstm_float"])
def test_a_fused_lstm_stays_fused(name, tmp_path):
    report = convert(corpus.model(name), tmp_path / "out.tflite", target="micro")
    assert report.operators["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


@pytest.mark.parametrize("name", QUANTISED)
def test_the_profiles_predict_the_converted_files_bytes(name, tmp_path):
    pytest.importorskip("tflite_micro")
    report = convert(corpus.model(name), path := tmp_path / "out.tflite", target="micro")
    assert not report.float_parts
    runs = [random_inputs(report.inputs, seed) for seed in range(3)]
    for runner in (RUNNERS[each] for each in ("micro", "litert-ref", "litert")):
        session = Session(corpus.model(name), backend="reference", numerics=runner.numerics)
        for inputs, result in zip(runs, execute(runner, Job(path.read_bytes()), runs)):
            assert_same_bits(list(session.run(inputs).values()), result.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGENET)
@pytest.mark.parametrize(("layout", "transposes"), [(None, 1), ("nhwc", 0)])
def test_convolutions_are_int8_with_no_transposes_between(name, layout, transposes, tmp_path):
    convert(corpus.model(name), path := tmp_path / "out.tflite", io_layout=layout)
    file = unpack(path.read_bytes(), name)
    (graph,) = file.subgraphs
    names = [operator_name(file.operatorCodes[op.opcodeIndex]) for op in graph.operators]
    assert names.count("TRANSPOSE") == transposes
    convolutions = [op for op, kind in zip(graph.operators, names) if "CONV" in kind]
    types = {graph.tensors[at].type for op in convolutions for at in (*op.inputs[:2], *op.outputs)}
    assert types == {schema.TensorType.INT8}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_vela_leaves_only_the_float_edges_on_the_cpu(name, tmp_path):
    pytest.importorskip("ethosu.vela")
    convert(corpus.model(name), path := tmp_path / "out.tflite")
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", tmp_path / "vela"]
    command = [sys.executable, "-m", "ethosu.vela", path, *options]
    summary = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"CPU operators = (\d+)", summary)[1] == "2"  # QUANTIZE and DEQUANTIZE
