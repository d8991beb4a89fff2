"""Elementwise arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import activations, arithmetic, bits
from samebits.formats.ops.arithmetic import add, binary, div, is_nan, mul, sub, unary, widened
from samebits.formats.ops.arrays import truncated
from samebits.formats.ops.checks import integer_divisor
from samebits.formats.ops.normalization import per_channel
from samebits.formats.ops.trigonometry import TRIGONOMETRY
from samebits.formats.pytorch.registry import (
    Operand,
    as_type,
    computing_type,
    number_dtype,
    reads,
)
from samebits.ir import DType, Value
from samebits.ir.sizes import varies

Function = Callable[..., Value]


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _common(a: DType, b: DType) -> DType:
    if a is b or _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.is_float:
        return DType.FLOAT32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    return DType.of(np.promote_types(a.numpy, b.numpy))


def promoted(*operands: Operand) -> list[Value]:
    """`torch.result_type`: a number or a tensor of rank 0 counts only if its kind is higher."""
    tensors = [x for x in operands if isinstance(x, Value)]
    tiers = (
        [x.dtype for x in tensors if x.rank],
        [x.dtype for x in tensors if not x.rank],
        [number_dtype(x) for x in operands if not isinstance(x, Value)],
    )
    dtype = max((functools.reduce(_common, tier) for tier in tiers if tier), key=_category)
    return [as_type(x, dtype) for x in operands]


def _number(x: Operand | None) -> bool:
    return not (x is None or isinstance(x, Value) or varies(x))


def _operands(dtype: DType, *operands: Operand) -> list[Value]:
    """Arithmetic on bools is that on integers, and the result is then converted back."""
    wide = DType.INT32 if dtype is DType.BOOL else computing_type(dtype)
    return [as_type(x, wide) for x in operands]


def _one(function: Function, x: Operand, /, dtype: DType) -> Value:
    return function(as_type(x, computing_type(dtype)))


def _two(function: Function, x: Operand, /, other: Operand, dtype: DType) -> Value:
    return function(*_operands(dtype, x, other))


def _whole(function: Function, x: Value) -> Value:
    return function(x) if x.dtype.is_float else x


def _floor_divide(a: Value, b: Value) -> Value:
    """As in Python, `1.0 // 0.1` is 9: the remainder is taken off before dividing."""
    if a.dtype.is_integer:
        return binary("floor_div", a, integer_divisor(b))
    rest = binary("truncated_mod", a, b)
    exact = unary("round", div(sub(a, rest), b))
    is_short = tosa.greater(0, mul(unary("sign", rest), unary("sign", b)))
    exact = tosa.select(is_short, sub(exact, 1), exact)
    return tosa.select(tosa.equal(b, 0), div(a, b), exact)


def _logarithm(base: int, x: Value) -> Value:
    """Exact at the powers of `base`, since programs round it to find a level or a bucket."""
    y = div(unary("log", x), math.log(base))
    whole = unary("round", y)
    return tosa.select(tosa.equal(binary("pow", base, whole), x), whole, y)


def _hypot(a: Value, b: Value) -> Value:
    """Without squaring either, which might overflow."""
    a, b = unary("abs", a), unary("abs", b)
    large, small = arithmetic.maximum(a, b), arithmetic.minimum(a, b)
    ratio = tosa.select(tosa.equal(a, b), 1, div(small, large))
    return mul(large, unary("sqrt", add(unary("square", ratio), 1)))


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = tosa.select(tosa.equal(a, b), 0, unary("abs", sub(a, b)))
    return add(arithmetic.maximum(a, b), tosa.log1p(unary("exp", unary("neg", gap))))


def _wave(name: str, x: Value) -> Value:
    """Position embeddings take sines in float64, for which there is no kernel: a Taylor series."""
    if x.dtype is not DType.FLOAT64:
        return unary(name, x)
    shift = 0.5 * (name == "cos")
    turns = tosa.rint(add(mul(x, 1 / math.pi), shift))
    for part in _PARTS_OF_PI:
        x = sub(x, mul(sub(turns, shift), part))
    square, series = mul(x, x), as_type(1, x.dtype)
    for n in range(22, 0, -2):
        series = sub(1, mul(div(square, n * (n + 1)), series))
    return mul(mul(x, series), sub(1, mul(binary("floor_mod", turns, 2), 2)))


# The first two are short, so that their products are exact. The last is what `math.pi` lacks.
_PARTS_OF_PI = (3.1415926218032837, math.pi - 3.1415926218032837, 1.2246467991473532e-16)
_LAYERS = "abs erf exp log neg reciprocal rsqrt sigmoid sqrt square tanh"
_ONE_OPERAND: dict[str, Function] = {
    **TRIGONOMETRY,
    **{name: partial(unary, name) for name in _LAYERS.split()},
    **{name: partial(_whole, partial(unary, name)) for name in ("ceil", "floor")},
    **{name: partial(_wave, name) for name in ("cos", "sin")},
    "trunc fix": partial(_whole, truncated),
    "frac": lambda x: sub(x, truncated(x)),
    "sign sgn": lambda x: tosa.select(is_nan(x), 0, unary("sign", x)),
    "negative": partial(unary, "neg"),
    "absolute": partial(unary, "abs"),
    "special_expit": partial(unary, "sigmoid"),
    "special_erf": partial(unary, "erf"),
    "erfc special_erfc": lambda x: sub(1, unary("erf", x)),
    "expm1": tosa.expm1,
    "log1p": tosa.log1p,
    "exp2": lambda x: binary("pow", 2, x),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "deg2rad": lambda x: mul(x, math.pi / 180),
    "rad2deg": lambda x: mul(x, 180 / math.pi),
    "bitwise_not": lambda x: tosa.logical_not(x) if x.dtype is DType.BOOL else tosa.bitwise_not(x),
    "relu": activations.relu,
    "relu6": lambda x: arithmetic.clip(x, 0, 6),
    "silu": activations.swish,
    "selu": activations.selu,
    "mish": activations.mish,
    "hardswish": partial(unary, "hard_swish"),
    "hardsigmoid": lambda x: unary("hard_sigmoid", x, 1 / 6, 0.5),
    "log_sigmoid": lambda x: unary("neg", activations.softplus(unary("neg", x))),
}
_TWO_OPERANDS: dict[str, Function] = {
    "mul multiply": mul,
    "true_divide": div,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: binary("floor_mod", a, integer_divisor(b)),
    "fmod": lambda a, b: binary("truncated_mod", a, integer_divisor(b)),
    "maximum max.other": arithmetic.maximum,
    "minimum min.other": arithmetic.minimum,
    "atan2 arctan2": partial(binary, "atan2"),
    "hypot": _hypot,
    "logaddexp": _log_add_exp,
    "bitwise_left_shift __lshift__": bits.shift_left,
    "bitwise_right_shift __rshift__": bits.shift_right,
}
_COMPARISONS: dict[str, Function] = {
    "eq": tosa.equal,
    "ne not_equal": lambda a, b: tosa.logical_not(tosa.equal(a, b)),
    "gt greater": tosa.greater,
    "ge greater_equal": tosa.greater_equal,
    "lt less": lambda a, b: tosa.greater(b, a),
    "le less_equal": lambda a, b: tosa.greater_equal(b, a),
}


def _compare(function: Function, x: Operand, /, other: Operand) -> Value:
    pair = promoted(x, other)
    return function(*(tosa.cast(y, DType.INT8) if y.dtype is DType.BOOL else y for y in pair))


def _logical(name: str, x: Operand, /, other: Operand) -> Value:
    function: Function = getattr(tosa, f"logical_{name}")
    return function(as_type(x, DType.BOOL), as_type(other, DType.BOOL))


def _bitwise(name: str, x: Operand, /, other: Operand, dtype: DType) -> Value:
    function: Function = getattr(tosa, f"{'logical' if dtype is DType.BOOL else 'bitwise'}_{name}")
    return function(as_type(x, dtype), as_type(other, dtype))


for _reader, _table in ((_one, _ONE_OPERAND), (_two, _TWO_OPERANDS), (_compare, _COMPARISONS)):
    for _names, _function in _table.items():
        reads(_names, scalars=True)(partial(_reader, _function))
for _name in ("and", "or", "xor"):
    reads(f"logical_{_name}")(partial(_logical, _name))
    reads(f"bitwise_{_name} __{_name}__", scalars=True)(partial(_bitwise, _name))


def on_scalars(name: str, *operands: Value) -> Value:
    """One of Python's operators on numbers, of which the data decides some."""
    if name in ("sym_float", "sym_int", "trunc"):
        return as_type(operands[0], DType.FLOAT32 if name == "sym_float" else DType.INT64)
    functions: dict[str, Function] = {
        **{names.split()[0]: function for names, function in _COMPARISONS.items()},
        "add": add,
        "sub": sub,
        "mul": mul,
        "neg": partial(unary, "neg"),
        "floordiv": _floor_divide,
        "mod": _TWO_OPERANDS["remainder"],
        "truediv": lambda a, b: div(as_type(a, DType.FLOAT32), as_type(b, DType.FLOAT32)),
        "sym_max": arithmetic.maximum,
        "sym_min": arithmetic.minimum,
        "and_": tosa.logical_and,
        "or_": tosa.logical_or,
        "sym_not": tosa.logical_not,
    }
    support(name in functions, "a number from the data")
    return functions[name](*promoted(*operands))


def _times(x: Value, factor: Operand) -> Value:
    return x if _number(factor) and factor == 1 else mul(x, as_type(factor, x.dtype))


@reads("add", scalars=True)
def plus(x: Operand, /, other: Operand, dtype: DType, alpha: Operand = 1) -> Value:
    a, b = _operands(dtype, x, other)
    return add(a, _times(b, alpha))


@reads("sub subtract", scalars=True)
def minus(x: Operand, /, other: Operand, dtype: DType, alpha: Operand = 1) -> Value:
    a, b = _operands(dtype, x, other)
    return sub(a, _times(b, alpha))


@reads("rsub", scalars=True)
def subtracted_from(x: Operand, /, other: Operand, dtype: DType, alpha: Operand = 1) -> Value:
    return minus(other, x, dtype, alpha)


@reads("div divide", scalars=True)
def divide(x: Operand, /, other: Operand, dtype: DType, rounding_mode: str | None = None) -> Value:
    a, b = _operands(dtype, x, other)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    quotient = div(a, integer_divisor(b))
    return _whole(truncated, quotient) if rounding_mode else quotient


_POWERS: dict[float, Function] = {
    1: lambda x: x,
    2: partial(unary, "square"),
    3: lambda x: mul(unary("square", x), x),
    0.5: partial(unary, "sqrt"),
    -0.5: partial(unary, "rsqrt"),
    -1: partial(unary, "reciprocal"),
}


@reads("pow", scalars=True)
def power(x: Operand, /, exponent: Operand, dtype: DType) -> Value:
    base, general = _operands(dtype, x, exponent)
    special = _POWERS.get(exponent) if isinstance(exponent, int | float) else None
    return special(base) if special else binary("pow", base, general)


@reads("addcmul")
def addcmul(x: Value, /, tensor1: Value, tensor2: Value, dtype: DType, value: float = 1) -> Value:
    total, a, b = _operands(dtype, x, tensor1, tensor2)
    return add(total, mul(_times(a, value), b))


@reads("addcdiv")
def addcdiv(x: Value, /, tensor1: Value, tensor2: Value, dtype: DType, value: float = 1) -> Value:
    total, a, b = _operands(dtype, x, tensor1, tensor2)
    return add(total, div(_times(a, value), b))


@reads("lerp", scalars=True)
def lerp(x: Value, /, end: Value, weight: Operand, dtype: DType) -> Value:
    start, end, share = _operands(dtype, x, end, weight)
    return add(start, mul(share, sub(end, start)))


@reads("clamp clip clamp_min clamp_max", scalars=True)
def clamp(
    x: Value, /, dtype: DType, min: Operand | None = None, max: Operand | None = None
) -> Value:
    (x,) = _operands(dtype, x)
    low, high = (None if bound is None else as_type(bound, x.dtype) for bound in (min, max))
    if all(bound is None or _number(bound) for bound in (min, max)):
        return arithmetic.clamp(x, low, high)
    x = arithmetic.maximum(x, low) if low else x
    return arithmetic.minimum(x, high) if high else x


@reads("hardtanh")
def hardtanh(x: Value, /, dtype: DType, min_val: float = -1, max_val: float = 1) -> Value:
    return clamp(x, dtype, min_val, max_val)


@reads("where", scalars=True)
def where(condition: Value, /, self: Operand, other: Operand, dtype: DType) -> Value:
    return tosa.select(as_type(condition, DType.BOOL), as_type(self, dtype), as_type(other, dtype))


@reads("masked_fill", scalars=True)
def masked_fill(x: Value, /, mask: Value, value: Operand) -> Value:
    return where(mask, value, x, x.dtype)


reads("logical_not")(lambda x: tosa.logical_not(as_type(x, DType.BOOL)))
reads("isnan")(lambda x: is_nan(x))


@reads("isinf")
def is_infinite(x: Value, /) -> Value:
    return arithmetic.is_infinite(x) if x.dtype.is_float else is_nan(x)


@reads("isfinite")
def is_finite(x: Value, /) -> Value:
    return tosa.logical_not(tosa.logical_or(is_nan(x), is_infinite(x)))


reads("isneginf")(lambda x: tosa.logical_and(is_infinite(x), tosa.greater(0, x)))
reads("isposinf")(lambda x: tosa.logical_and(is_infinite(x), tosa.greater(x, 0)))


@reads("nan_to_num")
def nan_to_num(
    x: Value, /, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not x.dtype.is_float:
        return x
    largest = float(x.dtype.limits.max)
    y = tosa.select(is_nan(x), nan or 0, x)
    y = tosa.select(tosa.equal(x, math.inf), largest if posinf is None else posinf, y)
    return tosa.select(tosa.equal(x, -math.inf), -largest if neginf is None else neginf, y)


@reads("round")
def rounded(x: Value, /, decimals: int = 0) -> Value:
    if not (decimals and x.dtype.is_float):
        return _whole(partial(unary, "round"), x)
    there, back = (mul, div) if decimals > 0 else (div, mul)
    unit = 10.0 ** abs(decimals)
    return back(unary("round", there(widened(x), unit)), unit)


@reads("gelu")
def gelu(x: Value, /, approximate: str = "none") -> Value:
    return activations.gelu(widened(x), approximate=approximate)


@reads("leaky_relu")
def leaky_relu(x: Value, /, negative_slope: float = 0.01) -> Value:
    return unary("leaky_relu", widened(x), negative_slope)


@reads("prelu _prelu_kernel")
def prelu(x: Value, /, weight: Value) -> Value:
    slope = tosa.reshape(weight, ()) if weight.type.size == 1 else weight
    return binary("prelu", x, per_channel(slope, x) if slope.rank == 1 else slope)


@reads("elu")
def elu(x: Value, /, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = widened(x)
    if input_scale == 1:
        return _times(activations.elu(x, alpha=alpha), scale)
    below = mul(tosa.expm1(mul(x, input_scale)), alpha)
    return _times(tosa.select(tosa.greater(x, 0), x, below), scale)


@reads("celu")
def celu(x: Value, /, alpha: float = 1.0) -> Value:
    return activations.celu(widened(x), alpha=alpha)


@reads("softplus")
def softplus(x: Value, /, beta: float = 1, threshold: float = 20) -> Value:
    scaled = _times(x := widened(x), beta)
    curve = activations.softplus(scaled)
    return tosa.select(tosa.greater(scaled, threshold), x, curve if beta == 1 else div(curve, beta))


@reads("threshold")
def thresholded(x: Value, /, threshold: float, value: float) -> Value:
    return where(_compare(_COMPARISONS["le less_equal"], x, threshold), value, x, x.dtype)


@reads("hardshrink")
def hardshrink(x: Value, /, lambd: float = 0.5) -> Value:
    return tosa.select(is_nan(x := widened(x)), x, activations.shrink(x, lambd=lambd))


@reads("softshrink")
def softshrink(x: Value, /, lambd: float = 0.5) -> Value:
    return tosa.select(is_nan(x := widened(x)), x, activations.shrink(x, bias=lambd, lambd=lambd))


@reads("logit special_logit")
def logit(x: Value, /, dtype: DType, eps: float | None = None) -> Value:
    (x,) = _operands(dtype, x)
    x = x if eps is None or eps < 0 else clamp(x, x.dtype, eps, 1 - eps)
    return unary("log", div(x, sub(1, x)))
