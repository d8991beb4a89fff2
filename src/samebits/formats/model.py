"""The interface that the reader of every format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from samebits.errors import (
    InputError,
    support,
)
from samebits.errors.advice import advice
from samebits.formats.ops.operands import NeedsValuesError, refuse_failing_constants
from samebits.formats.snapshot import Snapshot
from samebits.ir import (
    Array,
    DType,
    Graph,
    Label,
    Shape,
    TensorInfo,
    TensorType,
    Value,
    constant,
)


class SignatureKeys(NamedTuple):
    """A TFLite signature: its own key, and the name of the input or output for each key in it."""

    key: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Model(ABC):
    """A parsed file. It becomes a graph once the shapes of its inputs are known."""

    format: ClassVar[str]

    default_numerics: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    aliases: Mapping[str, str] = {}
    """Other accepted names for inputs and outputs."""
    signatures: Sequence[SignatureKeys] = ()
    repeated_outputs: Sequence[str] = ()
    """Names that the file lists more than once. Each is one output, at its first position."""
    resizable: Mapping[str, frozenset[int]] = {}
    """Axes of inputs that have a declared size, but accept any."""
    external: Snapshot = Snapshot()
    """Other files that hold part of the model."""

    binary: bytes | None = None
    """For a file in a text format: the model as other runtimes need it."""

    @property
    def dependencies(self) -> Sequence[Path]:
        return self.external.paths

    @abstractmethod
    def build(self, inputs: Mapping[str, Value]) -> Graph:
        """The canonical model graph, given a value for each input. Constants are not inputs."""

    @abstractmethod
    def operator_names(self) -> Iterable[str]:
        """One for each node in the file, as its format spells it. This needs no shapes."""

    def check_interface(self) -> None:  # noqa: B027
        """Refuse inputs and outputs that the back ends cannot hold, whatever their shapes."""

    @property
    def extensible(self) -> bool:
        """Whether users' code could change what the model means. If not, it has no fingerprint."""
        return False

    def fingerprint(self, shapes: Mapping[str, Shape], constants: Mapping[str, Array]) -> str:
        """Identifies whatever decides the graph, besides these arguments and the model's files."""
        return ""

    def read(
        self,
        shapes: Mapping[str, Shape] | None = None,
        constants: Mapping[str, Array] | None = None,
    ) -> Graph:
        """The model graph for these input shapes, with the inputs in `constants` frozen."""
        inputs = self.input_values(shapes, constants)
        try:
            graph = self.build(inputs)
        except NeedsValuesError as needed:
            for name in needed.names:  # state and what a loop carries have names too
                support(
                    name in inputs and inputs[name].data is None,
                    f"the model's shapes depend on {name!r}, which changes as it runs. "
                    "Export it with fixed shapes.",
                )
            raise
        refuse_failing_constants(graph.nodes)
        return graph

    def input_values(
        self, shapes: Mapping[str, Shape] | None, constants: Mapping[str, Array] | None
    ) -> dict[str, Value]:
        self.check_interface()
        inputs = {}
        for info in self.inputs:
            if constants and info.name in constants:
                value = constant(constants[info.name], DType.of(info.dtype), info.quantization)
            elif (shape := (shapes or {}).get(info.name, info.static_shape)) is not None:
                value = Value(TensorType(DType.of(info.dtype), shape, info.quantization))
            else:
                raise InputError(
                    f"input {info.name!r} is {info}, which leaves its shape open. "
                    + advice("give it with --shape NAME=1x2x3")
                )
            value.set_label(Label(info.name))
            inputs[info.name] = value
        return inputs


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
