"""Choosing how to run a model, and choosing again when a call shows that it needs another way.

The plans are tried in this order: `InPlaceModel` if it applies, `WholeModel`, `StagedModel` where
the data decides a size, and `SplitModel` if the user allows a fallback. Each is imported when used.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import ArrayLike

from samebits.errors import OUT_OF_MEMORY, BackendError, StateLostError
from samebits.formats.refusals import RefusedError
from samebits.ir import Array
from samebits.ir.state import NotInPlaceError
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel
from samebits.session.plan import GraphState, Plan
from samebits.session.state import HeldState
from samebits.session.variables import Variables
from samebits.session.whole import WholeModel


class RunPlanner(Plan):
    """Runs a model by its present `plan`.

    Attributes:
        outputs: with those that feed `held`, and with their shapes as far as they are known.
    """

    def __init__(
        self,
        model: ConfiguredModel,
        held: HeldState | None = None,
        variables: Variables | None = None,
    ):
        self.model, self.held, self.outputs = model, held, tuple(model.interface.outputs)
        self._is_in_place = bool(held and model.options.backend == "cpu" and not variables)
        self._is_static = False
        self.plan: Plan
        if held and self._is_in_place:
            from samebits.session.in_place import InPlaceModel

            self.plan = InPlaceModel(model, held)
        else:
            self.plan = WholeModel(model, variables)
        try:
            model.source.check_interface()
            self._compile_if_static()
        except RefusedError as refusal:
            self._cut(refusal)
        except MemoryError:
            raise BackendError(OUT_OF_MEMORY) from None

    def _compile_if_static(self) -> None:
        assert isinstance(self.plan, WholeModel)
        try:
            if outputs := self.plan.compile_if_static():
                self.outputs, self._is_static = outputs, True
        except NotInPlaceError:
            self._stop_lending()
            self._compile_if_static()

    def release_source(self) -> None:
        """Free the model's file, if it will hardly be compiled again."""
        if self._is_static and not any(self.model.interface.resizable.values()):
            self.model.source.release()

    def run(self, inputs: Mapping[str, ArrayLike], runs: int) -> dict[str, Array]:
        while True:
            try:
                if self.held is None or self._is_in_place:
                    return self.plan.run(inputs, runs)
                return self.held.pass_through(self.plan, inputs, runs)
            except RefusedError as refusal:
                self._cut(refusal)
            except NotInPlaceError:
                self._stop_lending()

    def get_state(self) -> GraphState:
        return self.plan.get_state()

    def reset(self, state: GraphState = ()) -> None:
        self.plan.reset(state)

    def _stop_lending(self) -> None:
        assert self._is_in_place
        state = self.get_state()
        self.plan, self._is_in_place = WholeModel(self.model), False
        self.plan.reset(state)

    @ieee_mode()
    def _cut(self, refusal: RefusedError) -> None:
        if (plan := self._staged(refusal) or self._split(refusal)) is None:
            raise refusal
        self.plan, self._is_in_place = plan, False

    def _staged(self, refusal: RefusedError) -> Plan | None:
        if not (refusal.waiting and isinstance(self.plan, WholeModel)):
            return None
        parsed = self.model.source.model
        if not (parsed.can_be_staged and (file := parsed.partitioner())):
            return None
        from samebits.session.stages import StagedModel

        if parsed.can_resize:  # such a file has placeholders for the sizes that vary
            self.outputs = tuple(
                replace(y, shape=("?",) * len(y.shape or ())) for y in self.outputs
            )
        return StagedModel(self.model, file, refusal.waiting)

    def _split(self, refusal: RefusedError) -> Plan | None:
        if not self.model.options.fallback or self.plan.fallbacks:
            return None
        if (file := self.model.source.model.partitioner()) is None:
            return None
        if self.plan.get_state():
            raise StateLostError("some nodes would have to run in another runtime")
        from samebits.session.fallback import SplitModel

        return SplitModel(self.model, file, refusal, _planned_part)


def _planned_part(model: ConfiguredModel) -> Plan:
    planner = RunPlanner(model)
    planner.release_source()
    return planner
