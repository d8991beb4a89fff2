"""Products with packed weights, as tiles of a few rows by one panel of channels.

Lanes run across channels. A shift and a mask turn a word of weights into a *plane*: the terms that
one lane of the microkernel takes. With four terms in a lane, a word of 4-bit weights has two
planes, its even and its odd weights. The activations are packed in that order too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import (
    FLOATS,
    ByLaneMicrokernel,
    MatrixMicrokernel,
    Microkernel,
    microkernel_for_packed,
)
from samebits.codegen.cpu.panels import Panels
from samebits.codegen.cpu.sweep import sweep, vectors_for
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.cover import cover, halvings
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import ALIGNMENT, Buffer, Builder, Kernel
from samebits.codegen.loop_ir.vector_ops import call, shuffle
from samebits.codegen.operators import packed as rule
from samebits.codegen.operators.elements import Elements, read_padded
from samebits.ir import Array, DType, Node
from samebits.ir.sizes import ceil_div, minimum, surely_le, typical, varies
from samebits.numerics.scalar import Expr, const, maximum
from samebits.tosa.packed import WHOLE_BLOCK

_ROW_BLOCK_BYTES = 256 << 10  # of packed activations, which then stay in the L2 cache
_ROW_BLOCK_TILES = 4, 11  # at least enough to pay for fetching the weights, and at most this many
_TILE_VECTORS = 2  # for several rows. One row has a quarter of the registers
_UNPACKING_REGISTERS = 8  # that a float tile needs beside its sums, to unpack its own weights
_PREFETCH_BYTES = 4096  # ahead of the weights being read
_BYTES_PER_CYCLE = 8  # from memory


def packed_kernel(group: Group, isa: Isa) -> Kernel | None:
    node = group.anchor
    if node is None or not isinstance(node.op, tosa.PackedMatMul):
        return None
    if node.inputs[4].literal is None or (panels := Panels.of(node)) is None:
        return None
    if node.op.integer:
        return _IntegerKernel(group, isa, panels, microkernel_for_packed(isa, node.op.bits)).build()
    return _FloatKernel(group, isa, panels, FLOATS).build()


def _bias_of(node: Node) -> Array:
    return np.array(node.inputs[4].literal, np.float32)


class _Pass(NamedTuple):
    """Pass `number` of the `passes` that cover a panel. A lane has the panel's `channel`."""

    panel: Index
    channel: Index
    number: Index
    passes: int


class _PackedKernel:
    """A work item is one panel for one block of rows. Each thread packs the rows that it needs."""

    def __init__(self, group: Group, isa: Isa, panels: Panels, ukernel: Microkernel):
        assert group.anchor is not None
        self.isa, self.panels, self.ukernel, self.node = isa, panels, ukernel, group.anchor
        b = self.builder = Builder()
        self.tensors = Elements(b, group)
        self.vectors = vectors_for(b, isa)
        self.x, self.output = self.node.inputs[0], group.root.output
        self.depth, self.rows = panels.blocks * panels.block_size, math.prod(self.x.shape[:-1])
        self.planes = 32 // panels.bits // ukernel.group
        self.by_lane = isinstance(self.for_rows(1), ByLaneMicrokernel)
        self.tile_rows = self.tallest_tile()
        fewest, most = _ROW_BLOCK_TILES
        tiles = _ROW_BLOCK_BYTES // (self.depth * ukernel.input_type.size * self.tile_rows)
        self.most = minimum(min(max(tiles, fewest), most) * self.tile_rows, self.rows)
        self.packed, self.bias = b.constant(panels.pack(self.node)), _bias_of(self.node)
        self.activations = b.scratch(ukernel.input_type, self.most * self.depth)
        self.totals = b.scratch(DType.FLOAT32, self.most * panels.width)

    def tallest_tile(self) -> int:
        """The most rows whose sums fit in the registers, beside the operands."""
        raise NotImplementedError

    def pack_row(self, row: Index, position: Position) -> None:
        """Fill `row` of the activations from the input's row at `position`."""
        raise NotImplementedError

    def prepare(self, panel: Index, rows: Index) -> None:
        """What the tiles of one panel share."""

    def add_products(self, totals: list[Expr], first: Index, at: _Pass) -> None:
        """Add to the `totals` of the rows from `first` on."""
        raise NotImplementedError

    def build(self) -> Kernel:
        b, outer, width = self.builder, self.x.shape[:-1], self.panels.width
        count, row_blocks = ceil_div(self.output.shape[-1], width), ceil_div(self.rows, self.most)
        each = ceil_div(self.rows, row_blocks)
        with b.work_in_row_blocks(row_blocks, count, count) as (row_block, first_panel, panels):
            first = row_block * each
            rows = b.named((self.rows - first).at_most(each).expr, 1, self.most)
            with b.loop(_PREFETCH_BYTES // ALIGNMENT, unroll=False) as line:  # while it packs
                self.prefetch(self.panels.start(first_panel, Index()) + line * ALIGNMENT, 1)
            with b.loop(rows, unroll=False) as row:
                self.pack_row(row, unflatten(first + row, outer))
            with b.loop(first_panel + panels, first_panel, unroll=False) as panel:
                self.prepare(panel, rows)
                for start, height in cover(b, 0, rows, halvings(self.tile_rows)):
                    self.tile(panel, start, height)
                self.finish(panel, first, rows)
        b.kernel.cost = typical(self.rows) * self.packed.size / _BYTES_PER_CYCLE
        biases = (x for x in b.kernel.buffers if x.data is self.bias)
        b.kernel.refills = {self.packed: self.panels.pack} | dict.fromkeys(biases, _bias_of)
        return b.kernel

    def tile(self, panel: Index, first: Index, height: int) -> None:
        b, width = self.builder, self.panels.width
        for at in self.passes(panel, self.isa.registers // 4 if height == 1 else _TILE_VECTORS):
            totals = [b.let(const(0, DType.FLOAT32)) for _ in range(height)]
            self.add_products(totals, first, at)
            for row, total in enumerate(totals):
                b.store(self.totals, (first + row) * width + at.channel, total)

    def passes(self, panel: Index, vectors: int) -> Iterator[_Pass]:
        """A loop over a panel's channels, at most `vectors` at a time."""
        lanes = min(vectors * self.isa.lanes, self.panels.width)
        count = self.panels.width // lanes
        with self.builder.loop(count, unroll=False) as number, self.vectors.over(lanes) as lane:
            yield _Pass(panel, number * lanes + lane, number, count)

    def prefetch(self, start: Index, count: int) -> None:
        for offset in range(0, count if self.isa.lanes > 1 else 0, ALIGNMENT):
            self.builder.prefetch(self.packed, start + offset, is_near=True)

    def finish(self, panel: Index, first: Index, rows: Index) -> None:
        """Add the bias to a panel's totals, apply the epilogue, and store them."""
        b, width, (*outer, channels) = self.builder, self.panels.width, self.output.shape
        whole, rest = divmod(channels, width)

        def store(number: Index, count: int) -> None:
            with b.loop(rows, unroll=False) as row, self.vectors.over(count) as lane:
                at = (*unflatten(first + row, outer), number * width + lane)
                bias = self.tensors.constant(self.bias, at[-1:])
                y = (self.totals.load(row * width + lane) + bias).cast(self.x.dtype)
                place = flatten(at, self.output.shape)
                b.store(b.tensor(self.output), place, self.tensors.result(at, y))

        if whole:
            with b.when(panel.below(whole)):
                store(panel.at_most(whole - 1), width)
        if rest:
            with b.when(~panel.below(whole)):
                store(Index.of(whole), rest)

    def for_rows(self, rows: int) -> Microkernel:
        """Every run has an even depth. i8mm also needs an even count of rows."""
        return self.ukernel.for_tiles(self.isa, 4, 1 if rows % 2 else rows)

    def plane(self, start: Index, lane: Index, number: Index) -> Expr:
        """The stored weights for lane `number` of the depth, in the block at `start`."""
        bits, (word, plane) = self.panels.bits, divmod(number, self.planes)
        mask = sum((1 << bits) - 1 << at for at in range(0, 32, 32 // self.ukernel.group))
        shift = (plane * bits).expr.cast(DType.UINT32)
        return (self.panels.word(self.packed, start, lane, word) >> shift & mask).cast(DType.INT32)

    def runs(self, at: _Pass, block: Index, terms: int) -> Iterator[tuple[Index, int]]:
        """Loops over the first `terms` of a block: the first lane of each run, and its length.

        An iteration reads whole words, so that the shifts are constants.
        """
        b, size, group = self.builder, self.panels.block_size, self.ukernel.group
        lanes = max(self.planes, math.gcd(size // group, 8))
        longest, (whole, rest) = self.ukernel.RUN, divmod(terms // group, lanes)
        # Several passes share the fetching of the next panel, so that memory is never idle.
        ahead = _PREFETCH_BYTES if at.passes == 1 else self.panels.panel_bytes
        per_block = self.panels.block_bytes // at.passes
        start = self.panels.start(at.panel, Index()) + ahead
        start += (at.number * self.panels.blocks + block) * per_block
        share = ceil_div(per_block * lanes * group, size)
        with b.loop(whole, unroll=False) as iteration:
            self.prefetch(start + iteration * share, share)
            for first in range(0, lanes, longest):
                yield iteration * lanes + first, min(longest, lanes - first)
        for first in range(0, rest, longest):
            yield Index.of(whole * lanes + first), min(longest, rest - first)

    def starts(self, first: Index, rows: int, term: Index) -> list[Index]:
        return [(first + row) * self.depth + term for row in range(rows)]


class _FloatKernel(_PackedKernel):
    """Short tiles unpack the weights in registers. The tallest share one unpacked panel."""

    unpacked: Buffer | None = None

    def tallest_tile(self) -> int:
        most = 8 if self.by_lane else self.isa.registers * 3 // 8
        if varies(self.rows) or not self.rows:
            return most
        return ceil_div(self.rows, ceil_div(self.rows, most))

    def pack_row(self, row: Index, position: Position) -> None:
        def copy(at: Position) -> None:
            value = self.tensors.read(self.x, (*position, *at)).cast(DType.FLOAT32)
            self.builder.store(self.activations, row * self.depth + at[0], value)

        sweep(self.vectors, self.x.shape[-1:], copy)

    def weights(self, at: _Pass) -> Iterator[tuple[Index, int, Callable[..., Expr]]]:
        """For each run: its first term, its length, and its weight at an offset."""
        b, panels, size = self.builder, self.panels, self.panels.block_size
        whole, rest = divmod(self.x.shape[-1], size)

        def weight(start: Index, first: Index, zero: Expr, scale: Expr, k: Index) -> Expr:
            return rule.real_weight(
                self.plane(start, at.channel, first + k), zero, scale, self.x.dtype
            )

        for low, high, terms in ((0, whole, size), (whole, whole + bool(rest), rest)):
            with b.loop(high, low, unroll=False) as block:
                start = panels.start(at.panel, block)
                zero = b.let(panels.zero(self.packed, start, at.channel).cast(DType.FLOAT32))
                scale = b.let(panels.scale(self.packed, start, at.channel))
                for first, length in self.runs(at, block, terms):
                    yield block * size + first, length, partial(weight, start, first, zero, scale)

    def prepare(self, panel: Index, rows: Index) -> None:
        b, width = self.builder, self.panels.width
        has_room = self.tile_rows * _TILE_VECTORS + _UNPACKING_REGISTERS <= self.isa.registers
        if surely_le(rows.high, self.tile_rows if has_room else self.tile_rows - 1):
            return
        self.unpacked = b.scratch(DType.FLOAT32, self.depth * width)
        with b.when(rows.expr >= self.tile_rows):
            for at in self.passes(panel, _TILE_VECTORS):
                for first, length, weight in self.weights(at):
                    with b.loop(length, unroll=True) as k:
                        b.store(self.unpacked, self.place(at, first + k), weight(k))

    def place(self, at: _Pass, k: Index) -> Index:
        """Where an unpacked weight lies. Those of one pass are together."""
        lanes = self.panels.width // at.passes
        return at.number * (self.depth - 1) * lanes + k * lanes + at.channel

    def add_products(self, totals: list[Expr], first: Index, at: _Pass) -> None:
        def unpacked(k: Index) -> Expr:
            assert self.unpacked
            return self.unpacked.load(self.place(at, k))

        rows, whole = len(totals), [(Index(), self.x.shape[-1], unpacked)]
        is_unpacked = self.unpacked and rows == self.tile_rows
        for term, length, weight in whole if is_unpacked else self.weights(at):
            starts = self.starts(first, rows, term)
            self.for_rows(rows).add_run(
                self.builder, totals, self.activations, starts, length, weight
            )


class _IntegerKernel(_PackedKernel):
    """It multiplies stored weights, so a block's sum starts at `-zero_point * sum(steps)`."""

    def __init__(self, group: Group, isa: Isa, panels: Panels, ukernel: Microkernel):
        super().__init__(group, isa, panels, ukernel)
        b = self.builder
        self.row = b.scratch(DType.FLOAT32, self.depth)
        self.step_sizes = b.scratch(DType.FLOAT32, self.most * panels.blocks)
        self.offsets = b.scratch(DType.INT32, self.most * panels.blocks)
        # Arm multiplies signed bytes, so it takes 8-bit weights, and their zero points, 128 lower.
        self.lowered = 128 if isa.dot_bytes is DType.INT8 and panels.bits == 8 else 0

    def tallest_tile(self) -> int:
        return 6 if self.isa.registers > 16 and not self.by_lane else 4

    def pack_row(self, row: Index, position: Position) -> None:
        b, group, planes = self.builder, self.ukernel.group, self.planes
        width = WHOLE_BLOCK

        def copy(first: Index) -> None:
            with self.vectors.over(width) as lane:
                word, plane, term = unflatten(lane, (width // (planes * group), planes, group))
                k = first + (word * group + term) * planes + plane
                value = read_padded(self.tensors, self.x, (*position, k), 0)
                b.store(self.row, first + lane, value.cast(DType.FLOAT32))

        whole, rest = divmod(self.x.shape[-1], width)
        with b.loop(whole) as at:
            copy(at * width)
        if rest:
            copy(Index.of(whole * width))
        end, zero = (whole + bool(rest)) * width, const(0, DType.FLOAT32)
        sweep(self.vectors, [self.depth - end], lambda at: b.store(self.row, at[0] + end, zero))
        with b.loop(self.panels.blocks, unroll=False) as block:
            self.quantize(row, block)

    def quantize(self, row: Index, block: Index) -> None:
        """Store a block's int8 activations, the size of their step, and their sum."""
        b, lanes, size = self.builder, self.isa.lanes, self.panels.block_size
        bits, total = (b.let(const(0, DType.INT32, lanes)) for _ in range(2))
        with b.loop(size // lanes) as at:
            x = self.row.load(block * size + at * lanes, lanes)
            b.assign(bits, maximum(bits, rule.magnitude_bits(x)))
        largest = self.across_lanes(bits, maximum).bitcast(DType.FLOAT32)
        per_unit = b.let(rule.steps_per_unit(largest))
        with b.loop(size // lanes) as at:
            term = block * size + at * lanes
            steps = b.let(rule.steps(self.row.load(term, lanes), per_unit))
            b.store(self.activations, row * self.depth + term, steps.cast(self.ukernel.input_type))
            b.assign(total, total + steps)
        total, place = self.across_lanes(total, Expr.__add__), row * self.panels.blocks + block
        if (zero_point := self.panels.zero_point) is not None:
            total *= self.lowered - int(zero_point)
        b.store(self.step_sizes, place, rule.step_size(largest), 1)
        b.store(self.offsets, place, total, 1)

    def across_lanes(self, x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """All the lanes combined, in every lane."""
        for bit in range(x.lanes.bit_length() - 1):
            partners = [lane ^ 1 << bit for lane in range(x.lanes)]
            x = self.builder.let(combine(x, shuffle(partners, x)))
        return x

    def add_products(self, totals: list[Expr], first: Index, at: _Pass) -> None:
        b, panels, ukernel = self.builder, self.panels, self.for_rows(len(totals))

        def plane(start: Index, number: Index) -> Expr:
            stored = self.plane(start, at.channel, number)
            return stored ^ np.uint32(0x01010101 * self.lowered).astype(np.int32)

        def weight(start: Index, run: Index, k: Index) -> Expr:
            if not isinstance(ukernel, MatrixMicrokernel):
                return plane(start, run + k)
            half = k.offset % 2
            pair = (plane(start, run + k - half + n) for n in range(2))
            return call(f"zip{half + 1}", DType.INT32, *pair)

        with b.loop(panels.blocks, unroll=False) as block:
            start = panels.start(at.panel, block)
            places = [(first + row) * panels.blocks + block for row in range(len(totals))]
            offsets = [self.offsets.load(place) for place in places]
            if panels.zero_point is None:
                factor = b.let(
                    self.lowered - panels.zero(self.packed, start, at.channel).cast(DType.INT32)
                )
                offsets = [factor * offset for offset in offsets]
            sums = [b.let(x) for x in ukernel.rearranged(offsets)]
            for run, length in self.runs(at, block, panels.block_size):
                term = block * panels.block_size + run * ukernel.group
                starts = self.starts(first, len(totals), term)
                weights = partial(weight, start, run)
                ukernel.add_run(b, sums, self.activations, starts, length, weights)
            scale = b.let(panels.scale(self.packed, start, at.channel))
            for total, dot, place in zip(totals, ukernel.rearranged(sums), places):
                b.assign(total, rule.add_block(total, dot, scale, self.step_sizes.load(place)))
