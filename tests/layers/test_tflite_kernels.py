"""Each quantised layer alone, under each TFLite profile, against the runtime that it reproduces."""

import numpy as np
import pytest

import samebits
from samebits.runners.litert import LiteRt, Micro
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.tflite_models import const, op, tensor, tflite_model

TRIALS = 4
PROFILES = ["micro", "litert-ref", "xnnpack"]
TYPES = ["int8", "uint8", "int16"]


class Maker:
    """Random tensors of one type.

    The first trial has powers of two for scales, which make ties common. Odd trials have one
    decimal digit, which makes near ties that show in which precision a ratio is computed.
    """

    def __init__(self, dtype, trial):
        self.dtype, self.trial, self.rng = dtype, trial, np.random.default_rng(trial)
        self.limits = np.iinfo(dtype)

    def spread(self, size, count=None):
        size = size * 2.0 ** self.rng.uniform(-1, 1, count)
        if self.trial % 2:
            decade = 10.0 ** np.floor(np.log10(size))
            return np.round(size / decade) * decade
        return size if self.trial else 2.0 ** np.round(np.log2(size))

    def parameters(self, reach):
        """A scale and a zero point that cover about `[-reach, reach]`."""
        if self.dtype == "int16":
            return self.spread(reach / 32768), 0
        return self.spread(reach / 128), self.limits.min + int(self.rng.integers(64, 192))

    def tensor(self, shape, reach=4.0):
        return tensor(self.dtype, shape, *self.parameters(reach))

    def like(self, x, shape):
        return tensor(self.dtype, shape, x.scale, x.zero_point)

    def values(self, shape):
        return self.rng.integers(self.limits.min, self.limits.max + 1, shape).astype(self.dtype)

    def every_value(self):
        return np.arange(self.limits.min, self.limits.max + 1).astype(self.dtype)[None]

    def pairs(self):
        """Every pair of bytes, or as many random pairs of words."""
        if self.dtype == "int16":
            return self.values((256, 256)), self.values((256, 256))
        return [x.copy() for x in np.broadcast_arrays(self.every_value(), self.every_value().T)]

    def fractions(self, shape, signed=False):
        """The output that TFLite prescribes for values in [0, 1], or else in [-1, 1]."""
        if self.dtype == "int16":
            return tensor("int16", shape, 2.0**-15)
        return tensor(self.dtype, shape, (1 + signed) / 256, self.limits.min + 128 * signed)

    def weights(self, x, shape, axis=0, per_channel=True, bias=None):
        """Weights and a bias, with which `x` gives results of about its own range."""
        channels = shape[axis]
        size = 1 / 64 / np.sqrt(np.prod(shape) / channels)
        scale = self.spread(size, channels if per_channel and self.dtype != "uint8" else None)
        stored, zero_point = self.rng.integers(-127, 128, shape).astype(np.int8), 0
        if self.dtype == "uint8":
            stored, zero_point = self.values(shape), int(self.rng.integers(120, 136))
        steps = np.float32(x.scale) * np.float32(scale)
        bias = bias or ("int64" if self.dtype == "int16" else "int32")
        offsets = (self.rng.uniform(-1, 1, channels) / steps).astype(bias)
        return const(stored, scale, zero_point, axis if np.ndim(scale) else 0), const(
            offsets, steps
        )


def runtime(model, numerics, micro_has_it):
    if numerics == "micro" and micro_has_it:
        pytest.importorskip("tflite_micro")
        return Micro(model)
    return LiteRt(model, kernels="xnnpack" if numerics == "xnnpack" else "reference")


def results(operator, arrays, numerics, micro_has_it=True):
    model = tflite_model(operator)
    session = samebits.Session(model, backend="reference", numerics=numerics)
    inputs = {info.name: x for info, x in zip(session.inputs, arrays, strict=True)}
    return list(session.run(inputs).values()), runtime(model, numerics, micro_has_it).run(inputs)


def check(case, dtype, numerics, in_micro, maker=Maker):
    for trial in range(TRIALS):
        operator, *arrays = case(maker(dtype, trial))
        assert_same_bits(*results(operator, arrays, numerics, dtype in in_micro.split()))


CASES = {}


def case(name, in_micro="int8 int16", in_litert="int8 uint8 int16"):
    def register(make):
        CASES[name] = make, in_micro, in_litert
        return make

    return register


def unary(kind, in_micro, in_litert, reach=4.0, positive=False, **options):
    @case(" ".join([kind, *map(str, options.values())]), in_micro, in_litert)
    def make(m):
        values = m.every_value()
        x, y = m.tensor(values.shape), m.tensor(values.shape, reach)
        if kind in ("LOGISTIC", "TANH"):
            x = (
                tensor("int16", values.shape, 2.0**-12)
                if m.trial == 1 and m.dtype == "int16"
                else x
            )
            y = m.fractions(values.shape, kind == "TANH")
        if kind == "RELU6" and m.dtype in in_micro.split():
            y = m.like(x, values.shape)  # Micro's kernel ignores the output's scale
        return op(kind, [x], y, **options), np.maximum(values, x.zero_point) if positive else values


unary("ABS", "int8 int16", "int8 int16")
unary("ELU", "int8", "int8")
unary("EXP", "", "int8 int16", reach=20)
unary("GELU", "", "int8 uint8", approximate=False)
unary("GELU", "", "int8 uint8", approximate=True)
unary("HARD_SWISH", "int8", "int8 uint8")
unary("LEAKY_RELU", "int8 int16", "int8 uint8 int16", alpha=0.2)
unary("LEAKY_RELU", "int8 int16", "int8 uint8 int16", alpha=-0.5)
unary("LOG", "", "int8 int16")
unary("LOGISTIC", "int8 int16", "int8 uint8 int16")
unary("RELU", "int8 int16", "int8 uint8 int16")
unary("RELU6", "int8 int16", "int8 uint8 int16")
unary("RELU_0_TO_1", "", "int8 uint8")
unary("RELU_N1_TO_1", "", "int8 uint8")
unary("RSQRT", "int8 int16", "int8 int16", positive=True)
unary("SQRT", "", "int8 int16", positive=True)
unary("TANH", "int8 int16", "int8 uint8 int16")
unary("QUANTIZE", "int8 int16", "int8 uint8 int16")


def binary(kind, in_micro, in_litert, reach=8.0, **options):
    @case(" ".join([kind, *options.values()]), in_micro, in_litert)
    def make(m):
        first, second = m.pairs()
        a, b, y = m.tensor(first.shape), m.tensor(first.shape, 3), m.tensor(first.shape, reach)
        if kind == "DIV":  # the kernel shifts by too many bits when the quotient is tiny
            second = np.where(second == b.zero_point, second + 1, second)
            top, bottom = (
                (x.astype(int) - t.zero_point) * t.scale for x, t in ((first, a), (second, b))
            )
            tiny = abs(top / bottom) < y.scale / 2
            first, second = (
                np.where(tiny, m.limits.max, x).astype(m.dtype) for x in (first, second)
            )
        if kind == "PRELU" and m.dtype == "int16":
            b, second = tensor("int8", b.shape, 0.013), second.astype(np.int8)
        general = {"potScaleInt16": False} if kind in ("ADD", "SUB") else {}
        return op(kind, [a, b], y, **options, **general), first, second


binary("ADD", "int8 int16", "int8 uint8 int16")
binary("ADD", "int8 int16", "int8 uint8 int16", fusedActivationFunction="RELU_N1_TO_1")
binary("SUB", "int8 int16", "int8 uint8 int16")
binary("MUL", "int8 int16", "int8 uint8 int16")
binary("DIV", "int8", "int8 uint8 int16")
binary("PRELU", "int8 int16", "int8 uint8")
binary("SQUARED_DIFFERENCE", "int8 int16", "int8", reach=30)
binary("MAXIMUM", "int8 int16", "int8 uint8 int16")
binary("MINIMUM", "int8 int16", "int8 uint8 int16")


@case("QUANTIZE from float")
def quantize(m):
    x, y = tensor("float32", [1, 4096]), m.tensor([1, 4096])
    halves = m.rng.integers(3 * m.limits.min - 600, 3 * m.limits.max, x.shape) / 2
    return op("QUANTIZE", [x], y), (halves * np.float32(y.scale)).astype(np.float32)


@case("QUANTIZE to another width", in_litert="int8 int16")
def requantize(m):
    values, other = m.every_value(), Maker("int8" if m.dtype == "int16" else "int16", m.trial)
    return op("QUANTIZE", [m.tensor(values.shape)], other.tensor(values.shape, 3)), values


@case("QUANTIZE to the other sign", "int8 uint8", "int8 uint8")
def change_sign(m):
    values, other = m.every_value(), Maker("int8" if m.dtype == "uint8" else "uint8", m.trial)
    x, y = m.tensor(values.shape), other.tensor(values.shape, 3)
    return op("QUANTIZE", [x], y), values


@case("DEQUANTIZE", "int8 uint8 int16")
def dequantize(m):
    values = m.every_value()
    return op("DEQUANTIZE", [m.tensor(values.shape)], tensor("float32", values.shape)), values


@case("CONV_2D")
def convolution(m, bias=None):
    x, y = m.tensor([2, 19, 20, 5]), m.tensor([2, 10, 20, 24])
    inputs = [x, *m.weights(x, (24, 3, 2, 5), bias=bias)]
    options = {"strideH": 2, "dilationWFactor": 2, "fusedActivationFunction": m.trial % 2}
    return op("CONV_2D", inputs, y, **options), m.values(x.shape)


case("CONV_2D with an int32 bias", "int16", "int16")(lambda m: convolution(m, "int32"))


@case("DEPTHWISE_CONV_2D")
def depthwise(m):
    x, y = m.tensor([2, 19, 20, 8]), m.tensor([2, 19, 10, 16])
    inputs = [x, *m.weights(x, (1, 3, 3, 16), axis=3)]
    return op("DEPTHWISE_CONV_2D", inputs, y, strideW=2, depthMultiplier=2), m.values(x.shape)


@case("TRANSPOSE_CONV")
def transposed(m):
    x, y = m.tensor([2, 9, 7, 5]), m.tensor([2, 18, 21, 8])
    weights, bias = m.weights(x, (8, 3, 4, 5))
    inputs = [list(y.shape), weights, x, bias]
    return op("TRANSPOSE_CONV", inputs, y, strideH=2, strideW=3), m.values(x.shape)


@case("FULLY_CONNECTED")
def fully_connected(m, bias=None):
    x, y = m.tensor([300, 7]), m.tensor([300, 64])
    inputs = [x, *m.weights(x, (64, 7), per_channel=m.trial % 2, bias=bias)]
    return op("FULLY_CONNECTED", inputs, y), m.values(x.shape)


case("FULLY_CONNECTED with an int32 bias", "int16", "int16")(lambda m: fully_connected(m, "int32"))


@case("BATCH_MATMUL", in_litert="int8 int16")
def batch_matmul(m):
    a, b, y = m.tensor([2, 1, 50, 6]), m.tensor([3, 6, 60]), m.tensor([2, 3, 50, 60], 30)
    b.zero_point *= m.trial // 2 % 2  # XNNPACK takes only symmetric ones
    return op("BATCH_MATMUL", [a, b], y), m.values(a.shape), m.values(b.shape)


def pool(kind):
    @case(kind)
    def make(m):
        x = m.tensor([2, 21, 20, 8])
        options = {"filterHeight": 2 + m.trial, "filterWidth": 2, "strideH": 2}
        return op(kind, [x], m.like(x, [2, 11, 20, 8]), **options), m.values(x.shape)


pool("AVERAGE_POOL_2D")
pool("MAX_POOL_2D")


@case("MEAN")
def mean(m):
    x, y = m.tensor([40, 2 + m.trial, 2, 160]), m.tensor([40, 1, 1, 160], 2)
    return op("MEAN", [x, [1, 2]], y, keepDims=True), m.values(x.shape)


@case("SOFTMAX")
def softmax(m):
    x = m.tensor([1000, 3 + 9 * m.trial], 10)
    return op("SOFTMAX", [x], m.fractions(x.shape), beta=1 + m.trial / 7), m.values(x.shape)


@case("SOFTMAX to int16", "int8", "int8 uint8")
def wide_softmax(m):
    x = m.tensor([1000, 3 + 9 * m.trial], 10)
    return op("SOFTMAX", [x], tensor("int16", x.shape, 2.0**-16, -32768)), m.values(x.shape)


def resize(kind, in_micro, **flags):
    @case(" ".join([kind, *flags]), in_micro)
    def make(m):
        x, size = m.tensor([2, 9, 12, 5]), [(18, 48), (31, 7), (1, 33), (20, 29)][m.trial % 4]
        return op(kind, [x, list(size)], m.like(x, [2, *size, 5]), **flags), m.values(x.shape)


for _flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
    resize("RESIZE_BILINEAR", "int8", **_flags)
    resize(
        "RESIZE_NEAREST_NEIGHBOR", "" if "halfPixelCenters" in _flags else "int8 int16", **_flags
    )


def _forms():
    for name, (_, in_micro, in_litert) in CASES.items():
        for dtype in TYPES:
            delegated = dtype != "int16" and name != "QUANTIZE to the other sign"
            for numerics in PROFILES if delegated else PROFILES[:2]:  # see docs/numerics.md
                if dtype in in_litert.split() or (
                    numerics == "micro" and dtype in in_micro.split()
                ):
                    yield name, dtype, numerics


@pytest.mark.parametrize(("name", "dtype", "numerics"), list(_forms()))
def test_same_bits_as_the_runtime(name, dtype, numerics):
    make, in_micro, _ = CASES[name]
    check(make, dtype, numerics, in_micro)


class AtTheEnds(Maker):
    def parameters(self, reach):
        return super().parameters(reach)[0], int(
            self.rng.choice([self.limits.min, self.limits.max])
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "numerics"),
    # DIV's case steps over the divisor's zero point, which has no room here.
    [form for form in _forms() if form[1] != "int16" and form[0] != "DIV"],
)
def test_zero_points_at_the_ends(name, dtype, numerics):
    make, in_micro, _ = CASES[name]
    check(make, dtype, numerics, in_micro, AtTheEnds)


@pytest.mark.parametrize(
    "scales", [(0.7, 0.9, 0.6), (0.3, 0.7, 0.2), (0.7, 0.7, 0.7), (0.9, 0.9, 0.9)]
)
def test_scales_are_multiplied_in_float64(scales):
    """Older releases rounded the product to float32, which these scales would show."""
    values = Maker("uint8", 0).every_value()
    x, y = (
        tensor("uint8", [1, 1, 256, 1], scales[0], 128),
        tensor("uint8", [1, 1, 256, 256], scales[2], 128),
    )
    weights = const(values.reshape(256, 1, 1, 1), scales[1], 128)
    bias = const(np.zeros(256, np.int32), scales[0] * scales[1])
    operator = op("CONV_2D", [x, weights, bias], y)
    assert_same_bits(*results(operator, [values.reshape(x.shape)], "micro", micro_has_it=False))


@pytest.mark.parametrize("flags", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str)
@pytest.mark.parametrize("size", [(18, 48), (31, 7), (1, 33)])
def test_float_resize(size, flags):
    x, y = tensor("float32", [2, 9, 12, 5]), tensor("float32", [2, *size, 5])
    real = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    assert_floats_agree(
        *results(op("RESIZE_BILINEAR", [x, list(size)], y, **flags), [real], "micro")
    )


@pytest.mark.parametrize("kind", ["EQUAL", "NOT_EQUAL", "GREATER", "LESS_EQUAL"])
def test_comparisons_of_int16(kind):
    """Micro has only GREATER, and never sets the scales that it uses."""
    first, second = (x >> 8 for x in Maker("int16", 0).pairs())
    inputs = [tensor("int16", first.shape, scale) for scale in (1e-4, 2e-4)]
    operator = op(kind, inputs, tensor("bool", first.shape))
    assert_same_bits(*results(operator, [first, second], "micro", micro_has_it=False))


def hybrid_operator(kind, per_channel, asymmetric, rng):
    x_shape, w_shape, axis, y_shape = {
        "CONV_2D": ([2, 7, 6, 5], [4, 3, 3, 5], 0, [2, 7, 6, 4]),
        "DEPTHWISE_CONV_2D": ([2, 7, 6, 4], [1, 3, 3, 4], 3, [2, 7, 6, 4]),
        "TRANSPOSE_CONV": ([2, 7, 6, 5], [4, 3, 3, 5], 0, [2, 7, 6, 4]),
        "FULLY_CONNECTED": ([9, 20], [4, 20], 0, [9, 4]),
        "BATCH_MATMUL": ([2, 9, 20], [20, 4], 1, [2, 9, 4]),
    }[kind]
    scale = rng.uniform(0.01, 0.02, 4 if per_channel else None)
    weights = const(rng.integers(-127, 128, w_shape).astype(np.int8), scale, 0, axis)
    x, bias = tensor("float32", x_shape), rng.normal(size=4).astype(np.float32)
    inputs = {"TRANSPOSE_CONV": [y_shape, weights, x, bias], "BATCH_MATMUL": [x, weights]}
    options = {} if asymmetric is None else {"asymmetricQuantizeInputs": asymmetric}
    return op(kind, inputs.get(kind, [x, weights, bias]), tensor("float32", y_shape), **options), x


@pytest.mark.parametrize(
    ("kind", "per_channel", "asymmetric"),
    [
        ("CONV_2D", False, None),
        ("CONV_2D", True, None),
        ("DEPTHWISE_CONV_2D", True, None),
        ("TRANSPOSE_CONV", True, None),
        *[(k, c, a) for k in ("FULLY_CONNECTED", "BATCH_MATMUL") for c in (0, 1) for a in (0, 1)],
    ],
)
def test_hybrid_layers_quantise_their_input_as_litert_does(kind, per_channel, asymmetric):
    """The bound is far below what quantising the input changes, so float arithmetic would fail."""
    rng = np.random.default_rng(0)
    operator, x = hybrid_operator(kind, per_channel, asymmetric, rng)
    real = rng.normal(0.5, 1, x.shape).astype(np.float32)
    assert_floats_agree(*results(operator, [real], "litert-ref"))
    real[0] = 0
    assert_floats_agree(*results(operator, [real], "litert-ref"))
