"""The memory layout of a library's instance: its arena."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samebits.codegen.binding import Binding
from samebits.codegen.loop_ir.loops import aligned
from samebits.codegen.memory import ARENA, FIRST_TENSOR, MemoryBlock
from samebits.codegen.memory.tight_plan import TrailingKernel, plan_tightly
from samebits.codegen.program import Launch, Program
from samebits.ir import Graph
from samebits.tools.compile.boxes import upper_bounds
from samebits.tools.compile.models import LibraryModel

_POINTER = 8  # bytes, at most
INSTANCE_SIZE = 12 * _POINTER  # of `samebits_instance` without `regions`; models.c checks this
STRUCT_SIZES = {  # at most; models.c checks these too
    "samebits_tensor": 64,
    "sb_program": 64,
    "sb_buffer_ref": 16,
    "sb_instruction": 24,
    "sb_lengths": 264,
}


@dataclass(frozen=True)
class InstanceLayout:
    """`offsets` and `traces` are those of an `sb_variant`. `size` includes room for alignment."""

    offsets: list[int]
    traces: list[tuple[int, int]]
    size: int
    scratch_size: int
    binding_offsets: Sequence[int] = ()  # those of an `sb_pieces`


def _blocks(program: Program) -> list[MemoryBlock]:
    return list(dict.fromkeys(block for x in program.instructions for block in x.operands))


def lay_out(model: LibraryModel, program: Program, alignment: int, overlay: bool) -> InstanceLayout:
    """Plan the arena again, with the model's tensors in it.

    With `overlay`, an input's memory is reused after its last reader, and an output's before its
    writer. Otherwise both keep their contents between runs.
    """
    blocks, end = _blocks(program), len(program.instructions)
    used = {block.region - FIRST_TENSOR: block for block in blocks if block.region >= FIRST_TENSOR}
    sizes = (x.type.nbytes for x in (*model.graph.inputs.values(), *model.graph.outputs.values()))
    tensors = []
    for at, size in enumerate(sizes):
        first, last = (used[at].first, used[at].last) if at in used else (0, 0)
        if at < len(model.inputs):
            first, last = 0, last if overlay else end
        elif at < len(model.inputs) + len(model.outputs):
            first, last = first if overlay else 0, end
        tensors.append(MemoryBlock(size, first=first, last=last))
    planned = {used[at]: block for at, block in enumerate(tensors) if at in used}
    leads = {
        (planned.get(result, result), planned.get(operand, operand)): lead
        for result, operand, lead in _leads(program)
    }
    in_arena = [*tensors, *(block for block in blocks if block.region == ARENA)]
    arena_size = plan_tightly(in_arena, alignment, leads)

    flags = 1 + len(model.inputs) if overlay else 0  # `flags_of` in api.c
    header = aligned(INSTANCE_SIZE + _POINTER * (FIRST_TENSOR + len(tensors)) + flags, alignment)
    spans = header, program.state.size, aligned(program.scratch_size, alignment), arena_size
    state, scratch, arena, size = itertools.accumulate(spans)
    offsets = [0, arena, state, *(arena + block.offset for block in tensors), scratch]
    traces = _traces(program, len(tensors))
    return InstanceLayout(offsets, traces, size + alignment - 1, program.scratch_size)


def lay_out_ranged(
    model: LibraryModel, pieces: Sequence[tuple[Graph, Binding]], alignment: int
) -> InstanceLayout:
    """Room for any sizes in any piece. Inputs and outputs each have their own, so never move."""
    needs = []
    for graph, binding in pieces:
        table, program = binding.table, binding.program
        tensors = () if model.staged else (*graph.inputs.values(), *graph.outputs.values())
        slots = [binding.arena, binding.scratch, *(table.slot(x.type.nbytes) for x in tensors)]
        most = upper_bounds(table, binding.symbols)
        bound = STRUCT_SIZES["sb_program"] + STRUCT_SIZES["sb_buffer_ref"] * len(binding.refs)
        bound += STRUCT_SIZES["sb_instruction"] * len(program.instructions)
        needs.append([8 * len(most), bound, program.state.size, *(most[slot] for slot in slots)])
    tables = 2 if model.staged else 1  # of regions: the instance's, and the running stage's
    spans = [
        INSTANCE_SIZE + _POINTER * (FIRST_TENSOR + len(model.tensors)) * tables,
        STRUCT_SIZES["samebits_tensor"] * len(model.tensors),
        4 * sum(len(x.shape or ()) for x in model.tensors),
        STRUCT_SIZES["sb_lengths"],
        *map(max, zip(*needs)),
    ]
    if model.staged:  # a piece has only some of its tensors
        spans += (math.prod(x.static_shape or ()) * x.dtype.itemsize for x in model.tensors)
    starts = list(itertools.accumulate(aligned(span, max(alignment, 8)) for span in spans))
    state, arena, scratch, *regions, size = starts[5:]
    offsets = [0, arena, state, *regions, scratch]
    return InstanceLayout(offsets, [], size + alignment - 1, regions[0] - scratch, starts[:5])


def _leads(program: Program) -> Iterator[tuple[MemoryBlock, MemoryBlock, int]]:
    """Each result that may overlap an operand, and how far before the operand it must start."""
    for number, instruction in enumerate(program.instructions):
        if isinstance(instruction, Launch) and isinstance(instruction.kernel, TrailingKernel):
            kernel = instruction.kernel
            blocks = dict(zip(kernel.operands, instruction.operands))
            (result,) = (block for buffer, block in blocks.items() if buffer in kernel.written)
            operand = blocks[kernel.source]
            if result.first == number and instruction.operands.count(operand) == 1:
                yield result, operand, kernel.lead


def _traces(program: Program, count: int) -> list[tuple[int, int]]:
    """For each tensor, the number of instructions up to the last one that writes it."""
    done_after = [0] * count
    for number, instruction in enumerate(program.instructions, 1):
        if isinstance(instruction, Launch):
            for buffer, block in zip(instruction.kernel.operands, instruction.operands):
                if buffer in instruction.kernel.written and block.region >= FIRST_TENSOR:
                    done_after[block.region - FIRST_TENSOR] = number
    return sorted(zip(done_after, itertools.count()))
