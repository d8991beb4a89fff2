"""Operators and layers, written to ONNX and run in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from samebits import layers, tosa
from samebits.formats.onnx.writer import onnx_file
from samebits.ir import DType
from samebits.layers.lstm import GATES, Lstm
from samebits.loader import Source
from samebits.numerics.profiles import MICRO
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.convert.report import TensorDifference
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model
from tests.support.packed_models import PackedMatrix
from tests.tools.convert.test_writer import CASES as SHARED
from tests.tools.convert.test_writer import (
    PADDED,
    assert_agree,
    counting,
    data,
    f32,
    fixed,
    linear,
    written_by,
)
from tests.tools.quantize.models import normal


def lstm(x, hidden, cell, **options):
    shapes = {"weights": (3, 4), "recurrent": (3, 3), "bias": (3,)}
    named = {f"{k} {gate}": fixed("float32", *n) for k, n in shapes.items() for gate in GATES}
    return Lstm(tuple(named), **options).apply(x, hidden, cell, *named.values())


def nested(flag, x):
    return tosa.cond_if(flag, lambda: counting(tosa.exp(x))[1:], lambda: [x])


def blocks(shape, block, low, high, zero_point, dtype=DType.FLOAT32):
    grid = [-(-size // length) for size, length in zip(shape, block)]
    stored = data("uint8" if high > 127 else "int8", *shape, low=low, high=high)
    zero_points = zero_point + data("int8", *grid, low=0, high=1).astype(np.float32)
    return layers.BlockQuantized(stored, f32(*grid, low=0.1) / 50, zero_points, block, dtype)


def tied(x, indices):
    table = blocks((160, 128), (1, 32), -8, 7, 0)
    rows = tosa.Gather()(tosa.reshape(table, (1, 160, 128)), indices)
    return [rows, layers.FullyConnected()(x, table, fixed("float32", 160))]


def between_convolutions(move):
    first, second = (linear(layers.Convolution(PADDED), 2, 3, 3, 2) for _ in range(2))
    return lambda x: second(move(first(x)))


ODD_RESIZE = layers.ImageResize((7, 5), "nearest", True)
CASES = SHARED | {
    "lstm": (lstm, f32(5, 2, 4), f32(2, 3), f32(2, 3)),
    "lstm_clipped": (lambda *xs: lstm(*xs, cell_clip=0.5), f32(5, 2, 4), f32(2, 3), f32(2, 3)),
    "loop_in_a_branch": (nested, np.array(True), f32(2)),
    "product_int32": (tosa.Reduce("PRODUCT", 1), data("int32", 3, 7)),
    "top_uint64": (tosa.TopK(3, 0).apply, data("uint64", 9)),
    "shift_int64": (tosa.ArithmeticRightShift(), data("int64", 64), np.arange(64)),
    "cast_nan": (tosa.Cast(DType.INT32), np.float32([np.nan, 2.5, -np.inf])),
    "tiny_log1p": (lambda x: tosa.mul(tosa.log1p(x), 1e9), f32(9) * np.float32(1e-9)),
    "tiny_expm1": (lambda x: tosa.mul(tosa.expm1(x), 1e9), f32(9) * np.float32(1e-9)),
    "float_bits": (tosa.float32_bits, f32(9)),
    "random_bits": (tosa.threefry, data("int64", 9), data("int64", 9)),
    "odd_resize": (between_convolutions(ODD_RESIZE), f32(1, 6, 5, 2)),
    "tied_table": (tied, f32(2, 3, 128), data("int32", 1, 5, low=0, high=159)),
}
for name, weights in {
    "int4": blocks((130, 130), (1, 32), -8, 7, 0),
    "uint8": blocks((130, 128), (1, 64), 0, 255, 127),
    "int2": blocks((130, 128), (1, 32), -2, 1, 0),
    "fractions": blocks((130, 128), (1, 32), 0, 15, 7.5),
    "rows": blocks((9, 40), (1, 40), -127, 127, 0),
    "tiles": blocks((9, 40), (2, 7), 0, 15, 7),
}.items():
    CASES[f"blocks_{name}"] = (
        lambda x, w=weights: layers.FullyConnected()(x, w, fixed("float32", w.shape[0])),
        f32(2, 3, weights.shape[1]),
    )


def written(name):
    return written_by(lambda graph: onnx_file(graph, profile=MICRO), *CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_computes_what_we_do(name):
    file, inputs, expected = written(name)
    onnx.checker.check_model(file.content, full_check=True)
    assert_agree(OnnxRuntime(file.content).run(inputs), expected)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("lstm", "LSTM", 1),
        ("lstm_clipped", "Loop", 1),
        ("conv_integer", "ConvInteger", 1),
        ("blocks_int4", "MatMulNBits", 1),
        ("blocks_tiles", "DequantizeLinear", 1),
        ("odd_resize", "Transpose", 2),  # of the input and the output
    ],
)
def test_the_file_has_onnxs_own_operators(name, kind, count):
    assert written(name)[0].operator_counts[kind] == count


@pytest.mark.parametrize("level", [0, 4])
def test_packed_weights_give_the_same_bits_with_or_without_optimisations(level):
    matrix = PackedMatrix(zero_points=True)
    source, inputs = matrix.matmul_n_bits(level), {"x": matrix.x}
    content = onnx_file(Source(source).model.read()).content
    for optimisations in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        found = OnnxRuntime(content, level=optimisations).run(inputs)
        assert_same_bits(found, OnnxRuntime(source).run(inputs))


def test_a_tied_table_stays_packed_and_is_stored_once():
    assert len(written("tied_table")[0].content) < 160 * 128


CONSTANTS = {
    "w": normal(4, 2, 3, 2),
    "b": normal(4),
    "slopes": normal(4, 1, 1),
    "matrix": normal(7, 3),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 0.6]),
    "pads": [0, 0, 1, 2, 0, 1, 0, 3],
    "half": np.float32(0.5),
    **{name: [n] for name, n in {"two": 2, "three": 3, "last": -1, "before": -9}.items()},
}
REWRITTEN = {
    "convolution": """y = Conv<
        group = 2, pads = [0, 1, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w, b)""",
    "transposed": "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1]>(x, w)",
    "transposed groups": """y = ConvTranspose<
        group = 2, strides = [2, 2], output_padding = [1, 1]>(x, w, b)""",
    "max pool": "y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "average pool": "y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(x)",
    "nearest": 'y = Resize(x, "", twice)',
    "nearest, odd": 'y = Resize<coordinate_transformation_mode = "asymmetric">(x, "", odd)',
    "bilinear": 'y = Resize<mode = "linear">(x, "", twice)',
    "corners": """y = Resize<
        mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", twice)""",
    "product": "a = MatMul(x, matrix) y = Relu(a)",
    "padding": "y = Pad(x, pads, half)",
    "reflection": 'y = Pad<mode = "reflect">(x, pads)',
    "reversal": "y = Slice(x, last, before, two, last)",
    "activations": "a = PRelu(x, slopes) c = Elu(a) d = Softplus(c) e = Mish(d) y = HardSwish(e)",
    "normalisation": "a = InstanceNormalization(x, b, b) y = LogSoftmax<axis = 1>(a)",
    "selection": "a, i = TopK(x, three) y = GatherElements<axis = 3>(x, i)",
    "logic": "a = Less(x, half) c = Not(a) d = Where(c, x, slopes) y = CumSum(d, two)",
    "integers": "a = ArgMax<axis = 2>(x) c = Cast<to = 7>(x) d = Mul(a, c) y = Cast<to = 1>(d)",
    "the input itself": "y = Identity(x)",
}


@pytest.mark.parametrize("body", REWRITTEN.values(), ids=REWRITTEN)
def test_a_model_survives_being_written(body):
    source = onnx_model(f"(float[2, 4, 5, 7] x) => (float[?, ?, ?, ?] y) {{ {body} }}", **CONSTANTS)
    written, feed = (
        onnx_file(Source(source).model.read()).content,
        {"x": normal(2, 4, 5, 7, spread=2)},
    )
    onnx.checker.check_model(written, full_check=True)
    (found,), (expected,) = (OnnxRuntime(x).run(feed) for x in (written, source))
    assert (comparison := TensorDifference.of("y", "onnxruntime", found, expected)).agrees, (
        comparison
    )
