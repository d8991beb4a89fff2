"""Dense convolutions with a window, over images or volumes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

from samebits import tosa
from samebits.codegen.cpu.dense import MOST_ROWS, ChannelBlock, DenseKernel, Run, TileShape
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.lanes import folded, paired, tap_masks
from samebits.codegen.cpu.microkernels import (
    MaskedMicrokernel,
    MatrixMicrokernel,
    Microkernel,
    SlidingMicrokernel,
)
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, inside, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Kernel, Load, RowBlock
from samebits.codegen.operators.elements import ignores_zeros, under_window
from samebits.ir import Shape
from samebits.ir.sizes import ceil_div, exact_quotient, maximum, minimum, surely_le, typical, varies
from samebits.numerics.scalar import const, postorder

_ADDRESSING = 3  # cycles to address a pixel whose image row is not known in advance
_LONGEST_JOINED = 128  # pixels; a longer line leaves too few to share between threads
_JOINED_DEPTH = 256  # from this depth on, a division for each pixel of a tile costs little
_POINTERS = 8  # registers that can hold the addresses of a tile's pixels
_FEW_PIXELS = 4  # these wait for their weights, which one tile for them all streams best
_FEW_TAPS = 3  # across a filter, if each is to have its own code
_LONG_TAP = 8  # lanes; a shorter one does not repay a loop of its own
_WORTH_SKIPPING = 0.98  # padding is skipped if no more than this share of the products is left


class _InputLayout(NamedTuple):
    """How the input of a row block lies in scratch memory. The sizes are in pixels."""

    planes: Shape  # the filter's axes whose taps each have their own plane
    span: int  # the rows of a plane that are under one row of the result
    pitch: int  # of a row, with its padding
    plane_size: int
    lines: int  # of the result, in a row block


class WindowKernel(DenseKernel):
    """Tiles run along a line: one image row of the result, or several if that fills them better.

    In three dimensions, each output plane counts as an image, and every input plane under the
    filter is packed for it. Filter rows that a dilation puts far apart are packed as separate
    planes too, which leaves out the rows between them.
    """

    rows: int  # of the result, in a line
    line: int  # its pixels
    lines: int  # in an image

    def __init__(self, group: Group, isa: Isa, filter: Filter, ukernel: Microkernel):
        *_, width, _ = group.root.output.shape
        filter = folded(filter, width, isa, ukernel)
        if exact_quotient(width, 2) is not None:
            filter = paired(filter, width, isa, ukernel)
        super().__init__(group, isa, filter, ukernel)
        self.width = width // self.filter.fold
        self.grid = self.output.shape[-3], self.width
        self.joins_all = varies(width) and self.total_depth >= _JOINED_DEPTH  # rows of a row block
        self.is_transposed = isinstance(self.x.op, tosa.Transpose) and not self.x_is_stored
        self.skips_padding = self._may_skip_padding()

    def _may_skip_padding(self) -> bool:
        """Whether leaving out the products with padding keeps the bits, and could pay."""
        if varies(*self.x.shape[-3:-1], *self.grid, *itertools.chain(*self.filter.window.padding)):
            return False
        if self.grid[0] > 1 and math.prod(self.grid) <= _FEW_PIXELS:
            return False
        if self.ukernel.input_type.is_float:
            return ignores_zeros(self.node)
        return self.filter.input_zp + self.ukernel.input_offset == 0

    def build(self) -> Kernel:
        b, window, (*images, height, _, _) = self.builder, self.filter.window, self.output.shape
        planes, span, pitch = self._planes()
        self.rows, tile = self._best_line(may_join=window.stride[-2] <= span)
        self.line, self.lines = self.rows * self.width, height // self.rows
        self.use(tile, self.line)
        self.ukernel = self._for_columns()
        layout = self._input_layout(planes, span, pitch)
        self.tap_pitches[-2:] = pitch * window.dilation[-2], window.dilation[-1]
        for axis in range(len(planes)):
            self.tap_pitches[axis] = layout.plane_size * math.prod(planes[axis + 1 :])
        size = math.prod(planes) * layout.plane_size * self.channels
        source = b.scratch(self.ukernel.input_type, size)
        pack = partial(self._pack_input, source, layout)
        blocks = self.row_and_channel_blocks(math.prod(images), self.lines, layout.lines, pack)
        for row_block, block in blocks:
            self._compute(source, layout, row_block, block)
        return b.kernel

    def _planes(self) -> tuple[Shape, int, int]:
        """The first three fields of the `_InputLayout`, which do not depend on the tile."""
        window, size = self.filter.window, self.filter.size
        span, pitch = window.spans(size)[-2], self.x.shape[-2] + sum(window.padding[-1])
        if window.dilation[-2] > 1 and typical(span * pitch) > self.budget:
            return size[:-1], 1, pitch
        return size[:-2], span, pitch

    def _input_layout(self, planes: Shape, span: int, pitch: int) -> _InputLayout:
        down = self.filter.window.stride[-2]
        is_wide = span > down and typical(span * pitch) > self.budget  # it is in L2 anyway
        budget = self.pixels_in(2) if is_wide else self.budget
        fitting = (budget // math.prod(planes) // pitch - span) // down + 1
        # Neighbouring row blocks both pack the rows between them. A transpose makes that costly.
        fewest = (ceil_div(span, down) - 1) * (4 if self.is_transposed else 1)
        lines = minimum(ceil_div(maximum(fitting, max(fewest, 1)), self.rows), self.lines)
        plane_size = ((lines * self.rows - 1) * down + span) * pitch
        return _InputLayout(planes, span, pitch, plane_size, lines)

    def _pack_input(self, source: Buffer, layout: _InputLayout, row_block: RowBlock) -> None:
        window, (image, first, size) = self.filter.window, row_block
        corner = *unflatten(image, self.output.shape[:-3]), first * self.rows, Index(), Index()
        rows = (size * self.rows - 1) * window.stride[-2] + layout.span
        with (
            self.tensors.loops(layout.planes, unroll=False) as plane,
            self.builder.loop(rows, unroll=False) as row,
        ):
            *depth, top, _ = under_window(window, corner, (*plane, 0, 0))
            start = flatten(plane, layout.planes) * layout.plane_size + row * layout.pitch
            self._pack_row(source, start, (corner[0], *depth, top + row))

    def _compute(
        self, source: Buffer, layout: _InputLayout, row_block: RowBlock, block: ChannelBlock
    ) -> None:
        """All the tiles of one row block, for one block of channels."""
        b, window, (image, first, size) = self.builder, self.filter.window, row_block
        (*_, down, across), line, lines = window.stride, self.line, self.lines
        tiles = ceil_div(line, self.tile_rows)
        iterations = ceil_div(lines, ceil_div(lines, layout.lines)) * tiles

        def windows_at(pixel: Index, count: int) -> list[Index]:
            pixels = (divmod(pixel + at, self.width) for at in range(count))
            return [y * down * layout.pitch + x * across for y, x in pixels]

        if self.joins_all:
            origin = (image * lines + first) * line
            for along, start, count in self.row_tiles(0, size * line):
                starts = [b.named(x.expr, x.low, x.high) for x in windows_at(start, count)]
                self.tile(source, starts, origin + start, block, along, iterations)
            return
        with b.loop(size, unroll=False) as number:
            origin = (image * lines + (first + number).at_most(lines - 1)) * line
            for along, start, count in self.line_tiles(line):
                starts, iteration = windows_at(number * line + start, count), number * tiles + along
                if not layout.planes and not surely_le(lines, layout.lines):
                    step = self.rows * down  # rows of the input for each line
                    below = (first + size) * step + layout.span - down - window.padding[0][0]
                    self._fetch_image(image, below, layout.lines * step, iteration, iterations)
                runs = self._runs_inside(first + number) if self.rows == 1 else None
                pixel = (origin + start) * self.filter.fold
                self.tile(source, starts, pixel, block, iteration, iterations, runs)

    def _fetch_image(self, image: Index, y: Index, rows: int, step: Index, steps: int) -> None:
        """Prefetch a share of the next `rows` of an image with few channels.

        Packing such an image is mostly a wait for memory.
        """
        if self.channels >= self.isa.lanes or varies(rows, steps, self.x.shape[2]):
            return
        planes = self.channels if self.is_transposed else 1
        size = rows * self.x.shape[2] * self.channels // planes
        reads = [self.tensors.read(self.x, (image, y, 0, plane)) for plane in range(planes)]
        for load in (x.value for x in postorder(reads) if isinstance(x.value, Load)):
            self.fetch_share(load.buffer, load.index, size, step, steps)

    def _meeting(self, axis: int) -> list[slice]:
        """For each tap along an axis, the results for which it is not in the padding."""
        window, size = self.filter.window, self.x.shape[axis - 1]
        stride, (before, _) = window.stride[axis], window.padding[axis]
        taps = (tap * window.dilation[axis] - before for tap in range(self.filter.size[axis]))
        ends = ((ceil_div(-at, stride), ceil_div(size - at, stride)) for at in taps)
        return [slice(*(min(max(end, 0), self.grid[axis]) for end in both)) for both in ends]

    def _kept(self, axis: int) -> float:
        """The share of the products that is left if the padding along an axis is skipped."""
        if not self.skips_padding:
            return 1
        kept = sum(x.stop - x.start for x in self._meeting(axis))
        share = kept / self.filter.size[axis] / self.grid[axis]
        return share if 0 < share <= _WORTH_SKIPPING else 1

    @property
    def _may_skip_columns(self) -> bool:
        """Whether tiles could skip the padding at the ends of a row.

        Each tap then has its own loop, and a tile must be a whole row of the image.
        """
        if self.filter.fold > 1 or isinstance(self._for_tiles(2), MatrixMicrokernel):
            return False  # these take several pixels at a time
        each, rest = divmod(self.channels, self.ukernel.group)
        is_long = not rest and each >= _LONG_TAP and self.filter.size[-1] <= _FEW_TAPS
        return self.runs[-1] == 1 and is_long and self._kept(-1) < 1

    @property
    def _skips_columns(self) -> bool:
        return self._may_skip_columns and self.tile_rows == self.line == self.width

    def _for_columns(self) -> Microkernel:
        """The microkernel, or a form of it that tells the filter's columns apart."""
        ukernel, filter, taps = self.ukernel, self.filter, self.filter.size[-1]
        if ukernel.input_type.is_float and filter.fold > 1 and not filter.apart:
            return MaskedMicrokernel(*astuple(ukernel), masks=tap_masks(filter))
        if not self.isa.is_x86 or ukernel.group < 4 or varies(self.width) or self._skips_columns:
            return ukernel
        is_dense = self.runs[-1] == filter.window.stride[-1] == 1 and self.channels % 4 == 0
        is_narrow = self.block_size == self.isa.lanes and 1 < taps <= _FEW_TAPS
        slides = is_dense and is_narrow and self.line == self.width
        return SlidingMicrokernel(*astuple(ukernel), taps=taps) if slides else ukernel

    def _runs_inside(self, y: Index) -> Iterator[Run]:
        """The runs for a tile in row `y`, without those that it pays to skip in the padding."""
        window, (*planes, height, width) = self.filter.window, self.runs
        first, stop = Index(), Index.of(height)
        if self._kept(-2) < 1:
            above, dilation = window.padding[-2][0] - y * window.stride[-2], window.dilation[-2]
            ends = above, above + self.x.shape[-3]
            first, stop = (
                ((x.at_least(0) + dilation - 1) // dilation).at_most(height) for x in ends
            )
        with (
            self.tensors.loops(planes, unroll=False) as plane,
            self.builder.loop(stop, first, unroll=False) as row,
            self.builder.loop(width, unroll=False) as column,
        ):
            tap, each = (*plane, row, column), self.depth // self.filter.size[-1]
            if not self._skips_columns:
                yield Run(tap, self.depth)
                return
            done = 0
            for rows, alike in itertools.groupby(self._meeting(-1)):
                depth = len(list(alike)) * each
                if rows.start < rows.stop:
                    yield Run(tap, depth, done, rows)
                done += depth

    def _best_line(self, may_join: bool) -> tuple[int, TileShape]:
        """How many rows of the result make a line, and the tile for such a line."""
        height, width = self.grid
        if varies(height, width):
            return 1, self.best_tile(width, most_rows=_POINTERS if self.joins_all else MOST_ROWS)
        single = self.best_tile(width, lines=height)
        if self._may_skip_columns:
            whole = self.best_tile(width, least_rows=width, lines=height)
            single = min(single, whole._replace(cycles=whole.cycles * self._kept(-1)))
        tiles = {1: single._replace(cycles=single.cycles * self._kept(-2))}
        for rows in range(2, min(_LONGEST_JOINED // width, height) + 1):
            if may_join and height % rows == 0:
                tile = self.best_tile(rows * width, most_rows=_POINTERS, lines=height // rows)
                blocks = ceil_div(self.outputs, tile.vectors * self.isa.lanes)
                cycles = tile.cycles / rows + _ADDRESSING * width * blocks
                tiles[rows] = tile._replace(cycles=cycles)
        return min(tiles.items(), key=lambda choice: choice[1].cycles)

    def _pack_row(self, source: Buffer, start: Index, row: Position) -> None:
        b, (*outer, width, channels) = self.builder, self.x.shape
        left, right = self.filter.window.padding[-1]
        padding = self.ukernel.pack_input(const(self.filter.input_zp, self.x.dtype))

        def fill(first: int, pixels: int) -> None:
            self.fill(source, (start + first) * channels, pixels * channels, padding)

        def copy(at: Position) -> None:
            value = self.packed_input((*map(Index.clamped, row, outer), *at))
            b.store(source, (start + left + at[0]) * channels + at[1], value)

        with b.when(exists := inside(row, outer)):
            fill(0, left)
            sweep(self.vectors, (width, channels), copy)
            fill(left + width, right)
        with b.when(~exists):
            fill(0, left + width + right)
