"""RESCALE without 64-bit lanes, where the operand's range allows it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.codegen.loop_ir.vector_ops import call
from samebits.ir import Array, DType, Node
from samebits.numerics.ranges import Range
from samebits.numerics.rounding import MAX_SHIFT, saturate
from samebits.numerics.scalar import Expr, clamp

_GRID = 24  # float32 numbers from 1/2 to 1 are the multiples of 2^-24


def plan_rescale(
    node: Node, low: Array, high: Array, floor: int, intrinsics: Collection[str]
) -> NarrowRescale | FloatRescale | None:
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
    base = np.where(dead, least - op.output_zp, 0)
    channels = _Channels(*np.broadcast_arrays(np.where(dead, 0, m), s, reach, dead, base))
    is_signed = floor < op.output_zp  # or else every negative result is clamped away
    may_wrap = not Range(low.min() - op.input_zp, high.max() - op.input_zp).fits(DType.INT32)
    has_floats = "sb_scale_i32x16" in intrinsics and not may_wrap
    in_floats = FloatRescale.plan(op, channels, is_signed) if has_floats else None
    return in_floats or NarrowRescale.plan(op, channels, is_signed)


class _Channels(NamedTuple):
    """The parameters of each channel.

    `reach` bounds the magnitude of its operand. If it is `dead`, its result is always `base`.
    """

    multiplier: Array
    shift: Array
    reach: Array
    dead: Array
    base: Array


@dataclass(frozen=True)
class NarrowRescale:
    """`(mul_high(x << headroom, multiplier) + addend + (negative if x < 0)) >> shift`.

    With the operand shifted left by `k`, the upper half of the product is `x * multiplier` rounded
    down to a multiple of `2^(32 - k)`. Both rounding constants are such multiples once `k >= 2`, so
    adding them afterwards gives the same result as adding them to the whole product.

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
    def plan(op: tosa.Rescale, channels: _Channels, is_signed: bool) -> NarrowRescale | None:
        m, s, reach, dead, base = channels
        live_shifts = s[~dead] if not dead.all() else np.array([33])
        headroom = max(2 if op.double_round else 0, 33 - int(live_shifts.min()))
        right = np.where(dead, live_shifts.min(), s) - 32 + headroom
        if int(reach[~dead].max(initial=0)) << headroom >= 2**31 or right.max() > 30:
            return None
        nudge = np.where(op.double_round & (s > 31) & ~dead, 1 << max(headroom - 2, 0), 0)
        folded = op.output_zp if abs((base + op.output_zp) << right).max() < 2**28 else 0
        addend = (1 << right - 1) + nudge + (base + folded << right)
        if abs(addend).max() > 2**30 - 2**27:
            return None
        negative = (-2 * nudge).astype(np.int32) if nudge.any() and is_signed else None
        times, plus, down = (a.astype(np.int32) for a in (m, addend, right))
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


@dataclass(frozen=True)
class FloatRescale:
    """`trunc(x * coarse + (x * fine + rounding))`, in two float32 fma that round towards zero.

    `coarse + fine` is the scale, exactly, and `coarse` is a multiple of 2^-24. While the inner sum
    stays below 1, rounding it drops only bits below 2^-24, which could not have carried the outer
    sum to the next integer. If `is_signed`, `rounding` takes the sign of `x`.
    """

    op: tosa.Rescale
    coarse: Array
    fine: Array
    rounding: Array
    is_signed: bool

    @staticmethod
    def plan(op: tosa.Rescale, channels: _Channels, is_signed: bool) -> FloatRescale | None:
        m, s, reach, dead, base = channels
        scale = np.ldexp(m, -s)
        grid = np.minimum(_GRID - np.frexp(scale)[1], _GRID)
        coarse = np.ldexp(np.floor(np.ldexp(scale, grid)), -grid)
        half = (1 << s - 1) + np.where(op.double_round & (s > 31), 1 << 30, 0)
        parts = coarse, scale - coarse, np.where(dead, base, np.ldexp(half, -s))
        if op.dtype.bits > 16 or any(np.any(x != x.astype(np.float32)) for x in parts):
            return None
        # The formula is monotonic, so it need be exact only until the result saturates.
        saturating = np.ceil((2**op.dtype.bits + abs(op.output_zp)) / np.maximum(scale, 2.0**-40))
        needed = np.where(dead, 0, np.minimum(reach, saturating))
        is_exact = (needed <= 2**_GRID) & (needed * parts[1] + parts[2] < 1) | dead
        if not np.all(is_exact & (reach * scale < 2**30)):
            return None
        # A negative tie should round up, and would round away from zero.
        may_tie = is_signed & ~dead & (m > 0) & (needed * (m & -m) >= half & -half)
        doubtful = zip(*(x[may_tie].tolist() for x in (m, half, s, needed)))
        if any(_first_tie(m, half, s) <= needed for m, half, s, needed in doubtful):
            return None
        coarse, fine, rounding = (np.asarray(x, np.float32) for x in parts)
        return FloatRescale(op, coarse, fine, rounding, is_signed)

    def element(self, x: Expr, read: Callable[[Array], Expr]) -> Expr:
        op, name = self.op, "scale_signed" if self.is_signed else "scale"
        parameters = map(read, (self.coarse, self.fine, self.rounding))
        scaled = call(name, DType.INT32, x.cast(DType.INT32) - op.input_zp, *parameters)
        inside = clamp(scaled, op.dtype.min - op.output_zp, op.dtype.max - op.output_zp)
        return (inside + op.output_zp).cast(op.dtype)


def _first_tie(multiplier: int, half: int, shift: int) -> float:
    """The least `x >= 0` for which `x * multiplier + half` is a multiple of `2^shift`."""
    common = multiplier & -multiplier
    if half % common:
        return math.inf
    period = (1 << shift) // common
    return -half // common * pow(multiplier // common, -1, period) % period
