"""Real models through export, into Arm's reference model, IREE and Vela."""

import pytest

import samebits
from samebits.formats import parse
from samebits.inputs.files import random_inputs
from tests.formats.tosa.tools import (
    assert_mlir_validates,
    compile_with_vela,
    needs_tosa_tools,
    run_in_iree,
)
from tests.support import corpus
from tests.support.checks import assert_same_bits

pytestmark = [pytest.mark.slow, needs_tosa_tools]

MLPERF_TINY = ["ad_int8", "kws_int8", "resnet8_int8", "vww_int8"]
TFLITE = [
    *MLPERF_TINY,
    "deeplabv3_mnv2_dm05_uint8",
    "ds_cnn_s_int16x8",
    "dtln_lstm_int8",
    "micro_speech_int8",
    "mnist_lstm_int8",
    "mobilenet_v1_025_128_uint8",
    "mobilenet_v2_224_int8",
    "mobilenet_v2_224_torch_int8",
    "person_detect_int8",
    "person_detect_int8_fixed",
    "ssd_mobilenet_v3_int8",
]
ONNX = [
    "micro_kws_qdq_int8",
    "micro_kws_qop_int8",
    "mobilenet_v2_224_qdq_int8",
    "resnet18_224_qdq_int8",
    "shufflenet_v2_qop_int8",
]


def exported(name, path, **options):
    """The report, and what the file needs. `convert` has compared it in Arm's reference model."""
    report = samebits.convert(corpus.model(name), path, **options)
    assert {comparison.runner for comparison in report.verification.comparisons} == {"tosa-ref"}
    needs = parse(path.read_bytes()).requirements
    assert_mlir_validates(path, needs)
    if "PRO-FP" not in needs.profiles:
        assert not any(comparison.error for comparison in report.verification.comparisons)
        assert not report.approximations
    return report, needs


@pytest.mark.parametrize("name", TFLITE)
def test_a_tflite_model_keeps_its_bytes(name, tmp_path):
    report, needs = exported(name, tmp_path / "model.tosa")
    # LiteRT resizes uint8 in floats.
    assert ("PRO-FP" in needs.profiles) == bool(report.float_parts) == name.startswith("deeplabv3")


@pytest.mark.parametrize("numerics", ["onnx", "tosa"])
@pytest.mark.parametrize("name", ONNX)
def test_an_onnx_model_keeps_its_bytes(name, numerics, tmp_path):
    report, needs = exported(name, tmp_path / "model.tosa", numerics=numerics, io_type="int8")
    assert ("PRO-FP" in needs.profiles) == bool(report.float_parts)


@pytest.mark.parametrize("name", ["mnist_dynamic_uint8", "kws_hybrid", "squeezenet_fp16_opset7"])
def test_a_model_with_floats_stays_within_bounds(name, tmp_path):
    _, needs = exported(name, tmp_path / "model.tosa")
    assert "PRO-FP" in needs.profiles


@pytest.mark.parametrize(
    ("name", "numerics"),
    [*((name, "micro") for name in MLPERF_TINY), ("micro_kws_qdq_int8", "tosa")],
)
def test_iree_gives_our_bytes(name, numerics, tmp_path):
    for suffix in ("mlir", "tosa"):
        samebits.convert(
            corpus.model(name), tmp_path / f"model.{suffix}", numerics=numerics, io_type="int8"
        )
    session = samebits.Session(tmp_path / "model.tosa", backend="reference")
    inputs = random_inputs(session.inputs)
    found = run_in_iree(tmp_path / "model.mlir", inputs.values())
    assert_same_bits(found, list(session.run(inputs).values()))


@pytest.mark.parametrize("name", [*MLPERF_TINY, "mobilenet_v2_224_qdq_int8"])
def test_vela_compiles_a_pure_integer_graph(name, tmp_path):
    _, needs = exported(name, tmp_path / "model.tosa", numerics="tosa", io_type="int8")
    assert str(needs) == "PRO-INT; level 8K"
    assert compile_with_vela(tmp_path / "model.tosa")
