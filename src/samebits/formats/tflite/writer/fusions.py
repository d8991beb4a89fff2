"""Patterns of float layers that have one kernel, or a form that stays inside a delegate.

XNNPACK takes no comparison, selection or broadcast, and each one splits its part of the graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK
from samebits.ir import DType, Graph, Node, Value, constant
from samebits.ir.rewrite import Rule, rewrite
from samebits.ir.sizes import hint, surely_equal, surely_same, varies
from samebits.layers import Bounds

_ADD, _MUL = layers.Binary("add"), layers.Binary("mul")
_MODERATE = 1e30  # a sum of a few such numbers is finite
_SHORT_ROW = 32  # elements
_EPSILON = Bounds(1e-30, 0.1)  # XNNPACK takes a denormal for zero, and data may cancel a larger one
_WITH_POLE = ("DIV", "LOG", "RECIPROCAL", "RSQRT")  # where the last operand is zero
_MASKING = -1e4  # the highest score that models use to hide a key


def _number(x: Value) -> float | None:
    return None if x.literal is None or x.literal.size != 1 else float(x.literal.item())


def _fits(x: Value, y: Value) -> bool:
    """Whether `x` can stand for `y` without being broadcast."""
    return x.dtype is y.dtype and surely_same(x.shape, y.shape)


def _is_near(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, rel_tol=1e-6)


def _factors(y: Value, keeps: Value | None = None) -> tuple[list[Value], float]:
    """`y` as a product of tensors and a number. `keeps` and shared tensors are not taken apart."""
    op, operands = y.op, y.operands
    if op == layers.Binary("div") and (divisor := _number(operands[1])):
        operands, number = operands[:1], 1 / divisor
    elif op == layers.Binary("pow") and _number(operands[1]) == 3:
        return [operands[0]] * 3, 1
    elif op == layers.Unary("square"):
        return [operands[0]] * 2, 1
    elif op == _MUL:
        number = 1
    else:
        return [y], 1
    tensors: list[Value] = []
    for x in operands:
        if (factor := _number(x)) is not None:
            found = list[Value](), factor
        else:
            found = ([x], 1) if x.shared or x is keeps else _factors(x, keeps)
        tensors, number = tensors + found[0], number * found[1]
    return tensors, number


def _addend(y: Value, number: float, activation: Bounds = layers.UNBOUNDED) -> Value | None:
    """The `x` of `y = x + number`."""
    if y.op != replace(_ADD, activation=activation):
        return None
    return next((a for a, b in (y.operands, y.operands[::-1]) if _number(b) == number), None)


def _is_multiple(y: Value, tensors: list[Value], number: float) -> bool:
    found, factor = _factors(y, tensors[0])
    return found == tensors and _is_near(factor, number)


def _gated(x: Value, gate: Value) -> tuple[str, float] | None:
    """The function that `x * gate` is a multiple of, and that multiple."""
    if _addend(gate, 3, Bounds(0, 6)) is x:
        return "hard_swish", 6
    if isinstance(gate.op, layers.Unary) and gate.op.function == "hard_sigmoid":
        is_standard = all(map(_is_near, gate.op.parameters, (1 / 6, 0.5)))
        return ("hard_swish", 1) if is_standard and gate.operands[0] is x else None
    if (curve := _addend(gate, 1)) is None:
        return None
    if curve.op == layers.Unary("erf") and _is_multiple(curve.operands[0], [x], math.sqrt(0.5)):
        return "gelu", 2
    if curve.op == layers.Unary("tanh"):
        tensors, factor = _factors(curve.operands[0], x)
        if len(tensors) == 1 and tensors[0].op == _ADD and _is_near(factor, math.sqrt(2 / math.pi)):
            first, cubic = tensors[0].operands
            return (
                ("gelu_tanh", 2) if first is x and _is_multiple(cubic, [x] * 3, 0.044715) else None
            )
    return None


def _activation(has_gelu: bool) -> Rule:
    def fuse_activation(node: Node) -> Value | None:
        """Exporters spell GELU and hard swish out, with the constant factor in any place."""
        if node.output.dtype is not DType.FLOAT32:
            return None
        tensors, number = _factors(y := node.output)
        if len(tensors) == 1 and tensors[0] is not y and _is_near(number, 1):
            is_fused = isinstance(tensors[0].op, layers.Unary)  # so this is the rest of its factor
            return tensors[0] if is_fused and _fits(tensors[0], y) else None
        for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
            found = _gated(x, gate) if _fits(x, y) else None
            if found and (has_gelu or found[0] == "hard_swish"):
                fused, rest = layers.Unary(found[0])(x), number * found[1]
                return fused if _is_near(rest, 1) else _times(fused, rest)
        return None

    return fuse_activation


def _times(x: Value, number: float) -> Value:
    return _MUL(x, tosa.sized([number], x.dtype, (1,) * x.rank))


def small_power(node: Node) -> Value | None:
    """XNNPACK has no POW."""
    x, exponent = node.inputs
    if node.op != layers.Binary("pow") or not _fits(x, node.output) or not x.dtype.is_float:
        return None
    return reduce(_MUL, [x] * int(count)) if (count := _number(exponent)) in (2, 3, 4) else None


def drop_broadcast(node: Node) -> Value | None:
    """The kernels broadcast by themselves."""
    y = node.output
    for at, (operand, other) in enumerate((node.inputs, node.inputs[::-1])):
        tiled = operand.operands[0] if isinstance(operand.op, tosa.Reshape) else operand
        if not isinstance(tiled.op, tosa.Tile) or not y.dtype.is_float:
            continue
        pairs = zip((small := tiled.operands[0]).shape, tiled.op.multiples)
        only_broadcasts = all(surely_equal(a, 1) or surely_equal(b, 1) for a, b in pairs)
        if only_broadcasts and all(surely_same(x.shape, y.shape) for x in node.inputs):
            operands = small, tosa.reshape(other, tiled.shape)
            return tosa.reshape(node.op(*(operands[::-1] if at else operands)), y.shape)
    return None


def lengthen_rows(node: Node) -> Value | None:
    """XNNPACK is slow on short rows, as where each group of a few channels has one statistic."""
    y = node.output
    if y.dtype is not DType.FLOAT32 or y.rank < 3 or varies(y.shape[-2:]):
        return None
    for at, x in enumerate(node.inputs):
        is_small = hint(x.type.size) * y.shape[-1] * _SHORT_ROW <= hint(y.type.size)
        if is_small and not varies(x.shape[-2:]) and x.shape[-1] == 1 < x.shape[-2]:
            if 1 < y.shape[-1] < _SHORT_ROW and surely_equal(x.shape[-3], 1):
                ones = constant(np.ones((*[1] * (y.rank - 1), y.shape[-1]), np.float32))
                operands = list(node.inputs)
                operands[at] = _MUL(x, ones)
                return node.op(*operands)
    return None


def _split_from(x: Value) -> tuple[Value, int] | None:
    """The tensor that got too many axes by a reshape, and how many of its first axes stayed."""
    if not isinstance(x.op, tosa.Reshape) or x.dtype is not DType.FLOAT32:
        return None
    if not (whole := x.operands[0]).rank <= PORTABLE_RANK < x.rank:
        return None
    return whole, len([*itertools.takewhile(bool, map(surely_equal, whole.shape, x.shape))])


def before_splitting(node: Node) -> Value | None:
    """Work on the tensor that was split into groups, since each reshape of it would be a copy."""
    op, y = node.op, node.output
    for at, x in enumerate(node.inputs):
        if (split := _split_from(x)) is None:
            continue
        whole, kept = split
        if isinstance(op, layers.Mean):
            rest = tuple(axis for axis in op.axes if axis >= kept)
            if first := tuple(axis for axis in op.axes if axis < kept):
                means = tosa.reshape(layers.Mean(first)(whole), y.shape[:kept] + x.shape[kept:])
                return layers.Mean(rest)(means) if rest else means
        elif _fits(x, y) and surely_same(
            (other := node.inputs[1 - at]).shape[kept:], y.shape[kept:]
        ):
            operands = whole, tosa.reshape(other, other.shape[:kept] + whole.shape[kept:])
            return tosa.reshape(op(*(operands[::-1] if at else operands)), y.shape)
    return None


def _has_epsilon(x: Value) -> bool:
    return x.op == _ADD and any(
        _EPSILON.low <= (_number(term) or 0) <= _EPSILON.high for term in x.operands
    )


def root_as_factor(node: Node) -> Value | None:
    """A normalisation then has no division. Without its epsilon, XNNPACK's RSQRT may give NaN."""
    *dividend, root = node.inputs
    if root.op != layers.Unary("sqrt") or root.shared or root.dtype is not DType.FLOAT32:
        return None
    if node.op not in (layers.Unary("reciprocal"), layers.Binary("div")):
        return None
    (variance,) = root.operands
    if not _has_epsilon(variance):
        return None
    factor = layers.Unary("rsqrt")(variance)
    return _MUL(*dividend, factor) if dividend else factor


def drop_identity(node: Node) -> Value | None:
    """As the mask of zeros that attention without a mask is exported with."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in (_ADD, _MUL) else ():
        if x.dtype is DType.FLOAT32 and _fits(x, node.output):
            if other.literal is not None and np.all(other.literal == (node.op == _MUL)):
                return x
    return None


def _all_values(x: Value, holds: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether `x` is a constant, or a choice among some, of which that holds."""
    if isinstance(x.op, tosa.Select):
        return all(_all_values(arm, holds) for arm in x.operands[1:])
    return x.literal is not None and bool(holds(x.literal).all())


def _function(x: Value) -> str:
    return str(getattr(x.op, "function", x.op and x.op.name)).upper()


def _avoids_zero(x: Value) -> bool:
    """As a normalisation's divisor does."""
    op, operands = x.op, x.operands
    if isinstance(op, tosa.Reshape | tosa.Transpose | tosa.Tile) or _function(x) == "SQRT":
        return _avoids_zero(operands[0])
    if isinstance(op, layers.Activated) and op.activation.low > 0:
        return True
    if _function(x) == "MAXIMUM":
        return any((_number(bound) or 0) > 0 for bound in operands)
    return _has_epsilon(x) or _all_values(x, lambda a: a != 0)


def _meets_pole(y: Value) -> bool:
    """Whether zeros, as in padding, could make `y` infinite or NaN, for a mask to hide."""
    found, seen = [y], {y}
    for x in found:
        operands = x.operands
        if _function(x) in _WITH_POLE and not _avoids_zero(operands[-1]):
            return True
        if _function(x) == "POW" and (_number(operands[1]) or 0) < 0:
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
        return bool(_number(operands[1])) and _is_score(operands[0])
    if op in (_ADD, _MUL):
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
        number = _number(fill)
        if number is not None and number <= _MASKING and _fits(scores, node.output):
            if scores.dtype is DType.FLOAT32 and _is_score(scores):
                is_seen = tosa.logical_not(condition) if at else condition
                return _ADD(_MUL(scores, _choice(is_seen, 1, 0)), _choice(is_seen, 0, number))
    return None


def guard_from_mask(node: Node) -> Value | None:
    """PyTorch zeroes the NaN that softmax gives for a hidden row. The mask tells which."""
    is_nan, zero, weights = node.inputs
    if not isinstance(softmax := weights.op, layers.Softmax) or not _fits(weights, node.output):
        return None
    if _number(zero) != 0 or is_nan.op != tosa.logical_not or weights.dtype is not DType.FLOAT32:
        return None
    if is_nan.operands[0].op != tosa.equal or is_nan.operands[0].operands != (weights, weights):
        return None
    if _is_score(x := weights.operands[0]):
        return weights
    for scores, mask in (x.operands, x.operands[::-1]) if x.op == _ADD else ():
        if _is_score(scores):
            if _all_values(mask, np.isfinite):
                return weights
            is_seen = tosa.greater(tosa.Reduce("MAX", softmax.axis)(mask), -math.inf)
            return _MUL(softmax(_ADD(scores, _choice(is_seen, mask, 0))), _choice(is_seen, 1, 0))
    return None


def _indicator(condition: Value) -> Value:
    """1 or 0. The logic that builds a mask becomes arithmetic."""
    op, operands = condition.op, condition.operands
    if op == tosa.logical_and:
        return _MUL(*map(_indicator, operands))
    if op == tosa.logical_not:
        return tosa.sub(1, _indicator(*operands))
    if isinstance(op, tosa.Reshape | tosa.Transpose):
        return op(_indicator(*operands))
    return tosa.cast(condition, DType.FLOAT32)


def choice_as_product(node: Node) -> Value | None:
    """Between zero and a finite number, as in a mask that is added to scores."""
    condition, *arms = node.inputs
    a, b = map(_number, arms)
    if a is None or b is None or (a and b) or not math.isfinite(a + b):
        return None
    if node.output.dtype is not DType.FLOAT32:
        return None
    is_zero = tosa.logical_not(condition) if a else condition
    if (number := a + b) < 0:  # a product alone would be -0
        return tosa.add(_times(_indicator(is_zero), -number), number)
    return _times(_indicator(condition if a else tosa.logical_not(condition)), number)


def fuse(graph: Graph, has_gelu: bool) -> Graph:
    simpler = [_activation(has_gelu), small_power, drop_broadcast, drop_identity, root_as_factor]
    graph = rewrite(
        graph,
        {
            layers.Binary: simpler,
            layers.Unary: [root_as_factor],
            tosa.Select: [mask_as_sum, guard_from_mask],
        },
    )
    # These would hide the patterns above.
    return rewrite(
        graph,
        {
            layers.Binary: [lengthen_rows, before_splitting, drop_identity],
            layers.Mean: [before_splitting],
            tosa.Select: [choice_as_product],
        },
    )
