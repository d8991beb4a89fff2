"""What a model looks like from outside, which is all that a cached program needs to know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from samebits.ir import TensorInfo


class ModelInterface(Protocol):
    @property
    def default_numerics(self) -> str: ...

    @property
    def inputs(self) -> Sequence[TensorInfo]: ...

    @property
    def outputs(self) -> Sequence[TensorInfo]: ...

    @property
    def aliases(self) -> Mapping[str, str]:
        """Other accepted names for inputs and outputs."""

    @property
    def resizable(self) -> Mapping[str, frozenset[int]]:
        """Axes of inputs that have a declared size, but accept any."""


@dataclass(frozen=True)
class StoredInterface:
    default_numerics: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    aliases: Mapping[str, str]
    resizable: Mapping[str, frozenset[int]]

    @staticmethod
    def to_json(model: ModelInterface) -> list[Any]:
        sides = ([info.to_json() for info in side] for side in (model.inputs, model.outputs))
        resizable = {name: sorted(axes) for name, axes in model.resizable.items()}
        return [model.default_numerics, *sides, dict(model.aliases), resizable]

    @staticmethod
    def from_json(data: list[Any]) -> StoredInterface:
        numerics, inputs, outputs, aliases, resizable = data
        return StoredInterface(
            numerics,
            [TensorInfo.from_json(info) for info in inputs],
            [TensorInfo.from_json(info) for info in outputs],
            aliases,
            {name: frozenset(axes) for name, axes in resizable.items()},
        )
