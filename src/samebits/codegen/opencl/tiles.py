"""The tile that one work item computes: a few channels of a few rows (output pixels).

Neighbouring work items take neighbouring channels, so that their loads and stores coalesce. Every
accumulator adds its terms in the reference's order, so the bits are the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel, expressions
from samebits.codegen.loop_ir.vector_ops import splat
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.codegen.operators.elements import Elements
from samebits.codegen.operators.plain import element_kernel, operations
from samebits.ir import Array, DType, Value
from samebits.ir.sizes import (
    ceil_div,
    common_factor,
    exact_quotient,
    surely_le,
    varies,
)
from samebits.numerics.scalar import Expr, add_term, const, postorder

# 32 accumulators and their operands fit in the 64 registers that keep a phone's GPU fully busy.
CHANNELS, ROWS = 8, 4
RUN = 4  # elements in one load of the input, and products in one dot-product instruction


@dataclass(frozen=True)
class TiledAxis:
    """An axis of `size` cut into tiles. A partial last tile is moved back to overlap another.

    If the axis may be shorter than a tile, the last one overhangs its end instead.
    """

    size: int
    tile: int

    @property
    def count(self) -> int:
        return ceil_div(self.size, self.tile)

    @property
    def overhangs(self) -> bool:
        return not surely_le(self.tile, self.size)

    def start(self, number: Index) -> Index:
        first = number * self.tile
        return first if self.overhangs else first.at_most(self.size - self.tile)

    def owns(self, number: Index, n: Index) -> Expr:
        """Whether this tile stores its element `n`, which the tile before it may also have."""
        if self.overhangs:
            return (self.size - 1 - number * self.tile - n).expr >= 0
        return (self.start(number) + n - number * self.tile).expr >= 0

    def gathered(self, data: Array) -> Array:
        """`data[size, ...]` as `[count, ..., tile]`."""
        starts = np.minimum(np.arange(self.count) * self.tile, self.size - self.tile)
        return np.moveaxis(data[starts[:, None] + np.arange(self.tile)], 1, -1)


def channel_axis(size: int) -> TiledAxis:
    whole = common_factor(size, CHANNELS)
    if varies(size):
        return TiledAxis(size, CHANNELS if surely_le(CHANNELS, size) else whole)
    return TiledAxis(size, whole if whole >= RUN else min(CHANNELS, 1 << size.bit_length() - 1))


def side_by_side(b: Builder, count: int, write: Callable[[Index], None]) -> None:
    """`write(lane)` for each of `count` lanes: as vectors, unless that needs 64 bits in one."""
    if count > 1:
        with b.aside() as body, Vectors(b, 4 * count).over(count) as lane:
            write(lane)
        if all(expr.lanes == 1 or expr.dtype.size < 8 for expr in postorder(expressions(body))):
            b.extend(body)
            return
    with b.loop(count) as lane:
        write(lane)


def plain_kernel(group: Group) -> Kernel:
    """Any group with a plain form, a short run of the last axis at a time."""
    b, output = Builder(), group.root.output
    if not output.rank or exact_quotient(output.shape[-1], RUN) is None:
        return element_kernel(group, inner_axes=0)
    tensors = Elements(b, group)
    with b.work(output.type.size // RUN) as item:
        *outer, run = unflatten(item, (*output.shape[:-1], output.shape[-1] // RUN))

        def write(lane: Index) -> None:
            at = (*outer, run * RUN + lane)
            b.store(b.tensor(output), flatten(at, output.shape), tensors.result(at))

        side_by_side(b, RUN, write)
    b.kernel.cost = operations(group)
    return b.kernel


class WorkItemTile:
    """The accumulators of one work item, for a group whose anchor is made of dot products.

    With `across_rows`, a tile's rows run on from one line of an image into the next. A further
    candidate of a kernel is given the first one's `tensors`.
    """

    def __init__(
        self,
        group: Group,
        channels: TiledAxis,
        across_rows: bool = False,
        rows: int = ROWS,
        tensors: Elements | None = None,
    ):
        assert group.anchor
        self.group, self.anchor, self.channels = group, group.anchor, channels
        self.tensors = tensors or Elements(Builder(), group)
        self.builder = self.tensors.builder
        shape = self.anchor.output.shape
        split = 0 if across_rows else len(shape) - 2
        self.outer, self._inner = shape[:split], shape[split:-1]
        length = math.prod(self._inner)
        self.rows = TiledAxis(length, rows if varies(length) else min(rows, length))
        self.grid = *self.outer, self.rows.count, channels.count  # of the tiles
        self.lanes = channels.tile
        self.dtype = DType.FLOAT32 if self.anchor.output.dtype.is_float else DType.INT32

    @contextmanager
    def accumulating(self, finish: Callable[[Expr, Index], Expr]) -> Iterator[list[Expr]]:
        """Yields a vector of sums for each row. `finish(sum, channel)` gives the anchor's value."""
        b = self.builder
        with b.work(math.prod(self.grid)) as item:
            *leading, strip, block = unflatten(item, self.grid)
            yield (totals := self.start(leading, strip, block))
            self.store(totals, finish)
        b.kernel.cost = operations(self.group) / self.lanes

    def start(self, leading: Sequence[Index], strip: Index, block: Index) -> list[Expr]:
        """Take one strip of rows and one block of channels. Gives a zero for each row."""
        self.leading, self.strip, self.block = leading, strip, block
        self.channel = self.channels.start(block)
        return [self.builder.let(const(0, self.dtype, self.lanes)) for _ in range(self.rows.tile)]

    def position(
        self, number: Index | int, may_overhang: bool = False, strip: Index | None = None
    ) -> Position:
        """The position in the result of one row of the tile, at the tile's first channel."""
        row = self.rows.start(strip or self.strip) + number
        if self.rows.overhangs and not may_overhang:
            row = row.at_most(self.rows.size - 1)
        return (*self.leading, *unflatten(row, self._inner), self.channel)

    def store(self, totals: Sequence[Expr], finish: Callable[[Expr, Index], Expr]) -> None:
        """Apply the epilogue, and store the elements that this tile owns.

        A loop over the rows keeps the text short. Compilers unroll it, unless the epilogue is long.
        """
        b, output = self.builder, self.group.root.output
        sums = b.local(self.dtype, len(totals) * self.lanes)
        for number, total in enumerate(totals):
            b.store(sums, number * self.lanes, total)
        with b.loop(len(totals)) as row, b.when(self.rows.owns(self.strip, row)):

            def write(lane: Index) -> None:
                at = (*self.position(row)[:-1], self.channel + lane)
                with b.when(self.tensors.ranges.simplify(self.channels.owns(self.block, lane))):
                    value = finish(sums.load(row * self.lanes + lane), at[-1])
                    result = self.tensors.result(at, value.cast(self.anchor.output.dtype))
                    b.store(b.tensor(output), flatten(at, output.shape), result)

            side_by_side(b, self.lanes, write)

    def load(self, x: Value, at: Sequence[Index], lanes: int, dtype: DType | None = None) -> Expr:
        """Neighbouring elements of an operand, which may be a slice that the group absorbed."""
        buffer, index = self.tensors.located(x, at)
        return buffer.load(index, lanes, dtype)

    def centred(self, x: Expr, zero_point: int) -> Expr:
        return x.cast(self.dtype) - zero_point if zero_point else x.cast(self.dtype)

    def add(self, total: Expr, x: Expr, weight: Expr) -> None:
        x = splat(x, weight.lanes) if x.lanes == 1 else x
        longer = add_term(total, x, weight) if x.dtype.is_float else total + x * weight
        self.builder.assign(total, longer)
