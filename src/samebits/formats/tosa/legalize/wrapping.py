"""Integer arithmetic that wraps around, from TOSA operators that never overflow.

TOSA leaves an overflowing sum unpredictable. Only its MUL and its left shift keep the low 32 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.ir import DType, Node, Value, constant
from samebits.numerics.ranges import Range
from samebits.passes.tensor_ranges import may_overflow, range_of

_SIGN = DType.INT32.min


def _add(a: Value, b: Value) -> Value:
    """Operands of opposite signs cannot overflow, so a sign bit is flipped and flipped back."""
    flip = tosa.bitwise_and(tosa.bitwise_not(tosa.bitwise_xor(a, b)), _SIGN)
    return tosa.bitwise_xor(tosa.add(tosa.bitwise_xor(a, flip), b), flip)


def _sub(a: Value, b: Value) -> Value:
    flip = tosa.bitwise_and(tosa.bitwise_xor(a, b), _SIGN)
    return tosa.bitwise_xor(tosa.sub(tosa.bitwise_xor(a, flip), b), flip)


def _negate(x: Value) -> Value:
    return tosa.mul(x, -1)


def _divide(a: Value, b: Value) -> Value:
    """Dividing by -1 or by 0 becomes multiplying by it."""
    is_special = tosa.logical_or(tosa.equal(b, -1), tosa.equal(b, 0))
    return tosa.select(is_special, tosa.mul(a, b), tosa.intdiv(a, tosa.select(is_special, 1, b)))


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "ADD": _add,
    "SUB": _sub,
    "NEGATE": _negate,
    "ABS": lambda x: tosa.maximum(x, _negate(x)),
    "INTDIV": _divide,
}


def without_overflow(node: Node, operands: list[Value]) -> Value | None:
    """`node` on `operands`, if it needs another form to be defined for all of their values."""
    op, y = node.op, node.outputs[0]
    if isinstance(op, tosa.AvgPool) and y.dtype.is_integer:
        largest = np.prod(op.kernel) * (1 << y.dtype.bits - (y.dtype is DType.INT16))
        support(largest <= -_SIGN, "an average whose sum can overflow TOSA's int32")
    elif isinstance(op, tosa.MatMul | tosa.Conv | tosa.DepthwiseConv | tosa.TransposeConv):
        return _product(node, *operands) if y.dtype.is_integer and may_overflow(node) else None
    elif y.dtype is DType.INT32 and op.name in (*_ELEMENTWISE, "REDUCE_SUM") and may_overflow(node):
        if isinstance(op, tosa.Reduce):
            return _sum(op, operands[0], range_of(node.inputs[0]))
        return _ELEMENTWISE[op.name](*operands)
    return None


def _sum(op: tosa.Reduce, x: Value, x_range: Range[int]) -> Value:
    """Split `x` into digits so short that their sums cannot overflow, and sum each alone."""
    width = max(31 - (x.shape[op.axis] - 1).bit_length(), 1)
    terms = []
    for shift in range(0, 32 if x_range.low < 0 else x_range.high.bit_length(), width):
        digits = tosa.bitwise_and(tosa.logical_right_shift(x, shift), (1 << width) - 1)
        terms.append(tosa.logical_left_shift(op(digits), shift))
    return reduce(_add, terms)


def _product(node: Node, x: Value, weights: Value, *bias: Value) -> Value:
    """Add the bias separately. If the sum can still overflow, split the channels in halves."""
    op, y = node.op, node.output
    support(y.dtype is DType.INT32, f"a sum that can overflow TOSA's {y.dtype}")

    def product(*operands: Value) -> Value:
        total = op(*operands)
        if total.node is None:
            return total
        return without_overflow(total.node, list(operands)) or total

    if bias and (bias[0].data is None or bias[0].data.any()):
        return _add(product(x, weights, constant([0], DType.INT32)), bias[0])
    channels, is_matmul = x.shape[-1], isinstance(op, tosa.MatMul)
    is_divisible = channels > 1 and not isinstance(op, tosa.DepthwiseConv)
    support(is_divisible, "a window whose sum can overflow TOSA's int32")
    halves = (
        product(
            tosa.slice_axis(x, x.rank - 1, *part),
            tosa.slice_axis(weights, 1 if is_matmul else weights.rank - 1, *part),
            *bias,
        )
        for part in ((0, channels // 2), (channels // 2, channels))
    )
    return _add(*halves)
