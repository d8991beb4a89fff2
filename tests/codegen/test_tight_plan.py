import itertools

import numpy as np
import pytest

from samebits.codegen.memory import MemoryBlock, occupancy, plan_arena
from samebits.codegen.memory.tight_plan import plan_tightly


def chain(sizes):
    return [MemoryBlock(size, first=max(at - 1, 0), last=at) for at, size in enumerate(sizes)]


def test_a_chain_needs_only_its_two_largest_neighbours():
    sizes = [27, 18, 18, 36, 9]
    assert plan_tightly(chain(sizes), 1, {}) == 54 < plan_arena(chain(sizes), 1)


@pytest.mark.parametrize("longest", [1, 5, 60])
def test_the_plain_plan_gives_each_block_the_lowest_free_offset(longest):
    draws = np.random.default_rng(longest).integers([0, 0, 0], [40, 60, longest], (150, 3)).tolist()
    blocks = [MemoryBlock(size, first=first, last=first + span) for size, first, span in draws]
    taken = np.zeros((120, plan_arena(blocks, 1)), bool)
    for block in sorted(blocks, key=lambda block: -block.size):
        lifetime = taken[block.first : block.last + 1]
        assert lifetime.any(axis=0).tobytes().find(bytes(block.size)) == block.offset
        lifetime[:, block.offset : block.offset + block.size] = True
    assert taken[:, -1].any()


def test_a_search_among_too_many_gaps_ends_above_them(monkeypatch):
    monkeypatch.setattr(occupancy, "_MOST_ROUNDS", 3)
    arena = occupancy.Occupancy(2)
    assert [arena.take_lowest(1, 0, at % 2) for at in range(12)] == list(range(12))
    assert arena.take_lowest(2, 1, 1) == 12 and arena.take_lowest(1, 1, 1) == 0


def test_results_trail_their_operands():
    blocks = chain([100, 100, 100, 100])
    leads = {(result, operand): 5 for operand, result in itertools.pairwise(blocks)}
    assert plan_tightly(blocks, 1, leads) == 115


@pytest.mark.parametrize("seed", range(4))
def test_live_blocks_overlap_only_with_their_lead(seed):
    rng = np.random.default_rng(seed)
    draws = rng.integers([0, 0, 0], [200, 20, 5], (30, 3)).tolist()
    blocks = [MemoryBlock(size, first=first, last=first + span) for size, first, span in draws]
    leads = {pair: int(rng.integers(60)) for pair in itertools.permutations(blocks[:15], 2)}
    size = plan_tightly(blocks, 8, leads)
    assert all(x.offset % 8 == 0 and 0 <= x.offset <= size - x.size for x in blocks)

    def is_below(a, b):
        lead = leads.get((a, b), a.size) if a.first == b.last else a.size
        return a.offset + min(lead, a.size) <= b.offset

    for a, b in itertools.combinations(blocks, 2):
        assert a.last < b.first or b.last < a.first or is_below(a, b) or is_below(b, a)
