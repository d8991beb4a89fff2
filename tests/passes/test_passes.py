"""The canonical graph: what it looks like, and that it still means what the file does."""

import numpy as np
import pytest

from samebits import Session
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_floats_agree
from tests.support.onnx_models import onnx_model

rng = np.random.default_rng(0)
CONSTANTS = {
    "w": rng.standard_normal((4, 4, 1, 1)).astype("f4"),
    "c": rng.standard_normal((4, 1, 1)).astype("f4"),
    "dense": rng.standard_normal((64, 3)).astype("f4"),
    "split": np.array([1, 2, 2, 4, 4]),
    "whole": np.array([1, 4, 4, 4]),
    "pads": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
}
IN, OUT = ["TRANSPOSE", "Convolution"], ["Convolution", "TRANSPOSE"]
EDGES = ["SLICE", "CONCAT", "SLICE", "TILE", "SLICE", "CONCAT"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Mul(a, c) d = Add(c, b) e = Relu(d) y = Conv(e, w)", IN + OUT),
        ("b = Pad(a, pads) y = Conv(b, w)", IN + OUT),
        ('b = Pad<mode = "edge">(a, pads) y = Conv(b, w)', [*IN, *EDGES, *OUT]),
        ("b = Add(a, x) y = Conv(b, w)", [*IN, "Add", *OUT]),
        ("b = Relu(a) d = Add(a, b) y = Conv(d, w)", [*IN, "Clip", "Add", *OUT]),
        ("b = Softmax<axis = 2>(a) y = Conv(b, w)", [*IN, "Softmax", *OUT]),
        ("b = Concat<axis = 3>(a, a) y = Conv(b, w)", [*IN, "CONCAT", *OUT]),
        ("b = Flatten(a) y = MatMul(b, dense)", [*IN, "RESHAPE", "FullyConnected"]),
        (
            "b = Reshape(a, split) d = Transpose<perm = [0, 2, 1, 3, 4]>(b) e = Reshape(d, whole)"
            " f = Sigmoid(e) y = Conv(f, w)",
            [*IN, "RESHAPE", "TRANSPOSE", "RESHAPE", "Sigmoid", *OUT],
        ),
    ],
)
def test_layers_are_whole_and_no_transpose_is_left_between_them(body, expected):
    # Every size is 4, so a wrong permutation cannot hide behind a shape error.
    model = onnx_model(f"(float[1,4,4,4] x) => (float[] y) {{a = Conv(x, w) {body}}}", **CONSTANTS)
    assert [node.op.name for node in Source(model).model.read().nodes] == expected
    session = Session(model, backend="reference")
    inputs = random_inputs(session.inputs)
    assert_floats_agree(session.run(inputs).values(), OnnxRuntime(model).run(inputs))


QDQ_CONV = """(int8[1,1,1,1] x) => (int8[1,1,1,1] y) {
    real = DequantizeLinear(x, half, zero)  w = DequantizeLinear(three, half, zero)
    %s  total = Conv(real, w, b)  y = QuantizeLinear(total, half, zero) }"""


@pytest.mark.parametrize(
    ("bias", "constants"),
    [
        ("", {"b": np.array([5], "f4")}),
        ("b = DequantizeLinear(q, s)", {"q": np.array([20], "i4"), "s": np.float32(0.25)}),
        ("b = DequantizeLinear(q, s)", {"q": np.array([10], "i4"), "s": np.float32(0.5)}),
    ],
    ids=["float", "accumulator's scale", "another scale"],
)
def test_a_qdq_convolution_is_integer_and_honours_its_bias(bias, constants):
    shared = {"half": np.float32(0.5), "zero": np.int8(0), "three": np.full((1, 1, 1, 1), 3, "i1")}
    source = Source(onnx_model(QDQ_CONV % bias, **shared, **constants))
    (conv,) = (n for n in source.to_tosa(source.model.read()).nodes if n.op.name == "CONV2D")
    assert [str(x.dtype) for x in (*conv.inputs, conv.output)] == ["int8", "int8", "int32", "int32"]
    y = Session(source, backend="reference").run({"x": np.full((1, 1, 1, 1), 4, "i1")})["y"]
    assert y.item() * 0.5 == 2 * 1.5 + 5


def test_a_rounded_bias_whose_step_dwarfs_the_output_scale():
    text = (QDQ_CONV % "").replace("total, half", "total, tiny")
    scales = {"half": np.float32(1e10), "tiny": np.float32(1e-30), "zero": np.int8(0)}
    model = onnx_model(text, **scales, three=np.full((1, 1, 1, 1), 3, "i1"), b=np.ones(1, "f4"))
    y = Session(model, backend="reference").run({"x": np.full((1, 1, 1, 1), 4, "i1")})["y"]
    assert y.item() == 127
