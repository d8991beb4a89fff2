"""Running a model as one graph, which is compiled for the calls that it gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from samebits.backends.executable import Executable
from samebits.errors import StateLostError
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.staging import with_counted_axes, without_padding
from samebits.inputs.checking import listed
from samebits.inputs.state import AsState
from samebits.ir import Array, Shape, TensorInfo
from samebits.ir.state import NotInPlaceError
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel
from samebits.session.executables import ExecutableCache
from samebits.session.plan import GraphState, Plan
from samebits.session.specialization import Specialization
from samebits.session.variables import Variables


class WholeModel(Plan):
    """The model has one state, which passes from executable to executable as the shapes change.

    Attributes:
        last_run: the executable that holds that state. It is None after a reset.
    """

    def __init__(self, model: ConfiguredModel, variables: Variables | None = None):
        self._model, self._variables, self.cache = model, variables, ExecutableCache(model)
        self._input_count, self._output_count = len(model.inputs), len(model.interface.outputs)
        self._shape_inputs: list[str] = []  # those whose values decide a shape
        self._bound: Executable | None = None  # to the sizes of the last call
        self._frozen: dict[str, Array] = {}  # that call's values of `_shape_inputs`
        self.last_run: Executable | None = None
        self._next_run: int | None = None  # whose random numbers `last_run` would draw
        self._first_state: GraphState = ()  # while there is no `last_run`

    def compile_if_static(self) -> tuple[TensorInfo, ...] | None:
        """If the declared shapes are enough to compile it, the outputs with their actual shapes."""
        inputs, outputs = self._model.inputs, self._model.interface.outputs
        shapes = {x.name: x.static_shape for x in inputs if x.static_shape is not None}
        if len(shapes) < len(inputs):
            return None
        try:
            self._bound = self.cache.bound_to(self._specialization(shapes, {}))
        except NeedsValuesError as needed:
            self._shape_inputs += needed.names
            return None
        found = with_counted_axes(self._bound.signature.outputs, len(outputs))
        known = {y.name: y.shape for y in found}
        return tuple(replace(y, shape=known.get(y.name, y.shape)) for y in outputs)

    def run(self, inputs: Mapping[str, ArrayLike], runs: int) -> dict[str, Array]:
        executable, arguments = self.prepare(inputs)
        if executable is not self.last_run or runs != self._next_run:
            self._pass_state_to(executable, runs)
        self._next_run = None  # an interrupted run may or may not have drawn its numbers
        shared = self._variables
        results = shared.run(executable, arguments) if shared else executable.run(arguments)
        self.last_run, self._next_run = executable, runs + 1
        outputs = dict(zip(executable.signature.output_names, results))
        if len(outputs) > self._output_count:
            return without_padding(outputs, self._output_count)
        return outputs

    def prepare(self, inputs: Mapping[str, ArrayLike]) -> tuple[Executable, list[Array]]:
        """The executable for these inputs, and its arguments."""
        # Most runs look like the last one, and a small model takes only microseconds.
        if (bound := self._bound) and type(inputs) is dict and len(inputs) == self._input_count:
            arguments = []
            for info in bound.signature.inputs:
                x = inputs.get(info.name)
                if type(x) is not np.ndarray or x.shape != info.shape or x.dtype != info.dtype:
                    break
                arguments.append(x)
            else:
                if not self._frozen or self._has_frozen_values(inputs):
                    return bound, arguments
        with ieee_mode():
            arrays = self._model.checked(inputs)
            executable = self._bind({name: x.shape for name, x in arrays.items()}, arrays)
        return executable, [arrays[info.name] for info in executable.signature.inputs]

    def _has_frozen_values(self, inputs: Mapping[str, ArrayLike]) -> bool:
        for name, known in self._frozen.items():
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.dtype != known.dtype or x.shape != known.shape:
                return False
            if x.tobytes() != known.tobytes():
                return False
        return True

    def _bind(self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]) -> Executable:
        """An executable that is bound to this call. `arrays` leave out any state that is lent."""
        self._bound = None  # the search may bind it to other sizes
        while arrays.keys() >= set(self._shape_inputs):
            frozen = {name: arrays[name].copy() for name in self._shape_inputs}
            try:
                executable = self.cache.bound_to(self._specialization(shapes, frozen))
            except NeedsValuesError as needed:
                self._shape_inputs += needed.names
            else:
                self._bound, self._frozen = executable, frozen
                return executable
        raise NotInPlaceError  # the values of a lent state decide a shape

    def _specialization(
        self, shapes: Mapping[str, Shape], frozen: Mapping[str, Array]
    ) -> Specialization:
        return self.cache.specialization(shapes, frozen, self._lent_state())

    def _lent_state(self) -> AsState | None:
        return None

    def _pass_state_to(self, executable: Executable, runs: int) -> None:
        if executable is not self.last_run:
            if state := self.get_state():
                _set_graph_state(executable, state)
            elif executable.signature.states:
                executable.reset()
        executable.set_seed(self._model.options.seed, runs)

    def get_state(self) -> GraphState:
        if (holder := self.last_run) is None:
            return self._first_state
        signature = holder.signature
        if not signature.states:
            return ()
        return list(zip(signature.states, holder.get_state()))[signature.is_random :]

    def reset(self, state: GraphState = ()) -> None:
        self.last_run, self._first_state = None, state


def _set_graph_state(executable: Executable, state: GraphState) -> None:
    """The state of the random numbers comes first, if there is one, and is left as it is."""
    first = int(executable.signature.is_random)
    have, want = tuple(info for info, _ in state), executable.signature.states[first:]
    if have != want:
        raise StateLostError(f"it is {listed(have)}, and would have to be {listed(want)}")
    executable.set_state([*executable.get_state()[:first], *(value for _, value in state)])
