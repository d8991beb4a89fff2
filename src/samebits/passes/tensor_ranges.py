"""Range analysis of the TOSA graph: which values an integer tensor can hold."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Node, Op, TensorType, Value
from samebits.ir.sizes import bounds
from samebits.numerics.ranges import Range, at_corners, dot_product_ranges, primitive_range
from samebits.tosa.products import grouped_filters


@dataclass(frozen=True)
class AssumeRange(Op):
    """The identity, with a range that the analysis could not derive. TOSA export removes it."""

    assumed: Range[int]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


def range_of(root: Value) -> Range[int]:
    """The range of an integer or bool tensor.

    Most tensors of up to 16 bits get the full range of their type, which keeps the search short.
    """
    known: dict[Value, Range[int]] = {}
    pending = [root]
    while pending:
        value = pending[-1]
        if missing := [x for x in _relevant_operands(value) if x not in known]:
            pending += missing
        elif pending.pop() not in known:
            found = _of_value(value, known)
            known[value] = found if found and found.fits(value.dtype) else Range.of(value.dtype)
    return known[root]


def may_overflow(node: Node) -> bool:
    """Whether an integer operator may overflow its type, or divide by zero."""
    operands = list(map(range_of, node.inputs))
    if node.op is tosa.intdiv and _may_be_zero(node.inputs[1], operands[1]):
        return True
    found = _of_node(node, operands)
    return found is None or not found.fits(node.output.dtype)


def _may_be_zero(x: Value, found: Range[int]) -> bool:
    return found.low <= 0 <= found.high if x.literal is None else not x.literal.all()


def _is_traced(value: Value) -> bool:
    cheap = isinstance(value.op, tosa.Cast | tosa.Clamp | AssumeRange)
    return bool(value.operands) and (value.dtype.bits > 16 or cheap)


def _relevant_operands(value: Value) -> list[Value]:
    return [x for x in value.operands if not x.dtype.is_float] if _is_traced(value) else []


def _most(size: int) -> int:
    return bounds(size)[1]


def _of_array(data: Array) -> Range[int]:
    return Range(int(data.min()), int(data.max())) if data.size else Range(0, 0)


def _of_value(value: Value, known: dict[Value, Range[int]]) -> Range[int] | None:
    if value.literal is not None:
        return _of_array(value.literal)
    if value.node is None or not _is_traced(value):
        return None
    x = value.operands[0]
    match value.op:
        case AssumeRange(assumed):
            return assumed
        case tosa.ArgMax(axis):
            return Range(0, _most(x.shape[axis]) - 1)
        case tosa.TopK(_, axis) if value is value.node.outputs[1]:
            return Range(0, _most(x.shape[axis]) - 1)
        case tosa.Cast() if x.dtype.is_float:
            if not (isinstance(x.op, tosa.Clamp) and np.isfinite([x.op.low, x.op.high]).all()):
                return None
            return Range(min(int(x.op.low) - 1, 0), max(int(x.op.high) + 1, 0))  # NaN becomes 0
    if isinstance(value.op, tosa.ControlFlow) or any(x.dtype.is_float for x in value.operands):
        return None
    return _of_node(value.node, [known[x] for x in value.operands])


# The operators that are one primitive of the scalar language, and so have its range.
_PRIMITIVES = {
    "ADD": "add",
    "SUB": "sub",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "NEGATE": "neg",
    "CAST": "cast",
    "CLZ": "clz",
}


def _of_node(node: Node, operands: list[Range[int]]) -> Range[int] | None:
    """None if the range is unknown. A range beyond the type means that the operator may wrap."""
    op, x, first, last = node.op, node.inputs[0], operands[0], operands[-1]
    if op.name in _PRIMITIVES:
        return primitive_range(_PRIMITIVES[op.name], x.dtype, operands)
    if op.name.endswith("_SHIFT"):
        shifts_sign = op is tosa.logical_right_shift and first.low < 0
        if shifts_sign or not last.within(0, x.dtype.bits - 1):
            return None
        found = at_corners(operator.lshift if "LEFT" in op.name else operator.rshift, *operands)
        return Range(found.low, found.high + getattr(op, "round", False))
    match op:
        case tosa.Mul(shift):
            return at_corners(lambda a, b: a * b + (1 << shift >> 1) >> shift, *operands)
        case tosa.Clamp():
            return at_corners(lambda a: int(min(max(a, op.low), op.high)), first)
        case tosa.Rescale():
            return _of_rescale(op, first, node)
        case tosa.Table(table):
            return at_corners(lambda a: a << 7 * (x.dtype is DType.INT16), _of_array(table))
        case tosa.Select():
            return Range.union(operands[1], last)
        case tosa.Concat() | tosa.Pad():
            return Range.union(*operands)
        case tosa.Scatter(None):
            return Range.union(first, last)
        case tosa.Resize(rows, columns, bilinear):
            return at_corners(lambda a: a * (rows.unit * columns.unit if bilinear else 1), first)
        case tosa.Movement() | tosa.Check() | tosa.TopK() | tosa.Reduce("MAX" | "MIN"):
            return first
        case tosa.Reduce("SUM", axis) | tosa.CumSum(axis):
            return at_corners(operator.mul, first, Range(1, _most(x.shape[axis])))
        case tosa.Reduce("PRODUCT", axis) if _most(x.shape[axis]) < x.dtype.bits:
            return Range(-(largest := first.magnitude ** _most(x.shape[axis])), largest)
        case tosa.MatMul() | tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv():
            return _of_product(node, operands)
    return _of_function(node, operands)


def _of_function(node: Node, operands: list[Range[int]]) -> Range[int] | None:
    x, first, last = node.inputs[0], operands[0], operands[-1]
    match node.op.name:
        case "ABS":
            return Range(max(first.low, 0), first.magnitude)
        case "INTDIV":
            return _of_quotient(first, last, node.inputs[1])
        case "BITWISE_NOT":
            return at_corners(operator.invert, first)
        case "BITWISE_AND" if max(first.low, last.low) >= 0:
            return primitive_range("and", x.dtype, sorted(operands))  # which puts the mask second
        case "BITWISE_AND" | "BITWISE_OR" | "BITWISE_XOR":
            limit = 1 << max(max(~side.low, side.high) for side in operands).bit_length()
            return Range(-limit if min(first.low, last.low) < 0 else 0, limit - 1)
    return None


def _of_quotient(a: Range[int], b: Range[int], divisor: Value) -> Range[int]:
    """The extremes come from the divisors of each sign that are nearest to or furthest from 0."""
    nearest = (-1, 1) if divisor.literal is None else np.unique(divisor.literal).tolist()
    divisors = [n for n in (*b.ends, *nearest) if n and b.low <= n <= b.high]
    quotients = [abs(m) // abs(n) * (1 if m * n > 0 else -1) for m in a.ends for n in divisors]
    return Range.around([*quotients, 0] if _may_be_zero(divisor, b) else quotients)


def _of_rescale(op: tosa.Rescale, x: Range[int], node: Node) -> Range[int]:
    factors = [value.data for value in node.inputs[1:]]
    if factors[0] is None or factors[1] is None:
        return Range.of(op.dtype)
    ends = np.array(x.ends, node.inputs[0].dtype.numpy).reshape(2, *[1] * factors[0].ndim)
    return _of_array(op.run(ends, *factors)[0])


def _of_product(node: Node, operands: list[Range[int]]) -> Range[int]:
    op, weights, channels = node.op, node.inputs[1], node.output.shape[-1]
    input_zp, weight_zp = zero_points(op)
    largest = at_corners(lambda x: x - input_zp, operands[0]).magnitude
    if isinstance(op, tosa.MatMul) or weights.data is None or weights.dtype.bits > 32:
        terms = weights.shape[1] if isinstance(op, tosa.MatMul) else weights.type.size // channels
        gain = _most(terms) * at_corners(lambda w: w - weight_zp, operands[1]).magnitude
    else:
        gain = int(dot_product_ranges(_filters(op, weights.data), -1, 1)[1].max())
    bias = operands[2] if operands[2:] else Range(0, 0)
    return Range(bias.low - largest * gain, bias.high + largest * gain)


def _filters(op: Op, weights: Array) -> Array:
    """A convolution's weights less their zero point, with the output channels first."""
    zero_point = zero_points(op)[1]  # only bytes have one
    centred = np.subtract(weights, zero_point, dtype=np.int16) if zero_point else weights
    return grouped_filters(centred) if isinstance(op, tosa.DepthwiseConv) else centred


def channel_bounds(total: Value) -> tuple[Array, Array] | None:
    """The least and the greatest value of each channel, if `total` is an integer convolution."""
    op = total.op
    if not isinstance(op, tosa.Conv | tosa.DepthwiseConv):
        return None
    x, weights, bias = total.operands
    if x.dtype.is_float or x.dtype.bits > 16 or weights.data is None or bias.data is None:
        return None
    largest = max(x.dtype.max - op.input_zp, op.input_zp - x.dtype.min)
    low, high = dot_product_ranges(_filters(op, weights.data), -largest, largest)
    low, high = low + bias.data, high + bias.data
    wraps = (low < total.dtype.min) | (high > total.dtype.max)
    return np.where(wraps, total.dtype.min, low), np.where(wraps, total.dtype.max, high)


def zero_points(op: Op) -> tuple[int, int]:
    """The zero points of the two factors of a convolution or a matrix product."""
    if isinstance(op, tosa.MatMul):
        return op.a_zp, op.b_zp
    assert isinstance(op, tosa.Conv | tosa.DepthwiseConv | tosa.TransposeConv)
    return op.input_zp, op.weight_zp
