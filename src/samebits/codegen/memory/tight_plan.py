"""A memory plan for targets on which every byte counts, at some cost in compile time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.codegen.loop_ir.loops import Buffer, Kernel, aligned
from samebits.codegen.memory import MemoryBlock, plan_arena

_PLACEMENTS = 30_000  # a search gives up after placing this many blocks
_MAX_OVERLAPPING = 64  # blocks live with a block, on average; more would take quadratic time

Leads = Mapping[tuple[MemoryBlock, MemoryBlock], int]
"""For a result and an operand: how far below the operand the result must start to overlap it."""


@dataclass(eq=False, kw_only=True)
class TrailingKernel(Kernel):
    """A kernel whose result may overlap `source`, if it starts at least `lead` bytes before it.

    Each write then lands on input that has been read, provided that one thread takes the work items
    in order.
    """

    source: Buffer
    lead: int


def plan_tightly(blocks: Sequence[MemoryBlock], alignment: int, leads: Leads) -> int:
    """Like `plan_arena`, but searches for a plan no larger than the peak of live bytes.

    Placing each block as low as it fits gives the best plan for some order of the blocks. So a
    block that ends up too high moves towards the front of the order, and all are placed again.
    """
    if not blocks:
        return 0
    sizes = {block: aligned(block.size, alignment) for block in blocks}

    def gap(lower: MemoryBlock, upper: MemoryBlock) -> int:
        """The least distance between the starts of two blocks that are live together."""
        lead = leads.get((lower, upper)) if upper.last == lower.first else None
        return sizes[lower] if lead is None else min(aligned(lead, alignment), sizes[lower])

    first, last = np.array([(block.first, block.last) for block in blocks]).T
    begun = np.searchsorted(np.sort(first), last, "right")
    ended = np.searchsorted(np.sort(last), first)
    if (begun - ended).mean() > _MAX_OVERLAPPING:
        return plan_arena(blocks, alignment)
    overlapping: dict[MemoryBlock, list[tuple[MemoryBlock, int, int]]] = {x: [] for x in blocks}
    changes, earlier = np.zeros(last.max() + 2, np.int64), list[MemoryBlock]()
    for block in sorted(blocks, key=lambda block: block.first):
        earlier = [x for x in earlier if x.last >= block.first]
        for x in earlier:
            overlapping[block].append((x, gap(block, x), gap(x, block)))
            overlapping[x].append((block, gap(x, block), gap(block, x)))
        earlier.append(block)
        changes[[block.first, block.last + 1]] += sizes[block], -sizes[block]
    live = changes.cumsum()
    for result, operand in leads:
        if result in sizes and operand in sizes:
            saved = sizes[result] - gap(result, operand)
            live[result.first] -= min(saved, sizes[operand])

    floor, best, generator = int(live.max()), sum(sizes.values()) + 1, np.random.default_rng(0)
    largest_first = sorted(blocks, key=lambda block: -block.size)
    latest_first = sorted(blocks, key=lambda block: -block.first)  # which suits trailing kernels
    for order in (largest_first, latest_first):
        for _ in range(max(_PLACEMENTS // len(order), 1)):
            starts: dict[MemoryBlock, int] = {}
            for block in order:
                start, placed = 0, (other for other in overlapping[block] if other[0] in starts)
                for low, high in sorted((starts[x] - a, starts[x] + b) for x, a, b in placed):
                    start = high if low < start < high else start
                starts[block] = start
            if (size := max(starts[block] + sizes[block] for block in order)) < best:
                best = size
                for block in order:
                    block.offset = starts[block]
            if best <= floor:
                return best
            for at, block in enumerate(list(order)):
                if at and starts[block] + sizes[block] >= best:
                    order.insert(int(generator.integers(at)), order.pop(at))
    return best
