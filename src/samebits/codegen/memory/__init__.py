"""The memory plan: where each tensor lives. Where sizes vary, `binding` builds on this."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits.codegen.loop_ir.loops import ALIGNMENT, aligned
from samebits.codegen.memory.occupancy import Occupancy
from samebits.content import Spool, sha256_of
from samebits.ir import Array
from samebits.ir.sizes import typical

# A run gets one pointer for each memory region: these three, then the inputs, then the outputs.
WEIGHTS, ARENA, STATE, FIRST_TENSOR = range(4)
REPACKED = -1  # a library's constants that it makes at start-up. They need no pointer

_CACHED_BYTES = 1 << 20  # for the largest tensor of a pass
_MAX_SLOTS = 64  # centres; looking for a free one among more would take quadratic time
_CENTRED_GROWTH = 1.25  # the most by which centring may enlarge the arena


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
    occupancy, top = Occupancy(max((block.last for block in order), default=0) + 1), 0
    for block in order:
        size = aligned(int(typical(block.size)), alignment)
        block.offset = occupancy.take_lowest(size, block.first, block.last)
        top = max(top, block.offset + size)
    return top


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
    """The bytes of a constant region: arrays, one after another. A large one is kept at `path`."""

    def __init__(self, region: int, alignment: int = ALIGNMENT, path: Path | None = None):
        self.region, self.alignment, self.size = region, alignment, 0
        self._spool = Spool(path)
        self.by_content: dict[str, MemoryBlock] = {}

    def append(self, data: Array) -> MemoryBlock:
        block = MemoryBlock(data.nbytes, self.region, self.size)
        self.size += aligned(data.nbytes, self.alignment)
        self._spool.write(data)
        self._spool.pad(self.alignment)
        return block

    def intern(self, data: Array, digest: str | None = None) -> MemoryBlock:
        """Like `append`, but equal bytes are stored once."""
        digest = digest or digest_of(data)
        if digest not in self.by_content:
            self.by_content[digest] = self.append(data)
        return self.by_content[digest]

    def pieces(self, size: int | None = None) -> list[memoryview]:
        """The first `size` bytes, or all, and enough zeros after them for any vector load."""
        return [memoryview(self._spool.content())[:size], memoryview(bytes(self.alignment))]

    def discard(self) -> None:
        """Free the bytes, once they are stored elsewhere. The blocks stay valid."""
        self._spool = Spool()

    def save(self, path: Path) -> None:
        """Write the `pieces`. If that fails, trying another path is all that can still be done."""
        self._spool.write(bytes(self.size + self.alignment - self._spool.size))
        self._spool.save(path)


def digest_of(data: Array) -> str:
    return sha256_of(data).hex()
