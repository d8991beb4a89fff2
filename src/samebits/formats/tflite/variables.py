"""Variable tensors and resource variables, which become the graph's states.

In the file an operator overwrites a variable. Here reading goes in the file's order, and keeps
track of which value each variable holds at that point.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import support
from samebits.ir import Graph, State, TensorType, Value
from samebits.ir.rewrite import inline
from samebits.numerics.profiles import MICRO


@dataclass(frozen=True)
class StateVariable:
    """What a tensor of type RESOURCE holds. `scope` tells apart variables of the same name."""

    name: str
    scope: object = field(default=None, repr=False)
    is_tensor: bool = field(default=False, repr=False)

    @property
    def full_name(self) -> str:
        """With its container, if it is a resource variable that has one."""
        return f"{self.scope}:{self.name}" if self.scope and not self.is_tensor else self.name


class VariableTable:
    """What each variable holds at the point that reading has reached.

    `constants` are variables that are known never to change, and so need no state.
    """

    def __init__(self, constants: Mapping[StateVariable, Value]):
        self._constants = constants
        self._states: dict[StateVariable, State] = {}
        self._written: dict[StateVariable, Value] = {}
        self._changed: set[StateVariable] = set()
        self._used: set[StateVariable] = set()

    def read(self, variable: StateVariable, declared: TensorType) -> Value:
        """A variable that nothing has written holds zeros of the `declared` type."""
        self._used.add(variable)
        if variable not in self._states:
            zero = declared.quantization.zero_point if declared.quantization else 0
            initial = np.broadcast_to(np.array(zero, declared.dtype.numpy), declared.shape)
            self._add(variable, Value(declared, data=initial))
        return self[variable]

    def __getitem__(self, variable: StateVariable) -> Value:
        return self._written.get(variable, self._states[variable].value)

    def write(self, variable: StateVariable, value: Value) -> None:
        old = self.read(variable, value.type)
        support(old.type.plain == value.type.plain, "a variable that changes its shape or type")
        self._changed.add(variable)
        self._written[variable] = tosa.annotate(value, old.quantization)

    @contextmanager
    def within(self, values: Mapping[StateVariable, Value]) -> Iterator[dict[StateVariable, Value]]:
        """Start a region from `values`. Its writes are undone, and put in the yielded dict."""
        outer, self._written = self._written, {**self._written, **values}
        before = {variable: self[variable] for variable in self._written}
        written: dict[StateVariable, Value] = {}
        try:
            yield written
            written |= {
                variable: value
                for variable, value in self._written.items()
                if value is not before.get(variable, self._states[variable].value)
            }
        finally:
            self._written = outer

    def initialize(self, assignments: VariableTable) -> None:
        """Take the initial values from `assignments`, the variables that CALL_ONCE has written."""
        states = assignments.states()
        graph = Graph.of([state.value for state in states], [state.update for state in states])
        zeros = [Value(state.value.type, data=state.initial) for state in states]
        # Quantised layers fold to constants only once they are lowered with a profile.
        folded = layers.lower(Graph.of([], inline(graph, zeros)), MICRO).results
        for (variable, state), result in zip(assignments._states.items(), folded):
            support(variable not in self._states, "a variable that has been used already")
            support(result.data is not None, "an initial value that takes a loop to compute")
            self._add(variable, Value(state.value.type, data=result.data))

    def _add(self, variable: StateVariable, initial: Value) -> None:
        assert initial.data is not None
        value = self._constants.get(variable) or Value(initial.type)
        self._states[variable] = State(
            variable.full_name, initial.data, value, value, variable.is_tensor
        )

    def constants(self, shared: Container[str]) -> dict[StateVariable, Value]:
        """The variables that no run writes, with their lasting values.

        Other signatures may write those in `shared`, which matters only if this one reads them.
        """
        return {
            variable: Value(state.value.type, data=state.initial)
            for variable, state in self._states.items()
            if variable not in self._changed
            if variable not in self._used or variable.full_name not in shared
        }

    def states(self) -> tuple[State, ...]:
        return tuple(
            replace(state, update=self[variable])
            for variable, state in self._states.items()
            if variable not in self._constants
        )
