"""Microkernels: the inner loop of a dot product, for each kind of multiply-add instruction.

Whatever the type, one 32-bit lane of each operand holds `group` neighbouring terms of the sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Buffer, Builder, Load
from samebits.codegen.loop_ir.printer import short_name
from samebits.codegen.loop_ir.vector_ops import call
from samebits.ir import Array, DType
from samebits.ir.floats import is_portable
from samebits.ir.sizes import surely_le, varies
from samebits.numerics.scalar import Expr, add_term, const, leaf

Weight = Callable[[Index], Expr]
_SPARE = 2  # registers: for the broadcast input, and for a product not yet added
_HALVES = ("low", "high")


@dataclass(frozen=True)
class Microkernel:
    """Multiplies packed input by packed weights. Packing adds `input_offset` to the input."""

    input_type: DType
    weight_type: DType
    input_offset: int = 0
    UNROLLED_DEPTH: ClassVar = 5  # lanes; a longer run stays a loop
    RUN: ClassVar = 4  # lanes that `add_run` takes well, for a caller that unrolls them itself

    @property
    def group(self) -> int:
        return 4 // self.input_type.size

    @property
    def lane(self) -> DType:
        return DType.FLOAT32 if self.input_type.is_float else DType.INT32

    def pack_input(self, x: Expr) -> Expr:
        if not self.input_offset:
            return x.cast(self.input_type)
        return (x.bitcast(DType.UINT8) ^ 128).bitcast(self.input_type)

    def lane_of(self, terms: Sequence[Expr]) -> Expr:
        """`group` packed terms as one lane."""
        if self.group == 1:
            return terms[0]
        bits = self.input_type.bits
        parts = ((x.cast(self.lane) & (1 << bits) - 1) << bits * at for at, x in enumerate(terms))
        return functools.reduce(operator.or_, parts)

    @property
    def packed_type(self) -> DType:
        """It holds the weights of one lane."""
        bits = self.group * self.weight_type.bits
        return self.weight_type if self.input_type.is_float else DType(f"int{bits}")

    def arranged(self, weights: Array) -> Array:
        """`weights[channel, depth, group]`, reordered so that each `[group]` is one lane."""
        return weights

    def weight(self, lane: Expr) -> Expr:
        """A lane of weights, in its `packed_type`, as `add` takes it."""
        return lane if lane.dtype is self.lane else call("widen_pairs", self.lane, lane)

    def add(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        if self.input_type.is_float:
            return add_term(total, x, weight)
        if self.group == 1:
            return total + x * weight
        return call(f"dot{self.group}", self.lane, total, x, weight)

    def offset(self, weights: Array, input_zp: int) -> Array:
        """What to add to each output channel's sum, since packing leaves the zero point in."""
        sums = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int64)
        return np.asarray(-(input_zp + self.input_offset) * sums)

    # The rest is for dense tiles of rows by channels, where all channels multiply the same input.

    def for_tiles(self, isa: Isa, depth: int, rows: int) -> Microkernel:
        """The best variant of this microkernel for runs of `depth` lanes, and `rows` rows."""
        if isa.has("matrix_i32") and self.group == 4 and rows > 1 and depth % 2 == 0:
            return MatrixMicrokernel(self.input_type, self.weight_type, self.input_offset)
        if self.input_type.is_float and is_portable():  # Arm's product by lane is fused
            return self
        if isa.has(f"{self.by_lane(0)}_{short_name(self.lane)}"):
            return ByLaneMicrokernel(self.input_type, self.weight_type, self.input_offset)
        if self.group == 2 and isa.has("pairs_i32"):
            return SplitMicrokernel(self.input_type, self.weight_type, self.input_offset)
        return self

    def by_lane(self, lane: int) -> str:
        return f"dot{self.group}_lane{lane}"

    def fits(self, rows: int, vectors: int, registers: int) -> bool:
        return rows * vectors + (vectors if rows > 1 else 0) + _SPARE <= registers

    def rearranged(self, sums: list[Expr]) -> list[Expr]:
        """Convert one sum for each row to the register layout of `add_run`, or convert back."""
        return sums

    def add_run(
        self, b: Builder, sums: list[Expr], x: Buffer, starts: list[Index], depth: int, w: Weight
    ) -> None:
        """Add to each row's sum `depth` lanes of `x`, from its start, times weights `w(k)`."""
        with b.loop(depth, unroll=surely_le(depth, self.UNROLLED_DEPTH)) as k:
            weight = b.let(w(k))
            for total, start in zip(sums, starts):
                lane = b.let(x.load(start + k * self.group, dtype=self.lane))
                self.add_lane(b, total, lane, weight)

    def add_lane(self, b: Builder, total: Expr, x: Expr, weight: Expr) -> None:
        b.assign(total, self.add(total, x, weight))


class SplitMicrokernel(Microkernel):
    """AVX2 multiplies and adds separately. Zen 3 is 7% faster if a row's multiplies come first."""

    UNROLLED_DEPTH: ClassVar = 8  # the compiler cannot reorder these, and so spills nothing

    def add_lane(self, b: Builder, total: Expr, x: Expr, weight: Expr) -> None:
        products = b.let(call("pairs", self.lane, x, weight))
        b.assign(total, call("in_order", self.lane, total + products))


@dataclass(frozen=True, kw_only=True)
class SlidingMicrokernel(Microkernel):
    """For integers, where a run is `taps` pixels, and each row's run starts one pixel further on.

    Each input then serves every tap. With one vector of sums, loads would be the limit otherwise.
    """

    taps: int

    def add_run(
        self, b: Builder, sums: list[Expr], x: Buffer, starts: list[Index], depth: int, w: Weight
    ) -> None:
        with b.loop(each := depth // self.taps, unroll=False) as k:
            weights = [b.let(w(k + tap * each)) for tap in range(self.taps)]
            for pixel in range(len(sums) + self.taps - 1):
                lane = b.let(x.load(starts[0] + (k + pixel * each) * self.group, dtype=self.lane))
                for tap, weight in enumerate(weights):
                    if 0 <= pixel - tap < len(sums):
                        self.add_lane(b, sums[pixel - tap], lane, weight)


@dataclass(frozen=True, kw_only=True)
class MaskedMicrokernel(Microkernel):
    """For floats, where a run is several pixels. `masks` has a bit for each lane that adds one."""

    masks: tuple[int, ...]

    def add_run(
        self, b: Builder, sums: list[Expr], x: Buffer, starts: list[Index], depth: int, w: Weight
    ) -> None:
        masks, each = b.constant(np.array(self.masks, np.int32)), depth // len(self.masks)
        with b.loop(len(self.masks), unroll=False) as tap:
            mask = b.let(masks.load(tap))
            with b.loop(each, unroll=each <= self.UNROLLED_DEPTH) as channel:
                weight = b.let(w(k := tap * each + channel))
                for total, start in zip(sums, starts):
                    longer = self.add(total, b.let(x.load(start + k)), weight)
                    b.assign(total, call("blend", self.lane, total, longer, mask))


class UnsignedWeightsMicrokernel(Microkernel):
    """VNNI's product with its operands exchanged, for signed input."""

    def add(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        return super().add(total, weight, x)


class ShortSumsMicrokernel(Microkernel):
    """x86 without VNNI multiplies bytes into int16, which holds a run's sum for 4-bit weights."""

    UNROLLED_DEPTH: ClassVar = 8
    RUN: ClassVar = 8  # 8 * 2 * 15 * 128 < 2^15

    def add(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        return call("short_dot4", self.lane, total, weight, x)

    def add_run(
        self, b: Builder, sums: list[Expr], x: Buffer, starts: list[Index], depth: int, w: Weight
    ) -> None:
        assert depth <= self.RUN
        shorts = [b.let(const(0, self.lane)) for _ in sums]
        super().add_run(b, shorts, x, starts, depth, w)
        for total, pair in zip(sums, shorts):
            b.assign(total, call("dot2", self.lane, total, pair, const(0x10001, self.lane)))


class ByLaneMicrokernel(Microkernel):
    """Arm64 can multiply by one lane of a register, so one load serves four lanes of depth."""

    def arranged(self, weights: Array) -> Array:
        if self.group != 2:
            return weights
        # `smlal` takes the first terms of four channels, then their second.
        depth = weights.shape[1]
        terms = weights.reshape(-1, 4, depth, 2).transpose(0, 2, 3, 1)
        return terms.reshape(-1, depth, 4, 2).transpose(0, 2, 1, 3).reshape(weights.shape)

    def fits(self, rows: int, vectors: int, registers: int) -> bool:
        return rows * vectors + rows + vectors <= registers

    def add_run(
        self, b: Builder, sums: list[Expr], x: Buffer, starts: list[Index], depth: int, w: Weight
    ) -> None:
        def add_lanes(first: Index, count: int) -> None:
            loads = (Load(x, start + first * self.group, count) for start in starts)
            inputs = [b.let(leaf(load, self.lane, 4)) for load in loads]
            self.add_loaded(b, sums, inputs, (b.let(w(first + at)) for at in range(count)))

        with b.loop(depth // 4, unroll=False) as block:
            add_lanes(block * 4, 4)
        if varies(depth % 4):
            with b.loop(depth, depth - depth % 4, unroll=False) as k:
                add_lanes(k, 1)
        elif depth % 4:
            add_lanes(Index.of(depth - depth % 4), depth % 4)

    def add_loaded(
        self, b: Builder, sums: list[Expr], inputs: list[Expr], weights: Iterable[Expr]
    ) -> None:
        for lane, weight in enumerate(weights):
            for total, x in zip(sums, inputs):
                b.assign(total, call(self.by_lane(lane), self.lane, total, x, weight))


class MatrixMicrokernel(ByLaneMicrokernel):
    """i8mm multiplies eight terms of two rows by eight terms of two channels.

    So the sums come in pairs of registers: the first holds both rows for two channels, and the
    second holds both rows for the other two. Each pair of weight vectors is divided in the same
    way.
    """

    def arranged(self, weights: Array) -> Array:
        split = weights.reshape(-1, 2, 2, weights.shape[1] // 2, 2, 4)
        return split.transpose(0, 2, 4, 3, 1, 5).reshape(weights.shape)

    def fits(self, rows: int, vectors: int, registers: int) -> bool:
        fed_in_time = vectors <= 4  # a wider tile has few rows, and waits for its weights
        return rows % 2 == 0 and fed_in_time and super().fits(rows, vectors, registers - 1)

    def rearranged(self, sums: list[Expr]) -> list[Expr]:
        pairs = zip(sums[::2], sums[1::2])
        return [call(f"{half}_halves", self.lane, *pair) for pair in pairs for half in _HALVES]

    def add_loaded(
        self, b: Builder, sums: list[Expr], inputs: list[Expr], weights: Iterable[Expr]
    ) -> None:
        pairs = zip(inputs[::2], inputs[1::2])
        halves = [
            [b.let(call(f"{half}_halves_i32x4", self.lane, *pair, lanes=4)) for half in _HALVES]
            for pair in pairs
        ]
        for k, weight in enumerate(weights):
            for total, x in zip(sums[k % 2 :: 2], halves):
                b.assign(total, call("matrix", self.lane, total, x[k // 2], weight))


FLOATS = Microkernel(DType.FLOAT32, DType.FLOAT32)


def choose_microkernel(
    isa: Isa, x: DType, weights: Array, depthwise: bool, reused: bool
) -> Microkernel | None:
    """`weights` have their zero point subtracted. Unless `reused`, they stay int8 if they fit."""
    if x.is_float:
        return FLOATS if x.bits <= 32 else None
    low, high = int(weights.min()), int(weights.max())
    narrow = DType.INT8.min <= low and high <= DType.INT8.max
    if narrow and x.size == 1 and isa.dot_bytes:
        input_offset = 0 if x is isa.dot_bytes else 128 if x.is_signed else -128
        return Microkernel(isa.dot_bytes, DType.INT8, input_offset)
    if x.max > DType.INT16.max or max(-low, high) > DType.INT16.max:
        return None
    if depthwise:
        return _plain_integers(isa)
    return Microkernel(DType.INT16, DType.INT8 if narrow and not reused else DType.INT16)


def microkernel_for_computed(isa: Isa, x: DType) -> Microkernel | None:
    """For a product of two computed matrices, both packed with their zero points subtracted."""
    if x.is_float:
        return FLOATS if x.bits <= 32 else None
    return _plain_integers(isa) if x.size == 1 else None


def microkernel_for_packed(isa: Isa, bits: int) -> Microkernel:
    """For int8 input, and unsigned weights of `bits` that are unpacked into whole lanes."""
    if isa.lanes == 1:
        return Microkernel(DType.INT32, DType.INT32)
    if isa.dot_bytes is DType.INT8:
        return Microkernel(DType.INT8, DType.INT8)
    if isa.dot_bytes:
        return UnsignedWeightsMicrokernel(DType.INT8, DType.UINT8)
    if bits <= 4 and isa.has("short_dot4_i32"):
        return ShortSumsMicrokernel(DType.INT8, DType.UINT8)
    return _plain_integers(isa)


def _plain_integers(isa: Isa) -> Microkernel:
    """int16 pairs, except on NEON, whose pairwise product needs one input for all lanes."""
    wide = DType.INT32 if isa.has("dot2_lane0_i32") else DType.INT16
    return Microkernel(wide, wide)
