"""The `reference` back end: each operator's own NumPy evaluation. It defines the bits."""

from collections.abc import Sequence

import numpy as np

from samebits.backends.executable import Executable, GraphSignature, Recipe
from samebits.ir import Array, interpret
from samebits.numerics.float_mode import ieee_mode


def _owned(result: Array) -> Array:
    """A copy. Compiled code stores true as 1, whatever byte it was given, and so does this."""
    values = result.view(np.uint8) if result.dtype == bool else result
    return np.array(values, result.dtype, order="C")


class ReferenceExecutable(Executable):
    _state: list[Array]

    def __init__(self, recipe: Recipe, threads: int = 1):
        self._graph = recipe.lower()
        self.signature = GraphSignature.of(self._graph)
        self.reset()

    @ieee_mode()
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        results = [_owned(y) for y in interpret(self._graph, [*inputs, *self._state])]
        count = len(self.signature.outputs)
        self._state = results[count:]
        return results[:count]

    def reset(self) -> None:
        self._state = [state.initial for state in self._graph.states]

    def get_state(self) -> list[Array]:
        return list(self._state)  # a run replaces these arrays, and never writes to them

    def set_state(self, state: Sequence[Array]) -> None:
        self._state = list(state)
