"""A model's inputs and outputs, which are all that a session needs if its program is cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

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
