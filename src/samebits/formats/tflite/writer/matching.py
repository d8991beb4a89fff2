"""What the rules in `fusions` and `masks` ask about a float expression."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.ir import Value
from samebits.ir.sizes import surely_same
from samebits.layers import Bounds

ADD, MUL = layers.Binary("add"), layers.Binary("mul")
_EPSILON = Bounds(1e-30, 0.1)  # XNNPACK takes a denormal for zero, and data may cancel a larger one


def scalar_of(x: Value) -> float | None:
    return None if x.literal is None or x.literal.size != 1 else float(x.literal.item())


def can_replace(x: Value, y: Value) -> bool:
    """Whether `x` can stand for `y` without being broadcast."""
    return x.dtype is y.dtype and surely_same(x.shape, y.shape)


def scaled(x: Value, number: float) -> Value:
    return MUL(x, tosa.sized([number], x.dtype, (1,) * x.rank))


def has_epsilon(x: Value) -> bool:
    """Whether `x` is a sum with a small positive number, as a variance is before its root."""
    return x.op == ADD and any(
        _EPSILON.low <= (scalar_of(term) or 0) <= _EPSILON.high for term in x.operands
    )
