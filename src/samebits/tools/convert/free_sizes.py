"""Reading a model with symbols for its free sizes, and fixing those that a file cannot keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from samebits import tosa
from samebits.errors import SamebitsError
from samebits.errors.advice import advice
from samebits.formats.model import Model
from samebits.formats.writing.sizes import Axis, Conditions, FreeShapes, shape_at
from samebits.inputs.checking import by_input_name
from samebits.ir import Array, Graph, Shape, TensorInfo, Value
from samebits.ir.polynomials import Polynomial
from samebits.ir.sizes import structure, symbol, varies, with_sizes
from samebits.ir.symbols import Symbols
from samebits.ir.types import MAX_ELEMENTS
from samebits.tools.convert.interface import InterfaceChange

T = TypeVar("T")
Point = tuple[int, ...]  # a value for each symbol

_HINT_FOR_ONE = 11  # 1 broadcasts, and this is unlikely to equal another size by chance
_FIRST_HINT, _HINT_STEP = 64, 32  # image models often need multiples of 32
_REACH = 256  # how far above its hint to look for another value of a size


def free_dimensions(
    model: Model, inputs: Iterable[TensorInfo], fixed: Mapping[str, object]
) -> dict[str, list[Axis]]:
    """The axes of `inputs` that have each free size.

    A size is not free if any input that has it is named in `fixed`.
    """
    found: dict[str, list[Axis]] = {}
    for info in model.inputs:
        for axis, size in enumerate(info.shape or ()):
            if isinstance(size, str) and size != "?":
                found.setdefault(size, []).append((info.name, axis))
            elif size == "?" or axis in model.resizable.get(info.name, ()):
                found[_unnamed(info.name, axis)] = [(info.name, axis)]
    free = {info.name for info in inputs} - by_input_name(model, fixed).keys()
    return {name: axes for name, axes in found.items() if all(x in free for x, _ in axes)}


def _unnamed(name: str, axis: int) -> str:
    """What to call a size that the model gives no name."""
    return f"{name}.shape[{axis}]"


def is_batch(axes: Sequence[Axis]) -> bool:
    return any(axis == 0 for _, axis in axes)


def trial_shapes(
    inputs: Sequence[TensorInfo], dimensions: Mapping[str, Sequence[Axis]]
) -> Iterator[dict[str, Shape]]:
    """Shapes that a model may well take, for when its free sizes could have any value."""
    if not dimensions or any(info.shape is None for info in inputs):
        return
    for lengths in _trial_lengths(sum(not is_batch(axes) for axes in dimensions.values())):
        trial = {info.name: list(info.shape or ()) for info in inputs}
        for axes in dimensions.values():
            length = 1 if is_batch(axes) else lengths.pop(0)
            for name, axis in axes:
                trial[name][axis] = length
        if any(isinstance(size, str) for shape in trial.values() for size in shape):
            return  # --shape has fixed it in another input only
        yield {name: tuple(map(int, shape)) for name, shape in trial.items()}


def _trial_lengths(count: int) -> Iterator[list[int]]:
    """Unlike ones first, so that none is equated by chance."""
    unlike = [_FIRST_HINT + _HINT_STEP * at for at in range(count)]
    yield unlike.copy()
    yield [_FIRST_HINT] * count
    for at in range(count) if 3 <= count <= 4 else ():  # a decoder's mask also covers its cache
        yield [*unlike[:at], unlike[0] + unlike[1], *unlike[at:-1]]


class _NotFreeError(SamebitsError):
    """The sizes in `names` cannot stay free."""

    def __init__(self, names: Sequence[str], reason: str):
        super().__init__(reason)
        self.names = names


class FreeSizes:
    """A model's input `shapes` with a symbol for each of `dimensions`.

    The *nominal* sizes are those that a file declares, and that the first samples have.
    """

    def __init__(
        self,
        model: Model,
        constants: Mapping[str, Array],
        nominal: Mapping[str, Shape],
        dimensions: Mapping[str, Sequence[Axis]],
    ):
        self._model, self._constants, self._nominal = model, constants, nominal
        self._dimensions, self.symbols = dimensions, Symbols()
        self.nominal = self.point_of(nominal)
        self._sizes = [
            symbol(self.symbols, name, _HINT_FOR_ONE if size == 1 else size, 1, MAX_ELEMENTS)
            for name, size in zip(dimensions, self.nominal)
        ]
        self.shapes = self.shapes_at(self._sizes)
        self.conditions = Conditions(self.symbols, ())

    def point_of(self, shapes: Mapping[str, Shape]) -> Point:
        return tuple(shapes[name][axis] for (name, axis), *_ in self._dimensions.values())

    def takes(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether the file takes these, once `points_to_verify` has found its conditions."""
        point = self.point_of(shapes)
        return self.shapes_at(point) == shapes and self.conditions.hold_at(point)

    def shapes_at(self, point: Sequence[int]) -> dict[str, Shape]:
        return with_sizes(self._nominal, self._dimensions.values(), point)

    def read(self) -> Graph:
        return self._model.read(self.shapes, self._constants)

    def in_file(self, interface: InterfaceChange) -> FreeShapes:
        axes = [
            (name, interface.inputs[name].axis_of(axis))
            for (name, axis), *_ in self._dimensions.values()
        ]
        return FreeShapes(self.symbols, axes, self.nominal)

    def points_to_verify(self, outputs: Iterable[Value]) -> list[Point]:
        """The smallest sizes that the written file takes, and others near the nominal ones.

        This also sets `conditions`, and raises an error if they leave a size no freedom.
        """
        self.conditions, names = Conditions.of(self.symbols, outputs), list(self._dimensions)
        if pinned := [name for name, size in zip(names, self._sizes) if not varies(size)]:
            raise _NotFreeError(pinned, "an operator can be written only for a fixed size")
        if not self.conditions.hold_at(self.nominal):
            ones = [name for name, size in zip(names, self.nominal) if size == 1]
            raise _NotFreeError(ones, "the model needs other operators for 1 than for larger sizes")
        if pinned := [names[at] for at in self._independent if self._has_one_value(at)]:
            raise _NotFreeError(pinned, "the file would take no other value")
        near = [3 if size < 3 else size * 3 // 4 for size in self.nominal]
        points = self._nearest(near, avoid=self.nominal), self._nearest([1] * len(names))
        return [point for point in dict.fromkeys(points) if point != self.nominal]

    @property
    def _independent(self) -> list[int]:
        """The sizes that no guard has tied to others."""
        return [at for at, n in enumerate(self._sizes) if structure(n) == Polynomial.variable(at)]

    def _moved(self, point: Point, at: int, wanted: int) -> Iterator[Point]:
        """With other values of one size and of those tied to it, the nearest to `wanted` first."""
        values = {*range(1, point[at] + _REACH), 2 * point[at]}
        for value in sorted(values, key=lambda n: (abs(n - wanted), n)):
            if min(moved := shape_at(self._sizes, (*point[:at], value, *point[at + 1 :]))) > 0:
                yield moved

    def _has_one_value(self, at: int) -> bool:
        """A condition that has further sizes does not count, since those could move too."""
        return not any(
            self.conditions.without([k for k, n in enumerate(x) if n == self.nominal[k]]).hold_at(x)
            for x in self._moved(self.nominal, at, self.nominal[at])
            if x != self.nominal
        )

    def _nearest(self, wanted: Sequence[int], avoid: Sequence[int] = ()) -> Point:
        """The sizes nearest to `wanted` that the conditions allow, each other than in `avoid`."""
        point = self.nominal
        for at in self._independent:
            moved = (x for x in self._moved(point, at, wanted[at]) if x[at] not in avoid[at:][:1])
            point = next(filter(self.conditions.hold_at, moved), point)
        return point


def resized(arrays: Mapping[str, Array], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """The same values in other shapes. Each repeat is shifted, so that a batch's rows differ."""
    return {
        name: np.resize(np.append(x, x.flat[:1]), shapes.get(name, x.shape))
        for name, x in arrays.items()
    }


def keeping_sizes_free(
    model: Model,
    constants: Mapping[str, Array],
    nominal: Mapping[str, Shape],
    dimensions: Mapping[str, Sequence[Axis]],
    write: Callable[[FreeSizes], T],
) -> tuple[T | None, list[str]]:
    """The result of `write` for as many free sizes as it accepts, if any, and notices.

    `write` refuses them with a `SamebitsError`. Some are then fixed, and it is called again.
    """
    sizes = {name: {nominal[x][axis] for x, axis in axes} for name, axes in dimensions.items()}
    reasons = {x: "its axes differ, or are empty" for x, n in sizes.items() if len(n) > 1 or 0 in n}
    while kept := {x: axes for x, axes in dimensions.items() if x not in reasons}:
        free = FreeSizes(model, constants, nominal, kept)
        try:
            with tosa.in_any_form():  # the file need not have the bits of one for fixed sizes
                result = write(free)
        except _NotFreeError as error:
            blamed, why = error.names, str(error)
        except SamebitsError as error:
            blamed, why = list(kept), f"with other values, {' '.join(str(error).split())}"
        else:
            fixed = notices_of_fixed(reasons, nominal, dimensions)
            return result, [*fixed, _notice_of_free(kept, free.conditions)]
        # The batch is given up last. A size of 1 goes first, since others may be sums with it.
        others = [name for name in blamed if not is_batch(kept[name])]
        ones = [name for name in others if sizes[name] == {1}]
        reasons |= dict.fromkeys(ones or others or blamed or kept, why.rstrip("."))
    return None, notices_of_fixed(reasons, nominal, dimensions)


def notices_of_fixed(
    reasons: Mapping[str, str],
    nominal: Mapping[str, Shape],
    dimensions: Mapping[str, Sequence[Axis]],
) -> list[str]:
    """`reasons` says why each of some `dimensions` has been fixed at its nominal value."""
    by_reason: dict[str, list[str]] = {}
    for name, why in reasons.items():
        size = max(nominal[x][axis] for x, axis in dimensions[name])
        text = f"{name!r} is now {size}{_where(name, dimensions[name])}"
        by_reason.setdefault(why, []).append(text)
    return [
        f"the size {' and '.join(sizes)}, since {why}. {advice('set another with --shape')}".strip()
        for why, sizes in by_reason.items()
    ]


def _where(name: str, axes: Sequence[Axis]) -> str:
    """Exporters give sizes names such as `s72`, which tell a user nothing."""
    x, axis = axes[0]
    return "" if name == _unnamed(x, axis) else f" (axis {axis} of {x!r})"


def _notice_of_free(dimensions: Mapping[str, Sequence[Axis]], conditions: Conditions) -> str:
    names = (f"{name!r}{_where(name, axes)}" for name, axes in dimensions.items())
    texts = conditions.texts()
    needs = f" A run fails unless {' and '.join(texts)}." if texts else ""
    step = advice("fix them with --shape if you need static shapes")
    return f"these sizes stay free: {', '.join(names)}.{needs} {step}".strip()
