"""The range of values that an integer tensor can take."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Node, Op, TensorType, Value
from samebits.tosa.products import channel_gains


class Bounds(NamedTuple):
    """Inclusive."""

    low: int
    high: int

    @staticmethod
    def of(dtype: DType) -> Bounds:
        return Bounds(dtype.min, dtype.max)

    @staticmethod
    def around(numbers: Iterable[int]) -> Bounds:
        found = list(numbers)
        return Bounds(min(found, default=0), max(found, default=0))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def fit(self, dtype: DType) -> bool:
        return self.within(dtype.min, dtype.max)


@dataclass(frozen=True)
class Assume(Op):
    """Its operand, with bounds that cannot be seen from here. Legalising removes it."""

    bounds: Bounds

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


def bounds(root: Value) -> Bounds:
    """Of an integer or bool tensor. The search ends at narrow types, so it stays near `root`."""
    known: dict[Value, Bounds] = {}
    pending = [root]
    while pending:
        value = pending[-1]
        if missing := [x for x in _relevant_operands(value) if x not in known]:
            pending += missing
        elif pending.pop() not in known:
            found = _of_value(value, known)
            known[value] = found if found and found.fit(value.dtype) else Bounds.of(value.dtype)
    return known[root]


def may_overflow(node: Node) -> bool:
    """Whether an integer operator may have a result beyond its type, or none at all."""
    operands = list(map(bounds, node.inputs))
    if node.op is tosa.intdiv and _may_be_zero(node.inputs[1], operands[1]):
        return True
    found = _of_node(node, operands)
    return found is None or not found.fit(node.output.dtype)


def _may_be_zero(x: Value, reach: Bounds) -> bool:
    return reach.low <= 0 <= reach.high if x.data is None else not x.data.all()


def _is_traced(value: Value) -> bool:
    cheap = isinstance(value.op, tosa.Cast | tosa.Clamp | Assume)
    return value.node is not None and (value.dtype.bits > 16 or cheap)


def _relevant_operands(value: Value) -> list[Value]:
    return [x for x in value.operands if not x.dtype.is_float] if _is_traced(value) else []


def _of_array(data: Array) -> Bounds:
    return Bounds(int(data.min()), int(data.max())) if data.size else Bounds(0, 0)


def _of_value(value: Value, known: dict[Value, Bounds]) -> Bounds | None:
    if value.data is not None:
        return _of_array(value.data)
    if value.node is None or not _is_traced(value):
        return None
    x = value.operands[0]
    match value.op:
        case Assume(assumed):
            return assumed
        case tosa.ArgMax(axis):
            return Bounds(0, x.shape[axis] - 1)
        case tosa.TopK(_, axis) if value is value.node.outputs[1]:
            return Bounds(0, x.shape[axis] - 1)
        case tosa.Cast() if x.dtype.is_float:
            if not (isinstance(x.op, tosa.Clamp) and np.isfinite([x.op.low, x.op.high]).all()):
                return None
            return Bounds(min(int(x.op.low) - 1, 0), max(int(x.op.high) + 1, 0))  # NaN becomes 0
        case tosa.ControlFlow():
            return None
    return _of_node(value.node, [known[x] for x in value.operands])


def _at_corners(function: Callable[..., int], *operands: Iterable[int]) -> Bounds:
    """For a function that is monotonic in each operand."""
    return Bounds.around(itertools.starmap(function, itertools.product(*operands)))


_MONOTONIC: dict[str, Callable[..., int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MAXIMUM": max,
    "MINIMUM": min,
    "NEGATE": operator.neg,
    "BITWISE_NOT": operator.invert,
    "CAST": int,
}
_SHIFTS = {
    "LOGICAL_LEFT_SHIFT": operator.lshift,
    "LOGICAL_RIGHT_SHIFT": operator.rshift,
    "ARITHMETIC_RIGHT_SHIFT": operator.rshift,
}


def _of_node(node: Node, operands: list[Bounds]) -> Bounds | None:
    """A result beyond the type means that the operator may wrap."""
    op, x, first, last = node.op, node.inputs[0], operands[0], operands[-1]
    if op.name in _MONOTONIC:
        return _at_corners(_MONOTONIC[op.name], *operands)
    if op.name in _SHIFTS:
        shifts_sign = op is tosa.logical_right_shift and first.low < 0
        if shifts_sign or not last.within(0, x.dtype.bits - 1):
            return None
        low, high = _at_corners(_SHIFTS[op.name], *operands)
        return Bounds(low, high + getattr(op, "round", False))
    match op:
        case tosa.Mul(shift):
            return _at_corners(lambda a, b: a * b + (1 << shift >> 1) >> shift, *operands)
        case tosa.Clamp():
            return _at_corners(lambda a: int(min(max(a, op.low), op.high)), first)
        case tosa.Rescale():
            return _of_rescale(op, first, node)
        case tosa.Table(table):
            return _at_corners(operator.lshift, _of_array(table), [7 * (x.dtype is DType.INT16)])
        case tosa.Select():
            return Bounds.around(operands[1] + last)
        case tosa.Concat() | tosa.Pad():
            return Bounds.around(itertools.chain(*operands))
        case tosa.Scatter(None):
            return Bounds.around(first + last)
        case tosa.Resize(rows, columns, bilinear):
            return _at_corners(operator.mul, first, [rows.unit * columns.unit if bilinear else 1])
        case tosa.Movement() | tosa.Check() | tosa.TopK() | tosa.Reduce("MAX" | "MIN"):
            return first
        case tosa.Reduce("SUM", axis) | tosa.CumSum(axis):
            return _at_corners(operator.mul, first, [1, x.shape[axis]])
        case tosa.Reduce("PRODUCT", axis) if x.shape[axis] < x.dtype.bits:
            return Bounds(-(reach := first.magnitude ** x.shape[axis]), reach)
        case tosa.MatMul() | tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv():
            return _of_product(node, operands)
    match op.name:
        case "ABS":
            return Bounds(max(first.low, 0), first.magnitude)
        case "INTDIV":
            return _of_quotient(first, last, node.inputs[1])
        case "CLZ":
            return Bounds(0, x.dtype.bits)
        case "BITWISE_AND" if max(first.low, last.low) >= 0:
            return Bounds(0, min(side.high for side in operands if side.low >= 0))
        case "BITWISE_AND" | "BITWISE_OR" | "BITWISE_XOR":
            reach = 1 << max(max(~side.low, side.high) for side in operands).bit_length()
            return Bounds(-reach if min(first.low, last.low) < 0 else 0, reach - 1)
    return None


def _of_quotient(a: Bounds, b: Bounds, divisor: Value) -> Bounds:
    """The extremes are at the ends of each sign's divisors."""
    nearest = (-1, 1) if divisor.data is None else np.unique(divisor.data).tolist()
    divisors = [n for n in (*b, *nearest) if n and b.low <= n <= b.high]
    found = _at_corners(lambda m, n: abs(m) // abs(n) * (1 if m * n > 0 else -1), a, divisors)
    return Bounds.around([*found, 0]) if _may_be_zero(divisor, b) else found


def _of_rescale(op: tosa.Rescale, x: Bounds, node: Node) -> Bounds:
    factors = [value.data for value in node.inputs[1:]]
    if factors[0] is None or factors[1] is None:
        return Bounds.of(op.dtype)
    ends = np.array(x, node.inputs[0].dtype.numpy).reshape(2, *[1] * factors[0].ndim)
    return _of_array(op.run(ends, *factors)[0])


def _of_product(node: Node, operands: list[Bounds]) -> Bounds:
    op, weights, channels = node.op, node.inputs[1], node.output.shape[-1]
    input_zp, weight_zp = zero_points(op)
    reach = _at_corners(operator.sub, operands[0], [input_zp]).magnitude
    if isinstance(op, tosa.MatMul) or weights.data is None or weights.dtype.bits > 32:
        terms = weights.shape[1] if isinstance(op, tosa.MatMul) else weights.type.size // channels
        gain = terms * _at_corners(operator.sub, operands[1], [weight_zp]).magnitude
    else:
        gain = int(channel_gains(op, weights.data, weight_zp).max())
    bias = operands[2] if operands[2:] else Bounds(0, 0)
    return Bounds(bias.low - reach * gain, bias.high + reach * gain)


def zero_points(op: Op) -> tuple[int, int]:
    """Of the two factors of a dot product."""
    if isinstance(op, tosa.MatMul):
        return op.a_zp, op.b_zp
    assert isinstance(op, tosa.Conv | tosa.DepthwiseConv | tosa.TransposeConv)
    return op.input_zp, op.weight_zp
