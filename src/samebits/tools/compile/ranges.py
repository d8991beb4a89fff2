"""A model whose inputs were given ranges of sizes, and which of their axes must be equal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samebits.errors import (
    InputError,
    support,
)
from samebits.ir import Array
from samebits.loader import Source
from samebits.tools.compile.boxes import Boxes, Sizes
from samebits.tools.compile.covering import MAX_SYMBOLS, Covering, FreeSize, RangedShape, shape_text


class Axis(NamedTuple):
    """An `sb_axis`."""

    symbol: int
    low: int
    high: int
    range_rule: str
    equal_rule: str = ""


class RangedModel(Covering):
    """Every size of every range must work. Some combinations of them may still be `misfits`."""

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
        """The sizes of a new instance."""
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
        """Every axis of each input in turn."""
        symbols = self._by_axis(range(len(self.free)))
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
        """For the self-test: the smallest, and for each piece a whole tile and a remainder."""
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
        """Axes with one position and one range share a size, if none of them may change alone."""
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
        if len({tuple(x.initial.shape for x in piece.graph.states) for piece in self.pieces}) > 1:
            raise InputError("the model's state changes shape with its inputs. Give fixed shapes.")
        if not self._has_one_rank_for_each_output:
            raise InputError("the rank of an output depends on the sizes. Give fixed shapes.")

    def options(self, sizes: Sequence[int | range]) -> str:
        found = self._by_axis(sizes)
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
