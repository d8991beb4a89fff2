"""RESCALE without 64-bit lanes, where the operand's range allows it.

With the operand shifted left by `k`, the upper half of the product is `x * multiplier` rounded
down to a multiple of `2^(32 - k)`. Both rounding constants are such multiples once `k >= 2`, so
adding them afterwards gives the same result as adding them to the whole product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Node
from samebits.numerics.rounding import MAX_SHIFT, saturate
from samebits.numerics.scalar import Expr


@dataclass(frozen=True)
class NarrowRescale:
    """`(mul_high(x << headroom, multiplier) + addend + (negative if x < 0)) >> shift`.

    If `multiplier` is None, the scale is a power of two, and the left shift alone applies it.
    """

    op: tosa.Rescale
    headroom: int
    multiplier: Array | None = None
    addend: Array | None = None
    negative: Array | None = None
    shift: Array | None = None
    zero_point: int = 0  # the output's zero point, unless `addend` includes it

    @staticmethod
    def plan(node: Node, low: Array, high: Array, floor: int) -> NarrowRescale | None:
        """For an operand between `low` and `high`, and a result that is then clamped at `floor`."""
        op, (x, multiplier, shift) = node.op, node.inputs
        assert isinstance(op, tosa.Rescale)
        if multiplier.data is None or shift.data is None or max(x.dtype.bits, op.dtype.bits) > 32:
            return None
        m, s = multiplier.data.astype(np.int64), shift.data.astype(np.int64)
        if m.min() < 0 or s.min() < 1 or s.max() > MAX_SHIFT:
            return None
        reach = np.maximum(high - op.input_zp, op.input_zp - low)
        if np.all(m == 1 << 30) and s.min() == s.max() <= 30:
            if int(reach.max()) << (left := 30 - int(s.min())) < 2**30:
                return NarrowRescale(op, left, zero_point=op.output_zp)

        # A dead channel often has a huge bias and a tiny multiplier. Its result is a constant.
        least, most = (
            op.run(end, multiplier.data, shift.data)[0].astype(np.int64) for end in (low, high)
        )
        dead = (least == most) & (abs(least) < 2**27)
        m, s, reach, dead = np.broadcast_arrays(m, s, reach, dead)
        live_shifts = s[~dead] if not dead.all() else np.array([33])
        headroom = max(2 if op.double_round else 0, 33 - int(live_shifts.min()))
        right = np.where(dead, live_shifts.min(), s) - 32 + headroom
        if int(reach[~dead].max(initial=0)) << headroom >= 2**31 or right.max() > 30:
            return None
        nudge = np.where(op.double_round & (s > 31) & ~dead, 1 << max(headroom - 2, 0), 0)
        base = np.where(dead, least - op.output_zp, 0)
        folded = op.output_zp if abs((base + op.output_zp) << right).max() < 2**28 else 0
        addend = (1 << right - 1) + nudge + (base + folded << right)
        if abs(addend).max() > 2**30 - 2**27:
            return None
        # `negative` corrects the rounding of negative operands. It is not needed if every result
        # below the zero point is clamped away.
        negative = (-2 * nudge).astype(np.int32) if nudge.any() and floor < op.output_zp else None
        times, plus, down = (a.astype(np.int32) for a in (np.where(dead, 0, m), addend, right))
        return NarrowRescale(op, headroom, times, plus, negative, down, op.output_zp - folded)

    def element(self, x: Expr, read: Callable[[Array], Expr]) -> Expr:
        """`read` gives the entry of a parameter that belongs with `x`."""
        centred = x.cast(DType.INT32) - self.op.input_zp
        total = centred << self.headroom
        if self.multiplier is not None and self.addend is not None and self.shift is not None:
            total = total.apply("mul_high", read(self.multiplier)) + read(self.addend)
            if self.negative is not None:
                total += (centred >> 31) & read(self.negative)
            total >>= read(self.shift)
        return saturate(total + self.zero_point, self.op.dtype)
