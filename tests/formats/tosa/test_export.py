"""What TOSA lacks is exported with the same bits, or reported, or refused."""

import numpy as np
import pytest

from samebits import tosa
from samebits.errors import UnsupportedError
from samebits.formats.mlir.writer import write_mlir
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.validator import validate
from samebits.ir import (
    DType,
    Graph,
    Quantization,
    State,
    TensorType,
    Value,
    constant,
    interpret,
    sources,
)
from samebits.layers.binary import BINARY_FUNCTIONS
from samebits.layers.scaling import rescale, rounded, scaled
from samebits.passes.approximations import recording
from samebits.runners import tosa_tools
from samebits.runners.runtime import Job
from tests.formats.tosa.graphs import graph_of, noise, read_back, run_as
from tests.formats.tosa.tools import needs_tosa_tools
from tests.support.checks import assert_floats_agree, assert_same_bits

I8, I16, I32, I64, U8, F32 = map(DType, ["int8", "int16", "int32", "int64", "uint8", "float32"])
OUTPUT = Quantization.of(I8, 1.0, -7)
RATIOS = np.array([2.0**-5, 0.00371, 1e-11, 0.9, 3.3], np.float32)
EVERY_BYTE = np.arange(-128, 128, dtype="i1")
# Every accumulator near the 256 levels of the first two ratios, and the ends of int32.
TOTALS = np.r_[-36000:37000, -(2**31), 2**31 - 1].astype("i4")[:, None].repeat(5, 1)
HALVES = np.r_[np.arange(-8, 8) / 4, -0.0, 0.49999997, 2**23 + 1, np.inf, np.nan].astype("f4")
ENDS = np.array([-(2**31), 1 - 2**31, -(2**30), -8, -1, 0, 1, 7, 2**30, 2**31 - 2, 2**31 - 1], "i4")
REPEATING = abs(noise("i4", 2, 300, reach=99))
SIZES = np.array([0, 0.3, 0.5, 1, 1.5, 3, 41, 1e7, 3e19, np.finfo("f4").max, np.inf], "f4")
REALS = np.r_[SIZES, -SIZES, np.float32(np.nan)]
PADDED = tosa.Window(padding=((1, 1), (1, 0)))


def steps(x, scale):
    return tosa.mul(tosa.cast(x, F32), scale)


def count_down(n, x):
    return tosa.while_loop(
        lambda i, _: [tosa.reshape(tosa.greater(tosa.cast(n, I64), i), [1])],
        lambda i, y: [tosa.add(i, 1), tosa.add(y, tosa.cast(i, U8))],
        [constant(0, I64), x],
    )


EXACT = {
    "fp32 scaling": (lambda x: scaled(x, "fp32", RATIOS, OUTPUT), TOTALS),
    "fp64 scaling": (lambda x: scaled(x, "fp64", RATIOS.astype("f8"), OUTPUT), TOTALS),
    "float sum": (
        lambda a, b: rounded(tosa.fma(tosa.cast(a, F32), 0.3, steps(b, 0.7)), OUTPUT),
        EVERY_BYTE[:, None],
        EVERY_BYTE[None],
    ),
    "float by channel": (lambda x: rounded(tosa.sin(steps(x, RATIOS)), OUTPUT), noise("i1", 99, 5)),
    "float of int16": (lambda x: tosa.cast(tosa.sqrt(steps(x, 7.0)), I16), noise("i2", 500)),
    "wide table": (tosa.Table(noise("i4", 256)), EVERY_BYTE),
    "unsigned table": (tosa.Table(noise("u1", 256)), EVERY_BYTE),
    "bool table": (tosa.Table(noise("?", 256)), EVERY_BYTE),
    "narrow arithmetic": (
        lambda a, b: [tosa.add(a, b), tosa.maximum(a, b), tosa.greater(a, b), tosa.absolute(a)],
        noise("i1", 40, 1),
        noise("i1", 1, 30),
    ),
    "unsigned": (
        lambda x: [
            tosa.mul(x, x),
            tosa.Clamp(9, 200)(x),
            tosa.cast(x, I32),
            tosa.MaxPool((2, 2), PADDED)(x),
            tosa.ArgMax(1)(x),
            tosa.pad(tosa.Reverse(2)(x), [(0, 1)] * 4, 255),
            rescale(x, (1 << 30, 31), U8, 200, 130),
            rescale(rescale(x, (1 << 30, 30), I8, 128), (3 << 29, 31), U8, 0, 128),
        ],
        noise("u1", 1, 5, 4, 3),
    ),
    "int32 clamp, argmax and product": (
        lambda x: [tosa.Clamp(-5, 7)(x), tosa.ArgMax(0)(x), tosa.Reduce("PRODUCT", 0)(x)],
        noise("i4", 7, 3, reach=9),
    ),
    "int64": (
        lambda x: [
            tosa.add(tosa.intdiv(x, 100), 3),
            tosa.minimum(x, 2**62),
            tosa.greater([[2**62], [7], [-(2**62)]], x),
            BINARY_FUNCTIONS["floor_mod"](x, constant([-7], I64)),
            BINARY_FUNCTIONS["truncated_mod"](x, tosa.Reverse(0)(x)),
        ],
        ENDS.astype("i8"),
    ),
    "low bits of int64": (
        lambda x: [
            tosa.cast(tosa.sub(tosa.mul(tosa.CumSum(0)(x), x), 2**40 + 1), I32),
            tosa.cast(tosa.Reduce("SUM", 0)(tosa.absolute(x)), I16),
        ],
        ENDS.astype("i8"),
    ),
    "comparisons of int64 sums": (
        lambda a, b: [
            *(op(tosa.add(a, 1), b) for op in (tosa.equal, tosa.greater, tosa.greater_equal)),
            tosa.cast(tosa.add(a, b), DType.BOOL),
            tosa.greater(tosa.Reduce("SUM", 1)(tosa.sub(b, a)), 2**33),
        ],
        ENDS.astype("i8")[:, None],
        ENDS.astype("i8")[None],
    ),
    "int32 that wraps": (
        lambda a, b: [
            *(op(a, b) for op in (tosa.add, tosa.sub, tosa.mul, tosa.intdiv)),
            *(op(a) for op in (tosa.negate, tosa.absolute, tosa.CumSum(0))),
            tosa.Reduce("SUM", 1)(tosa.maximum(a, b)),
        ],
        ENDS[:, None],
        ENDS[None],
    ),
    "int32 product that wraps": (tosa.MatMul(), noise("i4", 2, 3, 4), noise("i4", 2, 4, 5)),
    "int8 product that wraps": (
        tosa.MatMul(127, 127),
        np.full((1, 1, 40000), -128, "i1"),
        np.full((1, 40000, 1), -128, "i1"),
    ),
    "bias that wraps": (
        tosa.Conv(PADDED, 3),
        noise("i1", 1, 5, 4, 6),
        noise("i1", 2, 2, 2, 6),
        np.array([-(2**31), 2**31 - 1], "i4"),
    ),
    "steep table": (tosa.Table(noise("i2", 513)), noise("i2", 300)),
    "repeated scatter indices": (
        lambda x, n, y: [tosa.Scatter()(x, at, y) for at in (n, constant(REPEATING))],
        noise("i2", 2, 400, 3),
        REPEATING,
        noise("i2", 2, 300, 3),
    ),
    "more updates than rows": (
        tosa.Scatter(),
        noise("?", 1, 2, 3),
        np.array([[1, 0, 1, 1]], "i4"),
        noise("?", 1, 4, 3),
    ),
    "int64 from argmax": (lambda x: tosa.cast(tosa.ArgMax(1)(x), I64), noise("i1", 3, 9)),
    "grouped convolution": (
        tosa.Conv(PADDED, 3, -2, groups=2),
        noise("i1", 1, 5, 4, 6),
        noise("i1", 4, 2, 2, 3),
        noise("i4", 4, reach=99),
    ),
    "wide weights": (
        tosa.Conv(PADDED, 200),
        noise("u1", 1, 5, 4, 6),
        noise("i2", 4, 2, 2, 6),
        noise("i4", 1, reach=99),
    ),
    "int32 product": (
        tosa.MatMul(),
        noise("i4", 2, 3, 4, reach=9000),
        noise("i4", 2, 4, 5, reach=9000),
    ),
    "int16 by int8": (
        lambda a, b: tosa.cast(tosa.transpose(tosa.MatMul(0, 5)(a, b), (0, 2, 1)), I32),
        noise("i2", 2, 3, 1),
        noise("i1", 2, 1, 5),
    ),
    "cropped transposed convolution": (
        tosa.TransposeConv((2, 2), ((-3, 0), (1, -2)), 1, 0, groups=2),
        noise("i1", 1, 4, 4, 2),
        noise("i1", 2, 2, 2, 1),
        noise("i4", 2, reach=99),
    ),
    "rescale forms": (
        lambda x: [
            rescale(x, ([[1 << 30], [3 << 29]], [[40], [12]]), I16, 0, 99, True),
            rescale(x, (3 << 29, 20), I32),
            rescale(x, (3 << 29, 31), I32),
            rescale(x, ([1 << 30] * 50, [10, 50] * 25), I8),
        ],
        noise("i4", 2, 50) >> np.arange(50, dtype="i4") % 31,
    ),
    "resize beyond the limits": (
        lambda x: [
            tosa.Resize(tosa.Sampling(2, 1, 17), tosa.Sampling(9, 3000, 1001, -5), b)(x)
            for b in (False, True)
        ],
        noise("i1", 1, 20, 3, 2),
    ),
    "indices and counts out of range": (
        lambda x, n: [tosa.Gather()(x, n), tosa.logical_left_shift(n, n)],
        noise("i2", 2, 5, 3),
        noise("i4", 2, 30, reach=40),
    ),
    "dynamic slice": (
        tosa.DynamicSlice((2, 3, 4)),
        noise("i1", 4, 3, 6),
        np.array([1, 5, 9], "i4"),
    ),
    "top k": (
        lambda x: [*tosa.TopK(4, 1).apply(x), *tosa.TopK(9, 1, False).apply(x)],
        noise("i1", 3, 9, reach=2),
    ),
    "long concat": (lambda x: tosa.concat([x] * 70, 0), noise("i1", 2)),
    "computed fill": (lambda x, fill: tosa.pad(x, [(1, 2)], fill), noise("i4", 3), noise("i4", 1)),
    "loop": (count_down, np.array(9, "i1"), noise("u1", 4)),
    "branch": (
        lambda flag, x: tosa.cond_if(
            flag, lambda: [tosa.bitwise_not(x), x], lambda: [x, constant([1] * 3, I64)]
        ),
        np.array([True]),
        noise("i8", 3, reach=99),
    ),
}
EXACT_IN_FLOATS = {
    "rounding": (lambda x: [tosa.rint(x), tosa.round_away(x)], HALVES),
    "casts": (
        lambda x: [tosa.cast(x, U8), tosa.cast(tosa.cast(x, DType.BOOL), F32)],
        np.array([-3, 0, 2.5, 200.5, 999, np.nan, np.inf], "f4"),
    ),
    "remainder": (tosa.fmod, REALS[:, None], REALS[abs(REALS) >= 1.5][None]),
    "remainder of fractions": (tosa.fmod, noise("f4", 99, 1) * 1e20, noise("f4", 1, 30)),
    "int64 sums": (
        lambda x: [tosa.cast(y, F32) for y in (tosa.sub(1, x), tosa.CumSum(0)(x))],
        ENDS.astype("i8"),
    ),
    "halving and squaring": (lambda x: [tosa.divide(x, 4.0), tosa.power(x, 2.0)], noise("f4", 9)),
    "top k": (
        lambda x: [*tosa.TopK(3, 0).apply(x), *tosa.TopK(21, 0, False).apply(x)][1::2],
        HALVES,
    ),
}
APPROXIMATE = {
    "divide": lambda x: tosa.divide(x, 3.0),
    "sqrt": lambda x: tosa.sqrt(tosa.absolute(x)),
    "fma": lambda x: tosa.fma(x, x, x),
    "expm1": lambda x: tosa.expm1(tosa.mul(x, 0.02)),
    "log1p": lambda x: tosa.log1p(tosa.mul(x, 0.05)),
    "atan": tosa.atan,
    "cumulative sum": tosa.CumSum(0),
}
CASES = [pytest.param(case, "PRO-INT", id=name) for name, case in EXACT.items()]
CASES += [
    pytest.param(case, "PRO-FP", id=f"float {name}") for name, case in EXACT_IN_FLOATS.items()
]


def exported(function, arrays):
    with sources("the node"):
        graph = graph_of(function, arrays)
    with recording() as approximations:
        return export_module(graph), interpret(graph, arrays), list(approximations)


@pytest.mark.parametrize(("case", "profile"), CASES)
def test_export_keeps_the_bits(case, profile):
    module, expected, approximations = exported(case[0], case[1:])
    needs = validate(module)
    assert (needs.profiles[-1], needs.level, approximations) == (profile, "8K", [])
    assert_same_bits(run_as(read_back(module), case[1:], expected), expected)


@needs_tosa_tools
@pytest.mark.parametrize(("case", "profile"), CASES)
def test_arms_model_gives_the_same_bits_by_way_of_mlir(case, profile):
    module, expected, _ = exported(case[0], case[1:])
    model = tosa_tools.ReferenceModel(Job(tosa_tools.serialize(write_mlir(module).encode())))
    found = model.run({x.name: a.astype(x.dtype) for x, a in zip(module.main.inputs, case[1:])})
    assert_same_bits([y.astype(like.dtype) for y, like in zip(found, expected)], expected)


@pytest.mark.parametrize("name", APPROXIMATE)
def test_a_place_that_cannot_keep_the_bits_is_listed(name):
    arrays = [noise("f4", 50)]
    module, expected, (approximation,) = exported(APPROXIMATE[name], arrays)
    assert approximation.sources == ("the node",) and name in approximation.description
    assert_floats_agree(run_as(read_back(module), arrays, expected), expected, 1e-6)


def on_arms_model(function, *arrays):
    """Its results, and ours."""
    module, expected, _ = exported(function, arrays)
    model = tosa_tools.ReferenceModel(Job(flatbuffer.encode(module)))
    return model.run({x.name: a for x, a in zip(module.main.inputs, arrays)}), expected


@needs_tosa_tools
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_power_is_defined_for_every_base_and_exponent(is_constant):
    x, y = REALS[abs(REALS) != np.finfo("f4").max, None], REALS[None]
    (found,), _ = on_arms_model(lambda a, b: tosa.power(a, y if is_constant else b), x, y)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype("f8"), y).astype("f4")
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-38)  # TOSA's bound for POW
    assert np.all((np.signbit(found) == np.signbit(expected)) | np.isnan(expected))


@needs_tosa_tools
def test_a_float16_divisor_may_be_too_small_for_a_reciprocal():
    a, b = np.float16([2**-22, 60000]), np.float16([2**-24, 30000])
    assert_same_bits(on_arms_model(tosa.divide, a, b)[0], [np.float16([4, 2])])


@needs_tosa_tools
def test_a_whole_quotient_or_root_is_not_rounded_to_its_neighbour():
    def rounded_both_ways(x, n):
        return [op(y) for op in (tosa.floor, tosa.ceil) for y in (tosa.divide(x, n), tosa.sqrt(x))]

    n = np.arange(1, 200, dtype="f4")
    assert_same_bits(on_arms_model(rounded_both_ways, n * n, n)[0], [n] * 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tosa.mul(x, 100),
        lambda x: tosa.greater(tosa.mul(x, x), 0),
        lambda x: tosa.cast(x, DType.UINT32),
        lambda x: [x, constant([2**40], I64)],
    ],
)
def test_a_wide_result_that_some_int32_input_takes_beyond_int32_is_refused(function):
    with pytest.raises(UnsupportedError, match=r"(?s)may not fit.*Compute in int32"):
        exported(function, [noise("i8", 3, reach=9)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tosa.mul(tosa.cast(x, I64), 3), "int64 values that may not fit"),
        (lambda x: tosa.greater(tosa.mul(tosa.cast(x, I64), 3), 0), "int64 values.*'the node'"),
        (lambda x: tosa.TopK(300, 0).apply(x), "top 300"),
        (lambda x: tosa.clz(tosa.cast(x, I8)), "CLZ in TOSA.*input int8.*'the node'"),
    ],
)
def test_what_has_no_form_in_tosa_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=message):
        exported(function, [noise("i4", 400)])


@needs_tosa_tools
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "i4", "f4"])
def test_state_of_any_type_becomes_variables(dtype, as_text):
    initial, step = np.array([100, 0, 3]).astype(dtype), np.array([-99, 9000, 77]).astype(dtype)
    x, total = (Value(TensorType(DType.of(dtype), (3,))) for _ in range(2))
    state = State("total", initial, total, tosa.add(total, x))
    module = export_module(Graph({"x": x}, {"before": total}, (state,)))
    assert "EXT-VARIABLE" in validate(module).extensions
    content = (
        tosa_tools.serialize(write_mlir(module).encode()) if as_text else flatbuffer.encode(module)
    )
    model = tosa_tools.ReferenceModel(Job(content))
    seen = [
        model.run({"x": step.view(module.main.inputs[0].dtype)})[0].view(dtype) for _ in range(3)
    ]
    assert_same_bits(seen, [initial, initial + step, initial + step + step])
