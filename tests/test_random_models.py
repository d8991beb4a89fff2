"""Every route from a random ONNX model to a result, checked against the others."""

import pytest

import samebits
from samebits.inputs.files import random_inputs
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.random_onnx import RandomOnnx


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


def outputs(content, backend):
    session = samebits.Session(content, backend=backend)
    inputs = random_inputs(session.inputs)
    return inputs, list(session.run(inputs).values())


@pytest.mark.parametrize("seed", seeds(60, 2000))
def test_floats_agree_with_onnx_runtime(seed):
    content = RandomOnnx(seed).content
    inputs, found = outputs(content, "reference")
    assert_floats_agree(found, OnnxRuntime(content).run(inputs))


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_integers_differ_from_onnx_runtime_by_rounding_at_most(seed, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(RandomOnnx(seed, quantized=True).content)
    report = samebits.diff(path, f"{path}@reference")
    assert report.verdict in ("identical", "rounding"), str(report)


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_cpu_gives_the_bits_of_the_reference(seed):
    content = RandomOnnx(seed, quantized=seed % 2).content
    assert_same_bits(outputs(content, "cpu")[1], outputs(content, "reference")[1])


@pytest.mark.parametrize("suffix", ["tflite", "tosa"])
@pytest.mark.parametrize("seed", seeds(10, 400))
def test_conversions_pass_their_verification(seed, suffix, tmp_path):
    report = samebits.convert(
        RandomOnnx(seed, quantized=seed % 2).content, tmp_path / f"model.{suffix}"
    )
    assert report.verification.comparisons and report.verification.passed
