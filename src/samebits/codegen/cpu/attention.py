"""Attention for a block of rows at a time, whose scores stay in the cache.

A block takes three steps, each with the arithmetic of the plain operators: the scores of each panel
of keys, the softmax of each row, and the sums over each panel of values. Packing a panel transposes
it where that is needed, so any layout of the heads will do. Rows that share their keys are in one
block. If they take several, the first leaves its panels for the others.

Under a mask, a block first finds the range of keys that any of its rows sees, and reads no others.
That is exact unless a row turns out to have a NaN or no likely key. Then the block starts again
with all the keys, and tests each weight for zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import vectors_for
from samebits.codegen.cpu.transpose import transposed
from samebits.codegen.loop_ir.index import Atom, Counter, Index
from samebits.codegen.loop_ir.loops import ALIGNMENT, Buffer, Builder, Kernel, aligned
from samebits.codegen.loop_ir.partials import Combine, Partials
from samebits.codegen.operators.attention import AttentionGroup, AttentionSchedule, loads
from samebits.ir import DType, sizes
from samebits.ir.sizes import ceil_div, surely_le, typical, varies
from samebits.numerics.scalar import Expr, add_term, const, maximum, minimum, select
from samebits.passes.attention import HIDING
from samebits.tosa.reduction import PARTIALS

_F32 = DType.FLOAT32
_LINE = ALIGNMENT // _F32.size
_TALL = 6  # rows in a tile
_ROWS, _PANEL = 48, 64  # in a block, and keys in a panel, which then stays in the L1 cache
_SCALAR_ROWS, _SCALAR_PANEL = 6, 8  # a microcontroller has little memory
_SOFTMAX_ROWS = 4  # whose chains of dependent operations overlap
_SOFTMAX_CYCLES = 12  # for a vector of scores


class AttentionKernel(AttentionSchedule):
    key_set: Index  # of the current block
    first_row: Index
    count: Index  # of rows in the block
    start: Index  # the first key that the block reads
    length: Index  # and how many
    in_doubt: Expr  # whether the block must start again
    packed: list[Expr]  # the set of keys, the start and the length of what the panels hold

    def __init__(self, group: AttentionGroup, isa: Isa):
        super().__init__(b := Builder(), group)
        self.vectors, self.lanes = vectors_for(b, isa), isa.lanes
        most, self.panel_keys = (_ROWS, _PANEL) if isa.lanes > 1 else (_SCALAR_ROWS, _SCALAR_PANEL)
        self.most = sizes.minimum(most, self.rows)
        # A low tile is slow, so one should take all that the tall ones leave.
        left = 0 if varies(self.rows) else int(self.rows) % _TALL
        self.heights = _TALL, left if left > 1 else _TALL // 2, 1
        self.tile_width = isa.lanes * (isa.registers // (_TALL + 2))  # two rows hold the operands
        spare = self.tile_width // 2 if self.tile_width >= 4 * isa.lanes else 0
        is_ragged = varies(self.keys) or 0 < self.keys % self.tile_width <= spare
        self.few_keys = spare if is_ragged else 0  # a tall tile takes so few a vector at a time
        self.padded = aligned(self.channels, isa.lanes)
        # A row has room for a whole last panel, and rows do not fall in the same sets of the cache.
        self.pitch = (ceil_div(self.keys, 2 * _LINE) * 2 + 1) * _LINE + self.panel_keys
        self.queries = b.scratch(_F32, self.most * self.depth)
        self.sums = b.scratch(_F32, self.most * self.padded)
        self.scores = b.scratch(_F32, self.most * self.pitch)
        # 1 where a set of keys has several blocks, which then share its panels, and elsewhere 0.
        self.keeps = sizes.at_least(self.rows, most + 1) if isa.lanes > 1 else 0
        self.key_panels = _PanelBuffer(self, self.depth)
        self.value_panels = _PanelBuffer(self, self.padded)

    def build(self) -> Kernel:
        b = self.builder
        self.key_panels.clear(Index())
        if self.padded > self.channels:
            self.value_panels.clear(Index())
        self.packed = [b.let(const(0, DType.INT32)) for _ in range(3)]
        with b.work_in_row_blocks(self.key_sets, self.rows, self.most) as block:
            self.key_set = b.named(block.image.expr, 0, self.key_sets - 1)
            self.first_row, self.count = block.first, b.named(block.size.expr, 1, self.most)
            self.pack_queries()
            self.attend()
        cycles = (self.depth + self.padded) / 2 + _SOFTMAX_CYCLES
        b.kernel.cost = typical(self.group.size) * cycles / self.lanes
        return b.kernel

    def attend(self) -> None:
        """The three steps for the current block, and all of them again if it is in doubt."""
        b, next_set = self.builder, (self.key_set + 1).at_most(self.key_sets - 1)
        keys, next_keys = (_HeadOperand(self, x, is_keys=True) for x in (self.key_set, next_set))
        values = _HeadOperand(self, self.key_set, is_keys=False)
        self.in_doubt = b.let(const(True, DType.BOOL))
        with b.loop(1 + self.group.is_masked, unroll=False) as attempt, b.when(self.in_doubt):
            b.assign(self.in_doubt, const(False, DType.BOOL))
            self.find_keys(is_careful := attempt.expr.eq(1))
            ready = self.claim_panels()
            self.multiply_keys(keys, values, ready)
            self.softmax()
            self.weigh_values(values, next_keys, ready, is_careful)
            self.store_results()

    # Loops

    def over(self, count: int) -> AbstractContextManager[Index]:
        return self.vectors.over(count)

    def each_row(
        self, start: Index | int = 0, stop: Index | None = None
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Each row's slot in the block, its batch and its number in that batch."""
        b = self.builder
        with b.loop(stop or self.count, start, unroll=False) as slot:
            yield slot, *self.batch_and_row(self.key_set, self.first_row + slot)

    def each_channel(self, count: int) -> Iterator[Index]:
        whole, rest = divmod(count, width := 4 * self.lanes)
        with self.builder.loop(whole) as number, self.over(width) as lane:
            yield number * width + lane
        if rest:
            with self.over(rest) as lane:
                yield lane + whole * width

    def each_key(self, start: Index, length: Index) -> Iterator[tuple[Index, Index, Index | None]]:
        """Each key's distance from `start`, the key, and its lane unless it is among the last."""
        b, whole = self.builder, length // PARTIALS
        with b.loop(whole, unroll=False) as number:
            first = self.key_at((start + number * PARTIALS).expr, PARTIALS)
            with self.over(PARTIALS) as lane:
                yield number * PARTIALS + lane, first + lane, lane
        with b.loop(length, whole * PARTIALS, unroll=False) as at:
            yield at, self.key_at((start + at).expr), None

    def key_at(self, key: Expr, count: int = 1) -> Index:
        """A key that is known to start a run of `count`."""
        return self.builder.named(key, 0, self.keys - count)

    def each_panel(self, heads: _HeadOperand, ready: Expr) -> Iterator[tuple[Index, Index]]:
        """Pack each panel, and give its distance from the first key and its count of keys."""
        b, size = self.builder, self.panel_keys
        with b.loop(self.length, unroll=False, step=size) as at:
            count = b.named(minimum((self.length - at).expr, size), 1, size)
            with b.when((at + count).expr > ready):
                heads.pack(at, count)
            yield at, count

    def each_tile(
        self, columns: int, one_row: Expr | None = None
    ) -> Iterator[tuple[list[Index], Index, int]]:
        """The rows of each tile, its first column and its width."""
        b, (whole, rest) = self.builder, divmod(columns, self.tile_width)
        done = b.let(const(0, DType.INT32))
        for height in (n for n in self.heights if not surely_le(self.most, n - 1)):
            stop = (self.count - height + 1).expr
            stop = stop if one_row is None or height == 1 else select(one_row, 0, stop)
            ends = b.named(stop, -height, self.most), b.named(done, 0, self.most)
            with b.loop(*ends, False, height) as first:
                rows = [first + n for n in range(height)]
                with b.loop(whole, unroll=False) as number:
                    yield rows, number * self.tile_width, self.tile_width
                if rest:
                    yield rows, Index.of(columns - rest), rest
                b.assign(done, (first + height).expr)

    def fill(self, buffer: Buffer, start: Index, count: Index | int, number: float) -> None:
        with self.builder.loop(count, step=self.lanes) as at, self.over(self.lanes) as lane:
            self.builder.store(buffer, start + at + lane, const(number, _F32))

    # Steps

    def pack_queries(self) -> None:
        for slot, batch, row in self.each_row():
            for channel in self.each_channel(self.depth):
                query = self.group.query(self.builder, batch, row, channel)
                self.builder.store(self.queries, slot * self.depth + channel, query)

    def find_keys(self, takes_all: Expr) -> None:
        """Set `start` and `length` to the range of keys that any row of the block sees."""
        b, keys = self.builder, Index.of(self.keys)
        self.start, self.length = Index(), keys
        if not self.group.is_masked:
            return
        end = keys.expr
        start, stop = b.let(select(takes_all, 0, end)), b.let(select(takes_all, end, 0))
        for _, batch, row in self.each_row():
            with b.when((start > 0) | (stop < end)):
                firsts = _RaggedPartials(self, end, minimum)
                lasts = _RaggedPartials(self, end.like(-1), maximum)
                for at, key, lane in self.each_key(Index(), keys):
                    is_hidden = self.group.blind_score(b, batch, row, key) <= HIDING
                    firsts.add(select(is_hidden, end, at.expr), lane)
                    lasts.add(select(is_hidden, -1, at.expr), lane)
                first, last = firsts.result(), lasts.result()
                sees_none = last < 0  # its softmax is that of the mask
                b.assign(start, minimum(start, select(sees_none, 0, first)))
                b.assign(stop, maximum(stop, select(sees_none, end, last + 1)))
        self.start = b.named(start, 0, self.keys - 1)
        self.length = b.named(stop - start, 1, self.keys)

    def claim_panels(self) -> Expr:
        """How many of the block's keys an earlier block has left in the panels."""
        b, (key_set, start, length) = self.builder, self.packed
        if surely_le(self.keeps, 0):
            return const(0, DType.INT32)
        is_same = key_set.eq(self.key_set.expr) & start.eq(self.start.expr)
        ready = b.let(select(is_same, length * Index.of(self.keeps).expr, 0))
        b.assign(key_set, self.key_set.expr)
        b.assign(start, self.start.expr)
        b.assign(length, maximum(ready, self.length.expr))
        return ready

    def multiply_keys(self, keys: _HeadOperand, following: _HeadOperand, ready: Expr) -> None:
        b, size = self.builder, self.panel_keys

        def multiply(rows: list[Index], at: Index, column: Index, width: int) -> None:
            with self.over(width) as lane:
                totals = [b.let(const(0, _F32)) for _ in rows]
                with b.loop(self.depth, unroll=False) as channel:
                    keys.fetch_during(len(rows), at, column, channel, following)
                    key = b.let(keys.load(at, column + lane, channel))
                    for row, total in zip(rows, totals):
                        query = b.let(self.queries.load(row * self.depth + channel))
                        b.assign(total, add_term(total, query, key))
                for row, total in zip(rows, totals):
                    b.store(self.scores, row * self.pitch + at + column + lane, total)

        for at, count in self.each_panel(keys, ready):
            for rows, column, width in self.each_tile(size):
                left = (count - column).expr
                few = self.few_keys if len(rows) == _TALL else 0
                with b.when(left > few):
                    multiply(rows, at, column, width)
                if few:
                    stop = b.named(select(left > few, 0, left), -size, few)
                    with b.loop(stop, unroll=False, step=self.lanes) as more:
                        multiply(rows, at, column + more, self.lanes)

    def softmax(self) -> None:
        """Turn each row's products into weights, in place.

        Each step waits for the one before, so it takes several rows, whose work can overlap.
        """
        b = self.builder
        largest, totals = b.scratch(_F32, self.most), b.scratch(_F32, self.most)
        with b.loop(self.count, unroll=False, step=_SOFTMAX_ROWS) as first:
            stop = b.named(minimum((first + _SOFTMAX_ROWS).expr, self.count.expr), 1, self.most)
            for slot, *row in self.each_row(first, stop):
                b.store(largest, slot, self.largest_score(slot * self.pitch, *row))
            for slot, *row in self.each_row(first, stop):
                offset = b.let(largest.load(slot))
                b.store(totals, slot, total := self.sum_of_powers(offset, slot * self.pitch, *row))
                if self.group.is_masked:
                    is_unusual = total.is_nan() | (offset <= HIDING / 2)
                    self.doubt(is_unusual & self.length.below(self.keys))
            for slot, *row in self.each_row(first, stop):
                self.normalize(b.let(totals.load(slot)), slot * self.pitch, *row)

    def doubt(self, condition: Expr) -> None:
        self.builder.assign(self.in_doubt, self.in_doubt | condition)

    def largest_score(self, origin: Index, batch: Index, row: Index) -> Expr:
        """Turn a row's products into scores, and find the largest.

        This may take any order and ignore NaN, which reaches every weight through the sum.
        """
        b = self.builder
        largest = _RaggedPartials(self, const(-math.inf, _F32), lambda a, x: select(a < x, x, a))
        for at, key, lane in self.each_key(self.start, self.length):
            score = b.let(self.group.score(b, batch, row, key, self.scores.load(origin + at)))
            if len(self.group.found.scores) > 1:
                b.store(self.scores, origin + at, score)
            largest.add(score, lane)
        self.fill(self.scores, origin + self.length, PARTIALS, -math.inf)
        return largest.result()

    def sum_of_powers(self, largest: Expr, origin: Index, batch: Index, row: Index) -> Expr:
        """Turn a row's scores into their exponentials, and add those up.

        Starting at another key only rotates the partial sums, and their tree pairs the same ones.
        """
        b, total = self.builder, _RaggedPartials(self, const(0, _F32), Expr.__add__)
        width = max(4 * self.lanes, PARTIALS)
        whole = self.length // width * width if width > PARTIALS else Index()
        for start, stop, count in ((0, whole, width), (whole, self.length, PARTIALS)):
            with b.loop(stop, start, unroll=False, step=count) as at:
                with self.over(count) as lane:
                    score = self.scores.load(origin + at + lane)
                    power = self.group.power(b, batch, row, score, largest)
                    b.store(self.scores, origin + at + lane, power)
                with b.loop(count // PARTIALS, unroll=True) as n, self.over(PARTIALS) as lane:
                    total.add(self.scores.load(origin + at + n * PARTIALS + lane), lane)
        return total.result()

    def normalize(self, total: Expr, origin: Index, batch: Index, row: Index) -> None:
        b = self.builder
        for at, key, _ in self.each_key(self.start, self.length):
            weight = self.group.weight(b, batch, row, key, self.scores.load(origin + at), total)
            b.store(self.scores, origin + at, weight)

    def weigh_values(
        self, values: _HeadOperand, following: _HeadOperand, ready: Expr, is_careful: Expr
    ) -> None:
        """Add up the weighted values.

        A tile of one row leaves out the weights that are zero, as `WeightedSum` does. A block that
        `is_careful` has only such tiles.
        """
        b, padded = self.builder, self.padded
        self.fill(self.sums, Index(), self.count * padded, 0)
        for at, count in self.each_panel(values, ready):
            for rows, column, width in self.each_tile(padded, is_careful):
                skips = self.group.is_masked and len(rows) == 1
                with self.over(width) as lane:
                    totals = [b.let(self.sums.load(row * padded + column + lane)) for row in rows]
                    with b.loop(count, unroll=False) as key:
                        values.fetch_during(len(rows), at, column, key, following)
                        value = b.let(values.load(at, key, column + lane))
                        for row, total in zip(rows, totals):
                            weight = b.let(self.scores.load(row * self.pitch + at + key))
                            with b.when(~weight.eq(0)) if skips else nullcontext():
                                b.assign(total, add_term(total, weight, value))
                    for row, total in zip(rows, totals):
                        b.store(self.sums, row * padded + column + lane, total)

    def store_results(self) -> None:
        b = self.builder
        for slot, batch, row in self.each_row():
            for channel in self.each_channel(self.channels):
                total = self.sums.load(slot * self.padded + channel)
                self.group.store(b, batch, row, channel, total)
        if self.group.is_masked:
            magnitude = _RaggedPartials(self, const(0, _F32), Expr.__add__)
            count = self.count * self.padded
            self.fill(self.sums, count, PARTIALS, 0)
            with b.loop(count, unroll=False, step=PARTIALS) as first, self.over(PARTIALS) as lane:
                magnitude.add(abs(self.sums.load(first + lane)), lane)
            self.doubt(magnitude.result().is_nan())


class _PanelBuffer:
    """Room for one panel, or for all of a head's if its rows take several blocks."""

    def __init__(self, kernel: AttentionKernel, channels: int):
        self.kernel, self.each = kernel, kernel.panel_keys * channels
        self.stride = kernel.keeps * channels  # for each key before a panel
        further = sizes.maximum(kernel.keys - 1, 0) // kernel.panel_keys * kernel.keeps
        self.buffer = kernel.builder.scratch(_F32, self.each * (1 + further))

    def clear(self, first: Index) -> None:
        """The panel that starts at key `first`. Spare lanes might hold slow denormals."""
        self.kernel.fill(self.buffer, first * self.stride, self.each, 0)


class _HeadOperand:
    """The keys or the values of one set. A panel has each key as a column, or value as a row."""

    def __init__(self, kernel: AttentionKernel, key_set: Index, is_keys: bool):
        self.kernel, self.builder, self.as_columns = kernel, kernel.builder, is_keys
        read = kernel.group.key if is_keys else kernel.group.value
        self.read = partial(read, kernel.builder, key_set * kernel.sharing)
        self.channels = kernel.depth if is_keys else kernel.channels
        self.panels = kernel.key_panels if is_keys else kernel.value_panels
        self.key, self.channel = Counter(0, kernel.keys - 1), Counter(0, self.channels - 1)
        found = loads(self.read(Index.of(self.key), Index.of(self.channel)))
        self.loads = [x for x in found if self.key in x.index.atoms]
        self.is_transposed = kernel.group.has_adjacent_keys(read)

    def index_of(self, first: Index, at: Index, channel: Index) -> Index:
        """Where key number `at` lies, in the panel that starts at `first`."""
        kernel, start = self.kernel, first * self.panels.stride
        if self.as_columns:
            return start + channel * kernel.panel_keys + at
        return start + at * kernel.padded + channel

    def load(self, first: Index, at: Index, channel: Index) -> Expr:
        return self.panels.buffer.load(self.index_of(first, at, channel))

    def fetch(
        self, at: Index, step: Index, steps: int, following: _HeadOperand | None = None
    ) -> None:
        """Prefetch one of `steps` shares of the panel at `at`. After the last come `following`."""
        b, kernel = self.builder, self.kernel
        if kernel.lanes == 1:
            return
        beyond = at - kernel.length
        is_own = (beyond + self.lines_of(step, steps)[0][0]).expr < 0
        with b.when(is_own):
            self.prefetch(at, step, steps)
        if following and not following.is_transposed:
            with b.when(~is_own):
                following.prefetch(beyond, step, steps)

    def lines_of(self, step: Index, steps: int) -> list[tuple[Index, Index]]:
        """The key and the channel of each cache line in one share of a panel."""
        keys, width = self.kernel.panel_keys, aligned(self.channels, _LINE)
        each = ceil_div(keys * width // _LINE, steps)
        starts = ((step * each + n) * _LINE for n in range(each))
        return [divmod(x, keys)[::-1] if self.is_transposed else divmod(x, width) for x in starts]

    def prefetch(self, at: Index, step: Index, steps: int) -> None:
        for (key, channel), load in itertools.product(self.lines_of(step, steps), self.loads):
            position: dict[Atom, Index] = {
                self.key: self.kernel.start + at + key,
                self.channel: channel,
            }
            self.builder.prefetch(load.buffer, load.index.substitute(position), is_near=True)

    def fetch_during(
        self, height: int, at: Index, column: Index, step: Index, following: _HeadOperand
    ) -> None:
        """With few rows the kernel waits for memory, so a low tile fetches the next panel."""
        kernel, sides = self.kernel, (self.kernel.panel_keys, self.channels)
        columns, steps = sides if self.as_columns else sides[::-1]
        if height < _TALL:
            strip, strips = column // kernel.tile_width, ceil_div(columns, kernel.tile_width)
            self.fetch(at + kernel.panel_keys, strip * steps + step, strips * steps, following)

    def pack(self, first: Index, count: Index) -> None:
        """Fill the panel: by whole rows if they are contiguous, and otherwise by squares."""
        b, kernel, side = self.builder, self.kernel, self.kernel.lanes
        has_spare = self.as_columns or kernel.padded > self.channels
        if has_spare and not surely_le(kernel.keeps, 0):  # the first panel is cleared at the start
            is_new = (first * kernel.keeps).expr > 0
            with b.when(is_new & (count.expr < kernel.panel_keys) if self.as_columns else is_new):
                self.panels.clear(first)
        done, is_copy = Index(), not (self.is_transposed or self.as_columns)
        if 1 < side <= self.channels and not is_copy:
            done = (count if self.is_transposed else count + side - 1) // side * side
            with b.loop(done, unroll=False, step=side) as at:
                self.pack_squares(first, at, count)
        with b.loop(count, done, unroll=False) as at:
            key = kernel.key_at((kernel.start + first + at).expr)
            if is_copy:
                self.fetch(first + kernel.panel_keys // 2, at, kernel.panel_keys)
            for channel in kernel.each_channel(self.channels) if is_copy else self.each_channel():
                b.store(
                    self.panels.buffer, self.index_of(first, at, channel), self.read(key, channel)
                )

    def each_channel(self) -> Iterator[Index]:
        with self.builder.loop(self.channels, unroll=False) as channel:
            yield channel

    def pack_squares(self, first: Index, at: Index, count: Index) -> None:
        """A vector's width of keys. Any that lie past the end repeat the last."""
        b, kernel, side = self.builder, self.kernel, self.kernel.lanes
        start, strips = kernel.start + first, ceil_div(self.channels, side)
        with b.loop(strips, unroll=False) as strip:
            steps = kernel.panel_keys // side * strips
            self.fetch(first + kernel.panel_keys // 2, at // side * strips + strip, steps)
            channel, square = (strip * side).at_most(self.channels - side), b.local(_F32, side**2)
            with b.loop(side, unroll=True) as line:
                if self.is_transposed:
                    key = kernel.key_at((start + at).expr, side)
                else:
                    key = kernel.key_at(minimum((start + at + line).expr, (start + count - 1).expr))
                with kernel.over(side) as lane:
                    down, across = (lane, line) if self.is_transposed else (0, lane)
                    b.store(square, line * side + lane, self.read(key + down, channel + across))
            lines = [square.load(n * side, side) for n in range(side)]
            if self.is_transposed != self.as_columns:
                lines = transposed(b, lines)
            for n, vector in enumerate(lines):
                corner = (at, channel + n) if self.as_columns else (at + n, channel)
                b.store(self.panels.buffer, self.index_of(first, *corner), vector)


class _RaggedPartials(Partials):
    """A reduction of values that come by lanes, and then one by one."""

    def __init__(self, kernel: AttentionKernel, identity: Expr, combine: Combine):
        super().__init__(kernel.vectors, identity, combine)
        self.rest = self.builder.let(identity)

    def add(self, x: Expr, lane: Index | None) -> None:
        if lane is None:
            self.builder.assign(self.rest, self.combine(self.rest, x))
        else:
            super().add(x, lane)

    def result(self) -> Expr:
        return self.builder.let(self.combine(super().result(), self.rest))
