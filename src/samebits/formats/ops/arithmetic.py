"""NumPy-like arithmetic that builds layers, from which larger operators are composed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops.arrays import swap_last_axes, truncating_cast
from samebits.formats.ops.operands import constant_value
from samebits.ir import DType, Shape, Value
from samebits.passes.layout import is_constant

_NOT_IN_FLOAT64 = ("atan2", "cos", "erf", "gelu", "sin")


def binary(function: str, a: Value | ArrayLike, b: Value | ArrayLike) -> Value:
    """A number or an array takes the type of the other operand."""
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
    _check_type(function, dtype)
    operands = (x if isinstance(x, Value) else tosa.sized(x, dtype) for x in (a, b))
    return layers.binary(function, *operands)


add, sub, mul, div = (partial(binary, name) for name in ("add", "sub", "mul", "div"))
maximum, minimum = partial(binary, "maximum"), partial(binary, "minimum")


def unary(function: str, x: Value, /, *parameters: float) -> Value:
    _check_type(function, x.dtype)
    return layers.Unary(function, parameters)(x)


def _check_type(function: str, dtype: DType) -> None:
    """Lowering refuses these too, but stops at the first. A reader can list them all."""
    support(dtype is not DType.FLOAT64 or function not in _NOT_IN_FLOAT64, "float64 operands")


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else mul(x, factor)


def clip(x: Value, low: float, high: float) -> Value:
    return layers.Clip(activation=layers.Bounds(low, high))(x)


def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    """Each bound is one value. If they cross, `high` wins."""
    exact = x.dtype.is_float or x.dtype.bits < 64  # a layer's bounds are floats
    if exact and all(bound.data is not None for bound in (low, high) if bound):
        least = constant_value(low, "a bound").item() if low else -math.inf
        most = constant_value(high, "a bound").item() if high else math.inf
        return clip(x, least if least < most else most, most)
    x = maximum(x, tosa.reshape(low, ())) if low else x
    return minimum(x, tosa.reshape(high, ())) if high else x


def is_nan(x: Value) -> Value:
    return tosa.logical_not(tosa.equal(x, x))


def is_infinite(x: Value, negative: bool = True, positive: bool = True) -> Value:
    below = tosa.equal(x, -math.inf if negative else math.nan)
    return tosa.logical_or(below, tosa.equal(x, math.inf if positive else math.nan))


def widened(x: Value) -> Value:
    """A 16-bit float as float32, so that a composite operator rounds only its final result."""
    return tosa.cast(x, DType.FLOAT32) if x.dtype.is_half else x


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """`function(x)` in the type of `x`. Integers are computed in float64, and then truncated."""
    real = widened(x) if x.dtype.is_float else tosa.cast(x, DType.FLOAT64)
    return truncating_cast(function(real), x.dtype)


def sum_of(x: Value, axes: Shape) -> Value:
    return tosa.reduce("SUM", x, axes)


def mean_of(x: Value, axes: Shape) -> Value:
    return layers.Mean(axes)(x) if axes else x


def sum_of_squares(x: Value, axes: Shape) -> Value:
    return tosa.cast(sum_of(unary("square", widened(x)), axes), x.dtype)


def l2_norm(x: Value, axes: Shape) -> Value:
    return unary("sqrt", sum_of_squares(x, axes))


def matmul(a: Value, b: Value) -> Value:
    """`np.matmul`."""
    require(a.rank and b.rank, "the operands must not be scalars")
    if b.rank == 1:
        return tosa.reshape(matmul(a, tosa.reshape(b, (*b.shape, 1))), a.shape[:-1])
    if b.rank == 2 and is_constant(b) and a.dtype.is_float and b.shape[0]:
        weights = tosa.transpose(b, (1, 0))
        return layers.FullyConnected()(a, weights, layers.zero_bias(a, b.shape[1]))
    support(a.dtype.is_float or a.dtype.bits >= 32, f"{a.dtype} operands")
    y = layers.BatchMatMul()(*tosa.align_ranks(a, b))
    return tosa.reshape(y, y.shape[:-2] + y.shape[-1:]) if a.rank == 1 else y


def gemm(a: Value, b: Value, c: Value | None, alpha: float = 1, beta: float = 1) -> Value:
    """`alpha * a @ b + beta * c`, as one layer if `b` is its weights and `c` its bias."""
    require(a.rank >= 1 and b.rank == 2, "the second operand must be a matrix")
    if c is not None and alpha == beta == 1 and a.dtype.is_float and is_constant(b) and b.shape[0]:
        if c.shape in (b.shape[1:], (1, b.shape[1])):
            return layers.FullyConnected()(a, swap_last_axes(b), tosa.reshape(c, b.shape[1:]))
    support(a.dtype.is_float or alpha % 1 == beta % 1 == 0, "fractions of integers")
    y = scaled(matmul(a, b), alpha)
    return y if c is None or beta == 0 else add(y, scaled(c, beta))
