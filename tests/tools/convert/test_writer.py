"""Every TOSA operator and float layer, written to TFLite and run there, against our reference."""

import numpy as np
import pytest

from samebits import layers, tosa
from samebits.errors import UnsupportedError
from samebits.formats.tflite.writer import write_tflite
from samebits.formats.tflite.writer.micro import micro_lacks
from samebits.ir import DType, Graph, State, TensorType, Value, constant, interpret, sources
from samebits.layers.binary import BINARY_FUNCTIONS
from samebits.layers.row_functions import L2Normalization, LogSoftmax
from samebits.layers.scaling import rescale
from samebits.layers.unary import UNARY_FUNCTIONS
from samebits.numerics.profiles import MICRO
from samebits.runners import RUNNERS, Job, RunFailure, execute
from samebits.tosa import Window
from tests.support.checks import assert_floats_agree, assert_same_bits

generator = np.random.default_rng(0)


def data(dtype, *shape, low=None, high=None):
    if dtype == "bool":
        return generator.random(shape) < 0.5
    if "float" in dtype:
        return generator.uniform(-2 if low is None else low, high or 2, shape).astype(dtype)
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return generator.integers(low, high, shape, dtype, endpoint=True)


def f32(*shape, **limits):
    return data("float32", *shape, **limits)


def fixed(dtype, *shape):
    return constant(data(dtype, *shape))


def linear(layer, *weights):
    return lambda x: layer(x, fixed("float32", *weights), fixed("float32", weights[0]))


def counting(x):
    def step(count, total):
        return [tosa.add(count, 1), tosa.add(total, x)]

    return tosa.while_loop(lambda n, _: [tosa.greater(3, n)], step, [constant(np.int32(0)), x])


def swapping(x, y):
    def step(count, a, b):
        return [tosa.add(count, 1), b, a]

    return tosa.while_loop(lambda n, *_: [tosa.greater(3, n)], step, [constant(np.int32(0)), x, y])


def branching(flag, x):
    return tosa.cond_if(flag, lambda: [x, x, fixed("float32", 2)], lambda: [tosa.exp(x), x, x])


def overwriting_a_view(x, row):
    needed = tosa.add(tosa.exp(x), x)
    product = tosa.mul(tosa.reshape(needed, (2, 3)), row)
    return tosa.sub(tosa.reshape(product, [6]), needed)


INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
PADDED = Window((2, 1), (1, 1), ((1, 1), (2, 0)))
CUBE = Window((1, 2, 1), (1, 1, 2), ((1, 0), (0, 0), (1, 1)))
SAMPLING = tosa.Sampling(7, 2, 1, -1), tosa.Sampling(3, 3, 4, 0)
PARAMETERS = {"hard_sigmoid": (0.2, 0.5), "leaky_relu": (0.1,)}

CASES = {
    "while": (counting, f32(2)),
    "while_swapping": (swapping, f32(2), f32(2)),
    "if_true": (branching, np.array(True), f32(2)),
    "if_false": (branching, np.array([False]), f32(2)),
    "outputs_repeat": (lambda x: [x, (y := tosa.exp(x)), y, fixed("int32", 2)], f32(2)),
    "scalars": (tosa.add, f32(), f32()),
    "broadcast_6d": (tosa.sub, f32(2, 1, 3, 1, 2, 1), f32(1, 3, 1, 2, 1, 4)),
    "broadcast_runs": (tosa.greater, f32(2, 2, 3, 1, 2), f32(1, 1, 3, 2, 2)),
    "transpose_6d": (tosa.Transpose((0, 1, 4, 2, 5, 3)), f32(1, 2, 3, 3, 4, 5)),
    "transpose_8d": (tosa.Transpose((7, 5, 3, 1, 6, 4, 2, 0)), f32(2, 3, 2, 3, 2, 2, 2, 2)),
    "transpose_7d": (tosa.Transpose((0, 6, 4, 2, 5, 3, 1)), f32(2, 3, 2, 3, 2, 2, 2)),
    "slice_6d": (tosa.Slice((0, 1, 0, 1, 0, 1), (2, 1, 2, 2, 1, 2)), f32(2, 3, 2, 3, 2, 3)),
    "pad_6d": (lambda x: tosa.pad(x, [(0, 0), (1, 2)] * 3, 3.0), f32(2, 1, 2, 3, 2, 3)),
    "concat_7d": (tosa.Concat(3), f32(2, 1, 2, 3, 2, 1, 2), f32(2, 1, 2, 1, 2, 1, 2)),
    "concat_many": (lambda x, y: tosa.concat([x, y] * 12, 1), f32(2, 1), f32(2, 2)),
    "reverse_6d": (tosa.Reverse(3), f32(2, 1, 2, 3, 2, 3)),
    "reduce_6d": (tosa.Reduce("MIN", 3), f32(2, 1, 2, 3, 2, 3)),
    "mean_6d": (layers.Mean((1, 3, 4)), f32(2, 2, 2, 3, 2, 3)),
    "softmax_middle": (layers.Softmax(1, 0.5), f32(2, 3, 4)),
    "softmax_6d": (layers.Softmax(5), f32(2, 1, 2, 3, 2, 3)),
    "gather": (tosa.Gather(), f32(1, 5, 3), data("int32", 1, 9, low=-2, high=7)),
    "gather_batched": (tosa.Gather(), f32(2, 5, 3), data("int32", 2, 4, low=0, high=4)),
    "gather_strided": (lambda x: tosa.Gather()(x, constant(np.int32([[1, 3]] * 2))), f32(2, 5, 3)),
    "scatter_one": (tosa.Scatter(), f32(1, 5, 3), np.int32([[3]]), f32(1, 1, 3)),
    "scatter_fixed": (
        lambda x, y: tosa.Scatter()(x, constant(np.int32([[3, 0, 3]])), y),
        f32(1, 5, 2),
        f32(1, 3, 2),
    ),
    "dynamic_slice": (tosa.DynamicSlice((2, 3, 2)), f32(4, 3, 5), np.int32([1, 2, 9])),
    "table_int8": (tosa.Table(data("int8", 256)), data("int8", 3, 50)),
    "table_int16": (tosa.Table(data("int16", 513)), data("int16", 200)),
    "mul_shifted": (tosa.Mul(31), data("int32", 99), data("int32", 99)),
    "negate_int8": (tosa.Negate(3, -5), data("int8", 99)),
    "shift_rounding": (tosa.ArithmeticRightShift(True), data("int32", 99), data("int32", 99)),
    "rescale": (
        lambda x: rescale(x, ([1 << 30, 1234567890], [35, 50]), DType.INT8, 0, 3, True),
        data("int32", 99, 2, low=-4000, high=4000),
    ),
    "rescale_up": (lambda x: rescale(x, (1234567890, 20), DType.INT32, 5), data("int8", 99)),
    "rescale_by_one": (
        lambda x: rescale(x, (1 << 30, 30), DType.INT8, 0, 100),
        np.int32([-(2**29), -229, -228, 0, 27, 28, 2**29 - 1]),
    ),
    "fft": (tosa.Fft().apply, f32(2, 4, 16), f32(2, 4, 16)),
    "fft_inverse": (tosa.Fft(True).apply, f32(3, 1, 8), f32(3, 1, 8)),
    "log_softmax_5d": (LogSoftmax(), f32(2, 1, 2, 3, 4)),
    "l2_normalization": (L2Normalization(), f32(3, 4)),
    "clamp": (tosa.Clamp(-0.5, 1.5), f32(99)),
    "clamp_int8": (tosa.Clamp(-5, 15), data("int8", 99)),
    "cast_saturates": (tosa.Cast(DType.INT8), np.float32([-300, -2.5, 0.5, 1.5, 127.4, 1e9])),
    "cast_saturates_int32": (tosa.Cast(DType.INT32), np.float32([-3e9, 2**31 - 128, 2**31, 1e30])),
    "conv": (linear(layers.Convolution(PADDED), 4, 3, 3, 2), f32(1, 6, 5, 2)),
    "conv_grouped": (linear(layers.Convolution(groups=2), 4, 1, 2, 3), f32(2, 3, 5, 6)),
    "conv_depthwise": (
        linear(layers.Convolution(Window(dilation=(2, 1)), 3), 6, 2, 2, 1),
        f32(1, 5, 5, 3),
    ),
    "conv_3d": (linear(layers.Convolution(CUBE, 2), 4, 2, 2, 2, 1), f32(1, 3, 5, 4, 2)),
    "conv_clipped": (
        linear(layers.Convolution(activation=layers.Bounds(0, 1)), 4, 1, 1, 2),
        f32(1, 6, 5, 2),
    ),
    "conv_computed_weights": (layers.Convolution(), f32(1, 4, 4, 2), f32(3, 2, 2, 2), f32(3)),
    "conv_integer": (
        lambda x: tosa.Conv(Window(), -100, 7)(x, fixed("int8", 3, 3, 3, 200), fixed("int32", 3)),
        data("int8", 1, 4, 4, 200),
    ),
    "depthwise_integer": (
        lambda x: tosa.DepthwiseConv(PADDED, 5)(x, fixed("int8", 3, 3, 2, 2), fixed("int32", 1)),
        data("int8", 1, 5, 4, 2),
    ),
    "transpose_conv_integer": (
        lambda x: tosa.TransposeConv((2, 2), ((0, 1), (-1, 0)), 5)(
            x, fixed("int8", 3, 3, 3, 2), fixed("int32", 3)
        ),
        data("int8", 1, 3, 4, 2),
    ),
    "matmul_uint8": (tosa.MatMul(3, 250), data("uint8", 2, 3, 900), data("uint8", 2, 900, 4)),
    "matmul_int16": (tosa.MatMul(), data("int16", 1, 3, 70), data("int16", 1, 70, 4)),
    "matmul_int32": (tosa.MatMul(), data("int32", 2, 3, 5), data("int32", 2, 5, 4)),
    "matmul_5d": (layers.BatchMatMul(), f32(2, 1, 3, 2, 4), f32(1, 2, 3, 4, 5)),
    "fully_connected_3d": (linear(layers.FullyConnected(), 5, 4), f32(2, 3, 4)),
    "max_pool": (layers.MaxPooling((3, 3), PADDED), f32(1, 6, 5, 2)),
    "max_pool_int8": (tosa.MaxPool((3, 3), PADDED), data("int8", 1, 5, 5, 2)),
    "max_pool_3d": (layers.MaxPooling((2, 2, 2), CUBE), f32(1, 3, 5, 4, 2)),
    "average_pool": (layers.AveragePooling((3, 3), PADDED), f32(1, 6, 5, 2)),
    "average_pool_int8": (tosa.AvgPool((3, 3), PADDED, 4, -9), data("int8", 1, 5, 5, 2)),
    "average_pool_3d": (layers.AveragePooling((2, 2, 2), CUBE), f32(1, 3, 5, 4, 2)),
    "resize_nearest": (tosa.Resize(*SAMPLING), f32(1, 4, 4, 2)),
    "resize_bilinear": (tosa.Resize(*SAMPLING, True), f32(1, 4, 4, 2)),
    "resize_int8": (tosa.Resize(*SAMPLING, True), data("int8", 1, 4, 4, 2)),
    "floor_mod_large": (layers.Binary("floor_mod"), f32(99) * 1e6, f32(99)),
    "truncated_mod_large": (layers.Binary("truncated_mod"), f32(99) * 1e6, f32(99)),
    "view_of_a_tensor_still_needed": (overwriting_a_view, f32(6), f32(3)),
    "power": (tosa.power, f32(9, low=0.1), f32(9)),
}
for kernel, stride, crop in [(4, 2, (1, 1)), (3, 2, (1, 0)), (2, 3, (0, -2)), (3, 2, (-1, 2))]:
    spreading = layers.TransposeConvolution((stride,) * 2, (1, 1), (crop,) * 2)
    CASES[f"transpose_conv_{kernel}_{stride}_{crop}"] = (
        linear(spreading, 3, kernel, kernel, 2),
        f32(1, 3, 4, 2),
    )
for mode in ("nearest", "bilinear"):
    for flags in [(False, False), (True, False), (False, True)]:
        CASES[f"resize_{mode}_{flags}"] = layers.ImageResize((7, 3), mode, *flags), f32(1, 4, 5, 2)
for name in UNARY_FUNCTIONS:
    positive = {"low": 0.1} if name in ("sqrt", "rsqrt", "log") else {}
    CASES[f"unary_{name}"] = layers.Unary(name, PARAMETERS.get(name, ())), f32(2, 20, **positive)
for name in BINARY_FUNCTIONS:
    CASES[f"binary_{name}"] = (
        layers.Binary(name),
        f32(4, 5, low=0.1 if name == "pow" else -2),
        f32(1, 5),
    )
for op in (tosa.expm1, tosa.log1p, tosa.atan, tosa.reciprocal):
    CASES[op.name] = op, f32(20, low=0.1)
for kind in (None, "SUM", "PRODUCT", "MAX", "MIN"):
    indices = data("int32", 2, 6, low=0, high=4)
    CASES[f"scatter_{kind}"] = tosa.Scatter(kind), f32(2, 5, 3), indices, f32(2, 6, 3)
for dtype in ("uint16", "uint32"):
    CASES[f"scatter_{dtype}"] = (
        lambda *xs: [tosa.Scatter(kind)(*xs) for kind in (None, "SUM", "MAX", "MIN")],
        data(dtype, 2, 5, 3),
        data("int32", 2, 6, low=0, high=4),
        data(dtype, 2, 6, 3),
    )
for op in (tosa.logical_and, tosa.logical_or, tosa.logical_xor, tosa.equal):
    CASES[f"{op.name}_bool"] = op, data("bool", 4, 5), data("bool", 1, 5)
for kind in ("ALL", "ANY"):
    CASES[f"reduce_{kind}"] = tosa.Reduce(kind, 1), data("bool", 9, 2)
for dtype in INTEGERS:
    pairwise = [tosa.add, tosa.sub, tosa.mul, tosa.maximum, tosa.greater, tosa.greater_equal]
    pairwise += [tosa.intdiv, tosa.bitwise_and, tosa.bitwise_or, tosa.bitwise_xor]
    pairwise += [tosa.logical_left_shift] + [tosa.logical_right_shift] * (dtype != "int64")
    pairwise += [tosa.ArithmeticRightShift()] * (dtype[0] == "i")
    CASES[f"pairwise_{dtype}"] = (
        lambda a, b, ops=pairwise: [op(a, b) for op in ops],
        data(dtype, 8, 9),
        data(dtype, 1, 9),
    )
    CASES[f"single_{dtype}"] = (
        lambda x: [op(x) for op in (tosa.clz, tosa.bitwise_not, tosa.absolute, tosa.negate)],
        data(dtype, 40) >> data(dtype, 40, low=0, high=7),
    )
for dtype in ("float32", "float16", "bool", *INTEGERS):
    moves = {
        "transpose": tosa.Transpose((2, 0, 1)),
        "slice": tosa.Slice((0, 1, 1), (2, 2, 2)),
        "pad": lambda x: tosa.pad(x, [(0, 0), (1, 0), (0, 2)], 1),
        "concat": lambda x: tosa.concat([x, x], 1),
        "tile": tosa.Tile((2, 1, 3)),
        "reverse": tosa.Reverse(1),
        "gather": lambda x: tosa.Gather()(x, constant(np.int32([[2, 0]] * 2))),
        "select": lambda x: tosa.select(fixed("bool", 3, 4), x, 0),
        "cast": tosa.Cast(DType.FLOAT32),
        "to_bool": tosa.Cast(DType.BOOL),
    }
    if dtype != "bool":
        moves["arg_max"] = tosa.ArgMax(1)
        moves["max"] = tosa.Reduce("MAX", 2)
        moves["top"] = lambda x: [*tosa.TopK(2, 1).apply(x), *tosa.TopK(3, 2, False).apply(x)]
    if dtype not in ("bool", "float16"):
        moves |= {"sum": tosa.Reduce("SUM", 2), "cumsum": tosa.CumSum(1)}
    for name, move in moves.items():
        CASES[f"{name}_{dtype}"] = move, data(dtype, 2, 3, 4)


def written_by(write, build, *arrays):
    """The file, its inputs and our own outputs."""
    inputs = {f"x{at}": Value(constant(x).type) for at, x in enumerate(arrays)}
    results = build(*inputs.values())
    results = [results] if isinstance(results, Value) else results
    graph = Graph(inputs, {f"y{at}": y for at, y in enumerate(results)})
    expected = interpret(layers.lower(graph, MICRO), arrays)
    return write(graph), dict(zip(inputs, map(np.asarray, arrays))), expected


def run(runner, file, runs):
    results = execute(RUNNERS[runner], Job(file.content), runs)
    assert not isinstance(results, RunFailure), results.message
    return [result.outputs for result in results]


def assert_agree(found, expected):
    for a, b in zip(found, expected, strict=True):
        (assert_floats_agree if b.dtype.kind == "f" else assert_same_bits)([a], [b])


@pytest.mark.parametrize("name", CASES)
def test_the_runtimes_compute_what_we_do(name):
    file, inputs, expected = written_by(write_tflite, *CASES[name])
    runners = ["litert", "litert-ref"]
    if RUNNERS["micro"].installed and not any(map(micro_lacks, file.nodes)):
        runners.append("micro")
    for runner in runners:
        assert_agree(run(runner, file, [inputs])[0], expected)


@pytest.mark.parametrize("runner", ["litert", "micro"])
def test_state_is_kept_between_runs(runner):
    if not RUNNERS[runner].installed:
        pytest.skip("TFLite Micro is not installed")
    x, old = (Value(TensorType(DType.FLOAT32, (2,))) for _ in range(2))
    state = State("total", np.float32([10, 20]), old, tosa.add(old, x))
    file = write_tflite(Graph({"x": x}, {"before": old}, (state,)))
    outputs = run(runner, file, [{"x": np.float32([1, 2])}] * 3)
    assert np.array(outputs).tolist() == [[[10, 20]], [[11, 22]], [[12, 24]]]


def test_everything_without_a_kernel_is_refused_in_one_message():
    x = Value(TensorType(DType.UINT64, (2,)))
    with sources("first"):
        real = tosa.cast(x, DType.FLOAT32)
    with sources("second"):
        total = tosa.Reduce("MAX", 0)(x)
    with pytest.raises(UnsupportedError, match=r"(?s)CAST of uint64.*'first'.*uint64.*'second'"):
        write_tflite(Graph({"x": x}, {"real": real, "total": total}))
