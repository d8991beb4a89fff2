"""Running a model on `cpu` with the state that a session holds, which it updates in place."""

from __future__ import annotations

from collections.abc import Mapping

from numpy.typing import ArrayLike

from samebits.backends.cpu import CpuExecutable
from samebits.backends.in_place import InPlaceRunner
from samebits.inputs.state import AsState
from samebits.ir import Array
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel
from samebits.session.plan import GraphState
from samebits.session.state import HeldState
from samebits.session.whole import WholeModel


class InPlaceModel(WholeModel):
    """Its `run` takes and gives only the tensors that are not held.

    It raises `NotInPlaceError` if the model turns out to need the state as ordinary inputs.
    """

    def __init__(self, model: ConfiguredModel, held: HeldState):
        super().__init__(model)
        self._held, self._input_count = held, len(held.other_inputs)
        self._runner: InPlaceRunner | None = None  # for runs like the last one

    def run(self, inputs: Mapping[str, ArrayLike], runs: int) -> dict[str, Array]:
        held, runner, arguments = self._held, self._runner, None
        if runner and held.contents and type(inputs) is dict and len(inputs) == self._input_count:
            if not self._frozen or self._has_frozen_values(inputs):
                arguments, buffers = runner.bind(inputs, held.contents), held.contents.buffers
        if runner is None or arguments is None:
            runner, arguments, buffers = self._prepare_runner(inputs)
        if runner.program is not self.last_run or runs != self._next_run:
            self._pass_state_to(runner.program, runs)
        self._next_run = None
        try:
            outputs, held.contents = runner.run(arguments, buffers)
        except BaseException:  # Ctrl-C, or whatever another signal's handler raises
            held.contents = runner.overwritten or held.contents  # half a run would be worse
            raise
        self._runner, self.last_run, self._next_run = runner, runner.program, runs + 1
        return outputs

    @ieee_mode()
    def _prepare_runner(
        self, inputs: Mapping[str, ArrayLike]
    ) -> tuple[InPlaceRunner, list[Array], list[Array]]:
        """For a run that is unlike the last. Also gives its arguments, and its state's buffers."""
        held, self._runner = self._held, None
        arrays, state = held.for_run(inputs)
        shapes = {name: x.shape for name, x in (arrays | state).items()}
        program = self._bind(shapes, arrays)
        assert isinstance(program, CpuExecutable)
        if held.grow_for(program):
            program = self._bind(shapes, arrays)
            assert isinstance(program, CpuExecutable)
        names = [x.name for x in program.signature.inputs]
        call, patterns = self._specialization(shapes, self._frozen), None
        if self.cache.is_general(program, call):
            patterns = [call.patterns[name] for name in (*names, *held.inputs)]
        runner = InPlaceRunner(program, patterns, call.other_sizes, held.capacity)
        return runner, [arrays[name] for name in names], held.lend(state, program)

    def _lent_state(self) -> AsState:
        return AsState(self._held.pairs, self._held.capacity)

    def reset(self, state: GraphState = ()) -> None:
        super().reset(state)
        self._runner = None
