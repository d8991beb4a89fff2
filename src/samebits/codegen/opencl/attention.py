"""Attention for a block of rows in each work group, whose scores stay in group memory.

Three passes over the keys find each row's largest score, its sum of powers, and its weighted
values, each with the arithmetic of the plain operators. If the scores all fit, the first pass
leaves them for the others. If not, each pass computes them again, a chunk of keys at a time: an
online softmax would save that, but change the bits.

Under a mask, a block reads only the range of keys that any of its rows sees. That is exact unless
the first pass finds a row with a NaN or no likely key. The other passes then take all the keys.

Whatever outlives a barrier is in group memory, or is the same for every item.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Buffer, Builder, Kernel, aligned
from samebits.codegen.loop_ir.vector_ops import splat
from samebits.codegen.opencl.tiles import CHANNELS, ROWS, RUN, side_by_side
from samebits.codegen.opencl.work_groups import SKEW, WorkGroup
from samebits.codegen.operators.attention import AttentionGroup, AttentionSchedule, Read
from samebits.ir import DType
from samebits.ir.sizes import ceil_div, typical, varies
from samebits.numerics.scalar import Expr, add_term, const, maximum, minimum, select
from samebits.passes.attention import HIDING
from samebits.tosa.reduction import PARTIALS, join_partials

_F32, _I32 = DType.FLOAT32, DType.INT32
_LARGEST, _TOTAL, _WEIGHTS = _PASSES = range(3)
_NARROWEST_PANEL = 8  # keys
_SPARE_WORDS = 64  # compilers add a little to a kernel's group memory


@dataclass(frozen=True)
class _BlockShape:
    """A group of `items` takes `rows`, stages `panel` keys at once, and has `kilobytes`."""

    items: int
    rows: int
    panel: int
    kilobytes: int

    def words(self, depth: int, channels: int) -> int:
        """All that `allocate` takes, but for the scores."""
        for_a_row = depth + channels + 3 * PARTIALS + SKEW + 5
        return self.rows * for_a_row + max(depth * (self.panel + SKEW), channels * self.panel)

    def fitted(self, rows: int, depth: int, channels: int) -> _BlockShape:
        """With no more rows than there are, and with room for some scores however large a head."""
        most = self.rows if varies(rows) else min(self.rows, 1 << (int(rows) - 1).bit_length())
        block = replace(self, rows=most)
        while block.room(depth, channels) < 2 * max(block.panel, PARTIALS):
            if block.panel > max(block.rows, _NARROWEST_PANEL):
                block = replace(block, panel=block.panel // 2)
            elif block.rows > 1:
                block = replace(block, rows=block.rows // 2)
            else:
                break
        return block

    def room(self, depth: int, channels: int) -> int:
        """For how many scores of each row there is room."""
        unit, words = max(self.panel, PARTIALS), self.kilobytes * 1024 // _F32.size - _SPARE_WORDS
        return (words - self.words(depth, channels)) // self.rows // unit * unit


# OpenCL's full profile promises 32 KB. Few rows leave room for long ones, as a decoder's are.
_BLOCKS = (
    _BlockShape(64, 16, 32, 32),
    _BlockShape(64, 4, 64, 32),
    _BlockShape(128, 32, 32, 48),
    _BlockShape(32, 8, 16, 16),
)
_ALONE = _BlockShape(1, 16, 16, 64)


def attention_kernel(group: AttentionGroup) -> Kernel:
    b, (_, rows, _) = Builder(), group.shape
    sizes = rows * group.sharing(), group.depth, group.channels
    alone = _BlockKernel(b, group, _ALONE.fitted(*sizes))
    with b.work(alone.count) as number:
        alone.build(WorkGroup(b, 1, Index()), number)
    for block in dict.fromkeys(x.fitted(*sizes) for x in _BLOCKS):
        if block.room(*sizes[1:]) > 0:
            form = _BlockKernel(b, group, block)
            name = f"{block.rows}x{form.room} by {block.items}"
            with b.work_groups(name, form.count, block.items) as (number, item):
                form.build(WorkGroup(b, block.items, item), number)
    b.kernel.is_last_resort = True
    b.kernel.cost = typical(group.size) * sum(sizes[1:]) / CHANNELS
    return b.kernel


class _BlockKernel(AttentionSchedule):
    start: Expr  # the first key that the block reads
    stop: Expr

    def __init__(self, builder: Builder, group: AttentionGroup, block: _BlockShape):
        super().__init__(builder, group)
        self.block, self.blocks = block, ceil_div(self.rows, block.rows)
        self.count = self.key_sets * self.blocks  # of work groups
        self.room = block.room(self.depth, self.channels)
        if not varies(self.keys):
            self.room = min(self.room, aligned(int(self.keys), max(block.panel, PARTIALS)))
        self.pitch = self.room + SKEW
        # Tiles are as large as leaves every item one.
        self.widest = CHANNELS if block.items == 1 else RUN
        self.height = min(max(block.rows * block.panel // block.items // self.widest, 1), ROWS)
        self.height = min(self.height, block.rows)

    def build(self, team: WorkGroup, number: Index) -> None:
        b, self.team = self.builder, team
        self.allocate()
        self.prepare(number)
        self.find_keys()
        are_kept = b.let(const(False, DType.BOOL))
        with b.loop(len(_PASSES), unroll=False) as at:
            is_pass = [at.expr.eq(n) for n in _PASSES]
            self.fill(self.partials, select(is_pass[_LARGEST], const(-math.inf, _F32), 0))
            team.barrier()
            length = b.let(self.stop - self.start)
            with team.barrier_loop(length, self.keys, self.room) as done:
                first = b.named(self.start + done.expr, 0, self.keys)
                count = b.named(minimum(length - done.expr, self.room), 0, self.room)
                self.multiply_keys(first, select(are_kept, 0, count.expr))
                self.softmax(first, count, is_pass, ~are_kept)
                self.weigh_values(first, select(is_pass[_WEIGHTS], count.expr, 0))
            self.join(is_pass)
            b.assign(are_kept, length <= self.room)
            if self.group.is_masked:
                with b.when(is_pass[_LARGEST]):
                    self.widen_if_in_doubt(are_kept)
        self.store_results()

    def allocate(self) -> None:
        rows, panel, memory = self.block.rows, self.block.panel, self.team.memory
        self.queries, self.sums = (memory(_F32, rows * n) for n in (self.depth, self.channels))
        self.panel = memory(_F32, max(self.depth * (panel + SKEW), self.channels * panel))
        self.scores, self.partials = (memory(_F32, rows * n) for n in (self.pitch, PARTIALS))
        self.largest, self.total, self.hidden = (memory(_F32, rows) for _ in range(3))
        self.firsts, self.lasts = (memory(_I32, rows * (PARTIALS + 1)) for _ in range(2))

    # Rows and keys

    def prepare(self, number: Index) -> None:
        """The slots of a block's last tile that have no row repeat the last row."""
        b, most, height = self.builder, self.block.rows, self.height
        key_set, block = divmod(number, self.blocks)
        self.key_set = b.named(key_set.expr, 0, key_set.high)
        self.first_row = b.named((block * most).expr, 0, self.rows - 1)
        self.own_rows = b.named(minimum((self.rows - self.first_row).expr, most), 1, most)
        self.tiles = (self.own_rows + height - 1) // height
        self.slots = self.tiles * height
        with self.team.share(self.slots, self.depth) as (slot, channel):
            query = self.group.query(b, *self.row_in(slot), channel)
            b.store(self.queries, channel * most + slot, query)
        self.fill(self.sums, const(0, _F32), self.channels)

    def row_in(self, slot: Index) -> tuple[Index, Index]:
        number = (self.first_row + slot).at_most(self.rows - 1)
        return self.batch_and_row(self.key_set, number)

    def fill(self, buffer: Buffer, value: Expr, columns: int = PARTIALS) -> None:
        with self.team.share(self.slots, columns) as (slot, column):
            self.builder.store(buffer, slot * columns + column, value)

    def lanes_for(self, rows: int, columns: int) -> int:
        """The widest vector along the columns that leaves every item some work."""
        most = max(rows * columns // self.block.items, 1)
        return math.gcd(columns, self.widest, 1 << most.bit_length() - 1)

    def each_key(self, slot: Index, part: Index, count: Index, write: _Write) -> None:
        """`write(partial, at)` for the keys of some of a row's partial results, in order."""
        b, lanes = self.builder, self.lanes_for(self.block.rows, PARTIALS)
        with b.loop((count + PARTIALS - 1) // PARTIALS, unroll=False) as iteration:
            result, at = (n * PARTIALS + part * lanes for n in (slot, iteration))
            side_by_side(b, lanes, lambda lane: write(result + lane, at + lane))

    def each_part(self) -> Iterator[tuple[Index, Index]]:
        parts = PARTIALS // self.lanes_for(self.block.rows, PARTIALS)
        with self.team.share(self.slots, parts) as (slot, part):
            yield slot, part

    def joined(self, buffer: Buffer, slot: Index, join: Callable[[Expr, Expr], Expr]) -> Expr:
        parts = [self.builder.let(buffer.load(slot * PARTIALS + n)) for n in range(PARTIALS)]
        return join_partials(parts, join)

    # The range of keys

    def find_keys(self) -> None:
        """Set `start` and `stop` to the range of keys that any row of the block sees."""
        b, team, end, most = self.builder, self.team, Index.of(self.keys), self.block.rows
        self.start, self.stop = b.let(const(0, _I32)), b.let(end.expr)
        if not self.group.is_masked:
            return
        firsts, lasts, hidden = self.firsts, self.lasts, self.partials
        self.fill(firsts, end.expr)
        self.fill(lasts, const(-1, _I32))
        self.fill(hidden, const(-math.inf, _F32))
        team.barrier()

        def look(row: tuple[Index, Index], partial: Index, at: Index) -> None:
            key = at.at_most(self.keys - 1)
            score = b.let(self.group.blind_score(b, *row, key))
            is_hidden, high = score <= HIDING, hidden.load(partial)
            first, last = firsts.load(partial), lasts.load(partial)
            b.store(firsts, partial, select(is_hidden, first, minimum(first, key.expr)))
            b.store(lasts, partial, select(is_hidden, last, key.expr))
            b.store(hidden, partial, select(is_hidden & (high < score), score, high))

        for slot, part in self.each_part():
            self.each_key(slot, part, end, partial(look, self.row_in(slot)))
        team.barrier()
        with team.share(self.slots, 1) as (slot, _):
            b.store(firsts, most * PARTIALS + slot, self.joined(firsts, slot, minimum))
            b.store(lasts, most * PARTIALS + slot, self.joined(lasts, slot, maximum))
            b.store(self.hidden, slot, self.joined(hidden, slot, maximum))
        team.barrier()
        b.assign(self.start, end.expr)
        b.assign(self.stop, const(0, _I32))
        with b.loop(self.slots, unroll=False) as slot:
            b.assign(self.start, minimum(self.start, firsts.load(most * PARTIALS + slot)))
            b.assign(self.stop, maximum(self.stop, lasts.load(most * PARTIALS + slot) + 1))
        b.assign(self.start, minimum(self.start, self.stop))

    def widen_if_in_doubt(self, are_kept: Expr) -> None:
        """Take all the keys from now on, if a hidden one might have some weight.

        Its weight is zero only beside a finite score that is far above its own.
        """
        b, end = self.builder, Index.of(self.keys).expr
        with b.loop(self.slots, unroll=False) as slot:
            largest = b.let(self.largest.load(slot))
            is_usual = (largest > HIDING / 2) & (largest < math.inf)
            with b.when(~is_usual & (self.stop - self.start < end)):
                b.assign(self.start, const(0, _I32))
                b.assign(self.stop, end)
                b.assign(are_kept, const(False, DType.BOOL))

    # The steps of a pass

    def each_panel(self, count: Expr, stage: Callable[[Index], None]) -> Iterator[Index]:
        """Stage each panel of `count` keys, which may be none, and give its start in the chunk."""
        b, team = self.builder, self.team
        with team.barrier_loop(count, self.room, self.block.panel) as at:
            with b.when(count > 0):
                stage(at)
            team.barrier()
            with b.when(count > 0):
                yield at
            team.barrier()

    def stage(
        self, read: Read, channels: int, steps: tuple[int, int], first: Index, panel: Index
    ) -> None:
        """Copy a panel in the order that it lies in. Keys past the range repeat the last."""
        b, size, batch = self.builder, self.block.panel, self.key_set * self.sharing

        def copy(at: Index, key: Index, channel: Index) -> None:
            b.store(self.panel, at * steps[0] + channel * steps[1], read(b, batch, key, channel))

        def key_at(at: Index) -> Index:
            return b.named(minimum((first + panel + at).expr, self.stop - 1), 0, self.keys - 1)

        if self.group.has_adjacent_keys(read):
            with self.team.share(channels, size) as (channel, at):
                copy(at, key_at(at), channel)
        else:
            run = math.gcd(channels, RUN)
            with self.team.share(size, channels // run) as (at, number):
                key = key_at(at)
                side_by_side(b, run, lambda lane: copy(at, key, number * run + lane))

    def multiply_keys(self, first: Index, count: Expr) -> None:
        b, most, size = self.builder, self.block.rows, self.block.panel
        lanes = self.lanes_for(most // self.height, size)
        stage = partial(self.stage, self.group.key, self.depth, (1, size + SKEW), first)
        for at in self.each_panel(count, stage):
            with self.team.share(self.tiles, size // lanes) as (tile, column):
                slots = [tile * self.height + n for n in range(self.height)]
                totals = [b.let(const(0, _F32, lanes)) for _ in slots]
                with b.loop(self.depth) as channel:
                    keys = b.let(self.panel.load(channel * (size + SKEW) + column * lanes, lanes))
                    for slot, total in zip(slots, totals):
                        query = splat(self.queries.load(channel * most + slot), lanes)
                        b.assign(total, add_term(total, query, keys))
                for slot, total in zip(slots, totals):
                    b.store(self.scores, slot * self.pitch + at + column * lanes, total)

    def softmax(self, first: Index, count: Index, is_pass: list[Expr], are_new: Expr) -> None:
        """Take a chunk of products as far as this pass needs, in place."""
        for slot, part in self.each_part():
            row, each = _Row(self, slot, first, count), partial(self.each_key, slot, part, count)
            steps = (
                (are_new, row.score),
                (is_pass[_LARGEST], partial(row.reduce, maximum)),
                (is_pass[_TOTAL] | (is_pass[_WEIGHTS] & are_new), row.power),
                (is_pass[_TOTAL], partial(row.reduce, Expr.__add__)),
                (is_pass[_WEIGHTS], row.weight),
            )
            for condition, step in steps:
                with self.builder.when(condition):
                    each(step)
        self.team.barrier()

    def join(self, is_pass: list[Expr]) -> None:
        """Join each row's partial results.

        Starting at another key only rotates the partial sums, and their tree pairs the same ones.
        """
        b = self.builder
        with self.team.share(self.slots, 1) as (slot, _):
            with b.when(is_pass[_LARGEST]):
                largest = self.joined(self.partials, slot, maximum)
                if self.group.is_masked:
                    largest = maximum(largest, self.hidden.load(slot))
                b.store(self.largest, slot, largest)
            with b.when(is_pass[_TOTAL]):
                b.store(self.total, slot, self.joined(self.partials, slot, Expr.__add__))
        self.team.barrier()

    def weigh_values(self, first: Index, count: Expr) -> None:
        b, size, channels = self.builder, self.block.panel, self.channels
        lanes = self.lanes_for(self.block.rows // self.height, channels)
        stage = partial(self.stage, self.group.value, channels, (channels, 1), first)
        for at in self.each_panel(count, stage):
            keys = b.named(minimum(count - at.expr, size), 1, size)
            with self.team.share(self.tiles, channels // lanes) as (tile, column):
                slots = [tile * self.height + n for n in range(self.height)]
                places = [slot * channels + column * lanes for slot in slots]
                totals = [b.let(self.sums.load(place, lanes)) for place in places]
                with b.loop(keys) as key:
                    values = b.let(self.panel.load(key * channels + column * lanes, lanes))
                    for slot, total in zip(slots, totals):
                        weight = b.let(self.scores.load(slot * self.pitch + at + key))
                        longer = add_term(total, splat(weight, lanes), values)
                        skips = weight.eq(0) if self.group.is_masked else const(False, DType.BOOL)
                        b.assign(total, select(skips, total, longer))
                for place, total in zip(places, totals):
                    b.store(self.sums, place, total)

    def store_results(self) -> None:
        with self.team.share(self.own_rows, self.channels) as (slot, channel):
            total = self.sums.load(slot * self.channels + channel)
            self.group.store(self.builder, *self.row_in(slot), channel, total)


_Write = Callable[[Index, Index], None]


class _Row:
    """The softmax of a row, for the key `at` some position in a chunk, and its `partial` result."""

    def __init__(self, kernel: _BlockKernel, slot: Index, first: Index, count: Index):
        self.kernel, self.builder, self.group = kernel, kernel.builder, kernel.group
        self.slot, self.first, self.count, self.row = slot, first, count, kernel.row_in(slot)

    def _key(self, at: Index) -> Index:
        return (self.first + at).at_most(self.kernel.keys - 1)

    def _held(self, at: Index) -> Expr:
        return self.kernel.scores.load(self.slot * self.kernel.pitch + at)

    def _hold(self, at: Index, x: Expr) -> None:
        self.builder.store(self.kernel.scores, self.slot * self.kernel.pitch + at, x)

    def score(self, _: Index, at: Index) -> None:
        """Past the end it is -infinity, whose power adds nothing."""
        score = self.group.score(self.builder, *self.row, self._key(at), self._held(at))
        self._hold(at, select((at - self.count).expr < 0, score, -math.inf))

    def reduce(self, join: Callable[[Expr, Expr], Expr], partial: Index, at: Index) -> None:
        partials = self.kernel.partials
        self.builder.store(partials, partial, join(partials.load(partial), self._held(at)))

    def power(self, _: Index, at: Index) -> None:
        largest = self.kernel.largest.load(self.slot)
        self._hold(at, self.group.power(self.builder, *self.row, self._held(at), largest))

    def weight(self, _: Index, at: Index) -> None:
        total = self.kernel.total.load(self.slot)
        weight = self.group.weight(self.builder, *self.row, self._key(at), self._held(at), total)
        self._hold(at, weight)
