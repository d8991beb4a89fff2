"""A model's inputs and outputs, which are all that a session needs if its program is cached."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.ir import TensorInfo


class ModelInterface:
    """The part of a `Model` that the cache keeps, so that the file need not be parsed again."""

    default_numerics: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    aliases: Mapping[str, str] = {}
    """Other accepted names for inputs and outputs."""
    resizable: Mapping[str, frozenset[int]] = {}
    """Axes of inputs that have a declared size, but accept any."""
    can_resize: bool = False
    """Whether the format's runtime lets a user ask for other sizes along the other axes too."""

    @property
    def input_names(self) -> list[str]:
        """Every name that may stand for an input."""
        return [*(info.name for info in self.inputs), *self.aliases]

    def to_json(self) -> list[Any]:
        sides = ([info.to_json() for info in side] for side in (self.inputs, self.outputs))
        resizable = {name: sorted(axes) for name, axes in self.resizable.items()}
        return [self.default_numerics, *sides, dict(self.aliases), resizable, self.can_resize]

    @staticmethod
    def from_json(data: list[Any]) -> ModelInterface:
        interface = ModelInterface()
        interface.default_numerics, inputs, outputs, interface.aliases, resizable = data[:5]
        interface.can_resize = data[5]
        interface.inputs = list(map(TensorInfo.from_json, inputs))
        interface.outputs = list(map(TensorInfo.from_json, outputs))
        interface.resizable = {name: frozenset(axes) for name, axes in resizable.items()}
        return interface


def open_shape_error(info: TensorInfo) -> InputError:
    """It shows the option to pass, with a letter for each size that is the user's to choose."""
    letters = (n if isinstance(n, int) else "N" for n in info.shape or ())
    example = shlex.quote(f"{info.name}={'x'.join(map(str, letters)) or 'NxN'}")
    step = advice("pass --shape EXAMPLE with a size for each N", "pass --input")
    step = step.replace("EXAMPLE", example, 1)  # advice must not see the user's text
    return InputError(f"input {info.name!r} is {info}, which leaves its shape open. {step}")
