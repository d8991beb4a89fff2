"""State as pairs of an input and an output, for formats that have no variables."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from samebits.formats.names import Names
from samebits.ir import Array, Graph, constant


@dataclass(frozen=True, eq=False)
class WrittenState:
    """Each run's `output` is the next one's `input`. The first run takes `initial`.

    Unless that is one number repeated, the file also gives it as the output `initial_output`.
    """

    input: str
    output: str
    initial: Array = field(repr=False)
    initial_output: str | None = None


def with_state_as_pairs(graph: Graph) -> tuple[Graph, list[WrittenState]]:
    """The pairs come after the graph's own inputs and outputs."""
    inputs, outputs, pairs = dict(graph.inputs), dict(graph.outputs), []
    unique = Names(["", *inputs, *outputs]).unique
    for state in graph.states:
        inputs[name := unique(state.name)] = state.value
        outputs[update := unique(f"{name}.next")] = state.update
        pairs.append(WrittenState(name, update, state.initial))
    for at, (state, pair) in enumerate(zip(graph.states, pairs)):
        if np.unique(state.initial).size > 1:
            name = unique(f"{pair.input}.initial")
            outputs[name] = constant(state.initial, state.value.dtype, state.value.quantization)
            pairs[at] = replace(pair, initial_output=name)
    return replace(graph, inputs=inputs, outputs=outputs, states=()), pairs
