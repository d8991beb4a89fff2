"""Feeding two models the same input, whatever its name, layout and type in each."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.errors import InputError
from samebits.formats.interface import ModelInterface
from samebits.inputs.checking import checked_shape
from samebits.ir import Array, DType, Shape, TensorInfo, TensorType, kind_of
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.layouts import LayoutMap, interface_layouts, with_channels_moved
from samebits.tools.diagnose.graph.naming import input_namesakes

_MAX_MAPPINGS = 720  # every order of six inputs


@dataclass(frozen=True)
class InputMatch:
    """An input of A, and the input of B that gets the same data."""

    a: TensorInfo
    b: TensorInfo
    layout: LayoutMap

    def __call__(self, x: Array) -> Array:
        """Converts data for A's input to the layout and type of B's."""
        a, b = (tensor_type(info, x.shape) for info in (self.a, self.b))
        if a.quantization is None and a.dtype is DType.UINT8 and b.dtype is DType.INT8:
            return self.layout((x ^ 128).view(np.int8))
        if a.dtype is b.dtype and (
            a.quantization == b.quantization or not (a.quantization and b.quantization)
        ):
            return np.ascontiguousarray(self.layout(x)).reshape(self.layout.b_shape)
        return self.layout(quantize(dequantize(x, a), b)).copy()

    @property
    def reversed(self) -> InputMatch:
        return InputMatch(self.b, self.a, self.layout.inverse)


InputMapping = Sequence[InputMatch]
"""One match for each input of B, in B's order."""


def tensor_type(info: TensorInfo, shape: Shape) -> TensorType:
    return TensorType(DType.of(info.dtype), shape, info.quantization)


def _layouts(shape: Shape, model: ModelInterface, info: TensorInfo) -> list[LayoutMap]:
    """The ways to feed an array of `shape` to an input, whose sizes may be symbolic."""
    if (static := info.static_shape) is not None and math.prod(static) == math.prod(shape):
        return interface_layouts(shape, static)
    for sizes in (shape, *with_channels_moved(shape)):
        try:
            return interface_layouts(shape, checked_shape(model, info, sizes))
        except InputError:
            continue
    return []


def is_numeric(info: TensorInfo) -> bool:
    """Whether it holds measurements, as opposed to indices or flags."""
    return kind_of(info.dtype) == "f" or (kind_of(info.dtype) in "iu" and info.dtype.itemsize <= 2)


def input_mappings(
    a: ModelInterface, b: ModelInterface, shapes: Mapping[str, Shape], optional: Collection[str]
) -> list[InputMapping]:
    """Every way to feed B from A's inputs, the likeliest first. B may lack those in `optional`."""
    namesakes = input_namesakes(a, b)

    def matches(theirs: TensorInfo) -> list[InputMatch]:
        fitting = [
            InputMatch(mine, theirs, layout)
            for mine in a.inputs
            if is_numeric(mine) == is_numeric(theirs)
            for layout in _layouts(shapes[mine.name], b, theirs)
        ]
        return sorted(
            fitting,
            key=lambda match: (
                namesakes.get(match.a.name) != theirs.name,
                match.a.name in namesakes,
            ),
        )

    choices = [matches(info) for info in b.inputs]

    def extend(chosen: tuple[InputMatch, ...]) -> Iterator[InputMapping]:
        used = {match.a.name for match in chosen}
        if len(chosen) < len(choices):
            for match in choices[len(chosen)]:
                if match.a.name not in used:
                    yield from extend((*chosen, match))
        else:
            yield chosen

    needed = {info.name for info in a.inputs} - {*optional}
    if not len(needed) <= len(b.inputs) <= len(a.inputs) or not all(choices):
        return []
    tried = itertools.islice(extend(()), _MAX_MAPPINGS)
    found = [mapping for mapping in tried if needed <= {match.a.name for match in mapping}]
    return sorted(found, key=lambda mapping: sum(map(operator.is_not, mapping, found[0])))


def refitted(mapping: InputMapping, b: ModelInterface, feed: Mapping[str, Array]) -> InputMapping:
    """The same matches, for inputs of other sizes."""

    def fitted(match: InputMatch) -> InputMatch:
        shape = feed[match.a.name].shape
        if shape == match.layout.a_shape:
            return match
        if not (layouts := _layouts(shape, b, match.b)):
            raise InputError(
                f"B's input {match.b.name!r} is {match.b}, and cannot take a sample of the shape "
                f"{list(shape)}. Give the samples one shape that both models take."
            )
        return replace(
            match, layout=min(layouts, key=lambda x: x.reorders != match.layout.reorders)
        )

    return list(map(fitted, mapping))


def map_inputs(mapping: InputMapping, feed: Mapping[str, Array]) -> dict[str, Array]:
    return {match.b.name: match(feed[match.a.name]) for match in mapping}


def shapes_of(feed: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: np.shape(x) for name, x in feed.items()}
