"""A memory plan for targets on which every byte counts, at some cost in compile time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits.codegen.loops import aligned
from samebits.codegen.memory import Block, plan_arena

_PLACEMENTS = 40_000  # the search gives up after placing this many blocks


def plan_tightly(blocks: Sequence[Block], alignment: int) -> int:
    """Like `plan_arena`, but searches for a plan no larger than what is live at the busiest step.

    Placing each block as low as it fits gives the best plan for some order of the blocks. So a
    block that ends up too high moves towards the front, and all are placed again.
    """
    best = plan_arena(blocks, alignment)
    order = sorted((block for block in blocks if block.first >= 0), key=lambda b: -b.size)
    sizes = {block: aligned(block.size, alignment) for block in order}
    live = np.zeros(max((block.last for block in order), default=0) + 1, np.int64)
    for block in order:
        live[block.first : block.last + 1] += sizes[block]
    floor, generator = int(live.max()), np.random.default_rng(0)
    if best == floor:
        return best

    first, last = np.array([(block.first, block.last) for block in order]).T
    rivals = {
        block: [order[at] for at in np.flatnonzero((first <= block.last) & (last >= block.first))]
        for block in order
    }
    for _ in range(_PLACEMENTS // len(order)):
        spans: dict[Block, tuple[int, int]] = {}
        for block in order:
            start = 0
            for low, high in sorted(spans[rival] for rival in rivals[block] if rival in spans):
                start = start if start + sizes[block] <= low else max(start, high)
            spans[block] = start, start + sizes[block]
        if (size := max(stop for _, stop in spans.values())) < best:
            best = size
            for block in order:
                block.offset = spans[block][0]
        if best == floor:
            break
        for at, block in enumerate(list(order)):
            if spans[block][1] > floor:
                order.insert(int(generator.integers(at)), order.pop(at))
    return best
