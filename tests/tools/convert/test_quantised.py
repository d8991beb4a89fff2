"""Quantised ONNX layers become integer operators, and our profiles predict their bytes."""

import numpy as np
import pytest

from samebits import Session, convert
from samebits.formats.tflite.schema import unpack
from samebits.runners import RUNNERS, Job, execute
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model
from tests.tools.convert.models import BIAS, IMAGE, SCALES, WEIGHTS, conv, quantised, random

POOL = "r = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [{0}, {0}, {0}, {0}]>(a)"
MATRIX = random("int8", 6, 5), 0.002, 0, 0
SAME = (0.03, -7)
DEAD_BIAS = np.int32([1 - 2**31 + 200, 5, 6, 7]), np.float32(5e-8 * 0.03), 0, 0


def resize(mode, **options):
    body = f'r = Resize<mode = "{mode}">(a, "", "", sizes)'
    return quantised(body, IMAGE, sizes=np.int64([1, 4, 14, 12]), **options)


# Each model, an operator that it must become, and a word of the approximation to be reported.
CASES = {
    "conv": (conv(), "CONV_2D", None),
    "conv_uint8": (conv(dtype="uint8"), "CONV_2D", None),
    "conv_uint8_weights": (conv((random("uint8", 4, 4, 3, 3), SCALES, 128, 0)), "CONV_2D", None),
    "conv_small_zero_point": (conv((WEIGHTS[0] // 2, SCALES, 9, 0)), "CONV_2D", None),
    "conv_asymmetric": (conv((WEIGHTS[0], SCALES, 40, 0)), "CONV_2D", None),
    "conv_one_sided": (conv((np.full((4, 4, 3, 3), 255, "u1"), SCALES, 0, 0)), "CONV_2D", None),
    "depthwise_asymmetric": (
        quantised(
            "r = Conv<group = 4, strides = [1, 2], dilations = [1, 2], pads = [1, 2, 0, 1]>(a, w)",
            IMAGE,
            w=(WEIGHTS[0][:, :1], SCALES, -70, 0),
        ),
        "DEPTHWISE_CONV_2D",
        None,
    ),
    "grouped_asymmetric": (
        quantised("r = Conv<group = 2>(a, w)", IMAGE, w=(WEIGHTS[0][:, :2], SCALES, 40, 0)),
        "CONV_2D",
        None,
    ),
    "transposed_asymmetric": (
        quantised("r = ConvTranspose(a, w)", IMAGE, w=(WEIGHTS[0], SCALES, 40, 1)),
        "TRANSPOSE_CONV",
        None,
    ),
    "matmul_asymmetric": (
        quantised("r = MatMul(a, w)", IMAGE, w=(MATRIX[0], 0.002, 90, 0)),
        "FULLY_CONNECTED",
        None,
    ),
    "conv_bias_scale": (conv(c=(BIAS[0], BIAS[1] * 0.37, 0, 0)), "CONV_2D", "bias"),
    "conv_float_bias": (conv(c=np.float32([0.1, -0.7, 1.3, 0])), "CONV_2D", "bias"),
    "conv_overflow": (conv((WEIGHTS[0], 5e-8, 0, 0), DEAD_BIAS), "CONV_2D", "overflows"),
    "conv_clipped": (
        quantised(
            "t = Conv(a, w) r = Clip(t, low, high)",
            IMAGE,
            w=WEIGHTS,
            low=np.float32(-0.5),
            high=np.float32(1.1),
        ),
        "MINIMUM",
        None,
    ),
    "depthwise": (
        quantised("r = Conv<group = 4>(a, w)", IMAGE, w=(WEIGHTS[0][:, :1], SCALES, 0, 0)),
        "DEPTHWISE_CONV_2D",
        None,
    ),
    "grouped": (
        quantised("r = Conv<group = 2>(a, w)", IMAGE, w=(WEIGHTS[0][:, :2], SCALES, 0, 0)),
        "CONV_2D",
        None,
    ),
    "transposed": (
        quantised("r = ConvTranspose<strides = [2, 2]>(a, w)", IMAGE, w=(WEIGHTS[0], SCALES, 0, 1)),
        "TRANSPOSE_CONV",
        None,
    ),
    "transposed_depthwise": (
        quantised(
            "r = ConvTranspose<group = 4, strides = [2, 3], pads = [3, 0, 1, 1]>(a, w)",
            IMAGE,
            w=(WEIGHTS[0][:, :1], 0.003, 0, 0),
        ),
        "DEPTHWISE_CONV_2D",
        None,
    ),
    "transposed_dilated": (
        quantised(
            "r = ConvTranspose<dilations=[2, 1], strides=[1, 2], output_padding=[0, 1]>(a, w)",
            IMAGE,
            w=(WEIGHTS[0], SCALES, 0, 1),
        ),
        "CONV_2D",
        None,
    ),
    "batch_norm": (
        quantised(
            """p = MaxPool<kernel_shape = [2, 2]>(a) q = QuantizeLinear(p, a_s, a_z)
            d = DequantizeLinear(q, a_s, a_z) n = BatchNormalization(d, g, h, h, v) r = Relu(n)""",
            IMAGE,
            g=np.float32([1.3, -0.4, 0, 1e-12]),
            h=np.float32([0.5, -1, 2, 3]),
            v=np.float32([0.5, 1, 2, 3]),
        ),
        "DEPTHWISE_CONV_2D",
        None,
    ),
    "channel_offset": (
        quantised("r = Add(k, a)", IMAGE, k=np.float32([0.5, -1, 2, 3, 0, 1e6])),
        "DEPTHWISE_CONV_2D",
        None,
    ),
    "reduce_max": (
        quantised("r = ReduceMax<keepdims = 0>(a, k)", IMAGE, k=np.int64([2, 3])),
        "REDUCE_MAX",
        None,
    ),
    "reduce_min": (quantised("r = ReduceMin(a, k)", IMAGE, k=np.int64([1])), "REDUCE_MIN", None),
    "matmul": (quantised("r = MatMul(a, w)", IMAGE, w=MATRIX), "FULLY_CONNECTED", None),
    "attention": (
        quantised("t = Transpose<perm = [0, 1, 3, 2]>(b) r = MatMul(a, t)", IMAGE, (0.1, 0)),
        "BATCH_MATMUL",
        None,
    ),
    "add": (quantised("r = Add(a, b)", IMAGE), "ADD", None),
    "sub": (quantised("r = Sub(a, b)", IMAGE, dtype="uint8"), "SUB", None),
    "mul": (quantised("r = Mul(a, b)", IMAGE), "MUL", None),
    "max": (quantised("r = Max(a, b)", IMAGE), "MAXIMUM", None),
    "divide": (quantised("r = Div(a, k)", IMAGE, k=(np.int8(99), 0.03, 0, 0)), "MUL", None),
    "divide_by_float": (quantised("r = Div(a, k)", IMAGE, k=np.float32(6)), "MUL", None),
    "from_float": (quantised("r = Sub(k, a)", IMAGE, k=np.float32(-1.7)), "SUB", None),
    "square": (quantised("r = Pow(b, k)", IMAGE, k=np.float32(2)), "GATHER", None),
    "prelu": (
        quantised("r = PRelu(a, k)", IMAGE, k=(random("int8", 4, 1, 1), 0.004, 0, 0)),
        "PRELU",
        None,
    ),
    "concat": (quantised("r = Concat<axis = 1>(a, b)", IMAGE), "CONCATENATION", None),
    "max_pool": (
        quantised("r = MaxPool<kernel_shape = [3, 3], pads = [2, 1, 0, 1]>(a)", IMAGE),
        "MAX_POOL_2D",
        None,
    ),
    "pool": (quantised(POOL.format(0), IMAGE, SAME), "AVERAGE_POOL_2D", None),
    "pool_padded": (quantised(POOL.format(1), IMAGE, SAME), "AVERAGE_POOL_2D", None),
    "pool_rescaling": (quantised(POOL.format(0), IMAGE, (0.005, 0)), "DEPTHWISE_CONV_2D", None),
    "pool_padded_rescaling": (quantised(POOL.format(1), IMAGE, (0.005, 0)), "CONCATENATION", None),
    "pool_global": (quantised("r = GlobalAveragePool(a)", IMAGE, (0.003, 0)), "MEAN", None),
    "mean": (quantised("r = ReduceMean(a, k)", IMAGE, k=np.int64([1])), "MEAN", None),
    "relu": (quantised("r = Relu(a)", IMAGE), "RELU", None),
    "leaky_relu": (quantised("r = LeakyRelu<alpha = 0.1>(a)", IMAGE), "LEAKY_RELU", None),
    "hard_swish": (quantised("r = HardSwish(a)", IMAGE), "HARD_SWISH", None),
    "hard_swish_fine": (quantised("r = HardSwish(a)", IMAGE, (0.0002, 0)), "GATHER", None),
    "hard_sigmoid": (quantised("r = HardSigmoid(a)", IMAGE, (0.004, -128)), "GATHER", None),
    "sigmoid": (quantised("r = Sigmoid(a)", IMAGE, (1 / 255, -128)), "LOGISTIC", "requantised"),
    "sigmoid_fine": (quantised("r = Sigmoid(a)", IMAGE, (0.001, -128)), "GATHER", None),
    "tanh": (quantised("r = Tanh(a)", IMAGE, (1 / 128, 0)), "TANH", None),
    "softmax": (quantised("r = Softmax<axis = 1>(a)", IMAGE, (1 / 256, -128)), "SOFTMAX", None),
    "softmax_fine": (quantised("r = Softmax(a)", IMAGE, (0.002, -128)), "SOFTMAX", "requantised"),
    "resize_nearest": (resize("nearest"), "QUANTIZE", None),
    "resize_linear": (resize("linear", output=SAME), "RESIZE_BILINEAR", None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_stays_in_integers_and_its_bytes_are_predicted(name, tmp_path):
    model, operator, approximation = CASES[name]
    report = convert(model, path := tmp_path / "model.tflite", target="micro")
    assert operator in report.operators
    assert not report.float_parts
    assert [approximation in a.description for a in report.approximations] == [True] * bool(
        approximation
    )
    inputs = {"x": np.random.default_rng(5).standard_normal(IMAGE, np.float32)}
    for runner in (RUNNERS[name] for name in ("micro", "litert-ref", "litert")):
        if runner.installed:
            (result,) = execute(runner, Job(path.read_bytes()), [inputs])
            ours = Session(model, backend="reference", numerics=runner.numerics).run(inputs)
            assert_same_bits(list(ours.values()), result.outputs)


def test_the_file_holds_the_sources_own_numbers(tmp_path):
    convert(conv(dtype="uint8"), path := tmp_path / "model.tflite")
    file = unpack(path.read_bytes(), "the file")
    graph = file.subgraphs[0]
    layer = next(op for op in graph.operators if type(op.builtinOptions).__name__[:4] == "Conv")
    x, weights, bias, y = (graph.tensors[index] for index in (*layer.inputs, *layer.outputs))
    assert bytes(file.buffers[weights.buffer].data) == WEIGHTS[0].transpose(0, 2, 3, 1).tobytes()
    assert bytes(file.buffers[bias.buffer].data) == BIAS[0].tobytes()
    for tensor, scale, zero_point in [(x, 0.03, -7), (weights, SCALES, 0), (y, 0.04, 3)]:
        assert np.all(tensor.quantization.scale == np.float32(scale))
        assert np.all(tensor.quantization.zeroPoint == zero_point)


@pytest.mark.parametrize(
    "model",
    [
        quantised("r = Pow(b, k)", IMAGE, k=np.float32([2, 2, 2, 3, 3, 3])),
        quantised("t = Sin(a) r = Cos(t)", IMAGE),
        quantised("r = Add(a, b)", IMAGE, dtype="int16"),
        quantised("r = Add(a, b)", IMAGE, dtype="uint16"),
        quantised("r = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(a)", IMAGE),
        quantised("r = Add(a, b)", IMAGE, (1e-5, 0)),
        conv(output=(1e-8, 0)),
        quantised("r = Softmax(a)", IMAGE, (0.0005, -128)),
        resize("linear", output=(0.001, 0)),
    ],
    ids=[
        *("pow", "two_functions", "int16", "uint16", "dilated_pool", "steep_sum", "steep_conv"),
        *("fine_softmax", "fine_resize"),
    ],
)
def test_what_has_no_integer_form_stays_in_float_and_is_listed(model, tmp_path):
    assert "r" in convert(model, tmp_path / "model.tflite").float_parts


def test_layers_over_one_axis_are_verified_one_by_one(tmp_path):
    body = """c = Conv(a, w) q = QuantizeLinear(c, a_s, a_z) d = DequantizeLinear(q, a_s, a_z)
        r = Conv(d, w)"""
    model = quantised(body, (1, 4, 20), w=(WEIGHTS[0][:, :, 0], SCALES, 0, 0))
    compared = convert(model, tmp_path / "model.tflite").verification.comparisons
    assert "q" in {comparison.tensor for comparison in compared}


def test_a_conversion_without_a_kernel_takes_few_operators(tmp_path):
    model = quantised("r = Abs(a)", IMAGE, dtype="uint16")
    assert sum(convert(model, tmp_path / "model.tflite").operators.values()) < 30


def test_integer_products_may_share_their_constants(tmp_path):
    """Without its exact mode, ONNX Runtime clips these sums on AVX2."""
    layer = "{} = QLinearConv({}, s, z, w, w_s, w_z, s, z)"
    model = onnx_model(
        f"(uint8[1, 4, 7, 6] x) => (y) {{ {layer.format('c', 'x')} {layer.format('y', 'c')} }}",
        s=np.float32(0.03),
        z=np.uint8(128),
        w=WEIGHTS[0],
        w_s=np.float32(0.001),
        w_z=np.int8(0),
    )
    assert convert(model, tmp_path / "model.tflite").operators["CONV_2D"] == 2


@pytest.mark.parametrize("group", [1, 128])
def test_quantised_weights_of_a_float_layer_stay_small(group, tmp_path):
    weights = random("int8", 128, 128 // group, 7, 7), np.linspace(0.001, 0.002, 128), 0, 0
    model = quantised(f"r = Conv<group = {group}>(x, w)", (1, 128, 7, 7), w=weights)
    assert convert(model, tmp_path / "small.tflite").size < 2 * weights[0].size
    assert convert(model, tmp_path / "micro.tflite", target="micro").size > 4 * weights[0].size
