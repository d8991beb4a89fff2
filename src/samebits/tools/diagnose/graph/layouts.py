"""The ways in which two files may arrange the same tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from samebits import tosa
from samebits.ir import Array, Shape

_MAX_RANK = 5  # of a tensor whose every order of axes is tried


@dataclass(frozen=True)
class Layout:
    """B's tensor is A's, seen with the shape `view` and transposed by `perm`."""

    a_shape: Shape
    b_shape: Shape
    view: Shape
    perm: Shape

    @staticmethod
    def same_order(a_shape: Shape, b_shape: Shape) -> Layout:
        return Layout(a_shape, b_shape, (math.prod(a_shape),), (0,))

    @property
    def reorders(self) -> bool:
        return self.perm != tuple(sorted(self.perm))

    @property
    def inverse(self) -> Layout:
        view = tuple(self.view[axis] for axis in self.perm)
        return Layout(self.b_shape, self.a_shape, view, tosa.inverse(self.perm))

    def transposed(self, a: Array) -> Array:
        """A view of `a` whose elements are in B's order."""
        return a.reshape(self.view).transpose(self.perm)

    def __call__(self, a: Array) -> Array:
        return self.transposed(a).reshape(self.b_shape)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _orders(a: Shape, b: Shape) -> Iterator[Layout]:
    view = _squeezed(a)
    if 1 < len(view) <= _MAX_RANK:
        for perm in itertools.islice(itertools.permutations(range(len(view))), 1, None):
            yield Layout(a, b, view, perm)


def transposes(a: Shape, b: Shape) -> list[Layout]:
    """Those that map whole axes to each other, the likeliest first, or else the plain reshape."""
    if math.prod(a) != math.prod(b):
        return []
    found = [x for x in _orders(a, b) if x.inverse.view == _squeezed(b)]
    found.sort(key=lambda layout: not _moves_channels(layout))
    plain = _squeezed(a) == _squeezed(b) or not found
    return [Layout.same_order(a, b)] * plain + found


def _moves_channels(layout: Layout) -> bool:
    """Whether it is channels first against channels last."""
    start = int(layout.a_shape[0] != 1 and len(layout.view) > 2)  # a batch axis stays
    last = (*range(start), *range(start + 1, len(layout.view)), start)
    return layout.perm in (last, tosa.inverse(last))


def interface_layouts(a: Shape, b: Shape) -> list[Layout]:
    """Those that a converter may use for an input or an output without it being a fault."""
    found = transposes(a, b)
    usual = [x for x in found if not x.reorders or (_moves_channels(x) and len(a) > 2)]
    return usual or found


def all_layouts(a: Shape, b: Shape) -> list[Layout]:
    """Also those in which one side has flattened the axes."""
    found = [*transposes(a, b), Layout.same_order(a, b), *_orders(a, b)]
    return list(dict.fromkeys([*found, *(layout.inverse for layout in _orders(b, a))]))
