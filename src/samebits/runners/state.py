"""Runtimes that treat a model's state as its callers would: pass it along, or reset it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from samebits.ir import Array
from samebits.runners.runtime import Feedback, Runtime


@dataclass(eq=False)
class FeedingBack(Runtime):
    """Keeps the state, so `run` takes only the other inputs.

    It returns the outputs that are not hidden, and then the new value of each state.
    """

    runtime: Runtime
    feedback: Sequence[Feedback]

    def __post_init__(self) -> None:
        self._state = {x: x.initial for x in self.feedback}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        arrays = list(inputs.items())
        for x in sorted(self.feedback, key=lambda x: x.input_position):
            arrays.insert(x.input_position, (x.input, self._state[x]))
        outputs = self.runtime.run(dict(arrays))
        self._state = {x: _newest(outputs[x.output_position], x.initial) for x in self.feedback}
        hidden = {x.output_position for x in self.feedback if x.hidden}
        return [*(y for at, y in enumerate(outputs) if at not in hidden), *self._state.values()]

    def watched(self) -> dict[str, Array]:
        return self.runtime.watched()


class Resetting(Runtime):
    """Loads the model for each run, which is the one way to reset every runtime."""

    def __init__(self, load: Callable[[], Runtime]):
        self._load, self._runtime, self._is_used = load, load(), False

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        self._runtime, self._is_used = self._load() if self._is_used else self._runtime, True
        return self._runtime.run(inputs)

    def watched(self) -> dict[str, Array]:
        return self._runtime.watched()


def _newest(output: Array, like: Array) -> Array:
    """A cache that grows drops its oldest entries, so that every call has the same shapes."""
    if output.size != like.size:
        output = output[tuple(slice(have - n, None) for have, n in zip(output.shape, like.shape))]
    return output.reshape(like.shape).copy()
