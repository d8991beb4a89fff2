"""The interface that every way of running a model has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from samebits.ir import Array, TensorInfo

GraphState = Sequence[tuple[TensorInfo, Array]]
"""A model's own state, such as TFLite's variables. It is empty until a run has finished."""


class Fallback(NamedTuple):
    """A node that runs in another runtime, which is outside the promise of the same bits."""

    node: str
    operator: str
    reason: str
    runtime: str


class Plan(ABC):
    """Runs a model as one graph, or as several."""

    fallbacks: Sequence[Fallback] = ()

    @abstractmethod
    def run(self, inputs: Mapping[str, ArrayLike], runs: int) -> dict[str, Array]:
        """Check the inputs and run. The number of earlier `runs` chooses the random numbers."""

    def get_state(self) -> GraphState:
        return ()

    def reset(self, state: GraphState = ()) -> None:
        """Go on from what `get_state` gave, or else from the model's initial state."""
        assert not state
