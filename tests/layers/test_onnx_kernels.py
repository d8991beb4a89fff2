"""The `onnx` profile against ONNX Runtime's integer kernels, one operator at a time."""

import numpy as np
import pytest

import samebits
from samebits.runners.onnxruntime import OnnxRuntime
from tests.layers.test_tflite_kernels import TRIALS, Maker
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

pytestmark = pytest.mark.parametrize("dtype", ["int8", "uint8"])


def check(m, call, inputs, reaches, **initializers):
    """`call` may use `$a` for `a, a_scale, a_zero`, and `$y` for the output's scale and zero."""
    for name, reach in reaches.items():
        scale, zero_point = m.parameters(reach)
        initializers.setdefault(f"{name}_scale", np.float32(scale))
        initializers.setdefault(f"{name}_zero", np.array(zero_point, m.dtype))
        operand = "" if name == "y" else f"{name}, "
        call = call.replace(f"${name}", f"{operand}{name}_scale, {name}_zero")
    declared = ", ".join(f"{m.dtype}{list(x.shape)} {name}" for name, x in inputs.items())
    model = onnx_model(f"({declared}) => ({m.dtype}[] y) {{ y = {call} }}", **initializers)
    found = samebits.Session(model, backend="reference").run(inputs)
    assert_same_bits(list(found.values()), OnnxRuntime(model).run(inputs))


def makers(dtype):
    return [Maker(dtype, trial) for trial in range(2 * TRIALS)]


@pytest.mark.parametrize("kind", ["Add", "Mul"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((256, 256), (256, 256)),
        ((256, 1), (1, 256)),
        ((1, 256), (256, 1)),
        ((256, 1, 1), (1, 256, 1)),
        ((1,), (4096,)),
        ((256, 256), (256,)),
    ],
    ids=str,
)
def test_elementwise(dtype, kind, shapes):
    for m in makers(dtype):
        inputs = dict(zip("ab", map(m.values, shapes)))
        check(m, f"com.microsoft.QLinear{kind}($a, $b, $y)", inputs, {"a": 4, "b": 3, "y": 8})


@pytest.mark.parametrize(
    ("call", "reach"), [("Sigmoid", 1), ("LeakyRelu<alpha=0.3>", 3), ("LeakyRelu<alpha=-0.5>", 3)]
)
def test_tables(dtype, call, reach):
    for m in makers(dtype):
        inputs = {"x": m.every_value()}
        check(m, f"com.microsoft.QLinear{call}($x, $y)", inputs, {"x": 4, "y": reach})


@pytest.mark.parametrize(
    "call",
    [
        "GlobalAveragePool",
        "AveragePool<kernel_shape=[6, 4]>",
        "AveragePool<kernel_shape=[2, 2]>",
        "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 1]>",
        "AveragePool<kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1>",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>",
        "AveragePool<kernel_shape=[2, 3], channels_last=1>",
    ],
)
def test_pools(dtype, call):
    for m in makers(dtype):
        inputs = {"x": m.values((20, 50, 6, 4))}
        check(m, f"com.microsoft.QLinear{call}($x, $y)", inputs, {"x": 4, "y": 2})


@pytest.mark.parametrize("axis", [1, -1])
def test_softmax(dtype, axis):
    for m in makers(dtype):
        call = f"com.microsoft.QLinearSoftmax<axis={axis}, opset=13>($x, $y)"
        y = {
            "y_scale": np.float32(1 / (256 - m.trial % 2)),
            "y_zero": np.array(m.limits.min, dtype),
        }
        check(m, call, {"x": m.values((500, 7, 30))}, {"x": 8, "y": 1}, **y)


def test_concatenation(dtype):
    for m in makers(dtype):
        inputs = {"a": m.every_value(), "b": m.every_value()}
        call = "com.microsoft.QLinearConcat<axis=1>($y, $a, $b)"
        check(m, call, inputs, {"a": 4, "b": 3, "y": 4})


def small_weights(m, shape, channels):
    """Small enough that ONNX Runtime saturates no pair of products on a CPU without VNNI."""
    return {
        "w": m.rng.integers(-63, 64, shape).astype(np.int8),
        "w_scale": np.float32(m.spread(0.01, channels)),
        "w_zero": np.zeros(channels or (), np.int8),
    }


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_convolution(dtype, groups):
    for m in makers(dtype):
        weights = small_weights(m, (8, 8 // groups, 3, 3), 8 if m.trial % 3 else None)
        bias = m.rng.integers(-999, 999, 8).astype(np.int32)
        call = f"QLinearConv<group={groups}, pads=[1, 0, 1, 2]>($x, $w, $y, bias)"
        inputs = {"x": m.values((2, 8, 20, 21))}
        check(m, call, inputs, {"x": 4, "w": 1, "y": 16}, bias=bias, **weights)


@pytest.mark.parametrize(
    "call", ["QLinearMatMul($x, $w, $y)", "com.microsoft.QGemm($x, $w, bias, $y)"]
)
def test_product_with_weights(dtype, call):
    for m in makers(dtype):
        weights = small_weights(m, (6, 64), 64 if m.trial % 3 else None)
        bias = m.rng.integers(-999, 999, 64).astype(np.int32)
        check(m, call, {"x": m.values((200, 6))}, {"x": 4, "w": 1, "y": 8}, bias=bias, **weights)


def test_product_of_two_inputs(dtype):
    for m in makers(dtype):
        inputs = {"a": m.values((3, 60, 1)), "b": m.values((3, 1, 70))}
        check(m, "QLinearMatMul($a, $b, $y)", inputs, {"a": 4, "b": 3, "y": 8})
