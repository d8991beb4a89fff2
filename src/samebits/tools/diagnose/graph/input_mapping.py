"""Giving two models the same input, whatever each calls it and however each stores it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.errors import InputError
from samebits.formats.model import Model
from samebits.inputs.checking import checked_shape
from samebits.ir import Array, DType, Shape, TensorInfo, TensorType
from samebits.tools.diagnose.graph.dequantized import to_real, to_stored
from samebits.tools.diagnose.graph.layouts import Layout, interface_layouts

_MAX_WIRINGS = 24


@dataclass(frozen=True)
class Wire:
    a: TensorInfo
    b: TensorInfo
    layout: Layout

    def __call__(self, x: Array) -> Array:
        """B's input from A's."""
        a, b = (tensor_type(info, x.shape) for info in (self.a, self.b))
        if a.quantization is None and a.dtype is DType.UINT8 and b.dtype is DType.INT8:
            return self.layout((x ^ 128).view(np.int8))
        if a.dtype is b.dtype and (
            a.quantization == b.quantization or not (a.quantization and b.quantization)
        ):
            return np.ascontiguousarray(self.layout(x)).reshape(self.layout.b_shape)
        return self.layout(to_stored(to_real(x, a), b)).copy()

    @property
    def reversed(self) -> Wire:
        return Wire(self.b, self.a, self.layout.inverse)


Wiring = Sequence[Wire]
"""One wire for each input of B, in B's order."""


def tensor_type(info: TensorInfo, shape: Shape) -> TensorType:
    return TensorType(DType.of(info.dtype), shape, info.quantization)


def _layouts(shape: Shape, model: Model, info: TensorInfo) -> list[Layout]:
    """The ways to give an array of `shape` to an input, whose own sizes may be open."""
    if (static := info.static_shape) is not None and math.prod(static) == math.prod(shape):
        return interface_layouts(shape, static)
    moved = [(*shape[:1], *shape[2:], *shape[1:2]), (*shape[:1], *shape[-1:], *shape[1:-1])]
    for sizes in (shape, *(moved if len(shape) > 2 else ())):
        try:
            return interface_layouts(shape, checked_shape(model, info, sizes))
        except InputError:
            continue
    return []


def is_numeric(info: TensorInfo) -> bool:
    """Whether it holds measurements, as opposed to indices or flags."""
    return info.dtype.kind == "f" or (info.dtype.kind in "iu" and info.dtype.itemsize <= 2)


def wirings(
    a: Model, b: Model, feed: Mapping[str, Array], optional: Collection[str]
) -> list[Wiring]:
    """Every way to feed B from A's inputs, the likeliest first. B may lack those in `optional`."""

    def wires(theirs: TensorInfo) -> list[Wire]:
        names = {theirs.name, *(key for key, name in b.aliases.items() if name == theirs.name)}
        fitting = [
            Wire(mine, theirs, layout)
            for mine in a.inputs
            if is_numeric(mine) == is_numeric(theirs)
            for layout in _layouts(feed[mine.name].shape, b, theirs)
        ]
        return sorted(fitting, key=lambda wire: wire.a.name not in names)

    choices = [wires(info) for info in b.inputs]

    def extend(chosen: tuple[Wire, ...]) -> Iterator[Wiring]:
        used = {wire.a.name for wire in chosen}
        if len(chosen) < len(choices):
            for wire in choices[len(chosen)]:
                if wire.a.name not in used:
                    yield from extend((*chosen, wire))
        else:
            yield chosen

    needed = {info.name for info in a.inputs} - {*optional}
    if not len(needed) <= len(b.inputs) <= len(a.inputs) or not all(choices):
        return []
    found = itertools.islice(extend(()), _MAX_WIRINGS)
    return [wiring for wiring in found if needed <= {wire.a.name for wire in wiring}]


def through(wiring: Wiring, feed: Mapping[str, Array]) -> dict[str, Array]:
    return {wire.b.name: wire(feed[wire.a.name]) for wire in wiring}
