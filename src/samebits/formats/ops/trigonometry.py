"""The trigonometric and hyperbolic functions that have no layer of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from samebits import tosa
from samebits.formats.ops.arithmetic import add, binary, div, in_floats, mul, sub, unary
from samebits.ir import Value


def _sqrt_one_minus_square(x: Value) -> Value:
    """Factored as `(1 - x)(1 + x)`, which avoids cancellation near one."""
    return unary("sqrt", mul(sub(1, x), add(1, x)))


def _odd(function: Callable[[Value], Value], x: Value) -> Value:
    y = function(tosa.absolute(x))
    return tosa.select(tosa.greater(0, x), tosa.negate(y), y)


def _cosh(x: Value) -> Value:
    root = tosa.exp(tosa.mul(tosa.absolute(x), 0.5))  # exp(x) itself would overflow too early
    return tosa.add(tosa.mul(tosa.mul(root, 0.5), root), tosa.divide(0.5, tosa.mul(root, root)))


def _sinh(x: Value) -> Value:
    small = tosa.mul(tosa.sub(tosa.expm1(x), tosa.expm1(tosa.negate(x))), 0.5)
    return tosa.select(tosa.greater(x, 32), _cosh(x), small)


def _log_2x_if_large(x: Value, moderate: Value) -> Value:
    """Where `x * x` might overflow, asinh and acosh both equal `log(2x)` to full precision."""
    return tosa.select(tosa.greater(x, 2.0**28), tosa.add(tosa.log(x), math.log(2)), moderate)


def _asinh(x: Value) -> Value:
    square = tosa.mul(x, x)
    excess = tosa.divide(square, tosa.add(tosa.sqrt(tosa.add(square, 1)), 1))
    return _log_2x_if_large(x, tosa.log1p(tosa.add(x, excess)))


def _acosh(x: Value) -> Value:
    over = tosa.sub(x, 1)
    root = tosa.mul(tosa.sqrt(over), tosa.sqrt(tosa.add(x, 1)))
    return _log_2x_if_large(x, tosa.log1p(tosa.add(over, root)))


def _atanh(x: Value) -> Value:
    # Once converted to TFLite, a sum could hide an infinity.
    x = tosa.select(tosa.greater(x, 1), math.nan, x)
    return tosa.mul(tosa.log1p(tosa.divide(tosa.add(x, x), tosa.sub(1, x))), 0.5)


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "tan": lambda x: div(unary("sin", x), unary("cos", x)),
    "atan": lambda x: binary("atan2", x, 1),
    "asin": lambda x: binary("atan2", x, _sqrt_one_minus_square(x)),
    "acos": lambda x: binary("atan2", _sqrt_one_minus_square(x), x),
    "sinh": partial(_odd, _sinh),
    "cosh": _cosh,
    "asinh": partial(_odd, _asinh),
    "acosh": _acosh,
    "atanh": partial(_odd, _atanh),
}


TRIGONOMETRY = {name: partial(in_floats, formula) for name, formula in _FORMULAS.items()}
