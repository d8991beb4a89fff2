"""Our extension operators, built from the operators that TOSA 1.0 has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.formats.writing.decompositions import dynamic_slice
from samebits.ir import DType, Node, Value, constant
from samebits.layers.arranging import along, look_up, take
from samebits.numerics.functions import ATAN_TAIL
from samebits.passes.approximations import approximated

MAX_TOP_K = 256  # each further result costs a dozen operators
# Enough for the largest quotient, and one to spare.
_FMOD_ROUNDS = {DType.FLOAT16: 5, DType.BFLOAT16: 13, DType.FLOAT32: 13}


def _divide(a: Value, b: Value) -> Value:
    return tosa.mul(a, tosa.reciprocal(b))


def _with_sign_of(x: Value, size: Value) -> Value:
    return tosa.select(
        tosa.greater(0, x), tosa.negate(size), tosa.select(tosa.greater(x, 0), size, x)
    )


def _rint(x: Value) -> Value:
    below = tosa.floor(x)
    middle, half = tosa.add(below, 0.5), tosa.mul(below, 0.5)
    up = tosa.select(
        tosa.greater(half, tosa.floor(half)), tosa.greater_equal(x, middle), tosa.greater(x, middle)
    )
    return tosa.select(up, tosa.ceil(x), below)


def _round_away(x: Value) -> Value:
    below = tosa.floor(size := tosa.absolute(x))
    up = tosa.greater_equal(tosa.sub(size, below), 0.5)
    return _with_sign_of(x, tosa.select(up, tosa.ceil(size), below))


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """For coefficients listed from the constant term up."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = tosa.add(tosa.mul(result, x), coefficient)
    return result


def _series_near_zero(x: Value, divisors: Iterable[int], elsewhere: Value) -> Value:
    """The sum of `x^n / divisors[n - 1]` for a small `x`, where `elsewhere` would lose digits."""
    series = tosa.mul(_polynomial(x, [1 / divisor for divisor in divisors]), x)
    return tosa.select(tosa.greater(0.125, tosa.absolute(x)), series, elsewhere)


def _expm1(x: Value) -> Value:
    return _series_near_zero(x, map(math.factorial, range(1, 6)), tosa.sub(tosa.exp(x), 1))


def _log1p(x: Value) -> Value:
    return _series_near_zero(x, [1, -2, 3, -4, 5, -6, 7], tosa.log(tosa.add(x, 1)))


def _atan(x: Value) -> Value:
    size = tosa.absolute(x)
    slope = tosa.minimum(size, tosa.reciprocal(size))
    angle = tosa.mul(_polynomial(tosa.mul(slope, slope), [1, *ATAN_TAIL]), slope)
    return _with_sign_of(x, tosa.select(tosa.greater(size, 1), tosa.sub(math.pi / 2, angle), angle))


def _leading_bits(x: Value, count: int) -> Value:
    """Veltkamp's rounding of a float32 to `count` bits, scaled down first if it could overflow."""
    scale = tosa.select(tosa.greater(tosa.absolute(x), 1), constant(2.0**-24, x.dtype), 1)
    small = tosa.mul(x, scale)
    enlarged = tosa.mul(small, 2.0 ** (24 - count) + 1)
    leading = tosa.sub(enlarged, tosa.sub(enlarged, small))
    return tosa.mul(leading, tosa.select(tosa.greater(1, scale), constant(2.0**24, x.dtype), 1))


def _fmod(a: Value, b: Value) -> Value:
    """Each round takes 11 bits of the quotient, whose products with 12 bits of `b` are exact."""
    dividend, divisor = (tosa.cast(x, DType.FLOAT32) for x in (a, b))
    rest, divisor = tosa.absolute(dividend), tosa.absolute(divisor)
    high = tosa.minimum(_leading_bits(divisor, 12), 2.0**128 - 2.0**116)  # never infinite
    inverse = tosa.reciprocal(divisor)
    twice_low = tosa.mul(tosa.sub(divisor, high), 2)
    for _ in range(_FMOD_ROUNDS[a.dtype]):
        # The quotient is halved, since rounding it up could otherwise overflow.
        half = _leading_bits(tosa.mul(tosa.floor(tosa.add(tosa.mul(rest, inverse), 0.5)), 0.5), 11)
        most = tosa.mul(half, high)
        rest = tosa.sub(tosa.sub(tosa.sub(rest, most), most), tosa.mul(half, twice_low))
    rest = tosa.select(tosa.greater(0, rest), tosa.add(rest, divisor), rest)
    signed = tosa.select(tosa.greater(0, dividend), tosa.negate(rest), rest)
    is_small = tosa.greater(divisor, tosa.absolute(dividend))
    return tosa.select(is_small, a, tosa.cast(signed, a.dtype))


# Each function's expansion. If that changes the result, also the words that describe it to users.
_FUNCTIONS: dict[str, tuple[Callable[..., Value], str | None]] = {
    "rint": (_rint, None),
    "round_away": (_round_away, None),
    "fmod": (_fmod, None),
    "divide": (_divide, "RECIPROCAL and MUL"),
    "sqrt": (lambda x: tosa.reciprocal(tosa.rsqrt(x)), "RSQRT and RECIPROCAL"),
    "fma": (lambda a, b, c: tosa.add(tosa.mul(a, b), c), "MUL and ADD"),
    "expm1": (_expm1, "EXP or a series"),
    "log1p": (_log1p, "LOG or a series"),
    "atan": (_atan, "a polynomial"),
}


def expand_function(node: Node) -> Value | None:
    if node.op.name not in _FUNCTIONS:
        return None
    expansion, becomes = _FUNCTIONS[node.op.name]
    divisor = node.inputs[-1].data if node.op is tosa.divide else None
    if becomes and (divisor is None or np.any(abs(np.frexp(divisor)[0]) != 0.5)):
        approximated(
            node, f"TOSA has no {node.op.name}: it becomes {becomes}, which rounds more often"
        )
    if becomes:  # in float16 a reciprocal or a product on the way could overflow
        wide = (tosa.cast(x, DType.FLOAT32) for x in node.inputs)
        return tosa.cast(expansion(*wide), node.output.dtype)
    return expansion(*node.inputs)


def keep_exact_integers(node: Node) -> Value | None:
    """A quotient or root that is a whole number must not come out just below or above it.

    The rounding after it would turn that last bit into a difference of one.
    """
    x = node.inputs[0]
    if node.op not in (tosa.floor, tosa.ceil) or x.op not in (tosa.divide, tosa.sqrt):
        return None
    whole = tosa.rint(x)
    undone = tosa.mul(whole, x.operands[1] if x.op is tosa.divide else whole)
    return node.op(tosa.select(tosa.equal(undone, x.operands[0]), whole, x))


def expand_square(node: Node) -> Value | None:
    x, exponent = node.inputs[0], node.inputs[-1].data
    is_square = node.op is tosa.power and exponent is not None and np.all(exponent == 2)
    return tosa.mul(x, x) if is_square and x.shape == node.output.shape else None


def gather_wide_table(node: Node) -> Value | None:
    (x,), op = node.inputs, node.op
    assert isinstance(op, tosa.Table)
    if x.dtype is not DType.INT8 or op.table.dtype == np.int8:
        return None
    if op.table.dtype == np.uint8:
        return tosa.cast(tosa.Table(op.table.view(np.int8))(x), DType.UINT8)
    return look_up(op.table, tosa.add(tosa.cast(x, DType.INT32), 128))


def gather_dynamic_slice(node: Node) -> Value:
    op, (x, starts) = node.op, node.inputs
    assert isinstance(op, tosa.DynamicSlice)
    return dynamic_slice(op, x, starts, take)


def double_cumulative_sum(node: Node) -> Value:
    """A Hillis-Steele scan: each iteration doubles the number of elements in every sum."""
    (x,), op = node.inputs, node.op
    assert isinstance(op, tosa.CumSum)
    length = x.shape[op.axis]
    if x.dtype.is_float and length > 2:
        approximated(
            node, "TOSA has no cumulative sum: it becomes a tree, which adds in another order"
        )
    for distance in (1 << level for level in range((length - 1).bit_length())):
        padding = [(distance * (axis == op.axis), 0) for axis in range(x.rank)]
        x = tosa.add(x, tosa.pad(tosa.slice_axis(x, op.axis, 0, length - distance), padding))
    return x


def multiply_integers_pairwise(node: Node) -> Value | None:
    (x,), op = node.inputs, node.op
    assert isinstance(op, tosa.Reduce)
    if op.kind != "PRODUCT" or not x.dtype.is_integer:
        return None
    while (length := x.shape[op.axis]) > 1:
        x = tosa.pad(x, [(0, length % 2 * (axis == op.axis)) for axis in range(x.rank)], 1)
        half = x.shape[op.axis] // 2
        halves = (tosa.slice_axis(x, op.axis, at, at + half) for at in (0, half))
        x = tosa.cast(tosa.mul(*halves), x.dtype)
    return x


def _first_true(flags: Value, axis: int) -> Value:
    return tosa.ArgMax(axis)(tosa.cast(flags, DType.INT8))


def arg_max_of_wide_integers(node: Node) -> Value | None:
    (x,), op = node.inputs, node.op
    assert isinstance(op, tosa.ArgMax)
    if x.dtype.is_float or x.dtype in (DType.INT8, DType.INT16):
        return None
    x = tosa.cast(x, DType.INT32) if x.dtype.bits < 32 else x
    return _first_true(tosa.equal(x, tosa.Reduce("MAX", op.axis)(x)), op.axis)


def select_top_k(node: Node) -> list[Value]:
    """The best element that has not been taken yet, `k` times."""
    (x,), op = node.inputs, node.op
    assert isinstance(op, tosa.TopK)
    support(op.k <= MAX_TOP_K, f"the top {op.k} elements in TOSA (the limit is {MAX_TOP_K})")
    reduction = tosa.Reduce("MAX" if op.largest else "MIN", op.axis, ignore_nan=not op.largest)
    everywhere = along(op.axis, x.rank, np.arange(x.shape[op.axis]))
    free, values, positions = constant(True), [], []
    for _ in range(op.k):
        values.append(reduction(tosa.select(free, x, reduction.identity(x.dtype))))
        is_best = tosa.equal(x, values[-1])
        if x.dtype.is_float:
            are_nan = (tosa.logical_not(tosa.equal(y, y)) for y in (x, values[-1]))
            is_best = tosa.logical_or(is_best, tosa.logical_and(*are_nan))
        first = _first_true(tosa.logical_and(free, is_best), op.axis)
        positions.append(tosa.reshape(first, values[-1].shape))
        free = tosa.logical_and(free, tosa.logical_not(tosa.equal(everywhere, positions[-1])))
    return [tosa.concat(values, op.axis), tosa.concat(positions, op.axis)]


def refuse_scatter_reduction(node: Node) -> None:
    assert isinstance(node.op, tosa.Scatter)
    support(node.op.reduction is None, "a scatter that combines its updates, in TOSA")


def expand_packed_product(node: Node) -> Value:
    assert isinstance(node.op, tosa.PackedMatMul)
    return node.op.expanded(*node.inputs)


def keep_all_terms(node: Node) -> Value:
    """The results differ only where a term without weight is not finite."""
    assert isinstance(node.op, tosa.WeightedSum)
    return tosa.MatMul(widen=node.op.widen)(*node.inputs)
