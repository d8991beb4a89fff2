"""Small graphs of the kinds that some compiler or target has got wrong, with all their variants."""

import itertools

import numpy as np

from samebits import tosa
from samebits.ir import DType, Graph, TensorType, Value, constant

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def built(name):
    """The graph and its inputs. A case gets a function that makes an input from values."""
    arrays = {}

    def given(values, dtype, count=64):
        x = Value(TensorType(dtype, (count,)))
        arrays[x] = np.resize(np.array(values, dtype.numpy), count)
        return x

    outputs = list(CASES[name](given))
    return Graph.of(arrays, outputs), list(arrays.values())


@case
def byte_masks(given):
    """On Arm, clang's comparison of byte vectors has unsigned lanes."""
    mask = given([True, False, False], DType.BOOL)
    yield tosa.select(mask, given([1, 2], DType.FLOAT32), -10000)
    yield tosa.cast(mask, DType.INT32)
    for dtype in (DType.INT8, DType.UINT8):
        yield tosa.cast(tosa.greater(given([1, 100, 3], dtype), 2), DType.INT64)


@case
def any_byte_is_true(given):
    """Pillow's 1-bit images, and C programs, hold bytes other than 1 for true."""
    for count in (3, 64):
        a, b = (given(np.array(x, "u1").view(bool), DType.BOOL, count) for x in ([255, 0, 2], [1]))
        yield from (tosa.cast(a, DType.INT32), tosa.logical_and(a, b), tosa.equal(a, b))
        yield from (tosa.logical_xor(a, b), tosa.ArgMax(0)(tosa.concat([b, a], 0)), a)


@case
def shifts_of_narrowed_values(given):
    """The bits that a cast drops must not be shifted back in."""
    for wide, narrow in itertools.product(
        (DType.INT64, DType.INT32), (DType.UINT8, DType.INT8, DType.UINT16, DType.INT16)
    ):
        shifts = [tosa.logical_right_shift] + [tosa.ArithmeticRightShift()] * narrow.is_signed
        for shift, count in itertools.product(shifts, (1, given([1, 2], narrow))):
            yield shift(tosa.cast(given([0x302, 0x30002, -0x7F7F80], wide), narrow), count)


@case
def extremes_of_zeros(given):
    """Of +0 and -0 the first operand wins, also where the compiler can see one of them."""
    values = [0.0, -0.0, 1, -1, np.nan]
    for zero in (0.0, -0.0):
        x, wide = (given(values, dtype, 19) for dtype in (DType.FLOAT32, DType.FLOAT64))
        for extremum in (tosa.maximum, tosa.minimum, tosa.Maximum(True), tosa.Minimum(True)):
            yield from (extremum(x, zero), extremum(zero, x))
        yield from (tosa.maximum(wide, zero), tosa.Minimum(True)(zero, wide))
        for arms in ((x, -zero), (-zero, x)):
            yield tosa.select(tosa.greater(x, zero), *arms)
            yield tosa.select(tosa.greater_equal(zero, x), *arms)
        yield from (tosa.Clamp(zero, 6)(x), tosa.Clamp(-6, zero)(x))
        yield from (tosa.sub(zero, x), tosa.add(x, zero))
    a, b = given([0.0, -0.0, 1], DType.FLOAT32, 19), given([-0.0, 0.0], DType.FLOAT32, 19)
    for relation in (tosa.greater_equal, tosa.greater):  # a shared mask would not be fused
        yield from (tosa.select(relation(a, b), a, b), tosa.select(relation(a, b), b, a))


@case
def extremes_of_zeros_without_nan(given):
    """Ruling out NaN lets a compiler consider instructions for which -0 is less than +0."""
    for count in (3, 19):

        def zeros(factor, count=count):
            return tosa.mul(tosa.cast(given([0, 1, -1], DType.INT8, count), DType.FLOAT32), factor)

        for extremum in (tosa.maximum, tosa.minimum):
            yield from (extremum(zeros(2), zeros(-2)), extremum(zeros(-2), zeros(2)))
        yield tosa.Clamp(0, 6)(zeros(-2))
        yield tosa.Clamp(0, 6, ignore_nan=True)(given([-0.0, np.nan], DType.FLOAT32, count))


@case
def quotients_by_minus_zero(given):
    """A divisor that is never below zero may be -0, and then the quotient is negative."""
    for dtype, count in itertools.product((DType.FLOAT32, DType.FLOAT64), (1, 19)):
        for relation, bound in ((tosa.greater, -1.5), (tosa.greater_equal, -2), (tosa.greater, 0)):
            yield relation(bound, tosa.rsqrt(given([-0.0, 0.0, 4], dtype, count)))


@case
def magnitude_of_the_least_integer(given):
    """It wraps around and stays negative, which a compiler may take to be impossible."""
    for dtype, count in itertools.product(
        (DType.INT8, DType.INT16, DType.INT32, DType.INT64), (1, 19, 64)
    ):
        yield tosa.Clamp(-100, -50)(tosa.absolute(given([dtype.min, -1, 3], dtype, count)))


@case
def narrow_weights(given):
    """Only weights this large are stored in panels, or in 16 or 4 bits."""
    numbers = np.random.default_rng(0).integers(-8, 8, (1, 130, 129))
    for matrix in (numbers.astype("i1"), numbers.astype("f4"), (numbers + 2**-7).astype("f4")):
        x = given([1, -7, 100], DType.of(matrix.dtype), 2 * 130)
        yield tosa.MatMul()(tosa.reshape(x, (1, 2, 130)), constant(matrix))
    rows = tosa.reshape(given([128, 5], DType.INT32, 2), (1, 2))
    yield tosa.Gather()(constant(matrix.swapaxes(1, 2)), rows)


@case
def comparisons_with_nan(given):
    """On MVE, LLVM takes a comparison with one number for its reverse, which a NaN passes."""
    x = given([np.nan, 1, -1, 0], DType.FLOAT32)
    yield tosa.mul(x, 3)
    yield tosa.Clamp(0, 6)(x)
    yield tosa.Clamp(2, np.inf, ignore_nan=True)(tosa.maximum(x, 0.5))


@case
def padded_bytes(given):
    """rusticl gives 0 for the constant, if a branch chooses between it and a byte in memory."""
    yield tosa.Pad(((1, 1),))(given([1, -2], DType.INT8, 35), constant(8, DType.INT8))


@case
def short_reductions_of_bools(given):
    """For MVE, LLVM's SLP vectoriser joins masks of two widths, which its back end cannot do."""
    for kind, count in itertools.product(("ALL", "ANY"), (7, 13, 22, 29)):
        yield tosa.Reduce(kind, 0)(given([kind == "ALL"] * 21 + [kind == "ANY"], DType.BOOL, count))


@case
def packed_rows_that_end_within_a_block(given):
    """PoCL's LLVM 15 aborts on a masked load that serves both as integers and as floats."""
    for depth, length in ((2, 1), (3, 1), (6, 1), (2, 4), (18, 4)):
        blocks = -(-depth // (4 * length))
        x = given([1.5, -7, 100], DType.FLOAT32, depth)
        weights = np.random.default_rng(0).integers(256, size=(16, blocks, length), dtype="u1")
        scales, zero_points = np.ones((16, blocks), "f4"), np.ones((16, blocks), "u1")
        operands = map(constant, (weights, scales, zero_points, np.zeros(16, "f4")))
        yield tosa.PackedMatMul(bits=2, integer=True)(x, *operands)


@case
def signalling_nan_against_a_constant(given):
    """Arm's instructions that ignore a quiet NaN return a signalling one."""
    values = np.array([0x7F800001, 0xFFA00000, 0x7FC00000, 0x40400000, 0], "u4").view("f4")
    for count, bound in itertools.product((1, 19), (2, 0)):
        x = given(values, DType.FLOAT32, count)
        yield from (tosa.Minimum(True)(bound, x), tosa.Maximum(True)(x, bound))
        yield tosa.Clamp(bound, 6, ignore_nan=True)(x)
        yield tosa.select(tosa.greater(bound, x), x, bound)
