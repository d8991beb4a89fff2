"""How a schedule lays out a tensor of weights.

A layout is a function that only moves elements and pads with zeros. Applied to the weights, it
gives the constant. Applied to the elements' numbers, it tells where each one lies, and so a library
can make one layout from another at start-up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samebits.codegen.constants.narrow import LARGE, as_floats, in_memory_order
from samebits.content import joined, row_slices, using
from samebits.ir import Array, DType

_GATHERED_BYTES = 64 << 20

Move = Callable[[Array], Array]
"""It must take any element type, and not look at the values."""


@dataclass(frozen=True, eq=False)
class Packing:
    """A `tensor` of the graph, less its zero point, in a `dtype` that holds it, and then moved.

    Two neighbouring int4 share a byte, the first in its low bits. Each is stored plus 8.
    """

    tensor: Array
    dtype: DType
    zero_point: int = 0
    moves: tuple[Move, ...] = ()

    @staticmethod
    def of(tensor: Array, zero_point: int = 0) -> Packing:
        wider = DType.INT16 if tensor.itemsize == 1 else DType.INT32
        return Packing(tensor, wider if zero_point else DType.of(tensor.dtype), zero_point)

    def stored_as(self, dtype: DType) -> Packing:
        return replace(self, dtype=dtype)

    def then(self, move: Move) -> Packing:
        return replace(self, moves=(*self.moves, move))

    def moved(self, elements: Array) -> Array:
        return functools.reduce(lambda x, move: move(x), self.moves, elements)

    def values(self) -> Array:
        if self.tensor.dtype == self.dtype.numpy and not self.zero_point:
            return self.moved(self.tensor)
        return self.moved(_elementwise(self._converted, self.tensor))

    def _converted(self, part: Array) -> Array:
        if self.dtype.is_float:
            return as_floats(part, self.dtype)
        values = part.astype(self.dtype.numpy)  # it may wrap, and wraps back
        return np.asarray(values - np.array(self.zero_point).astype(values.dtype))

    def stored(self) -> Array:
        values = np.ascontiguousarray(self.values())
        if self.dtype is not DType.INT4:
            return values
        flat = values.ravel()
        parts = (flat[part] for part in row_slices(flat, 2))
        nibbles = ((padded(x, x.size % 2) + 8).view(np.uint8) for x in parts)
        return gathered((x[::2] | x[1::2] << 4 for x in nibbles), values).view(np.uint8)


Parts = tuple[Packing, ...]
"""Several matrices with as many rows, whose bytes lie side by side in one constant."""

Constant = Array | Packing | Parts


def parts_of(constant: Constant) -> Parts:
    if isinstance(constant, tuple):
        return constant
    return (constant if isinstance(constant, Packing) else Packing.of(constant),)


def data_of(constant: Constant) -> Array:
    if isinstance(constant, tuple):
        return np.hstack([part.stored().view(np.uint8) for part in constant])
    return constant.stored() if isinstance(constant, Packing) else constant


def places(parts: Parts, part: Packing, most: int) -> Iterator[tuple[Array, Array]]:
    """The places in the constant that a part fills, and the number of its element in each.

    They come `most` at a time, since they take many times the room of the constant.
    """
    tensor = part.tensor
    numbers = part.moved(np.arange(1, tensor.size + 1, dtype=np.uint32).reshape(tensor.shape))
    if len(parts) > 1:
        widths = [x.moved(np.zeros(x.tensor.shape, bool)).shape[1] * x.dtype.size for x in parts]
        at, size = parts.index(part), part.dtype.size
        others = sum(widths[:at]) // size, sum(widths[at + 1 :]) // size
        numbers = np.pad(numbers, ((0, 0), others))
    numbers = numbers.ravel()
    for start in range(0, len(numbers), most):
        using((some := numbers[start : start + most]).nbytes)
        if len(filled := np.flatnonzero(some)):
            yield filled + start, some[filled] - 1


def gathered(pieces: Iterable[Array], source: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """A flat array of pieces that are made from `source`. If that is huge, they go to a file."""
    if source.nbytes > _GATHERED_BYTES:
        return np.frombuffer(joined(pieces), dtype or source.dtype)
    whole = bytearray()
    for piece in pieces:
        whole += np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
    return np.frombuffer(whole, dtype or source.dtype)


def _elementwise(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, a part at a time, with its elements in the same order in memory."""
    if x.size < LARGE:
        return function(x)
    rows, order = in_memory_order(x), np.argsort(x.strides)[::-1]
    parts = (function(rows[part]) for part in row_slices(rows))
    flat = gathered(parts, x, function(rows[:0]).dtype)
    return flat.reshape(x.transpose(order).shape).transpose(np.argsort(order))


def transposed(x: Array, *axes: int) -> Array:
    """Permutes all axes but the last, which moves as one element, and so several times faster."""
    size = x.shape[-1] * x.itemsize
    runs = np.ascontiguousarray(x).view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return np.ascontiguousarray(runs.transpose(*axes, -1)).view(x.dtype)


def padded(x: Array, *after: int) -> Array:
    """With so many zeros at the end of each of the first axes."""
    room = [(0, n) for n in (*after, *[0] * (x.ndim - len(after)))]
    return np.pad(x, room) if any(after) else x
