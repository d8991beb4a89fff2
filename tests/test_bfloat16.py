"""bfloat16 from the scalar language to the commands. The generated graphs cover its operators."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import samebits
from samebits import tosa
from samebits.ir import DType, Graph, TensorType, Value
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_floats_agree, assert_same_bits, run_everywhere
from tests.support.onnx_models import onnx_model

RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape).astype(bfloat16) for shape in ((2, 3, 40), (40, 24)))
NETWORK = onnx_model(
    """(bfloat16[2,3,40] x) => (bfloat16[2,3,3] y) {
    h = MatMul(x, w)  t = Tanh(h)  u = Transpose<perm=[0,2,1]>(t)  y = MatMul(t, u) }""",
    22,
    w=W,
)
# ONNX Runtime has no bfloat16 arithmetic on a CPU, but it casts.
CASTS = onnx_model(
    """(bfloat16[2,3,40] x) => (bfloat16[2,3,40] y) {
    wide = Cast<to=1>(x)  third = Div(wide, three)  y = Cast<to=16>(third) }""",
    three=np.float32(3),
)


def test_every_value_widens_and_every_tie_rounds_to_even():
    upper = np.arange(1 << 16, dtype=np.uint32)
    wide = (upper[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001])).view(np.float32)
    narrow = upper.astype(np.uint16).view(bfloat16)
    a, b = (Value(TensorType(DType.of(x.dtype), x.shape)) for x in (wide, narrow))
    graph = Graph.of([a, b], [tosa.cast(a, DType.BFLOAT16), tosa.cast(b, DType.FLOAT32)])
    with np.errstate(invalid="ignore"):
        expected = [wide.astype(bfloat16), narrow.astype(np.float32)]
        assert_same_bits(run_everywhere(graph, [wide, narrow]), expected)


def test_each_operator_rounds_its_float32_result():
    t = np.tanh((X.astype("f8") @ W.astype("f8")).astype(bfloat16).astype("f8"))
    t = t.astype(bfloat16).astype("f8")
    found = samebits.Session(NETWORK).run({"x": X})["y"]
    assert_same_bits([found], [(t @ t.swapaxes(1, 2)).astype(bfloat16)])


def test_it_agrees_with_onnx_runtime():
    assert_same_bits([samebits.Session(CASTS).run({"x": X})["y"]], OnnxRuntime(CASTS).run({"x": X}))


def test_a_start_imports_ml_dtypes_only_for_bfloat16(tmp_path):
    """That import takes longer than the rest of a cached start, and `onnx` brings it along."""
    floats = onnx_model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    script = (
        "import samebits, sys; samebits.Session(sys.argv[1]); print('ml_dtypes' in sys.modules)"
    )
    for model, is_needed in (floats, False), (CASTS, True):
        (path := tmp_path / f"{is_needed}.onnx").write_bytes(model)
        for _ in ("compiled", "cached"):
            found = subprocess.check_output([sys.executable, "-c", script, path], text=True)
            assert found == f"{is_needed}\n"


def test_an_input_may_come_from_an_npy_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    run = samebits.Session(CASTS, backend="reference").run
    assert_same_bits([run({"x": np.load(tmp_path / "x.npy")})["y"]], [run({"x": X})["y"]])


@pytest.mark.slow
def test_tflite_computes_in_float32(tmp_path):
    samebits.convert(NETWORK, path := tmp_path / "model.tflite")
    found, expected = (samebits.Session(x).run({"x": X})["y"] for x in (path, NETWORK))
    assert_floats_agree([found], [expected], 8e-2)  # the bound of docs/numerics.md for bfloat16


@pytest.mark.parametrize(
    ("suffix", "model"), [("tosa", NETWORK), ("tflite", CASTS)], ids=["tosa", "tflite"]
)
def test_a_converted_file_has_the_same_bits(suffix, model, tmp_path):
    samebits.convert(model, path := tmp_path / f"model.{suffix}")
    found, expected = (
        samebits.Session(x, backend="reference").run({"x": X}) for x in (path, model)
    )
    assert_same_bits(found.values(), expected.values())
