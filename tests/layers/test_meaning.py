"""What layers mean, whichever rule computes them."""

from dataclasses import replace
from fractions import Fraction
from math import floor

import numpy as np
import pytest

from samebits import layers
from samebits.errors import InvalidModelError
from samebits.ir import DType, Quantization, constant
from samebits.layers.scaling import scaled
from samebits.numerics.profiles import PROFILES
from samebits.numerics.rounding import fixed_point
from samebits.tosa import Window
from tests.layers.running import lowered, run_layer
from tests.support.checks import run_everywhere

HALF = Fraction(1, 2)


def up(x):
    return floor(x + HALF)


def away(x):
    return up(x) if x > 0 else -up(-x)


@pytest.mark.parametrize("ratio", [3.0, 0.75, 0.25, 0.3, 2.0**-7, 0.0123])
def test_rounding_rules_follow_their_formulas(ratio):
    multiplier, shift = map(int, fixed_point(ratio))
    first, second = 2 ** min(shift, 31), 2 ** max(shift - 31, 0)
    formulas = {
        "single": lambda x: up(Fraction(x * multiplier, 2**shift)),
        "double": lambda x: away(Fraction(up(Fraction(x * multiplier, first)), second)),
        "double-up": lambda x: up(Fraction(up(Fraction(x * multiplier, first)), second)),
        "fp32": lambda x: round(np.float32(x) * np.float32(ratio)),
        "fp64": lambda x: away(Fraction(x * ratio)),
    }
    values = range(-700, 700)
    for rule, formula in formulas.items():
        found = scaled(constant(values, DType.INT32), rule, ratio).data
        assert found.tolist() == list(map(formula, values)), rule


SPECIAL = [-7, -3, -1, -0.5, -0.0, 0.0, 0.1, 1, 2.5, 3, 1e4, 3e30, np.inf, -np.inf]


@pytest.mark.parametrize(
    ("function", "oracle"),
    [("atan2", np.arctan2), ("floor_mod", np.mod), ("truncated_mod", np.fmod), ("pow", np.power)],
)
def test_float_functions_of_two(function, oracle):
    a, b = (np.array(x, np.float32) for x in np.meshgrid(SPECIAL, SPECIAL))
    with np.errstate(all="ignore"):
        expected = oracle(a, b)
    # NumPy's functions come from the C library, and differ from ours in the last bits.
    np.testing.assert_allclose(run_layer(layers.Binary(function), a, b), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8"])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        ("floor_div", np.floor_divide),
        ("floor_mod", np.mod),
        ("truncated_mod", np.fmod),
        ("pow", np.power),
    ],
)
def test_integer_functions_of_two(function, oracle, dtype):
    seconds = [1, 2, 3, 7] if function == "pow" else [-7, -2, -1, 1, 2, 3, 7]
    a, b = (x.astype(dtype) for x in np.meshgrid(np.arange(-20, 21), seconds))
    np.testing.assert_array_equal(run_layer(layers.Binary(function), a, b), oracle(a, b))


@pytest.mark.parametrize(("dtype", "exponent"), [("i1", -128), ("u1", 128)])
def test_an_integer_power_takes_every_exponent(dtype, exponent):
    x, n = np.array([[2], [exponent]], dtype)
    assert run_layer(layers.Binary("pow"), x, n).tolist() == [0]
    assert run_layer(lambda x: layers.binary("pow", x, constant(n)), x).tolist() == [0]


def test_a_mean_of_plain_bytes_does_not_wrap():
    assert run_layer(layers.Mean((0,)), np.full(300, -99, np.int8)).tolist() == [-99]


def test_a_clip_of_int64_keeps_every_bit():
    x = np.array([-(2**63), 2**63 - 1], np.int64)
    found = run_layer(layers.Clip(activation=layers.Bounds(2**53 + 1)), x)
    assert found.tolist() == [2**53 + 1, 2**63 - 1]


@pytest.mark.parametrize(
    "layer", [layers.Unary("hard_sigmoid", (np.nan, 0)), layers.Softmax(0, np.nan)]
)
def test_a_real_function_refuses_plain_integers(layer):
    with pytest.raises(InvalidModelError, match="uint16 input is not allowed"):
        run_layer(layer, np.zeros(3, np.uint16))


UNARY = ["abs", "neg", "exp", "sigmoid", "tanh", "hard_swish", "elu", "gelu", "erf", "square"]
BINARY = ["add", "sub", "mul", "maximum", "minimum", "prelu", "squared_difference"]
LAYERS = [
    *map(layers.Unary, UNARY),
    *map(layers.Binary, BINARY),
    layers.Unary("leaky_relu", (0.1,)),
    layers.Clip(activation=layers.Bounds(-1, 2)),
    layers.Softmax(3),
    layers.Mean((1, 2)),
    layers.AveragePooling((6, 5)),
    layers.AveragePooling((2, 3), Window((2, 1))),
    layers.AveragePooling((3, 3), Window(padding=((1, 1), (1, 1)))),
    layers.AveragePooling((2, 2), Window(dilation=(2, 2))),
    layers.ImageResize((12, 10), half_pixel_centers=True),
    layers.ImageResize((7, 9), "nearest"),
    layers.BatchMatMul(),
]


def quantised_case(layer, dtype, rng):
    """Operands and a result whose scales all differ."""
    count = 2 if isinstance(layer, layers.Binary | layers.BatchMatMul) else 1
    unit = 1 if dtype.bits == 8 else 1 / 256
    middle = (dtype.min + dtype.max + 1) // 2
    a, b, y = (
        Quantization.of(dtype, scale * unit, middle + (offset if dtype.bits == 8 else 0))
        for scale, offset in ((0.021, 5), (0.017, -9), (0.03, -20))
    )
    arrays = [
        rng.integers(dtype.min, dtype.max, (2, 6, 5, 5)).astype(dtype.numpy) for _ in range(count)
    ]
    return replace(layer, output=y), arrays, [a, b][:count]


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_every_profile_honours_unusual_scales(layer, dtype):
    """To one step, or for int16 to 1/128 of an 8-bit step: its tables have only 513 entries."""
    quantised, arrays, parameters = quantised_case(layer, dtype, np.random.default_rng(0))
    reals = [
        np.float32((x.astype(int) - q.zero_point) * q.scale) for x, q in zip(arrays, parameters)
    ]
    y = quantised.output
    ideal = np.clip(run_layer(layer, *reals) / y.scale + y.zero_point, dtype.min, dtype.max)
    ignores_scales = isinstance(layer, layers.AveragePooling) or (
        isinstance(layer, layers.Softmax) and dtype is DType.UINT8
    )
    limit = 1 if dtype.bits == 8 else 2
    if dtype is DType.INT16 and layer.name == "SquaredDifference":
        limit = 8  # TFLite rounds both operands to 1.4 output steps, at a slope of up to 4
    for name, profile in PROFILES.items():
        if not (profile.legalize and ignores_scales):
            found = run_layer(quantised, *arrays, quantizations=parameters, numerics=name)
            assert abs(found - ideal).max() <= limit, name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("numerics", PROFILES)
def test_compiled_code_gives_the_same_bits(numerics, dtype):
    for layer in [*LAYERS[1::2], layers.Binary("div")]:
        quantised, arrays, parameters = quantised_case(layer, dtype, np.random.default_rng(0))
        run_everywhere(lowered(quantised, arrays, parameters, numerics), arrays)
