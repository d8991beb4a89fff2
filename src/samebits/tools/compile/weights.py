"""A library's weights. Each tensor is stored in one layout, from which a run makes any other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.constants.packing import Packing, Parts
from samebits.codegen.loop_ir.loops import aligned
from samebits.codegen.memory import REPACKED, WEIGHTS, Blob, MemoryBlock, digest_of
from samebits.codegen.program import Launch, Program
from samebits.ir import Array, DType
from samebits.tools.compile.repacking import Copy, Loop, Stored, copies

_BYTES_PER_COPY = 256  # a constant that needs more copies than this allows is stored
_SMALL = 1024  # bytes; a smaller constant is stored as it is
_MOST_GROWTH = 1.1  # of a layout that is stored, by padding or by a wider type


@dataclass(frozen=True)
class Repacked:
    """A constant that is made at start-up: an `sb_repacked_block`. Its padding is `filler`."""

    offset: int
    size: int
    copies: list[Copy]

    @property
    def filler(self) -> int:
        return 0x88 if self.copies[0].types[0] is DType.INT4 else 0


class LibraryWeights:
    """The first layout of a tensor is the one to be stored, so add the likeliest program first.

    Unless it `repacks`, every layout is stored.
    """

    def __init__(self, alignment: int, repacks: bool):
        self.stored, self.repacks = Blob(WEIGHTS, alignment), repacks
        self.blocks: list[Repacked] = []
        self.repacked_size = 0  # of the region that the CPU's programs share
        self._repacked: dict[str, int] = {}  # the numbers of its blocks, by content
        self._numbers: dict[MemoryBlock, int] = {}
        self._tensors: dict[tuple[str, np.dtype], Stored] = {}
        self._digests: dict[int, tuple[str, Array]] = {}  # an array keeps its id while it is held

    def add(self, program: Program) -> None:
        """Points the constants of a program for the CPU at the library's."""
        as_tensors = set(_tensor_operands(program))  # which are looked up among a run's regions
        for block, data, digest in _constants(program):
            if digest not in self._repacked or block in as_tensors:
                packings = program.packings[block]
                if block in as_tensors or not (found := self._copies(data, digest, packings)):
                    block.offset = self._store(data, digest, packings)
                    continue
                self._repacked[digest] = len(self.blocks)
                self.blocks.append(Repacked(self.repacked_size, block.size, found))
                self.repacked_size += aligned(block.size, self.stored.alignment)
            number = self._numbers[block] = self._repacked[digest]
            block.region, block.offset = REPACKED, self.blocks[number].offset
        program.weights.discard()

    def needed_by(self, programs: Iterable[Program]) -> list[int]:
        """The numbers of the blocks to make before these programs run."""
        blocks = (x for program in programs for x in program.packings)
        return sorted({self._numbers[x] for x in blocks if x in self._numbers})

    def add_for_device(self, program: Program) -> range:
        """The numbers of the blocks that make a copy of the program's own weights."""
        first = len(self.blocks)
        for block, data, digest in _constants(program):
            packings = program.packings[block]
            found = self._copies(data, digest, packings)
            found = found or [Copy.whole(self._store(data, digest, packings), block.size)]
            self.blocks.append(Repacked(block.offset, block.size, found))
        return range(first, len(self.blocks))

    @property
    def loops(self) -> dict[tuple[Loop, ...], int]:
        """Where each distinct nest starts in the table of loops."""
        starts, count = {}, 0
        for nest in dict.fromkeys(copy.loops for block in self.blocks for copy in block.copies):
            starts[nest], count = count, count + len(nest)
        return starts

    def _store(self, data: Array, digest: str | None, packings: Iterable[Parts]) -> int:
        offset = self.stored.intern(data, digest).offset
        for parts in packings if self.repacks and data.nbytes else ():
            for part in parts:
                self._tensors.setdefault(self._key(part), Stored(offset, parts, part))
        return offset

    def _copies(self, data: Array, digest: str, packings: list[Parts]) -> list[Copy]:
        """The copies that make this constant from stored ones, or none if it is better stored."""
        if not self.repacks or data.nbytes < _SMALL or digest in self.stored.by_content:
            return []
        keys = {part: self._key(part) for parts in packings for part in parts}
        parts = max(packings, key=lambda parts: all(keys[x] in self._tensors for x in parts))
        if missing := [_plain(x) for x in parts if keys[x] not in self._tensors]:
            least = sum(math.ceil(x.tensor.size * x.dtype.bits / 8) for x in missing)
            if data.nbytes <= _MOST_GROWTH * least or not any(x.moves for x in parts):
                return []
            for plain in missing:
                self._store(plain.stored(), None, [(plain,)])
        most = data.nbytes // _BYTES_PER_COPY
        found = [copies(self._tensors[keys[x]], parts, x, most) for x in parts]
        return [copy for each in found for copy in each or ()] if all(found) else []

    def _key(self, part: Packing) -> tuple[str, np.dtype]:
        if id(tensor := part.tensor) not in self._digests:  # each instruction set asks again
            self._digests[id(tensor)] = digest_of(tensor), tensor
        return self._digests[id(tensor)][0], tensor.dtype


def _plain(part: Packing) -> Packing:
    return Packing(part.tensor, narrowest(part.tensor, large=0))


def _constants(program: Program) -> Iterator[tuple[MemoryBlock, Array, str]]:
    content = np.frombuffer(program.weights.pieces()[0], np.uint8)
    return (
        (x, content[x.offset :][: x.size], key) for key, x in program.weights.by_content.items()
    )


def _tensor_operands(program: Program) -> Iterator[MemoryBlock]:
    for instruction in program.instructions:
        if isinstance(instruction, Launch):
            pairs = zip(instruction.kernel.operands, instruction.operands)
            yield from (block for buffer, block in pairs if buffer.kind == "tensor")
        else:
            yield from instruction.operands
