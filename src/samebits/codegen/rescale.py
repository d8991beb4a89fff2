"""RESCALE without 64-bit lanes, where the operand's range allows it.

With the operand shifted left by `k`, the upper half of the product is `x * multiplier` rounded
down to a multiple of `2^(32 - k)`. Both rounding constants are such multiples once `k >= 2`, so
adding them afterwards gives the same result as adding them to the whole product.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from samebits import tosa
from samebits.codegen.index import Position
from samebits.ir import Array, DType, Node
from samebits.numerics.rounding import MAX_SHIFT, saturate
from samebits.numerics.scalar import Expr

if TYPE_CHECKING:
    from samebits.codegen.elements import Elements


def rescale_in_32_bits(tensors: Elements, node: Node, at: Position) -> Expr | None:
    op, (x, multiplier, shift) = node.op, node.inputs
    assert isinstance(op, tosa.Rescale)
    if multiplier.data is None or shift.data is None or x.dtype.bits > 32 or op.dtype.bits > 32:
        return None
    operand = tensors.ranges.simplify(tensors.read(x, at))
    reach = int(tensors.ranges[operand].magnitude) + abs(op.input_zp)
    m, s = np.broadcast_arrays(multiplier.data.astype(np.int64), shift.data.astype(np.int64))
    if reach >= 2**30 or m.min() < 0 or s.min() < 1 or s.max() > MAX_SHIFT:
        return None
    centred = operand.cast(DType.INT32) - op.input_zp

    if np.all(m == 1 << 30) and s.min() == s.max() <= 30 and reach << 30 - int(s.min()) < 2**30:
        return saturate((centred << 30 - int(s.min())) + op.output_zp, op.dtype)

    vanishes = reach * m + (1 << 30) < 1 << s - 1
    m, s = np.where(vanishes, 0, m), np.where(vanishes, 33, s)
    headroom = max(2 if op.double_round else 0, 33 - int(s.min()))
    right = s - 32 + headroom
    if reach << headroom >= 2**31 or right.max() > 30:
        return None
    nudge = np.where(op.double_round & (s > 31), 1 << max(headroom - 2, 0), 0)
    rounding = (1 << right - 1) + nudge
    folds_zero_point = abs(op.output_zp) << int(right.max()) < 2**28
    addend = rounding + (op.output_zp << right if folds_zero_point else 0)

    arrays: tuple[Array, ...] = tuple(a.astype(np.int32) for a in (m, addend, right, -2 * nudge))
    arrays = tensors.derived.setdefault((node, reach), arrays)
    total = (centred << headroom).apply("mul_high", tensors.constant(arrays[0], at))
    total += tensors.constant(arrays[1], at)
    if nudge.any() and not _hides_negatives(tensors, node):
        total += (centred >> 31) & tensors.constant(arrays[3], at)
    result = total >> tensors.constant(arrays[2], at)
    return saturate(result if folds_zero_point else result + op.output_zp, op.dtype)


def _hides_negatives(tensors: Elements, node: Node) -> bool:
    """Whether every result below the zero point is clamped, so that its rounding cannot show."""
    assert isinstance(node.op, tosa.Rescale)
    readers = [reader.op for reader in tensors.group.nodes if node.output in reader.inputs]
    floors = [op.low if isinstance(op, tosa.Clamp) else node.op.dtype.min for op in readers]
    return min(floors, default=node.op.dtype.min) >= node.op.output_zp
