"""Choosing sizes for the axes that a model leaves free, and that the user has not fixed."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import ArrayLike

from samebits.errors import InputError, InvalidModelError
from samebits.errors.advice import advice
from samebits.formats.interface import ModelInterface
from samebits.formats.model import Model
from samebits.inputs.checking import (
    by_input_name,
    checked_constants,
    sharing_sizes,
    unfrozen_inputs,
)
from samebits.ir import Array, Graph, Shape, TensorInfo


class AxisSizes(NamedTuple):
    """The size of a free batch axis, and that of every other free axis."""

    batch: int
    length: int


FIRST_SIZES = AxisSizes(1, 64)
OTHER_SIZES = AxisSizes(2, 64), AxisSizes(1, 32)
"""Each changes one kind of axis. Lengths are multiples of 32, which most image models need."""


def any_shapes(
    model: ModelInterface,
    shapes: Mapping[str, Sequence[int]],
    frozen: Container[str],
    sizes: AxisSizes = FIRST_SIZES,
) -> dict[str, Shape]:
    """A shape for each input that is not `frozen` and has a rank. `shapes` are the user's.

    Axes with the same symbol get the same size. A resizable axis has its declared size at first.
    """
    fixed = by_input_name(model, shapes)
    inputs = sharing_sizes(model, unfrozen_inputs(model, shapes, frozen))
    batches = {x.shape[0] for x in model.inputs if x.shape} - {"?"}  # "?" is no symbol

    def size(name: str, axis: int, declared: int | str) -> int:
        wanted, first = (x.length if axis else x.batch for x in (sizes, FIRST_SIZES))
        if isinstance(declared, str):
            return sizes.batch if declared in batches else wanted
        is_resized = axis in model.resizable.get(name, ()) and name not in fixed and wanted != first
        return wanted if is_resized else declared

    return {
        x.name: tuple(size(x.name, *entry) for entry in enumerate(x.shape))
        for x in inputs
        if x.shape is not None
    }


def guessed_shapes(
    model: ModelInterface, inputs: Sequence[TensorInfo], shapes: Mapping[str, Shape]
) -> dict[str, Shape]:
    """The `shapes` of those inputs that leave more than their batch open."""
    return {
        x.name: shapes[x.name]
        for x in sharing_sizes(model, inputs)
        if x.shape and any(isinstance(size, str) for size in x.shape[1:])
    }


def spelled_shapes(shapes: Mapping[str, Shape]) -> str:
    """As `--shape` takes them."""
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


def guess_note(guessed: Mapping[str, Shape]) -> str:
    step = advice("choose others with --shape")
    return f"The model leaves sizes open, so this used {spelled_shapes(guessed)}. {step}"


def wrong_guess(guessed: Mapping[str, Shape], reason: object) -> InputError:
    step = advice("give sizes that it takes with --shape NAME=1x2x3", "pass --input")
    return InputError(
        f"the model leaves sizes open, and fails at {spelled_shapes(guessed)}. {step}\n{reason}"
    )


@dataclass(frozen=True)
class SizedModel:
    """A model with `any_shapes`, for the tools that need its layers but no input."""

    model: Model
    frozen: Mapping[str, Array]
    shapes: Mapping[str, Shape]
    guessed: Mapping[str, Shape]

    @staticmethod
    def of(
        model: Model,
        shapes: Mapping[str, Sequence[int]] | None,
        constants: Mapping[str, ArrayLike] | None,
    ) -> SizedModel:
        frozen = checked_constants(model, constants or {})
        sizes = any_shapes(model, shapes or {}, frozen)
        guessed = guessed_shapes(model, unfrozen_inputs(model, shapes or {}, frozen), sizes)
        return SizedModel(model, frozen, sizes, guessed)

    def read(self) -> Graph:
        try:
            return self.model.read(self.shapes, self.frozen)
        except InvalidModelError as error:
            if self.guessed:  # it may be valid at other sizes
                raise wrong_guess(self.guessed, error) from None
            raise
