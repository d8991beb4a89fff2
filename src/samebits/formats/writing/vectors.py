"""Large vectors of bytes that follow a FlatBuffer, so that its builder never holds them."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from samebits.content import Piece, size_of

LARGE_BYTES = 1 << 16
ALIGNMENT = 16  # kernels read weights through typed pointers


def appended(end: int, vectors: Iterable[Piece]) -> tuple[list[int], list[Piece]]:
    """Where each vector's data starts, and the pieces to write after a FlatBuffer's `end`."""
    starts, pieces = list[int](), list[Piece]()
    for data in vectors:
        starts.append(start := end + 4 + -(end + 4) % ALIGNMENT)
        pieces += struct.pack(f"<{start - 4 - end}xI", size_of(data) % 2**32), data
        end = start + size_of(data)
    return starts, pieces


def point_at(head: bytearray, field: int, start: int) -> None:
    """Make the offset at position `field` refer to the vector whose data is at `start`."""
    struct.pack_into("<I", head, field, start - 4 - field)
