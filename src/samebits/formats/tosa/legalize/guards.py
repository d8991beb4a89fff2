"""Where TOSA calls a result unpredictable and samebits defines it, steps that get ours.

A guard is added only where the operand's bounds do not rule the case out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import tosa
from samebits.formats.tosa.legalize.bounds import Assume, bounds
from samebits.formats.tosa.legalize.forms import rescale_parts
from samebits.formats.tosa.legalize.steps import centred, clip, saturated
from samebits.formats.tosa.legalize.types import INT32
from samebits.ir import Array, Graph, Node, Value, constant
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild


def add_guards(graph: Graph) -> Graph:
    """This is the last use of bounds, so it also drops what was assumed about them."""

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = map_regions(node.op, add_guards)
        if isinstance(op, Assume):
            return inputs
        if isinstance(op, tosa.Rescale):
            return [_guarded_rescale(node, *inputs)]
        if isinstance(op, tosa.Gather | tosa.Scatter):
            if not bounds(node.inputs[1]).within(0, last := inputs[0].shape[1] - 1):
                inputs[1] = clip(inputs[1], 0, last)
        elif "SHIFT" in op.name:
            if not bounds(node.inputs[1]).within(0, last := inputs[0].dtype.bits - 1):
                inputs[1] = tosa.bitwise_and(inputs[1], last)
        return op.apply(*inputs)

    return rebuild(graph, translate)


def _guarded_rescale(node: Node, x: Value, *factors: Value) -> Value:
    """With a 32-bit multiplier, the operand must be smaller than `2^(shift - 1)`."""
    op, old, multiplier, shift = rescale_parts(node)
    limit, (low, high) = 1 << np.minimum(shift, 32).astype(np.int64) - 1, bounds(old)
    reach = max(op.input_zp - low, high + 1 - op.input_zp)
    if multiplier.dtype == np.int16 or reach <= limit.min():
        return op(x, *factors)
    x, op = centred(x, op.input_zp), replace(op, input_zp=0)
    y = op(clip(x, -limit, limit - 1), *factors)
    # At the limit the result is half the multiplier, which saturates a narrow type already.
    falls_short = (multiplier.astype(np.int64) >> op.dtype.bits + 2 == 0) & (limit < reach)
    for count in np.unique(shift[falls_short]):
        product = _multiplied(x, multiplier.astype(np.int64), int(count))
        product = saturated(product, op.output_zp, op.dtype)
        y = product if np.all(shift == count) else tosa.select(constant(shift == count), product, y)
    return y


def _multiplied(x: Value, multiplier: Array, shift: int) -> Value:
    """`x * multiplier / 2^shift`, saturated to int32. MUL rounds alike, and takes any operand."""
    if multiplier.max() <= 1 << shift:
        return tosa.Mul(shift)(x, multiplier)
    end, half, divisor = 1 << 31 + shift, 1 << shift - 1, np.maximum(multiplier, 1)
    least = np.maximum(-((end + half) // divisor), INT32.min)
    largest = np.minimum((end - half - 1) // divisor, INT32.max)
    y = tosa.Mul(shift)(clip(x, least, largest), multiplier)
    y = tosa.select(tosa.greater(x, largest), INT32.max, y)
    return tosa.select(tosa.greater(least, x), INT32.min, y)
