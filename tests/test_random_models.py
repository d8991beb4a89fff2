"""Every route from a random ONNX model to a result, checked against the others.

`make random-models` runs the long form. Odd seeds give quantised models.
"""

import functools

import numpy as np
import pytest

import samebits
from samebits.inputs.files import random_inputs
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.marks import slow_except
from tests.support.onnx_models import onnx_model
from tests.support.random_onnx import RandomOnnx


def seeds(quick, long, first=0, step=1):
    numbers = range(first, first + long * step, step)
    return pytest.mark.parametrize("seed", slow_except(numbers[:quick], numbers))


@functools.cache
def model(seed):
    return RandomOnnx(seed, quantized=seed % 2).content


def outputs(content, backend="reference", **options):
    session = samebits.Session(content, backend=backend, **options)
    return list(session.run(random_inputs(session.inputs)).values())


@seeds(40, 600, step=2)
def test_floats_agree_with_onnx_runtime(seed):
    """Unoptimised, since some of its rewrites change a model's meaning."""
    session = samebits.Session(content := model(seed), backend="reference")
    inputs = random_inputs(session.inputs)
    expected = OnnxRuntime(content, level="ORT_DISABLE_ALL").run(inputs)
    assert_floats_agree(session.run(inputs).values(), expected)


@seeds(6, 150, first=1, step=2)
def test_integers_differ_from_onnx_runtime_by_rounding_at_most(seed, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model(seed))
    report = samebits.diff(path, f"{path}@reference")
    assert report.verdict != "diverged", str(report)
    if report.verdict == "inconclusive":  # the model saturates, and then nothing is left to round
        assert "constant or saturated" in str(report)
        inputs = random_inputs(samebits.Session(path, backend="reference").inputs)
        assert_same_bits(outputs(path), OnnxRuntime(model(seed)).run(inputs))


@seeds(4, 80)
def test_cpu_gives_the_bits_of_the_reference(seed):
    assert_same_bits(outputs(model(seed), "cpu"), outputs(model(seed)))


@seeds(1, 24)
def test_gpu_gives_the_bits_of_the_reference(seed, device):
    assert_same_bits(outputs(model(seed), "gpu"), outputs(model(seed)))


@seeds(10, 250)
def test_the_tflite_export_is_verified_reads_back_and_converts_to_onnx(seed, tmp_path):
    report = samebits.convert(model(seed), path := tmp_path / "model.tflite")
    assert report.verification.comparisons
    assert_alike(outputs(path), outputs(model(seed), numerics="micro"), seed, report)
    check_onnx_export(path, seed, tmp_path)


@seeds(4, 60)
def test_the_tosa_export_is_verified_and_reads_back(seed, tmp_path):
    report = samebits.convert(model(seed), path := tmp_path / "model.tosa")
    assert report.verification.comparisons
    assert_alike(outputs(path), outputs(model(seed)), seed, report)


@seeds(6, 250)
def test_the_onnx_export_is_verified(seed, tmp_path):
    check_onnx_export(model(seed), seed, tmp_path)


def check_onnx_export(source, seed, folder):
    report = samebits.convert(source, path := folder / "model.onnx")
    assert report.verification.comparisons
    assert not any("cannot run" in notice for notice in report.notices)
    if seed % 2 == 0:
        assert_floats_agree(outputs(path), outputs(model(seed)))


def assert_alike(exported, original, seed, report):
    """Where floats are quantised their last bit can become a step, so only `convert` can judge."""
    if seed % 2 == 0:
        assert_floats_agree(exported, original)
    elif not report.float_parts:
        assert_same_bits(exported, original)


def test_a_quantised_pool_does_not_count_what_ceil_mode_adds():
    """ONNX Runtime's fused kernel does count it, unlike its float one and the specification."""
    graph = """(float[1,1,3,3] x) => (float[1,1,2,2] y) {
        q = QuantizeLinear(x, step)  real = DequantizeLinear(q, step)
        m = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(real)
        stored = QuantizeLinear(m, step)  y = DequantizeLinear(stored, step) }"""
    content, inputs = onnx_model(graph, step=np.float32(0.25)), {"x": np.ones((1, 1, 3, 3), "f4")}
    found = samebits.Session(content, backend="reference").run(inputs)["y"]
    assert_same_bits([found], OnnxRuntime(content, level="ORT_DISABLE_ALL").run(inputs))
    assert found.ravel().tolist() == [1, 1, 1, 1]


def test_an_integer_product_with_one_computed_column_compiles():
    """No index then depends on the lane, but the dot instruction has only a vector form."""
    graph = """(int8[4,1,4] a, int8[4,4,1] b) => (int8[4,1,1] y) {
        y = QLinearMatMul(a, step, zero, b, step, zero, step, zero) }"""
    content = onnx_model(graph, step=np.float32(0.01), zero=np.int8(-19))
    assert_same_bits(outputs(content, "cpu"), outputs(content))
