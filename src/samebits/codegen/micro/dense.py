"""Convolutions and matrix products, two rows (output pixels) at a time.

The input under each pixel's window is gathered into one contiguous run, which DSP code then widens
to int16. The weights are read straight from flash, where they lie in the order of reading.
"""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, flatten, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Kernel, aligned
from samebits.codegen.micro.tiling import MicroTiledKernel, intrinsic
from samebits.ir import DType
from samebits.ir.sizes import ceil_div
from samebits.numerics.scalar import Expr, add_term, const

_UNROLLED_ITERATIONS = 4  # a longer loop stays one, to save flash
_HALVES = ("even", "odd")


class MicroDenseKernel(MicroTiledKernel):
    def __init__(self, group: Group, isa: Isa, filter: Filter):
        super().__init__(group, isa, filter)
        self.is_float, self.length = self.x.dtype.is_float, math.prod(self.weights.shape[1:])
        # One load has a float, a word of bytes, or a vector of them.
        # MVE would store zeros for most of a very short run.
        self.terms = 1 if self.is_float else 16 if isa.lanes > 1 and self.length > 4 else 4
        self.run = aligned(self.length, self.terms)
        self.tile_rows = min(self.row_count, 2)
        self.block = min(4 if self.is_float else 4 // self.tile_rows, self.channels)
        if self.is_float and isa.lanes > 1:  # four of MVE's eight registers hold sums
            self.block = min(4 * isa.lanes // self.tile_rows, aligned(self.channels, isa.lanes))
        self.padded = aligned(self.channels, self.block)

        rows = self.weights.reshape(self.channels, -1).astype(self.ukernel.weight_type.numpy)
        rows = np.pad(rows, ((0, self.padded - self.channels), (0, self.run - self.length)))
        packed = rows.reshape(-1, self.block, self.run // self.terms, self.terms).swapaxes(1, 2)
        # As words, whose known alignment allows longer offsets in MVE's loads.
        self.packed = self.builder.constant(packed.ravel(), None if self.is_float else DType.INT32)
        if self.start is not None:
            self.start = np.pad(self.start, (0, self.padded - self.channels))

    def build(self) -> Kernel:
        b, tile_rows, pointwise = self.builder, self.tile_rows, self.filter.is_pointwise
        sums = self.exact_scratch(self.ukernel.lane, tile_rows * self.padded)
        with b.work(ceil_div(self.row_count, tile_rows)) as item:
            first = (item * tile_rows).at_most(self.row_count - tile_rows)
            runs, start = self.source, first * self.run
            if not pointwise or self.run > self.length:
                runs, start = self.exact_scratch(self.x.dtype, tile_rows * self.run), Index()
                with b.loop(tile_rows, unroll=pointwise) as at:
                    if pointwise:
                        self._copy(runs, at * self.run, (first + at) * self.length, self.length)
                    else:
                        self._gather(runs, at * self.run, first + at)
            if self.terms == 4:
                runs, start = self._widened(runs, start), Index()
            with b.loop(self.padded // self.block, unroll=False) as block:
                in_lanes = self.is_float and self.isa.lanes > 1
                sum_block = self._sum_in_lanes if in_lanes else self._sum_block
                sum_block(sums, runs, start, block * self.block)
            self.store_results(sums, first, tile_rows)
        return self.finished(tile_rows)

    def _copy(self, to: Buffer, start: Index, source: Index | None, count: int) -> None:
        """Copy from the input, or write padding if `source` is None, in the widest pieces."""
        b, dtype, done = self.builder, self.x.dtype, 0
        pieces = [(DType.INT32, 1, 4), (dtype, 1, 1)][self.is_float :]
        for kind, lanes, size in [(dtype, 16, 16)] * (self.terms == 16) + pieces:
            iterations = (count - done) // size
            with b.loop(iterations, unroll=iterations <= _UNROLLED_ITERATIONS) as k:
                if source is None:
                    fill = np.full(size, self.filter.input_zp, dtype.numpy).view(kind.numpy)
                    value = const(fill[0], kind, lanes)
                else:
                    value = self.source.load(source + done + k * size, lanes, kind)
                b.store(to, start + done + k * size, value)
            done += iterations * size

    def _gather(self, runs: Buffer, start: Index, pixel: Index) -> None:
        b, (_, height, width, depth) = self.builder, self.x.shape
        _, rows, columns, _ = self.weights.shape
        at = unflatten(pixel, self.output.shape[:-1])

        def copy(ky: Index, kx: Index, taps: int) -> Expr:
            """Copies neighbouring taps if none of them is padding, and returns whether it did."""
            y, x = self.tap(at, ky, kx)
            with b.when(inside := y.inside(height) & x.inside(width - taps + 1)):
                source = flatten((at[0], y, x, 0), self.x.shape)
                self._copy(runs, start + (ky * columns + kx) * depth, source, taps * depth)
            return inside

        with b.loop(rows, unroll=False) as ky:
            joined = self.filter.window.dilation[1] == 1 and 1 < columns <= width
            done = copy(ky, Index(), columns) if joined else const(False, DType.BOOL)
            with b.when(~done), b.loop(columns, unroll=False) as kx, b.when(~copy(ky, kx, 1)):
                self._copy(runs, start + (ky * columns + kx) * depth, None, depth)

    def _widened(self, runs: Buffer, start: Index) -> Buffer:
        """As int16: for each four terms of a row, a word of the even terms and one of the odd."""
        b, iterations = self.builder, self.run // 4
        halves = self.exact_scratch(DType.INT32, iterations * self.tile_rows * 2)
        with b.loop(iterations, unroll=iterations <= _UNROLLED_ITERATIONS) as k:
            for row in range(self.tile_rows):
                word = b.let(runs.load(start + row * self.run + k * 4, dtype=DType.INT32))
                for at, half in enumerate(_HALVES):
                    offset = (k * self.tile_rows + row) * 2 + at
                    b.store(halves, offset, intrinsic(f"{half}_bytes", word))
        return halves

    def _sum_in_lanes(self, sums: Buffer, runs: Buffer, start: Index, first: Index) -> None:
        """A float sum has one order, so each channel takes a lane."""
        b = self.builder
        with self.vectors.over(self.block) as lane:
            totals = [b.let(self.zero) for _ in range(self.tile_rows)]
            with b.loop(self.run, unroll=False) as k:
                w = b.let(self.packed.load(first * self.run + k * self.block + lane))
                for row, total in enumerate(totals):
                    x = b.let(runs.load(start + row * self.run + k))
                    b.assign(total, add_term(total, w, x))
            for row, total in enumerate(totals):
                b.store(sums, first + row * self.padded + lane, total)

    def _sum_block(self, sums: Buffer, runs: Buffer, start: Index, first: Index) -> None:
        b, terms = self.builder, self.terms
        iterations, words = self.run // terms, ceil_div(terms, 4)
        tile_rows, block = range(self.tile_rows), range(self.block)
        totals = [[b.let(self.initial(first + at)) for _ in tile_rows] for at in block]

        def add(k: Index) -> None:
            offsets = [(first * iterations + k * self.block + at) * words for at in block]
            if terms == 4:
                self._add_words(totals, runs, k * self.tile_rows * 2, offsets)
                return
            inputs = [b.let(runs.load(start + p * self.run + k * terms, terms)) for p in tile_rows]
            for sums_of_channel, offset in zip(totals, offsets):
                w = b.let(self.packed.load(offset, words))
                for total, x in zip(sums_of_channel, inputs):
                    step = add_term if self.is_float else partial(intrinsic, "dot_bytes")
                    b.assign(total, step(total, x, w))

        # One row has four channels, whose words would be loaded early and spill.
        unrolled = {1: 2, 4: self.tile_rows, 16: 2 * _UNROLLED_ITERATIONS // self.tile_rows}[terms]
        each = iterations if iterations <= max(unrolled, _UNROLLED_ITERATIONS) else unrolled
        with b.loop(iterations // each, unroll=False) as iteration:
            for k in range(each):
                add(iteration * each + k)
        for k in range(iterations - iterations % each, iterations):
            add(Index.of(k))
        for row, at in itertools.product(tile_rows, block):
            b.store(sums, first + row * self.padded + at, totals[at][row])

    def _add_words(
        self, totals: list[list[Expr]], halves: Buffer, start: Index, offsets: list[Index]
    ) -> None:
        b = self.builder
        inputs = [b.let(halves.load(start + at)) for at in range(2 * self.tile_rows)]
        for sums_of_channel, offset in zip(totals, offsets):
            word = b.let(self.packed.load(offset))
            for at, half in enumerate(_HALVES):
                weights = b.let(intrinsic(f"{half}_bytes", word))
                for total, x in zip(sums_of_channel, inputs[at::2]):
                    b.assign(total, intrinsic("dot_halves", total, x, weights))
