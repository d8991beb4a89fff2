"""Which of a call's sizes are compiled as symbols, and which as numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from samebits.backends.executable import Recipe
from samebits.formats.interface import ModelInterface
from samebits.inputs.state import AsState
from samebits.ir import Array, DType, Shape, TensorInfo
from samebits.ir.sizes import symbol, with_sizes
from samebits.ir.symbols import Symbols
from samebits.ir.types import MAX_ELEMENTS
from samebits.loader import Source

_TYPICAL_SIZE = 256  # of a free axis other than the first, which is usually a small batch
_STAND_IN = 2
MAY_BE_EMPTY = "0 or more"
"""How a stage declares an axis that may be a count."""


class Specialization:
    """The shapes of one call, and the values of its `frozen` inputs, which decide a shape.

    Args:
        inputs: as the model declares them. An axis that has a name in place of a size is *open*.
        free: whether the back end takes symbols. If so, each open axis that is not empty becomes
            a symbol, and so does each integer in `frozen`.
        zeros_vary: make an axis that is declared as `MAY_BE_EMPTY` a symbol even if it is empty.
        state: what the session lends. Its axes that may grow are symbols even if they are empty,
            and its capacity is the last symbol.

    Attributes:
        sizes: the symbols' values in this call.
        key: equal for calls that differ only in `sizes`, and so may share a program.
    """

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        shapes: Mapping[str, Shape],
        frozen: Mapping[str, Array],
        free: bool,
        zeros_vary: bool = False,
        state: AsState | None = None,
    ):
        self._zeros_vary, self._counts = zeros_vary, set[tuple[str, int]]()
        self.shapes, self.frozen, self.state = shapes, frozen, state
        self._held = {x.name for x, _ in state.pairs} if state else set()
        given = (x.shape for x in inputs if x.name not in self._held)
        self._batches = {shape[0] for shape in given if shape} - {"?"}
        self._axes: dict[object, list[tuple[str, int]]] = {}  # those of each symbol
        self._integers: dict[str, list[int]] = {}
        for info in inputs if free else ():
            if info.name not in frozen:
                self._add_axes(info)
            elif not info.quantization and _are_sizes(frozen[info.name]):
                self._integers[info.name] = frozen[info.name].ravel().tolist()
        self.sizes = [shapes[name][axis] for (name, axis), *_ in self._axes.values()]
        self.sizes += (n for values in self._integers.values() for n in values)
        self._has_capacity = bool(state and self._axes)
        self.sizes += [state.capacity] if state and self._has_capacity else []
        values = [(name, name in self._integers or x.tobytes()) for name, x in frozen.items()]
        self.key = self._shapes_with(range(-len(self._axes), 0)), values, bool(state)

    def _add_axes(self, info: TensorInfo) -> None:
        """Axes share a symbol if they have one name and one size. Files often reuse a name."""
        for axis, size in enumerate(self.shapes[info.name]):
            declared = "?" if info.shape is None else info.shape[axis]
            if declared == MAY_BE_EMPTY and (size or self._zeros_vary):
                self._axes[info.name, axis] = [(info.name, axis)]
                self._counts.add((info.name, axis))
            elif isinstance(declared, str) and self._may_grow(info.name, declared):
                self._axes.setdefault((axis, size), []).append((info.name, axis))
                self._counts.add((info.name, axis))
            elif isinstance(declared, str) and 0 < size <= MAX_ELEMENTS:
                key = (info.name, axis, size) if declared == "?" else (declared, size)
                self._axes.setdefault(key, []).append((info.name, axis))

    def _may_grow(self, name: str, declared: str) -> bool:
        """Such axes share a symbol whatever their names, since some files name each one apart."""
        return name in self._held and declared not in self._batches

    def _shapes_with(self, sizes: Iterable[int]) -> dict[str, Shape]:
        return with_sizes(self.shapes, self._axes.values(), sizes)

    def _axis_symbol(self, symbols: Symbols, name: str, axis: int, size: int) -> int:
        is_count = (name, axis) in self._counts
        low, typical = int(not is_count), _TYPICAL_SIZE if axis or is_count else 0
        return symbol(symbols, f"{name}.shape[{axis}]", size, low, MAX_ELEMENTS, typical)

    def without_zeros(self) -> dict[str, Shape]:
        """The call's shapes, with a small size in place of each count that is 0."""
        return self._shapes_with(size or _STAND_IN for size in self.sizes)

    def recipe(self, source: Source, constants: Mapping[str, Array]) -> Recipe:
        symbols = Symbols()
        shapes = self._shapes_with(
            self._axis_symbol(symbols, name, axis, size)
            for ((name, axis), *_), size in zip(self._axes.values(), self.sizes)
        )
        values = dict(self.frozen)
        for name, numbers in self._integers.items():
            dtype = DType.of(values[name].dtype)
            ends = max(dtype.min, -MAX_ELEMENTS), min(dtype.max, MAX_ELEMENTS)
            sizes = (symbol(symbols, f"{name}[{at}]", n, *ends) for at, n in enumerate(numbers))
            values[name] = np.fromiter(sizes, object).reshape(values[name].shape)
        if (state := self.state) and self._has_capacity:
            room = symbol(symbols, "capacity", state.capacity, 1, MAX_ELEMENTS, _TYPICAL_SIZE)
            state = replace(state, capacity=room)
        elif state:
            state = replace(state, capacity=0)
        used = symbols if self.sizes else None
        return source.recipe(shapes, {**constants, **values}, used, in_stages=True, state=state)

    @property
    def patterns(self) -> Mapping[str, Shape]:
        """The shapes, with a negative number for each axis that is a symbol. The last is -1."""
        return self.key[0]

    @property
    def other_sizes(self) -> Sequence[int]:
        """The values of the symbols that are not axes: frozen integers, and the capacity."""
        return self.sizes[len(self._axes) :]

    def __str__(self) -> str:
        alike = {self.shapes[name]: name for name in sorted(self._held, reverse=True)}
        return ", ".join(
            f"{name!r} = {self.frozen[name].tolist()}"
            if name in self.frozen
            else f"{name!r} {list(shape)}"
            for name, shape in self.shapes.items()
            if name not in self._held or name in alike.values()
        )


def with_resized_axes(
    model: ModelInterface, inputs: Sequence[TensorInfo], shapes: Mapping[str, Shape]
) -> Sequence[TensorInfo]:
    """The declared shapes have a program of their own. For others, resizable axes are open."""
    if not model.can_resize or all(info.shape == shapes[info.name] for info in inputs):
        return inputs

    def opened(info: TensorInfo) -> Iterator[int | str]:
        for axis, (size, given) in enumerate(zip(info.shape or (), shapes[info.name])):
            is_open = size != given or axis in model.resizable[info.name]
            yield "?" if is_open and size != MAY_BE_EMPTY else size

    return [replace(info, shape=tuple(opened(info))) for info in inputs]


def _are_sizes(x: Array) -> bool:
    return x.dtype.kind in "iu" and all(abs(n) <= MAX_ELEMENTS for n in x.ravel().tolist())
