"""A model for ranges of sizes: as many graphs as it takes for their guards to cover the ranges."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits.errors import (
    InputError,
    InvalidModelError,
    SamebitsError,
    SizeLimitError,
    UnsupportedError,
    support,
)
from samebits.ir import Array, Graph, Shape
from samebits.ir.sizes import symbol
from samebits.ir.symbols import Symbols
from samebits.loader import Source
from samebits.progress import activity
from samebits.tools.compile.boxes import Boxes, Sizes, TooManyBoxesError

RangedShape = tuple[int | range, ...]
MAX_PROGRAMS = 16
_MAX_READINGS = 64
MAX_SYMBOLS = 32  # SB_MAX_SYMBOLS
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


class Axis(NamedTuple):
    """An `sb_axis`."""

    symbol: int
    low: int
    high: int
    range_rule: str
    equal_rule: str = ""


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
        """For giving up, with some sizes still `pending`."""

    def shapes_at(self, sizes: Iterable[int]) -> dict[str, Shape]:
        found = {axis: size for x, size in zip(self.free, sizes) for axis in x.axes}
        return {
            name: tuple(n if isinstance(n, int) else found[name, at] for at, n in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    def _lower(self, sizes: Sequence[int]) -> Graph:
        return self.source.to_tosa(self.source.model.read(self.shapes_at(sizes), self.constants))

    def next_lengths(self, piece: Piece) -> list[int]:
        """After a run, for each of the last symbols, which are the lengths of a state."""
        return []

    def conditions(self, piece: Piece) -> list[int]:
        """Sizes that must not be negative either, though `piece.boxes` do not show that."""
        return []

    def _may_vary(self, size: int) -> bool:
        return size > 0

    def _cover_all(self) -> None:
        self.misfits = (everything := Boxes.of([x.values for x in self.free]))[:0]
        self._cover(everything)

    def _refusal(self, sizes: Sequence[int]) -> str | None:
        try:
            self._lower(sizes)
        except _MISFITS as error:
            cause = str(error).rpartition(". ")[0] or str(error).rstrip(".")  # without its advice
            return f"the model does not take {self.options(sizes)}: {cause}"
        return None

    def settle(self) -> None:
        """Add pieces for any sizes that have been lost to guards which code generation made."""
        lost = self.misfits[:0]
        for piece in self.pieces:
            piece.boxes, others = piece.boxes.split(piece.symbols)
            lost += others
        self._cover(lost)

    def _cover(self, pending: Boxes) -> None:
        while len(pending):
            if len(self.pieces) == MAX_PROGRAMS or self._readings >= _MAX_READINGS:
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
        """No graph if the sizes do not fit. All sizes that pass the guards then fail alike."""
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


class RangedModel(Covering):
    """Each size of each range works, but `misfits` are combinations that the model refuses."""

    def __init__(
        self, source: Source, shapes: Mapping[str, RangedShape], constants: Mapping[str, Array]
    ):
        super().__init__(source, shapes, constants)
        self.free = self._by_name()
        self.free = self._tied()
        support(len(self.free) <= MAX_SYMBOLS, f"more than {MAX_SYMBOLS} ranges in one model")
        self._cover_all()

    @property
    def inputs(self) -> Mapping[str, RangedShape]:
        """The shapes that a caller gives."""
        return self.shapes

    @property
    def top(self) -> Sizes:
        return tuple(x.values[-1] for x in self.free)

    @property
    def start(self) -> Sizes:
        """Those of a new instance."""
        return self.top

    @property
    def initial(self) -> Sizes:
        """The nearest to the sizes that a TensorFlow Lite interpreter has before any resizing."""
        declared = {x.name: x.shape for x in self.source.model.inputs}
        sizes = (shape[at] if (shape := declared[name]) else 1 for name, at in self._first_axes)
        return self._served.nearest([n if isinstance(n, int) else 1 for n in sizes])

    @property
    def _first_axes(self) -> list[tuple[str, int]]:
        return [x.axes[0] for x in self.free]

    @property
    def _served(self) -> Boxes:
        return sum((piece.boxes for piece in self.pieces), self.misfits[:0])

    @property
    def axes(self) -> list[Axis]:
        """Those of each input in turn."""
        symbols = {axis: number for number, x in enumerate(self.free) for axis in x.axes}
        found = []
        for name, shape in self.inputs.items():
            for at, n in enumerate(shape):
                if isinstance(n, int):
                    found.append(Axis(-1, n, n, f"axis {at} must be {n}"))
                    continue
                other, axis = self._first_axes[symbols[name, at]]
                within = f"axis {at} must be from {n[0]} to {n[-1]}"
                equal = f"axis {at} must equal axis {axis} of {other!r}"
                found.append(Axis(symbols[name, at], n[0], n[-1], within, equal))
        return found

    @property
    def misfit_rule(self) -> str:
        axes = " and ".join(f"axis {axis} of {name!r}" for name, axis in self._first_axes)
        return f"the model does not take this combination of {axes}"

    @property
    def test_sizes(self) -> list[Sizes]:
        """The smallest, and for each piece some that are small, but leave tiles and a remainder."""
        lowest = [x.values.start for x in self.free]
        odd = [n + (12 if axis else 2) for n, (_, axis) in zip(lowest, self._first_axes)]
        found = [piece.boxes.nearest(odd) for piece in self.pieces]
        return list(dict.fromkeys([*found, self._served.nearest(lowest)]))

    def _by_name(self) -> list[FreeSize]:
        """Axes with one name in the file, and one range, have one size."""
        groups = defaultdict(list)
        for info in self.source.model.inputs:
            for axis, values in enumerate(self.inputs.get(info.name, ())):
                if isinstance(values, range):
                    name = info.shape[axis] if info.shape else "?"
                    key = name if isinstance(name, str) and name != "?" else (info.name, axis)
                    groups[values, key].append((info.name, axis))
        return [FreeSize(values, tuple(axes)) for (values, _), axes in groups.items()]

    def _tied(self) -> list[FreeSize]:
        """So have like axes of several inputs, if the model lets none of them change alone."""
        keys = [(x.values, x.axes[0][1]) for x in self.free]
        groups: defaultdict[object, list[FreeSize]] = defaultdict(list)
        for at, key in enumerate(keys):
            alone = [n - (at == other) for other, n in enumerate(self.top)]
            is_tied = keys.count(key) > 1 and self._refusal(alone)
            groups[key if is_tied else at].append(self.free[at])
        return [FreeSize(xs[0].values, sum((x.axes for x in xs), ())) for xs in groups.values()]

    def _check(self) -> None:
        self._check_served(self.free, self.top)
        self._check_alike()

    def _check_served(self, free: Sequence[FreeSize], top: Sizes) -> None:
        served = self._served
        spans = all(served.spans(at, x.values) for at, x in enumerate(free))
        if not (spans and served.holds(top)):
            raise self._error(self._reason, self.misfits[:0])

    def _check_alike(self) -> None:
        graphs = [piece.graph for piece in self.pieces]
        if len({tuple(x.initial.shape for x in graph.states) for graph in graphs}) > 1:
            raise InputError("the model's state changes shape with its inputs. Give fixed shapes.")
        if len({tuple(y.rank for y in graph.outputs.values()) for graph in graphs}) > 1:
            raise InputError("the rank of an output depends on the sizes. Give fixed shapes.")

    def options(self, sizes: Sequence[int | range]) -> str:
        found = {axis: size for x, size in zip(self.free, sizes) for axis in x.axes}
        shapes = {
            name: tuple(found.get((name, at), n) for at, n in enumerate(self.shapes[name]))
            for name, _ in found
        }
        return " ".join(f"--shape {name}={shape_text(shape)}" for name, shape in shapes.items())

    def _error(self, reason: str, pending: Boxes) -> InputError:
        if not self.pieces:
            return InputError(f"{reason}. Give ranges of sizes that it takes.")
        unserved, within = self.misfits + pending, [x.values for x in self.free]
        choices = (unserved.avoided(piece.boxes.largest, within) for piece in self.pieces)
        widest = max(choices, key=lambda ranges: sum(map(len, ranges)))
        return InputError(
            f"{reason}. Repeat --shape for each size that you need, or use {self.options(widest)}"
        )
