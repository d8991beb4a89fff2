"""What the formats share when they round a file's weights, and leave its operators as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from samebits.ir import Array

BLOCK = 32  # weights. Every runtime with kernels for blocks takes this length
_NARROWEST_EMBEDDING = 256


class Grid(NamedTuple):
    """How each row of a matrix is rounded. Without `has_blocks`, a row is one block."""

    bits: int = 8
    has_blocks: bool = False
    has_zero_points: bool = False

    def __str__(self) -> str:
        return f"int{self.bits} " + (f"in blocks of {BLOCK}" if self.has_blocks else "by channel")


class Weight(NamedTuple):
    """A float constant, as one row for each output channel. `readers` names nodes that use it."""

    name: str
    readers: Sequence[str]
    rows: Array


class Rounded(NamedTuple):
    """`stored[row, block, :]` and `zero_points[row, block]` are int8. Zeros fill the last block.

    The scales are float16 if that holds them all.
    """

    stored: Array
    scales: Array
    zero_points: Array


Rounder = Callable[[Weight, Grid], Rounded | None]
"""None leaves the weight as it is."""


def bits_for_table(width: int, bits: int) -> int:
    """A narrow table holds angles or biases, which need more than four bits."""
    return bits if width >= _NARROWEST_EMBEDDING else 8
