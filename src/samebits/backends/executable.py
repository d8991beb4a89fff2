"""What a back end is given, and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samebits.ir import Array, Graph, TensorInfo
from samebits.ir.graph import RANDOM_STATE
from samebits.ir.state import FedBack
from samebits.ir.symbols import Symbols


@dataclass(frozen=True)
class Recipe:
    """`lower` makes a TOSA graph. `key` identifies it, so a cache hit need not call `lower`.

    With `symbols`, the graph's sizes vary, and `key` does not cover the symbols' hints. Recipes
    with the same `model_key` have mostly the same weights. With `maps_weights`, they are mapped
    from the cache even if few, so that `release_pages` gives their memory back between runs.
    """

    key: str
    lower: Callable[[], Graph]
    symbols: Symbols | None = None
    model_key: str = ""
    maps_weights: bool = False


@dataclass(frozen=True)
class GraphSignature:
    """The inputs, outputs and state of a graph, and its notices."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[TensorInfo, ...]
    notices: tuple[str, ...]

    @staticmethod
    def of(graph: Graph) -> GraphSignature:
        inputs, outputs = (
            tuple(TensorInfo.of(name, value.type) for name, value in values.items())
            for values in (graph.inputs, graph.outputs)
        )
        own = (state for state in graph.states if not FedBack.is_lent(state))
        states = tuple(TensorInfo.of(state.name, state.value.type) for state in own)
        return GraphSignature(inputs, outputs, states, graph.notices)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.outputs)

    @property
    def is_random(self) -> bool:
        return bool(self.states) and self.states[0].name == RANDOM_STATE

    def to_json(self) -> list[Any]:
        sides = ([x.to_json() for x in side] for side in (self.inputs, self.outputs, self.states))
        return [*sides, self.notices]

    @staticmethod
    def from_json(data: list[Any]) -> GraphSignature:
        inputs, outputs, states = (tuple(map(TensorInfo.from_json, side)) for side in data[:3])
        return GraphSignature(inputs, outputs, states, tuple(data[3]))


class Executable(ABC):
    """One graph, ready to run, with its own state. Only one thread may use it at a time."""

    signature: GraphSignature

    def bind(self, sizes: Sequence[int]) -> str | None:
        """Give the recipe's symbols these values, for the next runs and in `signature`.

        If the code does not serve them, nothing changes, and the result says what it assumes.
        """
        return None

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """New arrays that the caller owns. The inputs have exactly the signature's types."""

    @abstractmethod
    def reset(self) -> None:
        """Return to the initial state."""

    def set_seed(self, seed: int, runs: int = 0) -> None:
        """Choose the random numbers, as if `runs` had drawn theirs, until the next `reset`."""
        if self.signature.is_random:
            generator = np.array([seed, runs], np.uint64).view(np.int64)
            self.set_state([generator, *self.get_state()[1:]])

    @abstractmethod
    def get_state(self) -> list[Array]:
        """The value of each of the signature's `states`. Later runs do not change these arrays."""

    @abstractmethod
    def set_state(self, state: Sequence[Array]) -> None:
        """Restore what `get_state` gave, on any back end."""
