"""Where everything lies: the one weight image of a library, and the arena of an instance."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from samebits.codegen.loops import aligned
from samebits.codegen.memory import ARENA, FIRST_TENSOR, WEIGHTS, Block, Image
from samebits.codegen.program import Launch, Program
from samebits.codegen.tight_plan import TrailingKernel, plan_tightly
from samebits.tools.compile.models import LibraryModel

_POINTER = 8  # bytes, at most
INSTANCE_SIZE = 13 * _POINTER  # of `samebits_instance` without its spaces; models.c checks this


@dataclass(frozen=True)
class Layout:
    """`offsets` and `traces` are those of an `sb_variant`. `size` allows for any alignment."""

    offsets: list[int]
    traces: list[tuple[int, int]]
    size: int


def _blocks(program: Program) -> list[Block]:
    operands = (s.operands if isinstance(s, Launch) else [s.condition] for s in program.steps)
    return [block for block in dict.fromkeys(itertools.chain(*operands)) if block]


def share_weights(program: Program, shared: Image) -> None:
    """Move the program's weights into `shared`, which stores equal arrays once."""
    content = np.frombuffer(b"".join(program.weights.chunks()), np.uint8)
    for block in _blocks(program):
        if block.space == WEIGHTS:
            block.offset = shared.intern(content[block.offset :][: block.size]).offset


def lay_out(model: LibraryModel, program: Program, alignment: int, overlay: bool) -> Layout:
    """Plan the arena again, with the model's tensors in it.

    With `overlay`, an input's memory is reused after its last reader, and an output's before its
    writer. Otherwise both keep their contents between runs.
    """
    blocks, end = _blocks(program), len(program.steps)
    used = {block.space - FIRST_TENSOR: block for block in blocks if block.space >= FIRST_TENSOR}
    sizes = (x.type.nbytes for x in (*model.graph.inputs.values(), *model.graph.outputs.values()))
    tensors = []
    for at, size in enumerate(sizes):
        first, last = (used[at].first, used[at].last) if at in used else (0, 0)
        if at < len(model.inputs):
            first, last = 0, last if overlay else end
        elif at < len(model.inputs) + len(model.outputs):
            first, last = first if overlay else 0, end
        tensors.append(Block(size, first=first, last=last))
    planned = {used[at]: block for at, block in enumerate(tensors) if at in used}
    leads = {
        (planned.get(result, result), planned.get(operand, operand)): lead
        for result, operand, lead in _leads(program)
    }
    arena_size = plan_tightly(
        [*tensors, *(b for b in blocks if b.space == ARENA)], alignment, leads
    )

    flags = 1 + len(model.inputs) if overlay else 0  # `flags_of` in api.c
    header = aligned(INSTANCE_SIZE + _POINTER * (FIRST_TENSOR + len(tensors)) + flags, alignment)
    regions = header, program.state.size, aligned(program.scratch_size, alignment), arena_size
    state, scratch, arena, size = itertools.accumulate(regions)
    offsets = [0, arena, state, *(arena + block.offset for block in tensors), scratch]
    return Layout(offsets, _traces(program, len(tensors)), size + alignment - 1)


def _leads(program: Program) -> Iterator[tuple[Block, Block, int]]:
    """Each result that may overlap the operand that it consumes, and by how much it must lead."""
    for number, step in enumerate(program.steps):
        if isinstance(step, Launch) and isinstance(kernel := step.kernel, TrailingKernel):
            blocks = dict(zip(kernel.operands, step.operands))
            (result,) = (block for buffer, block in blocks.items() if buffer in kernel.written)
            operand = blocks[kernel.source]
            if result.first == number and step.operands.count(operand) == 1:
                yield result, operand, kernel.lead


def _traces(program: Program, count: int) -> list[tuple[int, int]]:
    """For each tensor, the number of steps up to the last one that writes it."""
    steps_over = [0] * count
    for number, step in enumerate(program.steps, 1):
        if isinstance(step, Launch):
            for buffer, block in zip(step.kernel.operands, step.operands):
                if buffer in step.kernel.written and block.space >= FIRST_TENSOR:
                    steps_over[block.space - FIRST_TENSOR] = number
    return sorted(zip(steps_over, itertools.count()))
