"""A source file seen as a list of nodes, any of which can be saved as a model of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.content import Content


@dataclass(frozen=True)
class SourceNode:
    """`inputs` leaves out the file's constants, and its `variables`, which hold state between runs.

    `locations` are the names under which `Refusals` reports this node and those nested in it.
    `counts` says that the data decides the shape of a result, as it does for NonZero. `is_repeated`
    says that its results are never passed between stages: each that needs them computes them again.
    """

    position: int
    operator: str
    locations: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variables: tuple[str, ...] = ()
    counts: bool = False
    is_repeated: bool = False


class Branch(NamedTuple):
    """One side of an If as a model. `inputs` maps its names to those outside it."""

    file: Partitioner
    inputs: Mapping[str, str]
    outputs: Sequence[str]


class Choice(NamedTuple):
    """An If. The first of the `operands` is the condition, which indexes `branches`."""

    operands: Sequence[str]
    results: Sequence[str]
    branches: Sequence[Branch]


class Partitioner(ABC):
    runtime: str
    """What messages call the runtime that runs the nodes which samebits refuses."""
    runner: str
    """The name of that runtime's runner."""
    nodes: Sequence[SourceNode]
    """In order of execution."""

    @property
    @abstractmethod
    def opaque(self) -> Container[str]:
        """The tensors of types that no back end can hold."""

    @abstractmethod
    def choice(self, node: SourceNode) -> Choice | None:
        """The node's branches, if it is an If."""

    @abstractmethod
    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> Content:
        """A model of just these nodes. Its inputs have the types of `inputs`, and any size."""
