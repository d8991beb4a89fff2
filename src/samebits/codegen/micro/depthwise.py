"""Depthwise int8 convolutions, a pixel at a time, which read the input without packing it.

The zero point is subtracted as a byte is widened, so taps in the padding can be skipped.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, flatten, unflatten
from samebits.codegen.loop_ir.loops import Kernel
from samebits.codegen.loop_ir.vector_ops import shuffle
from samebits.codegen.micro.tiling import MicroTiledKernel, intrinsic
from samebits.ir import DType
from samebits.numerics.scalar import Expr, const

_UNROLLED_TAPS = 9  # a larger filter loops, to save flash


class MicroDepthwiseKernel(MicroTiledKernel):
    def __init__(self, group: Group, isa: Isa, filter: Filter):
        super().__init__(group, isa, replace(filter, input_zp=0))
        self.offset = -filter.input_zp
        self.block = 8 if isa.lanes > 1 and self.channels % 8 == 0 else 4
        # The multiply instructions separate the even channels from the odd ones.
        order = np.arange(self.channels).reshape(-1, self.block // 2, 2).swapaxes(1, 2).ravel()
        taps = self.weights.reshape(self.channels, -1)
        narrow = self.block == 8 and taps.min() >= -128 and taps.max() <= 127
        taps = (taps if self.block == 8 else taps[order]).astype(np.int8 if narrow else np.int16)
        packed = taps.reshape(-1, self.block, taps.shape[1]).swapaxes(1, 2).ravel()
        self.packed = self.builder.constant(packed)
        assert self.start is not None
        self.biases = self.builder.constant(self.start[order])

    def build(self) -> Kernel:
        b, (_, height, width, _) = self.builder, self.x.shape
        _, rows, columns, _ = self.weights.shape
        lanes, add = (4, self._add_vector) if self.block == 8 else (1, self._add_word)
        sums = self.exact_scratch(DType.INT32, self.channels)
        with b.work(self.row_count) as pixel:
            at = unflatten(pixel, self.output.shape[:-1])
            with b.loop(self.channels // self.block, unroll=False) as block:
                first = block * self.block
                starts = range(0, self.block, lanes)
                totals = [b.let(self.biases.load(first + start, lanes)) for start in starts]
                with (
                    b.loop(rows, unroll=rows * columns <= _UNROLLED_TAPS) as ky,
                    b.when(self.tap(at, ky, Index())[0].inside(height)),
                    b.loop(columns, unroll=columns <= _UNROLLED_TAPS) as kx,
                ):
                    y, x = self.tap(at, ky, kx)
                    with b.when(x.inside(width)):
                        offset = flatten((block, ky, kx, 0), (1, rows, columns, self.block))
                        add(totals, flatten((at[0], y, x, first), self.x.shape), offset)
                for start, total in zip(starts, self._in_order(totals)):
                    b.store(sums, first + start, total)
            self.store_results(sums, pixel, 1)
        return self.finished(1)

    def _add_word(self, totals: list[Expr], source: Index, offset: Index) -> None:
        b = self.builder
        word = b.let(self.source.load(source, dtype=DType.INT32))
        addends = const(np.full(2, self.offset, np.int16).view(np.int32)[0], DType.INT32)
        for at, half in ((0, "even"), (2, "odd")):
            x = b.let(intrinsic(f"add_{half}_bytes", addends, word))
            weights = b.let(self.packed.load(offset + at, dtype=DType.INT32))
            for total, name in zip(totals[at:], ("dot_low", "dot_high")):
                b.assign(total, intrinsic(name, total, x, weights))

    def _add_vector(self, totals: list[Expr], source: Index, offset: Index) -> None:
        b = self.builder
        x = b.let(self.source.load(source, 8).cast(DType.INT16) + self.offset)
        weights = b.let(self.packed.load(offset, 8).cast(DType.INT16))
        for total, half in zip(totals, ("even", "odd")):
            b.assign(total, total + intrinsic(f"{half}_products", x, weights, lanes=4))

    def _in_order(self, totals: list[Expr]) -> list[Expr]:
        if self.block == 4:
            return [totals[at] for at in (0, 2, 1, 3)]
        return [shuffle([0, 4, 1, 5, 2, 6, 3, 7], *totals)]
