"""The copies that make one layout of a tensor from another. The runtime's `repack.c` runs them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from samebits.codegen.constants.packing import Packing, Parts, places
from samebits.ir import Array, DType

_INTEGERS = {DType.INT4, DType.INT8, DType.UINT8, DType.INT16, DType.INT32}
_SAMPLE = 4096  # strides, from which the commonest is taken
_BATCH = 3 << 20  # positions that are paired at a time. Each takes some 50 bytes
_NOWHERE = DType.UINT32.max

Loop = tuple[int, int, int]
"""Its count, and its strides in the destination and in the source."""
_Nest = tuple[int, int, tuple[Loop, ...]]  # with its first positions


class Copy(NamedTuple):
    """Nested loops, the outermost first, that read a stored constant at byte `source`.

    If `run` is not zero, each iteration copies that many bytes, and positions count bytes.
    Otherwise it converts an element, and positions count elements.
    """

    source: int
    to: int
    start: int
    loops: tuple[Loop, ...]
    run: int
    types: tuple[DType, DType] = DType.UINT8, DType.UINT8  # of the destination, and of the source
    addend: int = 0

    @staticmethod
    def whole(source: int, size: int) -> Copy:
        return Copy(source, 0, 0, (), size)


class Stored(NamedTuple):
    """A tensor as one `part` of the constant that lies at `offset` in the library's weights."""

    offset: int
    parts: Parts
    part: Packing


def copies(stored: Stored, parts: Parts, part: Packing, most: int) -> list[Copy] | None:
    """The copies that fill one part of a constant, or None if that takes more than `most`."""
    types, addend = (part.dtype, stored.part.dtype), stored.part.zero_point - part.zero_point
    is_plain = types[0] is types[1] is not DType.INT4 and not addend
    widens = types[0] is DType.FLOAT32 and types[1].is_half
    if not (is_plain or widens or set(types) <= _INTEGERS):
        return None
    position_of, nests = np.full(part.tensor.size, _NOWHERE, np.uint32), list[_Nest]()
    for filled, elements in places(stored.parts, stored.part, _BATCH):
        position_of[elements] = filled
    for filled, elements in places(parts, part, _BATCH):
        sources = position_of[elements]
        more = None if _NOWHERE in sources else _nests(filled << 32 | sources, most - len(nests))
        if more is None:
            return None
        nests += more
    if not is_plain:
        return [Copy(stored.offset, *nest, 0, types, addend) for nest in nests]
    found, size = [], part.dtype.size
    for to, start, loops in nests:
        run, loops = (loops[-1][0], loops[:-1]) if loops and loops[-1][1:] == (1, 1) else (1, loops)
        in_bytes = tuple((count, a * size, b * size) for count, a, b in loops)
        found.append(Copy(stored.offset, to * size, start * size, in_bytes, run * size))
    return found


def _nests(pairs: Array, most: int) -> list[_Nest] | None:
    """Nested loops that visit these pairs of positions, each of which is two halves of an int64.

    Neighbours that lie the commonest stride apart become a loop. The starts of all equal loops are
    then joined in the same way.
    """
    found, pending = list[_Nest](), [(pairs, tuple[Loop, ...]())]
    while pending and len(found) + len(pending) <= most:
        starts, inner = pending.pop()
        if len(starts) == 1:
            found.append((*_halves(starts[0]), inner))
            continue
        strides = np.diff(starts)
        kinds, frequencies = np.unique(strides[:_SAMPLE], return_counts=True)
        stride = kinds[frequencies.argmax()]
        firsts = np.flatnonzero(np.append(True, strides != stride))
        counts = np.diff(firsts, append=len(starts))
        for count in np.flatnonzero(np.bincount(counts)).tolist():
            loops = ((count, *_halves(stride)), *inner) if count > 1 else inner
            pending.append((starts[firsts[counts == count]], loops))
    return None if pending else found


def _halves(pair: int) -> tuple[int, int]:
    high, low = divmod(int(pair) + 2**31, 2**32)
    return high, low - 2**31
