"""Attention masks as arithmetic, since XNNPACK takes no comparison or selection.

Zero times an infinity is NaN, so these rules apply only to scores that are known to be finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.matching import (
    ADD,
    MUL,
    can_replace,
    has_epsilon,
    scalar_of,
    scaled,
)
from samebits.ir import DType, Node, Value
from samebits.ir.sizes import hint

_MODERATE = 1e30  # a sum of a few such numbers is finite
_WITH_POLE = ("DIV", "LOG", "RECIPROCAL", "RSQRT")  # where the last operand is zero
_MASKING = -1e4  # the highest score that models use to hide a key


def _all_values(x: Value, holds: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether `x` is a constant, or a choice among some, of which that holds."""
    if isinstance(x.op, tosa.Select):
        return all(_all_values(arm, holds) for arm in x.operands[1:])
    return x.literal is not None and bool(holds(x.literal).all())


def _function(x: Value) -> str:
    return str(getattr(x.op, "function", x.op and x.op.name)).upper()


def _avoids_zero(x: Value) -> bool:
    """Whether `x` is never zero, like the divisor of a normalisation."""
    op, operands = x.op, x.operands
    if isinstance(op, tosa.Reshape | tosa.Transpose | tosa.Tile) or _function(x) == "SQRT":
        return _avoids_zero(operands[0])
    if isinstance(op, layers.Activated) and op.activation.low > 0:
        return True
    if _function(x) == "MAXIMUM":
        return any((scalar_of(bound) or 0) > 0 for bound in operands)
    return has_epsilon(x) or _all_values(x, lambda a: a != 0)


def _meets_pole(y: Value) -> bool:
    """Whether zeros, as in padding, could make `y` infinite or NaN, for a mask to hide."""
    found, seen = [y], {y}
    for x in found:
        operands = x.operands
        if _function(x) in _WITH_POLE and not _avoids_zero(operands[-1]):
            return True
        if _function(x) == "POW" and (scalar_of(operands[1]) or 0) < 0:
            if not _avoids_zero(operands[0]):
                return True
        found += (new := {a for a in operands if a.dtype.is_float and not a.is_constant} - seen)
        seen |= new
    return False


def _is_score(x: Value) -> bool:
    """Whether `x` comes from a matrix product, and only a bad input can make it infinite."""
    op, operands = x.op, x.operands
    if isinstance(op, tosa.Reshape | tosa.Transpose | tosa.Gather) or op == layers.Unary("tanh"):
        return _is_score(operands[0])
    if op == layers.Binary("div"):
        return bool(scalar_of(operands[1])) and _is_score(operands[0])
    if op in (ADD, MUL):
        others = [a for a in operands if not _all_values(a, lambda a: abs(a) < _MODERATE)]
        return bool(others) and all(map(_is_score, others))
    return isinstance(op, layers.BatchMatMul) and x.dtype.is_float and not _meets_pole(x)


def _choice(condition: Value, a: Value | float, b: float) -> Value:
    return tosa.select(condition, a, tosa.sized([b], DType.FLOAT32, ()))


def mask_as_sum(node: Node) -> Value | None:
    """Only the mask, which is small and the same in each layer, is then selected."""
    condition, *arms = node.inputs
    if not (condition.is_constant or hint(condition.type.size) < hint(node.output.type.size)):
        return None
    for at, (scores, fill) in enumerate((arms, arms[::-1])):
        number = scalar_of(fill)
        if number is not None and number <= _MASKING and can_replace(scores, node.output):
            if scores.dtype is DType.FLOAT32 and _is_score(scores):
                is_seen = tosa.logical_not(condition) if at else condition
                return ADD(MUL(scores, _choice(is_seen, 1, 0)), _choice(is_seen, 0, number))
    return None


def guard_from_mask(node: Node) -> Value | None:
    """PyTorch zeroes the NaN that softmax gives for a hidden row. The mask tells which."""
    is_nan, zero, weights = node.inputs
    if not isinstance(softmax := weights.op, layers.Softmax) or not can_replace(
        weights, node.output
    ):
        return None
    if scalar_of(zero) != 0 or is_nan.op != tosa.logical_not or weights.dtype is not DType.FLOAT32:
        return None
    if is_nan.operands[0].op != tosa.equal or is_nan.operands[0].operands != (weights, weights):
        return None
    if _is_score(x := weights.operands[0]):
        return weights
    for scores, mask in (x.operands, x.operands[::-1]) if x.op == ADD else ():
        if _is_score(scores):
            if _all_values(mask, np.isfinite):
                return weights
            is_seen = tosa.greater(tosa.Reduce("MAX", softmax.axis)(mask), -math.inf)
            return MUL(softmax(ADD(scores, _choice(is_seen, mask, 0))), _choice(is_seen, 1, 0))
    return None


def _indicator(condition: Value) -> Value:
    """1 or 0. The logic that builds a mask becomes arithmetic."""
    op, operands = condition.op, condition.operands
    if op == tosa.logical_and:
        return MUL(*map(_indicator, operands))
    if op == tosa.logical_not:
        return tosa.sub(1, _indicator(*operands))
    if isinstance(op, tosa.Reshape | tosa.Transpose):
        return op(_indicator(*operands))
    return tosa.cast(condition, DType.FLOAT32)


def choice_as_product(node: Node) -> Value | None:
    """Between zero and a finite number, as in a mask that is added to scores."""
    condition, *arms = node.inputs
    a, b = map(scalar_of, arms)
    if a is None or b is None or (a and b) or not math.isfinite(a + b):
        return None
    if node.output.dtype is not DType.FLOAT32:
        return None
    is_zero = tosa.logical_not(condition) if a else condition
    if (number := a + b) < 0:  # a product alone would be -0
        return tosa.add(scaled(_indicator(is_zero), -number), number)
    return scaled(_indicator(condition if a else tosa.logical_not(condition)), number)
