"""A source file seen as a list of nodes, any of which can be saved as a model of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SourceNode:
    """`inputs` leaves out the file's constants, and its `variables`, which hold state between runs.

    `locations` are the names under which `Refusals` reports this node and those nested in it.
    """

    position: int
    operator: str
    locations: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variables: tuple[str, ...] = ()


class Partitioner(ABC):
    runtime: str
    """What messages call the runtime that runs the nodes which samebits refuses."""
    runner: str
    """The name of that runtime's runner."""
    nodes: Sequence[SourceNode]
    """In order of execution."""
    opaque: Container[str]
    """The tensors of types that no back end can hold."""

    @abstractmethod
    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> bytes:
        """A model of just these nodes. Its inputs have the types of `inputs`, and any size."""
