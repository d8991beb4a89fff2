"""Elementwise operators. They work on compact operands, so broadcasts become implicit again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops import arithmetic, bits, checks
from samebits.formats.ops.arithmetic import binary, in_floats, unary
from samebits.formats.ops.arrays import broadcast_shapes, truncating_cast
from samebits.formats.ops.trigonometry import TRIGONOMETRY
from samebits.formats.stablehlo.tensor import ELEMENTWISE, Grouped, HloCall, Tensor, reads
from samebits.ir import DType, Value
from samebits.ir.sizes import surely_same
from samebits.layers.binary import RELATIONS

_DIRECTIONS = {
    "EQ": "equal",
    "NE": "not_equal",
    "GT": "greater",
    "GE": "greater_equal",
    "LT": "less",
    "LE": "less_equal",
}


def pointwise(function: Callable[..., Value], *operands: Tensor) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in operands))
    tensors = [x if x.rank else Tensor.filled(x.compact, shape) for x in operands]
    require(all(x.rank == len(shape) for x in tensors), "the operands differ in rank")
    for first in tensors:
        if first.grouped and surely_same(first.shape, shape):
            groups = first.grouped.groups
            if all(x.fits(groups) or x.dtype is DType.BOOL for x in tensors):
                merged = (
                    Tensor(x.compact, shape, x.grouped).merged(groups, False) for x in tensors
                )
                return Grouped(function(*merged), groups).tensor(shape)
    return Tensor(function(*(x.compact for x in tensors)), shape)


def _arithmetic(function: str, on_bools: tosa.Function, a: Value, b: Value) -> Value:
    return on_bools(a, b) if a.dtype is DType.BOOL else binary(function, a, b)


def _bitwise(on_bools: tosa.Function, on_integers: tosa.Function, *operands: Value) -> Value:
    return (on_bools if operands[0].dtype is DType.BOOL else on_integers)(*operands)


def _divide(a: Value, b: Value) -> Value:
    """As in XLA, an integer divided by 0 has all bits set."""
    quotient = binary("div", a, b)
    if a.dtype.is_float or (b.literal is not None and b.literal.all()):
        return quotient
    return tosa.select(tosa.equal(b, 0), -1 if a.dtype.is_signed else a.dtype.max, quotient)


def _cube_root(x: Value) -> Value:
    """One step of Newton's method removes the error that a rounded third causes."""
    size = tosa.absolute(x)
    rough = tosa.power(size, 1 / 3)
    excess = tosa.sub(rough, tosa.divide(size, tosa.mul(rough, rough)))
    root = tosa.mul(tosa.sub(rough, tosa.divide(excess, 3)), unary("sign", x))
    is_ordinary = tosa.logical_and(tosa.greater(size, 0), tosa.greater(math.inf, size))
    return tosa.select(is_ordinary, root, x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        kind: partial(unary, kind)
        for kind in ("abs", "ceil", "floor", "log", "rsqrt", "sign", "sqrt", "tanh")
    },
    "cosine": partial(unary, "cos"),
    "sine": partial(unary, "sin"),
    "exponential": partial(unary, "exp"),
    "logistic": partial(unary, "sigmoid"),
    "round_nearest_even": partial(unary, "round"),
    "@mhlo.erf": partial(unary, "erf"),
    "round_nearest_afz": tosa.round_away,
    "exponential_minus_one": tosa.expm1,
    "log_plus_one": tosa.log1p,
    "cbrt": partial(in_floats, _cube_root),
    **dict.fromkeys(("tan", "@mhlo.tan"), TRIGONOMETRY["tan"]),
    "is_finite": lambda x: tosa.greater(math.inf, tosa.absolute(x)),
    "negate": lambda x: unary("neg", x) if x.dtype.is_float else binary("sub", 0, x),  # it wraps
    "add": partial(_arithmetic, "add", tosa.logical_or),
    "multiply": partial(_arithmetic, "mul", tosa.logical_and),
    "maximum": partial(_arithmetic, "maximum", tosa.logical_or),
    "minimum": partial(_arithmetic, "minimum", tosa.logical_and),
    "subtract": arithmetic.sub,
    "divide": _divide,
    "remainder": partial(binary, "truncated_mod"),
    "power": partial(binary, "pow"),
    "atan2": partial(binary, "atan2"),
    "clamp": lambda low, x, high: _FUNCTIONS["minimum"](_FUNCTIONS["maximum"](x, low), high),
    "select": tosa.select,
    "and": partial(_bitwise, tosa.logical_and, tosa.bitwise_and),
    "or": partial(_bitwise, tosa.logical_or, tosa.bitwise_or),
    "xor": partial(_bitwise, tosa.logical_xor, tosa.bitwise_xor),
    "not": partial(_bitwise, tosa.logical_not, tosa.bitwise_not),
    "count_leading_zeros": tosa.clz,
    "popcnt": bits.population_count,
    "shift_left": bits.shift_left,
    "shift_right_logical": partial(bits.logical_shift, tosa.logical_right_shift),
    "shift_right_arithmetic": bits.arithmetic_shift,
}


def _read(function: Callable[..., Value], call: HloCall, *operands: Tensor) -> Tensor:
    return pointwise(function, *operands)


def _read_custom_call(function: Callable[..., Value], call: HloCall, x: Tensor) -> Tensor:
    """MLIR has not counted its operands."""
    return pointwise(function, x)


for _kind, _function in _FUNCTIONS.items():
    reads(_kind)(partial(_read_custom_call if _kind[0] == "@" else _read, _function))
ELEMENTWISE.update(_FUNCTIONS, ["bitcast_convert", "compare", "convert", "reduce_precision"])


def is_negative_zero(x: Value) -> Value:
    return tosa.logical_and(tosa.equal(x, 0), tosa.greater(0, tosa.reciprocal(x)))


def _is_same(a: Value, b: Value) -> bool:
    x, y = (each.operands[0] if isinstance(each.op, tosa.Reshape) else each for each in (a, b))
    return x is y and surely_same(a.shape, b.shape)


def _has_no_negative_nan(x: Value) -> bool:
    """Whether it is `where(y != y, number, y)`, in which `y` may also have had its -0 replaced."""
    if x.op != tosa.select or x.operands[0].op != tosa.logical_not:
        return False
    (equal,), (number, rest) = x.operands[0].operands, x.operands[1:]
    if equal.op != tosa.equal or number.literal is None or np.signbit(number.literal).any():
        return False
    if rest.op == tosa.select and (zero := rest.operands[1].literal) is not None and not zero.any():
        rest = rest.operands[2]
    return all(_is_same(tested, rest) for tested in equal.operands)


def orderable(x: Value) -> Value:
    """`x`, for IEEE's total order. That puts a NaN first or last by its sign, which we do not keep.

    So a NaN is an error, unless the program replaces it with a positive one, as `jnp.sort` does.
    """
    rule = "what is put in a total order must not be NaN"
    return x if _has_no_negative_nan(x) else checks.holds(x, tosa.greater_equal(math.inf, x), rule)


def _precedes(a: Value, b: Value) -> Value:
    """IEEE's total order, for NaNs that are positive."""
    a_is_lower = tosa.logical_and(is_negative_zero(a), tosa.logical_not(is_negative_zero(b)))
    only_b_is_nan = tosa.logical_and(tosa.equal(a, a), tosa.logical_not(tosa.equal(b, b)))
    by_value = tosa.select(tosa.equal(a, b), a_is_lower, tosa.greater(b, a))
    return tosa.logical_or(by_value, only_b_is_nan)


def _in_total_order(direction: str, a: Value, b: Value) -> Value:
    if direction in ("EQ", "NE"):
        opposite = tosa.logical_or(_precedes(a, b), _precedes(b, a))
    else:
        opposite = _precedes(a, b) if direction in ("LT", "GE") else _precedes(b, a)
    return opposite if direction in ("NE", "LT", "GT") else tosa.logical_not(opposite)


@reads("compare")
def compare(
    call: HloCall, a: Tensor, b: Tensor, *, comparison_direction: str, compare_type: str = ""
) -> Tensor:
    def relation(*pair: Value) -> Value:
        numbers: Sequence[Value] = pair
        if a.dtype is DType.BOOL:
            numbers = [tosa.cast(x, DType.INT8) for x in pair]
        if compare_type == "TOTALORDER" and a.dtype.is_float:
            return _in_total_order(comparison_direction, *map(orderable, numbers))
        return RELATIONS[_DIRECTIONS[comparison_direction]](*numbers)

    return pointwise(relation, a, b)


@reads("convert")
def convert(call: HloCall, x: Tensor) -> Tensor:
    dtype = call.results[0].real_dtype
    return x if x.dtype is dtype else pointwise(lambda x: truncating_cast(x, dtype), x)


@reads("bitcast_convert")
def bitcast_convert(call: HloCall, x: Tensor) -> Value:
    (y,) = call.results
    return tosa.annotate(bits.bitcast(tosa.annotate(x.value, None), y.dtype), y.quantization)


@reads("reduce_precision")
def reduce_precision(call: HloCall, x: Tensor, *, exponent_bits: int, mantissa_bits: int) -> Tensor:
    return pointwise(lambda x: bits.reduce_precision(x, exponent_bits, mantissa_bits), x)


@reads("map")
def map_(call: HloCall, *operands: Tensor, dimensions: Sequence[int]) -> list[Value]:
    return call.mapped(call.regions[0], [x.value for x in operands])
