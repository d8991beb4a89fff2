"""The ways in which two files may lay out the same tensor, such as NCHW against NHWC."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from samebits import tosa
from samebits.ir import Array, Shape

_MAX_RANK = 5  # of a tensor whose every order of axes is tried


@dataclass(frozen=True)
class LayoutMap:
    """Turns A's tensor into B's: reshape to `view`, transpose by `perm`, reshape to `b_shape`."""

    a_shape: Shape
    b_shape: Shape
    view: Shape
    perm: Shape

    @staticmethod
    def same_order(a_shape: Shape, b_shape: Shape) -> LayoutMap:
        return LayoutMap(a_shape, b_shape, (math.prod(a_shape),), (0,))

    @property
    def reorders(self) -> bool:
        return self.perm != tuple(sorted(self.perm))

    @property
    def inverse(self) -> LayoutMap:
        view = tuple(self.view[axis] for axis in self.perm)
        return LayoutMap(self.b_shape, self.a_shape, view, tosa.inverse(self.perm))

    def transposed(self, a: Array) -> Array:
        """A view of `a` whose elements are in B's order."""
        return a.reshape(self.view).transpose(self.perm)

    def __call__(self, a: Array) -> Array:
        return self.transposed(a).reshape(self.b_shape)


def with_channels_moved(shape: Shape) -> list[Shape]:
    """The shape with its second axis last, and with its last axis second."""
    batch, rest = shape[:1], shape[1:]
    return [(*batch, *rest[1:], *rest[:1]), (*batch, *rest[-1:], *rest[:-1])]


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _orders(a: Shape, b: Shape) -> Iterator[LayoutMap]:
    view = squeezed(a)
    if 1 < len(view) <= _MAX_RANK:
        for perm in itertools.islice(itertools.permutations(range(len(view))), 1, None):
            yield LayoutMap(a, b, view, perm)


def transposes(a: Shape, b: Shape) -> list[LayoutMap]:
    """The maps that keep each axis whole, likeliest first. If none fits, the plain reshape."""
    if math.prod(a) != math.prod(b):
        return []
    found = [x for x in _orders(a, b) if x.inverse.view == squeezed(b)]
    found.sort(key=lambda layout: not _moves_channels(layout))
    if squeezed(a) == squeezed(b) or not found:
        found.insert(0, LayoutMap.same_order(a, b))
    return found


def _moves_channels(layout: LayoutMap) -> bool:
    """Whether it converts between channels first and channels last."""
    start = int(layout.a_shape[0] != 1 and len(layout.view) > 2)  # a batch axis stays
    last = (*range(start), *range(start + 1, len(layout.view)), start)
    return layout.perm in (last, tosa.inverse(last))


def interface_layouts(a: Shape, b: Shape) -> list[LayoutMap]:
    """The maps that a correct converter may apply to a model's input or output."""
    found = transposes(a, b)
    usual = [x for x in found if not x.reorders or (_moves_channels(x) and len(a) > 2)]
    return usual or found


def all_layouts(a: Shape, b: Shape) -> list[LayoutMap]:
    """The transposes, and also the maps in which one side has flattened its axes."""
    found = [*transposes(a, b), LayoutMap.same_order(a, b), *_orders(a, b)]
    return list(dict.fromkeys([*found, *(layout.inverse for layout in _orders(b, a))]))
