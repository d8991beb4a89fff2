"""Rounding error beyond the usual bound passes verification, and faults of that size do not."""

import numpy as np
import pytest

from samebits import VerificationError, convert, layers
from samebits.formats.onnx import reader, reference
from samebits.formats.tflite.writer import products, reductions
from samebits.ir import constant, interpret
from samebits.ir.rewrite import rebuild
from samebits.loader import Source
from samebits.runners import tosa_tools
from samebits.runners.own import read_for
from samebits.tools.convert.verification import precise, rounding_error
from samebits.tools.convert.verification.precise import Arithmetic, with_arithmetic
from tests.support.onnx_models import onnx_model
from tests.tools.convert.models import float_network

GENERATOR = np.random.default_rng(0)
WEIGHTS = GENERATOR.standard_normal((4, 3, 3, 3), np.float32)


def normalised(offset, side=40):
    """The larger the offset, the fewer digits are left when the mean has been subtracted."""
    return onnx_model(
        f"""(float[1, 3, {side}, {side}] x) => (y) {{
            c = Conv(x, w, b) n = InstanceNormalization(c, one, zero) y = Conv(n, v) }}""",
        w=WEIGHTS,
        b=np.full(4, offset, np.float32),
        one=np.ones(4, np.float32),
        zero=np.zeros(4, np.float32),
        v=WEIGHTS[:, :, 0, 0].T.reshape(3, 4, 1, 1),
    )


def test_a_sound_file_of_a_sensitive_model_passes(tmp_path):
    (y,) = convert(normalised(4e4), tmp_path / "out.tflite").verification.comparisons
    assert y.source_error and y.agrees


def test_nothing_is_evaluated_if_the_usual_bound_holds(monkeypatch, tmp_path):
    monkeypatch.delattr(rounding_error, "with_arithmetic")
    assert convert(float_network(), tmp_path / "out.tflite").verification.passed


def _tilted(weights):
    """An error of 0.3%, which is within the most that rounding is ever allowed."""
    tilt = 1 + 3e-3 * np.arange(weights.shape[-1], dtype=np.float32)
    return constant(weights.data * tilt)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_small_misreading_fails(offset, monkeypatch, tmp_path):
    def translate(node, inputs):
        if isinstance(node.op, layers.Convolution):
            inputs[1] = _tilted(inputs[1])
        return node.op.apply(*inputs)

    canonicalize = reader.canonicalize
    monkeypatch.setattr(
        reader, "canonicalize", lambda *a, **k: rebuild(canonicalize(*a, **k), translate)
    )
    with pytest.raises(VerificationError):
        convert(normalised(offset), tmp_path / "out.tflite")


def test_a_small_fault_of_the_writer_fails(monkeypatch, tmp_path):
    linear = products._linear
    monkeypatch.setattr(
        products,
        "_linear",
        lambda code, op, y, x, w, b, **options: linear(code, op, y, x, _tilted(w), b, **options),
    )
    with pytest.raises(VerificationError):
        convert(normalised(1e4), tmp_path / "out.tflite")


def test_a_wrong_float64_evaluation_excuses_nothing(monkeypatch, tmp_path):
    """It makes the file and the source look equally inexact."""
    summed = precise._summed
    monkeypatch.setattr(precise, "_summed", lambda terms: summed(terms) * np.float32(1.005))
    with pytest.raises(VerificationError):
        convert(normalised(4e4), tmp_path / "out.tflite")


def test_long_means_are_as_accurate_as_the_source(monkeypatch, tmp_path):
    convert(model := normalised(3e3, side=160), tmp_path / "out.tflite")
    monkeypatch.setattr(reductions, "_LONG_SUM", 1 << 30)
    with pytest.raises(VerificationError):
        convert(model, tmp_path / "out.tflite")


@pytest.mark.skipif(not tosa_tools.is_installed(), reason="needs tosa-tools")
def test_arms_model_may_add_in_sequence(tmp_path):
    (y,) = convert(normalised(1e4, side=64), tmp_path / "out.tosa").verification.comparisons
    assert y.source_error is not None


@pytest.mark.slow
def test_an_inexact_source_needs_a_second_reading(monkeypatch, tmp_path):
    model = onnx_model("(float[1, 48000, 1] x) => (y) { y = DFT<axis = 1>(x) }", opset=17)
    (y,) = convert(model, tmp_path / "out.tflite").verification.comparisons
    assert y.source_error > 100 * y.error
    monkeypatch.setattr(reference, "run_reference", lambda *_: [])
    with pytest.raises(VerificationError):
        convert(model, tmp_path / "out.tflite")


def test_the_evaluation_has_the_digits_of_float64():
    w = GENERATOR.standard_normal((6, 6), np.float32)
    source = Source(
        onnx_model(
            """(float[2, 6] x, bool c) => (y) {
                m = MatMul(x, w) s = Softmax(m)
                y = If(c) <
                    then_branch = t () => (a) { a = Tanh(s) },
                    else_branch = e () => (b) { b = Neg(s) }> }""",
            w=w,
        )
    )
    inputs = {"x": GENERATOR.standard_normal((2, 6), np.float32), "c": np.array(True)}
    graph = with_arithmetic(source.to_tosa(read_for(source.model, inputs)), Arithmetic.FLOAT64)
    powers = np.exp(inputs["x"].astype(np.float64) @ w)
    (y,) = interpret(graph, list(inputs.values()))
    # Two float64 computations differ by their rounding. Any float32 in ours would give 1e-8.
    np.testing.assert_allclose(y, np.tanh(powers / powers.sum(1, keepdims=True)), rtol=1e-13)
