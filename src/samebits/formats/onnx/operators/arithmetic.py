"""Elementwise arithmetic, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import Narrow, numbers_of
from samebits.formats.onnx.registry import reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops import bits
from samebits.formats.ops.arithmetic import (
    add,
    binary,
    div,
    in_floats,
    is_infinite,
    is_nan,
    mul,
    sub,
    unary,
    widened,
)
from samebits.formats.ops.arrays import truncating_cast
from samebits.formats.ops.checks import integer_divisor
from samebits.formats.ops.operands import chosen
from samebits.formats.ops.trigonometry import TRIGONOMETRY
from samebits.ir import DType, Value, constant

_UNARY_LAYERS = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Round Sign Sin Sqrt"
_ONE_OPERAND: dict[str, Callable[[Value], Value]] = {
    "Not": tosa.logical_not,
    "BitwiseNot": tosa.bitwise_not,
    "Expm1": tosa.expm1,
    "Log1p": tosa.log1p,
    "IsNaN": is_nan,
}
_TWO_OPERANDS: dict[str, Callable[[Value, Value], Value]] = {
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "Div": lambda a, b: div(a, integer_divisor(b)),
    "And": tosa.logical_and,
    "Or": tosa.logical_or,
    "Xor": tosa.logical_xor,
    "BitwiseAnd": tosa.bitwise_and,
    "BitwiseOr": tosa.bitwise_or,
    "BitwiseXor": tosa.bitwise_xor,
    "Equal": tosa.equal,
    "Greater": tosa.greater,
    "GreaterOrEqual": tosa.greater_equal,
    "Less": lambda a, b: tosa.greater(b, a),
    "LessOrEqual": lambda a, b: tosa.greater_equal(b, a),
}


_ONE_OPERAND |= {name: partial(unary, name.lower()) for name in _UNARY_LAYERS.split()}
_ONE_OPERAND |= {name.title(): function for name, function in TRIGONOMETRY.items()}

# The lambdas give each reader a signature, from which the registry learns its operands.
for _name, _one in _ONE_OPERAND.items():
    reads(_name)(partial(lambda function, x: function(x), _one))
for _name, _two in _TWO_OPERANDS.items():
    reads(_name)(partial(lambda function, a, b: function(a, b), _two))


def _fold(function: str, first: Value, /, *others: Value) -> Value:
    return reduce(partial(binary, function), others, first)


reads("Max")(partial(_fold, "maximum"))
reads("Min")(partial(_fold, "minimum"))
reads("Sum")(partial(_fold, "add"))


@reads("Mean")
def mean(first: Value, *others: Value) -> Value:
    total = _fold("add", *map(widened, (first, *others)))
    return tosa.cast(div(total, len(others) + 1), first.dtype)


@reads("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return binary("truncated_mod" if fmod else "floor_mod", a, integer_divisor(b))


@reads("Pow")
def power(x: Value, exponent: Value) -> Value:
    if exponent.data is not None and exponent.data.size == 1 and exponent.rank <= x.rank:
        if exponent.data.item() == 2:
            return unary("square", x)
        if exponent.data.item() == 3:  # as in the tanh form of GELU
            return tosa.cast(mul(unary("square", widened(x)), widened(x)), x.dtype)
    if x.dtype is exponent.dtype or (x.dtype.is_integer and exponent.dtype.is_integer):
        return binary("pow", x, tosa.cast(exponent, x.dtype))
    return in_floats(lambda real: binary("pow", real, tosa.cast(exponent, real.dtype)), x)


@reads("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    shifts = {"LEFT": bits.shift_left, "RIGHT": bits.shift_right}
    return chosen(shifts, "direction", direction)(x, count)


@reads("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    require(x.dtype.is_float, "the operand must be a float")
    return is_infinite(x, detect_negative != 0, detect_positive != 0)


@reads("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return tosa.select(condition, a, b)


@reads("Cast")
def cast(x: Value | Narrow, *, to: int, round_mode: str = "up", saturate: int = 1) -> Value:
    """`round_mode` and `saturate` concern only float8, which is refused."""
    return truncating_cast(numbers_of(x), dtype_of(to))


@reads("CastLike")
def cast_like(
    x: Value | Narrow, like: Value, *, round_mode: str = "up", saturate: int = 1
) -> Value:
    return truncating_cast(numbers_of(x), like.dtype)


@reads("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    require(dtype.size == x.dtype.size, "the two types must have one size")
    if x.data is not None:
        return constant(x.data.view(dtype.numpy))
    support(dtype is x.dtype or not (dtype.is_float or x.dtype.is_float), "computed floats")
    support(dtype is not DType.BOOL or x.dtype is dtype, "a bool result")
    return tosa.cast(x, dtype)
