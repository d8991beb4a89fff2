"""Converted files on the values that random verification never draws, against ONNX Runtime."""

import numpy as np
import pytest

from samebits import InputError, UnsupportedError, VerificationError, convert
from samebits.runners import RUNNERS, Job, execute, tosa_tools
from samebits.runners.onnxruntime import OnnxRuntime
from tests.formats.tosa.tools import needs_tosa_tools
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

SUFFIXES = ["tflite", pytest.param("tosa", marks=needs_tosa_tools)]


def converted_outputs(model, path, inputs):
    """From each runtime that runs such a file. It was verified on other data."""
    convert(model, path, inputs={name: np.ones_like(x) for name, x in inputs.items()})
    job = Job(path.read_bytes())
    if path.suffix == ".tosa":
        return [tosa_tools.ReferenceModel(job).run(inputs)]
    return [execute(RUNNERS[name], job, [inputs])[0].outputs for name in ("litert", "litert-ref")]


@pytest.mark.parametrize("dtype", ["int64", "uint32"])
def test_wide_integers_are_divided_exactly(dtype, tmp_path):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max - 1, limits.max, 1, 2, 3, 1000]
    drawn = generator.integers(limits.min, limits.max, 150, dtype)
    numbers = np.r_[np.array(ends, dtype), drawn >> np.arange(150, dtype=dtype) % limits.bits]
    numbers[-1] = 1700000000123 % limits.max
    a, b = numbers[:, None], numbers[(numbers != 0) & (numbers.astype("i8") != -1)][None]
    model = onnx_model(
        f"""({dtype}{list(a.shape)} a, {dtype}{list(b.shape)} b) => (quotient, floored, truncated)
        {{ quotient = Div(a, b) floored = Mod(a, b) truncated = Mod<fmod = 1>(a, b) }}"""
    )
    # In Python's integers, since ONNX Runtime takes the last through floats.
    x, y = a.astype(object), b.astype(object)
    quotient = abs(x) // abs(y) * np.where((x < 0) == (y < 0), 1, -1)
    expected = [each.astype(dtype) for each in (quotient, x % y, x - quotient * y)]
    for found in converted_outputs(model, tmp_path / "out.tflite", {"a": a, "b": b}):
        assert_same_bits(found, expected)


def test_timestamps_become_seconds_and_have_a_mean(tmp_path):
    model = onnx_model(
        "(int64[2] x) => (y, m) { y = Div(x, k) m = ReduceMean(x) }", k=np.int64(1000)
    )
    inputs = {"x": np.int64([1700000000123, 1700000002000])}
    for y, mean in converted_outputs(model, tmp_path / "out.tflite", inputs):
        assert (y.tolist(), mean.tolist()) == ([1700000000, 1700000002], [1700000001061])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_functions_outside_their_domain_and_at_special_values(suffix, tmp_path):
    names = "Acos Asin Atan Acosh Asinh Atanh Cosh Sinh Exp Log Sqrt Erf HardSigmoid Softplus Selu"
    body = " ".join(f"{name.lower()} = {name}(x)" for name in names.split())
    body += " most = Max(x, one) least = Min(one, x) clipped = Clip(x, one) power = Pow(x, half)"
    outputs = ", ".join(line.split()[-1] for line in body.split(" = ")[:-1])
    sizes = np.float32([0, 1e-7, 0.5, 1, 1.5, 20, 200, 1e30, np.inf])
    inputs = {"x": np.r_[sizes, -sizes, np.float32(np.nan)]}
    graph = f"(float[19] x) => ({outputs}) {{ {body} }}"
    model = onnx_model(graph, one=np.float32(1), half=np.float32(1.5))
    expected = OnnxRuntime(model, level="ORT_DISABLE_ALL").run(inputs)
    limit = np.finfo(np.float32).max  # which TFLite's own kernels give for an infinity
    for found in converted_outputs(model, tmp_path / f"out.{suffix}", inputs):
        for name, *pair in zip(outputs.split(", "), found, expected, strict=True):
            # Relative, so that small results count. ONNX Runtime's own Selu cancels near zero.
            floor = 1e-7 if name == "selu" else 1e-30
            a, b = (np.clip(y, -limit, limit) for y in pair)
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=floor, err_msg=name)


@pytest.mark.parametrize("suffix", ["tflite", "tosa"])
@pytest.mark.parametrize(
    "graph",
    [
        "(double[2] x) => (y) { [step] y = Sub(x, k) }",
        "(double[2] x) => (y) { [step] y = Cast<to = 6>(x) }",
        "(int32[2] x) => (y) { d = Cast<to = 11>(x) [step] y = Greater(d, k) }",
        """(float[2] x) => (y) {
            d = Cast<to = 11>(x) [step] s = Mul(d, d) r = Sqrt(s) y = Cast<to = 1>(r) }""",
        "(int32[2] x, float[2] e) => (y) { [step] y = Pow(x, e) }",
    ],
)
def test_float64_that_float32_could_get_wrong_is_refused(graph, suffix, tmp_path):
    with pytest.raises(UnsupportedError, match=r"(?s)float64 arithmetic.*'step'.*in float32"):
        convert(onnx_model(graph, k=np.float64(1.7e9 + 0.5)), tmp_path / f"out.{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_float64_that_is_rounded_once_converts(suffix, tmp_path):
    model = onnx_model(
        """(double[2, 2] x, float[2] f) => (moved, scaled, whole, flag) {
            t = Transpose(x) moved = Cast<to = 1>(t)
            d = Cast<to = 11>(f) m = Mul(d, k) scaled = Cast<to = 1>(m)
            whole = Cast<to = 6>(d) flag = Cast<to = 9>(x) }""",
        k=np.float64(1 / 255),
    )
    inputs = {"x": np.float64([[1e30, 0.1], [0, -3]]), "f": np.float32([-2.5, 2**30])}
    report = convert(model, tmp_path / f"out.{suffix}", inputs=inputs)
    assert len(report.verification.comparisons) >= 4


def test_an_input_that_a_tosa_file_cannot_take_is_named(tmp_path):
    model = onnx_model("(int64[1] x) => (y) { y = Div(x, k) }", k=np.int64(1000))
    with pytest.raises(InputError, match="'x' has values beyond int32"):
        convert(model, tmp_path / "out.tosa", inputs={"x": np.int64([1700000000123])})


def test_a_guard_for_nan_does_not_excuse_a_difference(tmp_path):
    """Only a threshold lets a model pass layer by layer after it has failed end to end."""
    model = onnx_model(
        "(float[999] x) => (y) { e = Exp(x) m = Mul(e, k) y = Sin(m) }", k=np.float32(3e4)
    )
    with pytest.raises(VerificationError, match="'y' differs"):
        convert(model, tmp_path / "out.tflite")
