"""Loops whose shapes change between iterations, which no WHILE_LOOP can hold."""

from collections.abc import Callable
from typing import TypeVar

from samebits.errors import UnsupportedError

T = TypeVar("T")


def unroll(iteration: Callable[[int, T], T | None], carried: T, limit: int) -> T:
    """Call `iteration` with its number and what the loop carries, until it gives None."""
    for count in range(limit + 1):
        if (following := iteration(count, carried)) is None:
            return carried
        carried = following
    raise UnsupportedError(f"more than {limit} iterations to unroll")
