"""The static memory plan: where each tensor lives."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.codegen.loops import ALIGNMENT, aligned
from samebits.ir import Array

# A run gets one pointer for each space: these three, then the inputs, then the outputs.
WEIGHTS, ARENA, STATE, FIRST_TENSOR = range(4)


@dataclass(eq=False)
class Block:
    """`size` bytes in a space. One in the arena is in use from step `first` to step `last`."""

    size: int
    space: int = ARENA
    offset: int = 0
    first: int = -1
    last: int = 0

    def use(self, step: int) -> None:
        self.first = step if self.first < 0 else self.first
        self.last = step


def plan_arena(blocks: Sequence[Block], alignment: int = ALIGNMENT) -> int:
    """Give each block the lowest offset that is free while it lives, largest first."""
    order = sorted((block for block in blocks if block.first >= 0), key=lambda b: -b.size)
    first, last, start, stop = np.zeros((4, len(order)), np.int64)
    for count, block in enumerate(order):
        (rivals,) = np.nonzero((first[:count] <= block.last) & (last[:count] >= block.first))
        block.offset, size = 0, aligned(block.size, alignment)
        for taken_from, taken_to in sorted(zip(start[rivals].tolist(), stop[rivals].tolist())):
            if block.offset + size <= taken_from:
                break
            block.offset = max(block.offset, taken_to)
        first[count], last[count] = block.first, block.last
        start[count], stop[count] = block.offset, block.offset + size
    return int(stop.max(initial=0))


class Image:
    """Arrays laid out one after another in a space, without copying them until they are written."""

    def __init__(self, space: int, alignment: int = ALIGNMENT):
        self.space, self.alignment, self.size = space, alignment, 0
        self._parts: list[Array] = []
        self._by_content: dict[bytes, Block] = {}

    def append(self, data: Array) -> Block:
        block = Block(data.nbytes, self.space, self.size)
        self._parts.append(data)
        self.size += aligned(data.nbytes, self.alignment)
        return block

    def intern(self, data: Array) -> Block:
        """Like `append`, but equal bytes are stored once."""
        digest = hashlib.sha256(_bytes_of(data)).digest()
        if digest not in self._by_content:
            self._by_content[digest] = self.append(data)
        return self._by_content[digest]

    def chunks(self) -> Iterator[memoryview]:
        """The bytes of the whole image, and enough zeros after it for any vector load."""
        for data in self._parts:
            yield _bytes_of(data)
            yield memoryview(bytes(-data.nbytes % self.alignment))
        yield memoryview(bytes(self.alignment))


def _bytes_of(data: Array) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
