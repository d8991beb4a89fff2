"""Covering ranges of sizes with programs.

A model is read with a symbol for each size that varies. The graph that results is right only for
the sizes that pass the guards made on the way, so the model is read again for some of the others,
until none is left. Each graph and its sizes are a *piece*. A reading that fails leaves guards too:
the sizes that pass those are *misfits*, which the model itself refuses.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from samebits.errors import (
    InvalidModelError,
    SamebitsError,
    SizeLimitError,
    UnsupportedError,
)
from samebits.ir import Array, Graph, Shape
from samebits.ir.sizes import symbol
from samebits.ir.symbols import Symbols
from samebits.loader import Source
from samebits.progress import activity
from samebits.tools.compile.boxes import Boxes, Sizes, TooManyBoxesError

T = TypeVar("T")
RangedShape = tuple[int | range, ...]
_MAX_PROGRAMS = 16
_MAX_READINGS = 64
MAX_SYMBOLS = 32  # as in ranges.h
_MISFITS = InvalidModelError, SizeLimitError


def shape_text(shape: RangedShape, separator: str = "x") -> str:
    ends = ((x[0], x[-1]) if isinstance(x, range) else (x,) for x in shape)
    return separator.join("..".join(map(str, dict.fromkeys(each))) for each in ends)


def at_end(shapes: Mapping[str, RangedShape], end: int) -> dict[str, Shape]:
    """The shapes at the bottom of their ranges, with 0, or at the top, with -1."""
    return {
        name: tuple(size[end] if isinstance(size, range) else size for size in shape)
        for name, shape in shapes.items()
    }


@dataclass(frozen=True)
class FreeSize:
    """A symbol: the values that it takes, and the inputs' axes that have it.

    If it `is_element`, it is the integer at that flat position of the input instead.
    """

    values: range
    axes: tuple[tuple[str, int], ...]
    is_element: bool = False

    @property
    def name(self) -> str:
        return ("{}[{}]" if self.is_element else "{}.shape[{}]").format(*self.axes[0])


@dataclass
class Piece:
    """A TOSA graph, and the sizes that it is the first to serve."""

    graph: Graph
    symbols: Symbols
    boxes: Boxes


class Covering(ABC):
    """The `pieces` that serve all values of the `free` sizes, but for the model's `misfits`."""

    most_boxes = math.inf
    free: list[FreeSize]

    def __init__(
        self, source: Source, shapes: Mapping[str, RangedShape], constants: Mapping[str, Array]
    ):
        self.source, self.shapes, self.constants = source, shapes, constants
        self.pieces: list[Piece] = []
        self._readings, self._reason = 0, ""

    @abstractmethod
    def options(self, sizes: Sequence[int | range]) -> str:
        """These values of the free sizes, in the user's terms."""

    @abstractmethod
    def _check(self) -> None:
        """Refuse pieces that cannot make a library."""

    @abstractmethod
    def _error(self, reason: str, pending: Boxes) -> SamebitsError:
        """The error to raise on giving up while no piece serves the `pending` sizes."""

    def _by_axis(self, values: Iterable[T]) -> dict[tuple[str, int], T]:
        """From a value for each free size, to one for each of the axes that have it."""
        return {axis: value for x, value in zip(self.free, values) for axis in x.axes}

    def shapes_at(self, sizes: Iterable[int]) -> dict[str, Shape]:
        found = self._by_axis(sizes)
        return {
            name: tuple(n if isinstance(n, int) else found[name, at] for at, n in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    def _lower(self, sizes: Sequence[int]) -> Graph:
        return self.source.to_tosa(self.source.model.read(self.shapes_at(sizes), self.constants))

    def next_lengths(self, piece: Piece) -> list[int]:
        """The length of each growing state after a run. These are the last of the free sizes."""
        return []

    def conditions(self, piece: Piece) -> list[int]:
        """Further guards, which are tested only when the piece is bound. None may be negative."""
        return []

    def large_sizes(self, piece: Piece) -> Sizes | None:
        """Some at which the piece's kernels stay within their memory, or None if none are known."""
        return piece.symbols.hints

    def _may_vary(self, size: int) -> bool:
        return size > 0

    @property
    def _has_one_rank_for_each_output(self) -> bool:
        return len({tuple(y.rank for y in x.graph.outputs.values()) for x in self.pieces}) <= 1

    def _cover_all(self) -> None:
        self.misfits = (everything := Boxes.of([x.values for x in self.free]))[:0]
        self._cover(everything)

    def _refusal(self, sizes: Sequence[int]) -> str | None:
        """Why the model does not take these sizes, or None if it does."""
        try:
            self._lower(sizes)
        except _MISFITS as error:
            cause = str(error).rpartition(". ")[0] or str(error).rstrip(".")  # without its advice
            return f"the model does not take {self.options(sizes)}: {cause}"
        return None

    def settle(self) -> None:
        """Code generation may add guards to a piece. Cover the sizes that it then loses."""
        lost = self.misfits[:0]
        for piece in self.pieces:
            piece.boxes, others = piece.boxes.split(piece.symbols)
            lost += others
        self._cover(lost)

    def _cover(self, pending: Boxes) -> None:
        while len(pending):
            if len(self.pieces) == _MAX_PROGRAMS or self._readings >= _MAX_READINGS:
                many = f"these ranges would need more than {len(self.pieces)} programs"
                raise self._error(self._reason or many, pending)
            self._readings += 1
            graph, symbols = self._read(pending.largest)
            try:
                found, pending = pending.split(symbols, self.most_boxes)
            except TooManyBoxesError:
                raise self._error(self._reason, pending) from None
            if graph:
                self.pieces.append(Piece(graph, symbols, found))
            else:
                self.misfits += found
        self._check()

    def _read(self, hints: Sizes, free: bool = True) -> tuple[Graph | None, Symbols]:
        """The graph for sizes like `hints`, or None if the model refuses them, and its guards.

        If only the symbols are in the way, the model is read again with the sizes fixed.
        """
        symbols, sizes = Symbols(), []
        for x, hint in zip(self.free, hints):
            size = symbol(symbols, x.name, hint, x.values.start, x.values[-1], x.values[-1])
            is_free = free and self.source.takes_symbols and self._may_vary(size)
            sizes.append(size if is_free else int(size))
        try:
            with activity(f"covering {self.options(hints)}"):
                graph = self._lower(sizes)
        except (*_MISFITS, UnsupportedError) as error:
            if isinstance(error, _MISFITS) and (refusal := self._refusal(hints)):
                self._reason = self._reason or refusal
                return None, symbols
            if not free:
                raise
            return self._read(hints, free=False)
        return graph, symbols
