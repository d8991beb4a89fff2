"""Loops in tiles of a few fixed widths, over a range whose length is not known until the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Builder
from samebits.ir.sizes import surely_le
from samebits.numerics.scalar import minimum


def cover(
    b: Builder, start: Index | int, stop: Index | int, widths: Sequence[int]
) -> Iterator[tuple[Index, int]]:
    """For each of the descending `widths`, a loop over tiles: where one starts, and its width.

    If more than half a tile is left over, one more tile is moved back to end at `stop`. It overlaps
    the tile before it, so computing a position twice must do no harm. A smaller rest is left to the
    next width. The last width must divide the length.
    """
    start, stop = Index.of(start), Index.of(stop)
    done, length = b.let(start.expr), stop - start
    for width in dict.fromkeys(widths):
        if not surely_le(length.high, width - 1):
            with (
                b.when(length.expr >= width),
                b.loop(stop - width // 2, b.named(done, start.low, stop.high), False, width) as at,
            ):
                nearest = minimum(at.expr, (stop - width).expr)
                first = b.named(nearest, start.low, stop.high - width)
                b.assign(done, (first + width).expr)
                yield first, width


def halvings(width: int) -> list[int]:
    """Widths for `cover`, few enough to keep the code small."""
    return [width, *halvings(width // 2)] if width > 3 else [width, 1]


def items_span(
    first: Index, count: Index | int, items: int, each: int, total: int
) -> tuple[Index, Index]:
    """Where `count` of `items` work items start and stop. The last one takes what is left over."""
    has_last = (first + count + 1 - items).clamped(2)
    return first * each, ((first + count + has_last) * each).at_most(total)
