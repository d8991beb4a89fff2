"""What the formats share when they round a file's weights, and leave its operators as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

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


class Rounded(NamedTuple):
    """`stored[row, block, :]` and `zero_points[row, block]` are int8. Zeros fill the last block.

    The scales are float16 if that holds them all.
    """

    stored: Array
    scales: Array
    zero_points: Array


class Rounder(Protocol):
    """What an editor asks and tells about each float constant, by its name."""

    def keeps(self, name: str, reader: Sequence[str]) -> bool:
        """Whether the layer with these names must go on reading floats."""

    def round(self, name: str, rows: Array, grid: Grid) -> Rounded | None:
        """There is a row for each output channel. None leaves the constant as it is."""

    def remains(self, name: str, shape: Sequence[int], reason: str) -> None:
        """The new file still has it in floats."""


def bits_for_table(width: int, bits: int) -> int:
    """A narrow table holds angles or biases, which need more than four bits."""
    return bits if width >= _NARROWEST_EMBEDDING else 8
