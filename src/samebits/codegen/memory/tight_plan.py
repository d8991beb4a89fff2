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
    if _mean_overlapping(blocks) > _MAX_OVERLAPPING:
        return plan_arena(blocks, alignment)
    conflicts, generator = _Conflicts(blocks, alignment, leads), np.random.default_rng(0)
    sizes, floor = conflicts.sizes, conflicts.peak()
    best = sum(sizes.values()) + 1
    largest_first = sorted(blocks, key=lambda block: -block.size)
    latest_first = sorted(blocks, key=lambda block: -block.first)  # which suits trailing kernels
    for order in (largest_first, latest_first):
        for _ in range(max(_PLACEMENTS // len(order), 1)):
            starts = conflicts.lowest_starts(order)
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


def _mean_overlapping(blocks: Sequence[MemoryBlock]) -> float:
    """How many blocks are live together with a block, on average."""
    first, last = np.array([(block.first, block.last) for block in blocks]).T
    begun = np.searchsorted(np.sort(first), last, "right")
    ended = np.searchsorted(np.sort(last), first)
    return float((begun - ended).mean())


class _Conflicts:
    """Which blocks are live together, and how far apart they must then start."""

    def __init__(self, blocks: Sequence[MemoryBlock], alignment: int, leads: Leads):
        self.alignment, self.leads = alignment, leads
        self.sizes = {block: aligned(block.size, alignment) for block in blocks}
        # For each block: another one, and the gaps if this one lies below it, or above it.
        self.others: dict[MemoryBlock, list[tuple[MemoryBlock, int, int]]] = {x: [] for x in blocks}
        earlier: list[MemoryBlock] = []
        for block in sorted(blocks, key=lambda block: block.first):
            earlier = [x for x in earlier if x.last >= block.first]
            for x in earlier:
                self.others[block].append((x, self.gap(block, x), self.gap(x, block)))
                self.others[x].append((block, self.gap(x, block), self.gap(block, x)))
            earlier.append(block)

    def gap(self, lower: MemoryBlock, upper: MemoryBlock) -> int:
        """The least distance between the starts of two blocks that are live together."""
        lead = self.leads.get((lower, upper)) if upper.last == lower.first else None
        size = self.sizes[lower]
        return size if lead is None else min(aligned(lead, self.alignment), size)

    def peak(self) -> int:
        """The most bytes that are live at once. No plan can be smaller."""
        changes = np.zeros(max(block.last for block in self.sizes) + 2, np.int64)
        for block, size in self.sizes.items():
            changes[[block.first, block.last + 1]] += size, -size
        live = changes.cumsum()
        for result, operand in self.leads:
            if result in self.sizes and operand in self.sizes:
                saved = self.sizes[result] - self.gap(result, operand)
                live[result.first] -= min(saved, self.sizes[operand])
        return int(live.max())

    def lowest_starts(self, order: Sequence[MemoryBlock]) -> dict[MemoryBlock, int]:
        """Place the blocks in this order, each as low as it fits."""
        starts: dict[MemoryBlock, int] = {}
        for block in order:
            start, placed = 0, (other for other in self.others[block] if other[0] in starts)
            for low, high in sorted((starts[x] - a, starts[x] + b) for x, a, b in placed):
                start = high if low < start < high else start
            starts[block] = start
        return starts
