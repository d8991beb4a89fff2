"""A tensor as the readers see it, and their table.

StableHLO spells out every broadcast and takes layers apart. So a `Tensor` puts off its broadcast,
and remembers the operation that made it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops.operands import constant_integers
from samebits.formats.stablehlo.module import HloBlock, Variable
from samebits.ir import DType, Shape, Value
from samebits.ir.sizes import surely_equal, surely_same
from samebits.tosa.reduction import Reduction

Groups = Sequence[Sequence[int]]
"""For each axis of a value, the axes of a tensor that it merges. Those of size 1 may be missing."""


def _order(groups: Groups, rank: int) -> list[int]:
    order = [axis for group in groups for axis in group]
    for axis in range(rank):
        if axis not in order:
            order.insert(axis, axis)
    return order


class Grouped(NamedTuple):
    """A tensor in the shape of the matrix product that it comes from.

    A bias, a scale, a mask and a softmax are applied in this shape, so that they follow the product
    directly, and can merge with it.
    """

    value: Value
    groups: Groups

    def tensor(self, shape: Shape) -> Tensor:
        order = _order(self.groups, len(shape))
        split = tosa.reshape(self.value, [shape[axis] for axis in order])
        return Tensor(tosa.transpose(split, tosa.inverse(order)), shape, self)


class Reduced(NamedTuple):
    """The note on a reduction of `x`. `places` has where each of its other axes has gone."""

    kind: Reduction
    x: Tensor
    axes: Shape
    places: Mapping[int, int]


@dataclass(eq=False)
class Tensor:
    """`compact` has the rank of `shape`, and broadcasts to it.

    `kind`, `operands` and `attributes` are those of its operation. `note` is for what else that
    operation's reader knows of it.
    """

    compact: Value
    shape: Shape
    grouped: Grouped | None = None
    note: object = None
    kind: str = ""
    operands: Sequence[Tensor] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(value: Value, note: object = None) -> Tensor:
        return Tensor(value, value.shape, note=note)

    @staticmethod
    def filled(scalar: Value, shape: Shape) -> Tensor:
        return Tensor(tosa.reshape(scalar, (1,) * len(shape)), shape)

    @property
    def is_whole(self) -> bool:
        return surely_same(self.compact.shape, self.shape)

    @property
    def value(self) -> Value:
        return self.compact if self.is_whole else tosa.broadcast_to(self.compact, self.shape)

    @property
    def dtype(self) -> DType:
        return self.compact.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def number(self) -> float:
        """The value of every element, if that is one known number, or else NaN."""
        data = self.compact.literal
        return data.item() if data is not None and data.size == 1 else math.nan

    def integers(self, role: str) -> Shape:
        return constant_integers(self.value, role)

    def is_iota(self, axis: int) -> bool:
        return self.kind in ("iota", "dynamic_iota") and self.attributes["iota_dimension"] == axis

    def expanded(self, axes: Mapping[int, int], shape: Shape) -> Tensor:
        """A broadcast in which each of `axes` moves to a new place. The others have size 1."""
        for old, new in axes.items():
            size = self.shape[old]
            fits = surely_equal(size, 1) or size == shape[new] or size == 1
            require(fits, f"{list(self.shape)} does not broadcast to {list(shape)}")
        moved = tosa.transpose(
            self.compact, _order([sorted(axes, key=axes.__getitem__)], self.rank)
        )
        sizes = {new: self.compact.shape[old] for old, new in axes.items()}
        result = Tensor(tosa.reshape(moved, [sizes.get(at, 1) for at in range(len(shape))]), shape)
        if isinstance(note := self.note, Reduced):
            places = {at: axes[place] for at, place in note.places.items() if place in axes}
            result.note = note._replace(places=places)
        if self.grouped and result.is_whole:
            groups = [[axes[at] for at in group if at in axes] for group in self.grouped.groups]
            result.grouped = Grouped(self.grouped.value, groups)
        return result

    def _long(self, groups: Groups) -> list[list[int]]:
        return [[at for at in group if not surely_equal(self.shape[at], 1)] for group in groups]

    def fits(self, groups: Groups) -> bool:
        """Whether these axes can be merged without copying a broadcast element."""
        return all(
            len({surely_equal(self.compact.shape[at], 1) for at in group}) < 2
            for group in self._long(groups)
        )

    def merged(self, groups: Groups, whole: bool = True) -> Value:
        """With one axis for each group. Unless it must be `whole`, it may still broadcast."""
        if self.grouped and self._long(self.grouped.groups) == self._long(groups):
            return self.grouped.value
        x, shape = self.compact, list(self.shape)
        for group in () if whole else groups:
            if all(surely_equal(x.shape[at], 1) for at in group):
                shape = [1 if at in group else n for at, n in enumerate(shape)]
        moved = tosa.transpose(Tensor(x, tuple(shape)).value, _order(groups, self.rank))
        return tosa.reshape(moved, [math.prod(shape[at] for at in group) for group in groups])


class HloCall(Protocol):
    """The operation that is being read."""

    @property
    def results(self) -> Sequence[Variable]:
        """The declared types."""

    @property
    def regions(self) -> Sequence[HloBlock]: ...

    def run(self, region: HloBlock, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The results of a region, which may use outer values."""

    def mapped(self, region: HloBlock, arguments: Sequence[Value]) -> list[Value]:
        """The results of a region of scalars, at each position of tensors that broadcast."""


def declared_shape(call: HloCall) -> Shape:
    shape = call.results[0].info.static_shape
    require(shape is not None, "its result must have a fixed shape")
    return shape or ()


Reader = Callable[..., Tensor | Value | Sequence[Tensor | Value]]
READERS: dict[str, Reader] = {}
ELEMENTWISE: set[str] = set()
F = TypeVar("F", bound=Reader)


def reads(*kinds: str) -> Callable[[F], F]:
    """Register `reader(call, *operands, **attributes)`. Any other attribute is refused."""

    def register(reader: F) -> F:
        READERS.update(dict.fromkeys(kinds, reader))
        return reader

    return register
