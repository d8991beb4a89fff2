"""Float functions as polynomials over IEEE add, multiply, fma, divide and square root.

None has a branch, so all of them vectorise. Coefficients are from the Taylor series, or else are
minimax fits of the relative error. A fit rounds one coefficient at a time to float32 and then fits
the rest again, so that they make up for that rounding. A "tail" is a series less its first terms.

`muladd` may round twice. `fma` stands only where a method needs the exact error of a product.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.errors import support
from samebits.ir import DType
from samebits.numerics.scalar import Expr, clamp, is_portable_float, lookup, select


class _Format(NamedTuple):
    """What the functions need to know about a float type."""

    integer: DType  # of the same width
    fraction_bits: int
    bias: int
    exp_domain: tuple[int, int]  # beyond it, exp is 0 or infinity
    ln2: tuple[float, float]  # high and low parts. Small multiples of the high part are exact
    exp_tail: list[float]  # (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
    log_tail: list[float]  # (2 atanh(s) - 2 s) / s^3 in s^2, for |s| <= 0.172


_FORMATS = {
    DType.FLOAT32: _Format(
        DType.INT32,
        23,
        127,
        (-104, 89),
        (float.fromhex("0x1.62e4p-1"), float.fromhex("0x1.7f7d1cp-20")),
        [0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646],
        [2 / n for n in range(3, 13, 2)],
    ),
    DType.FLOAT64: _Format(
        DType.INT64,
        52,
        1023,
        (-746, 710),
        (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
        [1 / math.factorial(n) for n in range(2, 14)],
        [2 / n for n in range(3, 25, 2)],
    ),
}
_LOG2_E = float.fromhex("0x1.71547652b82fep+0")
_LDEXP = "ldexp"  # the `value` of the last product in `_ldexp`

# -log(1 - erf(x)) / x - 1, up to where erf rounds to 1.
_ERF_LIMIT = 3.92
_ERF_TAIL = [0.12837921, 0.63661623, 0.10281739, -0.01933354]
_ERF_TAIL += [0.0002270338, 0.0012328629, -0.00037303072, 3.9433904e-05]
# (f(x) - x) / x^3 in x^2: up to pi / 2 for sin, and up to 1 for atan.
_SIN_TAIL = [-0.1666666, 0.008333069, -0.00019809778, 2.6061032e-06]
_SIN_TAIL_64 = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)]
ATAN_TAIL = [-0.33333153, 0.19993769, -0.14211024, 0.10665893]
ATAN_TAIL += [-0.075519934, 0.043209426, -0.01636652, 0.0029203598]

_PI_PARTS = (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33)
_MAX_ANGLE_64 = 2.0**46  # beyond it, x / pi has too much error for the range reduction
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2^192 / (2 pi)
# For each float32 exponent: the angle of one unit in the last place, in 2^-64 of a turn.
_TURNS_PER_UNIT = np.array(
    [(_TURNS_PER_RADIAN >> 278 - exponent) % 2**64 for exponent in range(256)], np.uint64
)


def polynomial(x: Expr, coefficients: list[float]) -> Expr:
    """Horner's rule, for coefficients listed from the constant term up."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.muladd(x, coefficient)
    return result


def _bits(x: Expr) -> Expr:
    return x.bitcast(_FORMATS[x.dtype].integer)


def _times_sign_of(x: Expr, sign: Expr) -> Expr:
    return (_bits(x) ^ (_bits(sign) & _bits(sign).dtype.min)).bitcast(x.dtype)


def _is_whole(x: Expr) -> Expr:
    return x.floor().eq(x)


def _odd_series(x: Expr, tail: list[float]) -> Expr:
    square = x * x
    return (square * polynomial(square, tail)).muladd(x, x)


def _magic(form: _Format, offset: int) -> float:
    """Adding it leaves no bits for a fraction."""
    return 1.5 * 2.0**form.fraction_bits + offset


def _reduce_by_ln2(x: Expr, offset: int) -> tuple[Expr, Expr, Expr]:
    """Range reduction, with `n` as the whole number that is nearest to `x / ln 2`.

    Returns `n`, `x - n * ln2[0]`, and an integer whose low bits are `n + offset`.
    """
    form = _FORMATS[x.dtype]
    magic = _magic(form, offset)
    shifted = x.muladd(_LOG2_E, magic)
    whole = shifted - magic
    return whole, whole.muladd(-form.ln2[0], x), _bits(shifted)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """`x * 2^n`, where `exponent` is `n + 2 * bias`. 2^n may overflow, so it is two factors."""
    shift, half = _FORMATS[x.dtype].fraction_bits, exponent >> 1
    y = x * (half << shift).bitcast(x.dtype) * (exponent - half << shift).bitcast(x.dtype)
    return y if is_portable_float(y) else replace(y, value=_LDEXP)


def as_ldexp(y: Expr) -> tuple[Expr, Expr] | None:
    """`x` and the float `n`, if `y` is `x * 2^n` with one rounding. That may be one instruction."""
    if y.value is not _LDEXP or y.args[1].op != "bitcast":
        return None
    exponent, form = y.args[1].args[0].args[0].args[0], _FORMATS[y.dtype]
    return y.args[0].args[0], exponent.bitcast(y.dtype) - _magic(form, 2 * form.bias)


def exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes = x <= form.exp_domain[0]  # common after a mask, and underflow is slow on Intel
    inside = clamp(select(vanishes, 0, x), None, form.exp_domain[1])
    whole, rest, exponent = _reduce_by_ln2(inside, 2 * form.bias)
    series = polynomial(whole.muladd(-form.ln2[1], rest), [1, 1, *form.exp_tail])
    return select(vanishes, 0, _ldexp(series, exponent))


def _moderate_expm1(x: Expr) -> Expr:
    """`exp(x) - 1`, where exp(x) is a normal number."""
    form = _FORMATS[x.dtype]
    whole, rest, exponent = _reduce_by_ln2(x, form.bias)
    rest = whole.muladd(-form.ln2[1], rest)
    scale = (exponent << form.fraction_bits).bitcast(x.dtype)
    return (rest * rest).muladd(polynomial(rest, form.exp_tail), rest).muladd(scale, scale - 1)


def expm1(x: Expr) -> Expr:
    return select(x > 40, exp(x), select(x.eq(0), x, _moderate_expm1(clamp(x, -40, 40))))


def sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)


def tanh(x: Expr) -> Expr:
    grown = _moderate_expm1(clamp(abs(x), None, 20) * 2)
    return _times_sign_of(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    support(x.dtype is DType.FLOAT32, f"erf of {x.dtype}")
    size = clamp(abs(x), None, _ERF_LIMIT)
    decay = size.muladd(polynomial(size, _ERF_TAIL), size)
    return _times_sign_of(abs(_moderate_expm1(-decay)), x)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `f` such that the positive `x` is `2^n (1 + f)`, with `1 + f` within √2 of 1."""
    form = _FORMATS[x.dtype]
    shift, subnormal = form.fraction_bits, x < 2.0 ** (1 - form.bias)
    bits = _bits(select(subnormal, x * 2.0**shift, x))
    exponent = bits - _bits(x.like(math.sqrt(0.5))) >> shift
    fraction = (bits - (exponent << shift)).bitcast(x.dtype) - 1
    return select(subnormal, exponent - shift, exponent).cast(x.dtype), fraction


def log(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    whole, f = _split_exponent(x)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    excess = (s * s).muladd(polynomial(s * s, form.log_tail), -f)
    result = whole.muladd(form.ln2[0], whole.muladd(form.ln2[1], s.muladd(excess, f)))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    corrected = log(rounded) + (x - (rounded - 1)) / rounded
    return select(x.eq(0) | x.eq(math.inf), x, select(x.eq(-1), -math.inf, corrected))


def _sum_and_error(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    total = large + small
    return total, small - (total - large)


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """The log of a positive `x`, as a sum of two floats."""
    form = _FORMATS[x.dtype]
    whole, f = _split_exponent(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_error = s.fma(-f, s.muladd(-2, f)) * inverse
    square = s * s
    tail = (square * s).muladd(
        polynomial(square, form.log_tail), 2 * s_error.muladd(square, s_error)
    )
    high, low = _sum_and_error(whole * form.ln2[0], 2 * s)
    return _sum_and_error(high, whole.muladd(form.ln2[1], tail) + low)


def _precise_exp(high: Expr, low: Expr) -> Expr:
    """`exp(high + low)`, with little more than the final rounding."""
    form = _FORMATS[high.dtype]
    inside = clamp(high, *form.exp_domain)
    whole, coarse, exponent = _reduce_by_ln2(inside, 2 * form.bias)
    fine = whole.muladd(-form.ln2[1], select(inside.eq(high), low, 0))
    rest = coarse + fine
    head, error = _sum_and_error(high.like(1), coarse)
    return _ldexp(
        head + (rest * rest).muladd(polynomial(rest, form.exp_tail), fine + error), exponent
    )


def power(x: Expr, y: Expr) -> Expr:
    """Where TOSA leaves the result undefined, as for a negative `x`, it is that of C's `pow`."""
    size = abs(x)
    high, low = _precise_log(size)
    high = select(size.eq(0), -math.inf, select(size < math.inf, high, size))
    product = y * high
    result = _precise_exp(product, y.muladd(low, y.fma(high, -product)))
    whole = _is_whole(y)
    odd = whole & ~_is_whole(y * 0.5)
    result = select(odd, _times_sign_of(result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf)), 1, result)


def fmod(a: Expr, b: Expr) -> Expr:
    """Exact, unless the quotient overflows. Each iteration removes a mantissa's worth of bits."""
    divisor, rest, limits = abs(b), abs(a), np.finfo(a.dtype.numpy)
    for _ in range(limits.maxexp // limits.nmant + 1):
        rest = (-(rest / divisor).rint()).fma(divisor, rest)
    rest = select(rest < 0, rest + divisor, rest)
    return select(abs(a) < divisor, a, select(a < 0, -rest, rest))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """`sin(|x| + quarter_turns * pi / 2)`."""
    return (_sine32 if x.dtype is DType.FLOAT32 else _sine64)(x, quarter_turns)


def _sine64(x: Expr, quarter_turns: int) -> Expr:
    """Cody-Waite reduction, with pi in three parts. An angle too large for that gives NaN."""
    rest = abs(x)
    half_turns = rest.muladd(1 / math.pi, quarter_turns / 2).rint()
    for part in _PI_PARTS:
        rest = (half_turns - quarter_turns / 2).muladd(-part, rest)
    result = clamp(_odd_series(rest, _SIN_TAIL_64), -1, 1)
    result = select(_is_whole(half_turns * 0.5), result, -result)
    return select(abs(x) < _MAX_ANGLE_64, result, math.nan)


def _sine32(x: Expr, quarter_turns: int) -> Expr:
    """Payne-Hanek reduction: the angle becomes a 64-bit fraction of a full turn.

    Whole turns overflow out of the integer product, so a huge `x` is as accurate as a small one.
    """
    units = (_bits(x) & 0x7FFFFF | 0x800000).cast(DType.UINT64)
    phase = units * lookup(_TURNS_PER_UNIT, _bits(x) >> 23 & 255) + (quarter_turns << 62)
    # The distance from the nearest half turn, in two parts that float32 holds exactly.
    upper = (phase >> 31).cast(DType.INT32)
    high = (upper & -256).cast(x.dtype)
    low = ((phase >> 15).cast(DType.INT32) & 0xFFFFFF).cast(x.dtype)
    distance = low.muladd(2.0**-16, high)
    radians = np.float32(math.pi / 2**32)
    result = _odd_series(
        distance.muladd(radians, distance * (math.pi / 2**32 - float(radians))), _SIN_TAIL
    )
    in_far_half = (phase + (1 << 62) >> 32).cast(DType.INT32) < 0
    result = clamp(select(in_far_half, -result, result), -1, 1)
    return select(abs(x) < math.inf, result, math.nan)


def sin(x: Expr) -> Expr:
    y = _sine(x, 0)
    if x.dtype is DType.FLOAT32:  # the fixed-point reduction loses the digits of a small angle
        y = select(abs(x) < 1, _odd_series(abs(x), _SIN_TAIL), y)
    return _times_sign_of(y, x)


def cos(x: Expr) -> Expr:
    rounds_to_one = abs(x) < 2.0 ** -(_FORMATS[x.dtype].fraction_bits // 2 + 1)
    return select(rounds_to_one, 1, _sine(x, 1))


def atan(x: Expr) -> Expr:
    support(x.dtype is DType.FLOAT32, f"atan of {x.dtype}")
    size = abs(x)
    angle = _odd_series(select(size > 1, 1 / size, size), ATAN_TAIL)
    return _times_sign_of(select(size > 1, math.pi / 2 - angle, angle), x)
