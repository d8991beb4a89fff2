"""Which bytes of the arena are taken during which instructions, for `plan_arena`."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

_MOST_ROUNDS = 64  # of a search, each of which skips a run of taken bytes or several

_Runs = list[int]  # where each run of taken bytes starts and stops, in order. No two touch


class Occupancy:
    """A segment tree over the instructions, so that no search looks at every block.

    Node 1 is the root, and the children of node `n` are `2n` and `2n + 1`. A lifetime is made of a
    few whole nodes.
    """

    def __init__(self, instructions: int):
        self._leaves = 1 << instructions.bit_length()
        self._at: dict[int, _Runs] = defaultdict(list)  # of the lifetimes that the node is part of
        self._under: dict[int, _Runs] = defaultdict(list)  # `_at` of the node and all below it
        self._bytes_at = [0] * (2 * self._leaves)
        self._peak = [0] * (2 * self._leaves)  # the most bytes in `_under` that are live at once

    def take_lowest(self, size: int, first: int, last: int) -> int:
        """The lowest `size` bytes that are free from instruction `first` to `last`.

        Where too many gaps are too small, it settles for the bytes above them all.
        """
        if not size:
            return 0
        nodes = self._nodes_of(first, last)
        ends, levels = (first + self._leaves, last + self._leaves), self._leaves.bit_length()
        paths = {leaf >> up for leaf in ends for up in range(1, levels)}
        above = sorted(paths.difference(nodes), reverse=True)
        taken = [
            *filter(None, map(self._under.get, nodes)),
            *filter(None, map(self._at.get, above)),
        ]
        start = max((runs[-1] for runs in taken), default=0)
        if start - self._peak_within(nodes, above) >= size:  # or else no gap can be large enough
            start = _lowest_gap(taken, size, start)

        for node in nodes:
            self._bytes_at[node] += size
            self._peak[node] += size
            _add(self._at[node], start, start + size)
            while node and _add(self._under[node], start, start + size):
                node >>= 1
        for node in above:
            self._peak[node] = self._bytes_at[node] + max(self._peak[2 * node : 2 * node + 2])
        return start

    def _peak_within(self, nodes: list[int], above: list[int]) -> int:
        peak = {node: self._peak[node] for node in nodes}
        for node in above:
            peak[node] = self._bytes_at[node] + max(
                peak.get(2 * node, 0), peak.get(2 * node + 1, 0)
            )
        return peak[1]

    def _nodes_of(self, first: int, last: int) -> list[int]:
        nodes, low, high = [], first + self._leaves, last + 1 + self._leaves
        while low < high:
            nodes += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) >> 1, high >> 1
        return nodes


def _lowest_gap(taken: list[_Runs], size: int, top: int) -> int:
    start = 0
    for _ in range(_MOST_ROUNDS):
        before = start
        for runs in taken:
            at = bisect_right(runs, start) & ~1  # the first run that stops after `start`
            if at < len(runs) and runs[at] < start + size:
                start = runs[at + 1]
        if start == before:
            return start
    return top


def _add(runs: _Runs, start: int, stop: int) -> bool:
    """Whether any of the bytes are new."""
    low, high = bisect_left(runs, start), bisect_right(runs, stop)
    edges = [start] * (1 - low % 2) + [stop] * (1 - high % 2)  # those outside every run
    is_new = runs[low:high] != edges
    runs[low:high] = edges
    return is_new
