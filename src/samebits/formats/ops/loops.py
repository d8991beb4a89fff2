"""Loops whose shapes change between iterations, which no WHILE_LOOP can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from samebits.errors import SamebitsError, UnsupportedError, support

T = TypeVar("T")
Iteration = Callable[[int, T], T | None]
"""Takes its number and what the loop carries, and gives None if the loop has ended."""

EXTRAPOLATE_AFTER = 10_000  # nodes, which take about a second to read
COUNT_TRIPS_AFTER = 2_000  # nodes of one loop


class NodeBudget:
    """Limits the nodes read inside subgraphs, which a small file can multiply without end.

    Reading up to the limit takes long. So after `EXTRAPOLATE_AFTER` nodes, it also counts those
    that the remaining iterations of the open loops will need, and refuses early.
    """

    def __init__(self, limit: int, refusal: str):
        self.limit, self._refusal = limit, refusal
        self.spent = 0
        self._trips: list[int] = []  # of each loop that is being read
        self._unrolling = 0  # how many of those

    def spend(self, nodes: int) -> None:
        self.spent += nodes + 1  # an empty subgraph takes time too
        self.expect(self.spent)
        if self._unrolling > 1 and self.spent > EXTRAPOLATE_AFTER:
            # Each loop is read once to see if it can stay rolled, and then once for each
            # iteration. One whose trip count is not known yet counts as having one iteration.
            self.expect(nodes * math.prod(trips + 1 for trips in self._trips))

    def expect(self, nodes: int) -> None:
        """Refuse now, and from now on, if that many nodes in all would pass the limit."""
        if nodes > self.limit:
            self.spent = max(self.spent, nodes)
        support(self.spent <= self.limit, self._refusal)

    @contextmanager
    def within_loop(self, trips: int, is_unrolled: bool = False) -> Iterator[None]:
        self._trips.append(trips)
        self._unrolling += is_unrolled
        try:
            yield
        finally:
            self._trips.pop()
            self._unrolling -= is_unrolled

    def unroll(
        self,
        iteration: Iteration[T],
        carried: T,
        most: int,
        trips: int | None,
        condition_only: Callable[[], Iteration[T] | None],
    ) -> T:
        """Call `iteration` until it gives None. `trips` is how often, if that is known.

        If it is not, and the loop proves long, its trips are counted ahead with the iteration that
        `condition_only` gives. That reads only the nodes on which the condition depends.
        """
        cheapest, start, may_count = self.limit, self.spent, trips is None
        too_many = f"more than {most} iterations to unroll"
        with self.within_loop(1 if trips is None else trips, is_unrolled=True):
            for count in range(most + 1):
                before = self.spent
                if (following := iteration(count, carried)) is None:
                    return carried
                carried, cheapest = following, min(cheapest, self.spent - before)
                if may_count and self.spent - start > COUNT_TRIPS_AFTER:
                    may_count = False
                    trips = self._trips_of(condition_only(), carried, count, most)
                    support(trips is None or trips <= most, too_many)
                    self._trips[-1] = trips or 1
                if trips and count and self.spent > EXTRAPOLATE_AFTER:
                    self.expect(self.spent + cheapest * (trips - count - 1))
        raise UnsupportedError(too_many)

    def _trips_of(
        self, iteration: Iteration[T] | None, carried: T, last: int, most: int
    ) -> int | None:
        """The loop's trip count, or `most + 1`, from running `iteration` on after iteration `last`.

        This costs the budget nothing.
        """
        if iteration is None:
            return None
        spent = self.spent
        try:
            for count in range(last + 1, most + 1):
                if (following := iteration(count, carried)) is None:
                    return count
                carried = following
        except SamebitsError:  # the whole body will report it
            return None
        finally:
            self.spent = spent
        return most + 1
