"""How a processor forms dot products: what it multiplies, and how many at a time.

Whatever the type, one 32-bit lane of each operand holds `group` neighbouring terms of the sum.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.index import Index
from samebits.codegen.loops import Buffer
from samebits.codegen.vectorize import call
from samebits.ir import Array, DType
from samebits.numerics.scalar import Expr


@dataclass(frozen=True)
class Dot:
    """The types of staged activations and of packed weights. Staging adds `raised`."""

    staged: DType
    weights: DType
    raised: int = 0

    @property
    def group(self) -> int:
        return 4 // self.staged.size

    @property
    def lane(self) -> DType:
        return DType.FLOAT32 if self.staged.is_float else DType.INT32

    def stage(self, x: Expr) -> Expr:
        if not self.raised:
            return x.cast(self.staged)
        return (x.bitcast(DType.UINT8) ^ 128).bitcast(self.staged)

    def pack(self, weights: Array) -> Array:
        """`weights[..., group]` as one stored element for each lane."""
        stored = np.ascontiguousarray(weights, self.weights.numpy)
        return stored if self.staged.is_float else stored.view(f"i{self.group * self.weights.size}")

    def weight(self, packed: Buffer, index: Index) -> Expr:
        lane = packed.load(index)
        return lane if lane.dtype is self.lane else call("widen_pairs", self.lane, lane)

    def add(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        if self.staged.is_float:
            return x.fma(weight, total)
        return call(f"dot{self.group}", self.lane, total, x, weight)

    def offset(self, weights: Array, input_zp: int) -> Array:
        """What to add to each row's sum, since staging leaves the zero point in."""
        sums = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
        return np.asarray(-(input_zp + self.raised) * sums)


FLOATS = Dot(DType.FLOAT32, DType.FLOAT32)


def choose_dot(isa: Isa, x: DType, weights: Array, reused: bool = True) -> Dot | None:
    """For `weights` without their zero point. Those that are not much `reused` are kept narrow."""
    if x.is_float:
        return FLOATS if x.bits <= 32 else None
    low, high = int(weights.min()), int(weights.max())
    narrow = DType.INT8.min <= low and high <= DType.INT8.max
    if narrow and x.size == 1 and isa.dot_bytes:
        raised = 0 if x is isa.dot_bytes else 128 if x.is_signed else -128
        return Dot(isa.dot_bytes, DType.INT8, raised)
    if x.max > DType.INT16.max or max(-low, high) > DType.INT16.max:
        return None
    return Dot(DType.INT16, DType.INT8 if narrow and not reused else DType.INT16)
