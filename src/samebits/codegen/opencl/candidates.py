"""The further candidates of a convolution or a matrix product, among which a device chooses.

In most of them a work group copies its operands into group memory, a few steps at a time. An
operand then leaves the device's memory once for the whole group, and neighbouring items copy
neighbouring elements. Each item still sums a tile of `tiles` in registers, in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from samebits import tosa
from samebits.codegen.loop_ir.index import Index, Position, unflatten
from samebits.codegen.opencl.products import TiledProduct
from samebits.codegen.opencl.tiles import ROWS, WorkItemTile
from samebits.codegen.opencl.work_groups import SKEW, WorkGroup
from samebits.ir.sizes import ceil_div, typical, varies
from samebits.numerics.scalar import Expr

_DEPTH = 16  # 32-bit words of a row that are staged at once, which make a cache line
_GROUP_SIZE = 64  # items; a whole wavefront, or two warps
_MANY_ITEMS = 512  # fewer leave much of even a phone's GPU idle


class GroupTile(NamedTuple):
    """A work group has an item for each strip of `rows` in each block of channels."""

    rows: int
    strips: int
    blocks: int


# Of 64 by 32, 64 by 64 and 128 by 64 results. The last needs the registers of a desktop's GPU.
_TILES = GroupTile(4, 16, 4), GroupTile(4, 16, 8), GroupTile(8, 16, 8)


def add_candidates(product: TiledProduct) -> None:
    """Each tile is cut down to the product. Sharing needs several strips and blocks."""
    plain, seen = product.tile, set()
    across_rows = isinstance(plain.anchor.op, tosa.Conv)

    def tile_of(rows: int) -> WorkItemTile:
        return WorkItemTile(plain.group, plain.channels, across_rows, rows, plain.tensors)

    other = tile_of(ROWS * 2 if typical(plain.builder.kernel.work) >= _MANY_ITEMS else ROWS // 2)
    if other.rows.tile != plain.rows.tile:
        _add_unstaged(product, other)
    for rows, strips, blocks in _TILES:
        tile = tile_of(rows)
        counts = _at_most(strips, tile.rows.count), _at_most(blocks, tile.channels.count)
        shape = GroupTile(tile.rows.tile, *counts)
        if min(counts) > 1 and shape not in seen:
            seen.add(shape)
            _StagedProduct(product, tile, shape).build()


def _add_unstaged(product: TiledProduct, tile: WorkItemTile) -> None:
    """The plain schedule with another tile, for devices whose group memory is only their cache."""
    b, count = tile.builder, math.prod(tile.grid)
    name, groups = f"{tile.rows.tile}x{tile.lanes}", ceil_div(count, _GROUP_SIZE)
    with b.work_groups(name, groups, _GROUP_SIZE) as (group, item):
        number = group * _GROUP_SIZE + item
        with b.when(number.below(count)):
            *leading, strip, block = unflatten(b.named(number.expr, 0, count - 1), tile.grid)
            product.sum_into(totals := tile.start(leading, strip, block), tile)
            tile.store(totals, product.finish)


def _at_most(count: int, needed: int) -> int:
    return count if varies(needed) else min(count, 1 << (int(needed) - 1).bit_length())


class _StagedProduct:
    """A group that hangs over an edge repeats the last strip, block or step, and drops the copy."""

    def __init__(self, product: TiledProduct, tile: WorkItemTile, shape: GroupTile):
        self.product, self.tile, self.shape = product, tile, shape
        b = self.builder = tile.builder
        self.steps = math.prod(product.steps)
        self.staged_steps = _at_most(_DEPTH // product.terms, self.steps)
        self.rows, self.channels = shape.strips * shape.rows, shape.blocks * tile.lanes
        self.input_pitch, self.weight_pitch = self.rows * product.terms + SKEW, self.channels + SKEW
        self.inputs = b.group_memory(tile.dtype, self.staged_steps * self.input_pitch)
        depth = self.staged_steps * product.terms
        self.weights = b.group_memory(tile.dtype, depth * self.weight_pitch)

    def build(self) -> None:
        b, tile, (_, strips, blocks) = self.builder, self.tile, self.shape
        last_strip, last_block = tile.rows.count - 1, tile.channels.count - 1
        grid = *tile.outer, last_strip // strips + 1, last_block // blocks + 1
        name, size = f"{self.rows}x{self.channels} staged", strips * blocks
        with b.work_groups(name, math.prod(grid), size) as (number, item):
            group = WorkGroup(b, size, item)
            *leading, down, across = unflatten(number, grid)
            own_strip, own_block = divmod(item, blocks)
            strip, block = down * strips + own_strip, across * blocks + own_block
            totals = tile.start(leading, strip.at_most(last_strip), block.at_most(last_block))
            with b.loop(ceil_div(self.steps, self.staged_steps), unroll=False) as iteration:
                first = iteration * self.staged_steps
                self.stage_inputs(group, down * strips, first)
                self.stage_weights(group, across * blocks, first)
                group.barrier()
                with b.loop((self.steps - first).at_most(self.staged_steps)) as step:
                    self.multiply(totals, own_strip, own_block, step)
                group.barrier()
            with b.when(strip.below(last_strip + 1) & block.below(last_block + 1)):
                tile.store(totals, self.product.finish)

    def step_at(self, step: Index) -> Position:
        return unflatten(step.at_most(self.steps - 1), self.product.steps)

    def stage_inputs(self, group: WorkGroup, first_strip: Index, first_step: Index) -> None:
        tile, product = self.tile, self.product
        with group.share(self.rows, self.staged_steps) as (row, step):
            strip = (first_strip + row // self.shape.rows).at_most(tile.rows.count - 1)
            at = *tile.position(row % self.shape.rows, strip=strip)[:-1], Index()
            run = product.inputs(at, self.step_at(first_step + step))
            self.builder.store(self.inputs, step * self.input_pitch + row * product.terms, run)

    def stage_weights(self, group: WorkGroup, first_block: Index, first_step: Index) -> None:
        """A convolution's weights are contiguous along the sum, and a matrix across it."""
        tile, product = self.tile, self.product
        sides = self.shape.blocks, self.staged_steps * product.terms
        order = 1 if isinstance(tile.anchor.op, tosa.Conv) else -1
        with group.share(*sides[::order]) as task:
            block, row = task[::order]
            source = (first_block + block).at_most(tile.channels.count - 1)
            step, term = divmod(row, product.terms)
            weights = product.weights(tile.leading, source, self.step_at(first_step + step), term)
            self.builder.store(self.weights, row * self.weight_pitch + block * tile.lanes, weights)

    def multiply(self, totals: Sequence[Expr], strip: Index, block: Index, step: Index) -> None:
        terms, lanes = self.product.terms, self.tile.lanes
        rows = (strip * self.shape.rows + n for n in range(self.shape.rows))
        inputs = (self.inputs.load(step * self.input_pitch + row * terms, terms) for row in rows)
        first = step * terms * self.weight_pitch + block * lanes
        self.product.step(
            totals, inputs, lambda term: self.weights.load(first + term * self.weight_pitch, lanes)
        )
