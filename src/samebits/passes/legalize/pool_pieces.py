"""A padded pool as several pools without padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from samebits import layers, tosa
from samebits.ir import Value
from samebits.tosa import Window


def _runs(op: layers.Pooling, x: Value, axis: int) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the kernel size of each run of windows with equal overhang."""
    count = op.window.output_sizes(x.shape[1:3], op.kernel)[axis]
    size, kernel, stride = x.shape[axis + 1], op.kernel[axis], op.window.stride[axis]
    starts = (at * stride - op.window.padding[axis][0] for at in range(count))

    def overhang(start: int) -> tuple[int, int]:
        return max(-start, 0), max(start + kernel - size, 0)

    for (before, after), group in itertools.groupby(starts, overhang):
        run = list(group)
        yield run[0] + before, run[-1] + kernel - after, kernel - before - after


def in_unpadded_pieces(op: layers.Pooling, x: Value) -> Value:
    """Windows that overhang a border become pools of their own, with smaller kernels."""
    unpadded, rows = Window(op.window.stride), []
    for top, bottom, height in _runs(op, x, 0):
        pieces = []
        for left, right, width in _runs(op, x, 1):
            size = x.shape[0], bottom - top, right - left, x.shape[3]
            part = tosa.Slice((0, top, left, 0), size)(x)
            pieces.append(replace(op, kernel=(height, width), window=unpadded)(part))
        rows.append(tosa.concat(pieces, 2))
    return tosa.concat(rows, 1)
