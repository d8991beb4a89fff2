"""The memory plan: where each tensor lives. Where sizes vary, `binding.py` builds on this."""

from __future__ import annotations

import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.codegen.loops import ALIGNMENT, aligned
from samebits.content import release_pages
from samebits.errors import BackendError
from samebits.ir import Array
from samebits.ir.sizes import typical

# A run gets one pointer for each memory region: these three, then the inputs, then the outputs.
WEIGHTS, ARENA, STATE, FIRST_TENSOR = range(4)
REPACKED = -1  # a library's constants that it makes at start-up. They need no pointer

_CACHED_BYTES = 1 << 20  # for the largest tensor of a pass
_MAX_SLOTS, _CENTRED_GROWTH = 64, 1.25
_HELD_BYTES = 8 << 20
_RELEASING_BYTES = 64 << 10
_CHUNK_BYTES = 2 << 20  # Linux can map a file in huge pages if it was written in pieces that large


@dataclass(eq=False)
class MemoryBlock:
    """`size` bytes in a region. In the arena, they are live from instruction `first` to `last`."""

    size: int
    region: int = ARENA
    offset: int = 0
    first: int = -1
    last: int = 0

    def use(self, instruction: int) -> None:
        self.first = instruction if self.first < 0 else self.first
        self.last = instruction


def plan_arena(blocks: Sequence[MemoryBlock], alignment: int = ALIGNMENT) -> int:
    """Give each block the lowest offset that is free while it lives, largest first."""
    order = sorted((x for x in blocks if x.first >= 0), key=lambda x: -typical(x.size))
    first, last, start, stop = np.zeros((4, len(order)), np.int64)
    for count, block in enumerate(order):
        # Thousands of blocks may be live at once, so NumPy does the search.
        (live,) = np.nonzero((first[:count] <= block.last) & (last[:count] >= block.first))
        live = live[np.argsort(start[live], kind="stable")]
        free_from = np.maximum.accumulate(np.append(0, stop[live]))
        size = aligned(typical(block.size), alignment)
        fits = np.append(free_from[:-1] + size <= start[live], True)
        block.offset = int(free_from[fits.argmax()])
        first[count], last[count] = block.first, block.last
        start[count], stop[count] = block.offset, block.offset + size
    return int(stop.max(initial=0))


def centre_blocks(blocks: Sequence[MemoryBlock], size: int) -> int:
    """Plan an arena of `size` again, so that blocks that share memory have the same centre.

    Two threads each take half of a tensor. With a common centre, each thread stays in its own half
    of the memory, and never writes a cache line that the other holds. Returns the new size. The
    plan stays as it is if centring would take much more room.
    """
    slots: list[list[MemoryBlock]] = []
    busy: list[int] = []  # a bit for each instruction
    for block in sorted((block for block in blocks if block.first >= 0), key=lambda b: -b.size):
        instructions = (2 << block.last) - (1 << block.first)
        at = next((at for at, taken in enumerate(busy) if not taken & instructions), len(slots))
        if at == _MAX_SLOTS:
            return size
        if at == len(slots):
            slots.append([])
            busy.append(0)
        slots[at].append(block)
        busy[at] |= instructions
    *starts, total = itertools.accumulate((aligned(slot[0].size) for slot in slots), initial=0)
    if total > size * _CENTRED_GROWTH:
        return size
    for slot, start in zip(slots, starts):
        for block in slot:
            block.offset = start + (slot[0].size - block.size) // 2 // ALIGNMENT * ALIGNMENT
    return total


def worthwhile_passes(batch: int, largest: int, computed: int, weights: int) -> int:
    """Into how many equal pieces to cut a batch, given the bytes of its tensors and weights."""
    wanted = min(largest // _CACHED_BYTES, batch)
    passes = next(n for n in range(max(wanted, 1), 0, -1) if batch % n == 0)
    return passes if computed > weights * passes else 1  # each pass reads all the weights


class Blob:
    """The bytes of a constant region: arrays, one after another. A large blob spills to a file."""

    def __init__(self, region: int, alignment: int = ALIGNMENT):
        self.region, self.alignment, self.size = region, alignment, 0
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.by_content: dict[str, MemoryBlock] = {}

    def append(self, data: Array) -> MemoryBlock:
        block = MemoryBlock(data.nbytes, self.region, self.size)
        self.size += aligned(data.nbytes, self.alignment)
        try:
            if self.size > _HELD_BYTES:  # before the write, which would go through memory
                self._file.rollover()
            self._file.seek(block.offset)
            self._file.writelines([_bytes_of(data), bytes(-data.nbytes % self.alignment)])
        except OSError as error:
            raise BackendError(f"cannot store the weights: {error}. Check TMPDIR.") from None
        return block

    def intern(self, data: Array) -> MemoryBlock:
        """Like `append`, but equal bytes are stored once."""
        data = np.ascontiguousarray(data)
        digest = digest_of(data)
        if digest not in self.by_content:
            self.by_content[digest] = self.append(data)
        return self.by_content[digest]

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """The first `size` bytes, or all, and enough zeros after them for any vector load."""
        size = self.size if size is None else size
        for offset in range(0, size, _CHUNK_BYTES):
            self._file.seek(offset)
            yield self._file.read(min(size - offset, _CHUNK_BYTES))
        yield bytes(self.alignment)


def digest_of(data: Array) -> str:
    """Every constant comes here once it is packed, and its source is then no longer needed."""
    digest = hashlib.sha256(_bytes_of(data)).hexdigest()
    if data.nbytes >= _RELEASING_BYTES:
        release_pages()
    return digest


def _bytes_of(data: Array) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
