"""Float functions as polynomials over IEEE add, multiply, fma, divide and square root."""

import math

from samebits.errors import support
from samebits.ir import DType
from samebits.numerics.scalar import Expr, clamp, select

_LN2_HIGH = float.fromhex("0x1.62e4p-1")  # ends in zeros, so its product with an exponent is exact
_LN2_LOW = float.fromhex("0x1.7f7d1cp-20")
_LOG2_E = float.fromhex("0x1.715476p+0")


def polynomial(x: Expr, coefficients: list[float]) -> Expr:
    """Horner's rule, for coefficients listed from the constant term up."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bitcast(DType.FLOAT32)


def exp(x: Expr) -> Expr:
    support(x.dtype is DType.FLOAT32, f"exp of {x.dtype}")
    inside = clamp(select(x.is_nan(), 0, x), -104, 89)  # beyond these the result is 0 or infinity
    whole = (inside * _LOG2_E).rint()
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, inside))
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # Two factors, because 2^whole itself may be subnormal or infinite.
    exponent = whole.cast(DType.INT32)
    half = exponent >> 1
    return select(x.is_nan(), x, series * _power_of_two(half) * _power_of_two(exponent - half))


def sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)
