"""Where TOSA calls a result unpredictable and samebits defines it, steps that get ours.

A guard is added only where the operand's bounds do not rule the case out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits import tosa
from samebits.formats.tosa.legalize.bounds import Assume, bounds
from samebits.formats.tosa.legalize.forms import rescale_parts
from samebits.formats.tosa.legalize.steps import clip
from samebits.formats.tosa.legalize.types import INT32
from samebits.ir import Graph, Node, Value
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild
from samebits.passes.approximations import approximated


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
        elif "SHIFT" in op.name and not bounds(node.inputs[1]).within(
            0, last := inputs[0].dtype.bits - 1
        ):
            inputs[1] = tosa.bitwise_and(inputs[1], last)
        return op.apply(*inputs)

    return rebuild(graph, translate)


def _guarded_rescale(node: Node, x: Value, *factors: Value) -> Value:
    """With a 32-bit multiplier, the operand must be smaller than `2^(shift - 1)`."""
    op, old, multiplier, shift = rescale_parts(node)
    limit, (low, high) = 1 << np.minimum(shift, 32).astype(np.int64) - 1, bounds(old)
    if (
        multiplier.dtype == np.int16
        or max(op.input_zp - low, high + 1 - op.input_zp) <= limit.min()
    ):
        return op(x, *factors)
    centred = tosa.cast(x, INT32)
    centred = tosa.sub(centred, op.input_zp) if op.input_zp else centred
    # At the limit the result is half the multiplier, which saturates a narrow type already.
    if op.dtype.is_signed and np.all((multiplier >> op.dtype.bits + 2 > 0) | (shift > 31)):
        return tosa.Rescale(op.dtype, 0, op.output_zp, op.double_round)(
            clip(centred, -limit, limit - 1), *factors
        )
    if op.dtype is INT32 and multiplier.size == 1:  # MUL rounds alike, and takes any operand
        return _multiplied(centred, int(multiplier.item()), int(shift.item()))
    approximated(node, "TOSA leaves this RESCALE unpredictable if its result reaches 2^29")
    return op(x, *factors)


def _multiplied(x: Value, multiplier: int, shift: int) -> Value:
    """`x * multiplier / 2^shift`, rounded and saturated to int32."""
    if multiplier <= 1 << shift:
        return tosa.Mul(shift)(x, multiplier)
    end, half = 1 << 31 + shift, 1 << shift - 1
    least, largest = -((end + half) // multiplier), (end - half - 1) // multiplier
    y = tosa.Mul(shift)(clip(x, least, largest), multiplier)
    y = tosa.select(tosa.greater(x, largest), INT32.max, y)
    return tosa.select(tosa.greater(least, x), INT32.min, y)
