"""Running the nodes that samebits refuses in ONNX Runtime or LiteRT, and the others in samebits.

The model is cut into partitions, each a model of its own, which run in order. The shapes of a
partition's inputs are known only once those before it have run. If samebits refuses it for those
shapes, it is cut again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samebits.content import Content
from samebits.errors import BackendError, InputError, SamebitsError, StateLostError, support
from samebits.formats.partitions import Partitioner, SourceNode
from samebits.formats.refusals import RefusedError
from samebits.numerics.float_mode import ieee_mode
from samebits.runners import RUNNERS, Job, Runtime
from samebits.session.configuration import ConfiguredModel
from samebits.session.plan import Fallback, GraphState, Plan
from samebits.session.subgraphs import inputs_of, with_copies


@dataclass
class _Partition:
    """Nodes that run together: in the other runtime if `foreign`, and otherwise in samebits."""

    nodes: Sequence[SourceNode]
    foreign: bool
    outputs: Sequence[str] = ()
    content: Content = b""
    shapes: object = None  # of its last inputs, if the other runtime holds its state
    runner: Plan | Runtime | None = None
    has_run: bool = False

    @cached_property
    def inputs(self) -> list[str]:
        return inputs_of(self.nodes)

    @cached_property
    def variables(self) -> set[str]:
        return {name for node in self.nodes for name in node.variables}

    def check_resizable(self) -> None:
        if self.foreign and self.variables and self.has_run:
            raise StateLostError("LiteRT holds it, and clears it when an input is resized")


class SplitModel(Plan):
    """`plan_for` opens each partition that samebits runs, which may itself need stages."""

    def __init__(
        self,
        model: ConfiguredModel,
        file: Partitioner,
        refusal: RefusedError,
        plan_for: Callable[[ConfiguredModel], Plan],
    ):
        self._model, self._file, self._plan_for = model, file, plan_for
        self._outputs = [y.name for y in model.interface.outputs]
        self._last_shapes: object = None
        self._needs_reset = False
        self.fallbacks: list[Fallback] = []
        self._partitions = self._split(_Partition(self._file.nodes, False, self._outputs), refusal)
        model.warn_once([self._notice()])

    def _notice(self) -> str:
        locations = defaultdict(list)
        for node in self.fallbacks:
            locations[node.operator].append(repr(node.node))
        listed = "; ".join(
            f"{operator} at {', '.join(at[:3])}" + (f" and {len(at) - 3} more" if at[3:] else "")
            for operator, at in locations.items()
        )
        return f"{self._file.runtime} runs these nodes, so their bits may vary: {listed}"

    def _foreign_nodes(self, nodes: Sequence[SourceNode], refusal: RefusedError) -> set[SourceNode]:
        reasons = {at: why for why, locations in refusal.locations.items() for at in locations}
        found = set()
        for node in nodes:
            causes = [reasons[at] for at in node.locations if at in reasons]
            if any(name in self._file.opaque for name in node.inputs + node.outputs):
                causes.append(f"{node.operator} with values of a type that no back end holds")
            if causes:
                runtime = self._file.runtime
                self.fallbacks.append(
                    Fallback(node.locations[0], node.operator, causes[0], runtime)
                )
                found.add(node)
        if not found:
            raise refusal
        return found

    def _split(self, whole: _Partition, refusal: RefusedError) -> list[_Partition]:
        """Each node goes into the earliest phase that it can. Even phases run in samebits."""
        foreign = self._foreign_nodes(whole.nodes, refusal)
        phases: dict[int, list[SourceNode]] = defaultdict(list)
        ready: dict[str, int] = {}
        constants: dict[str, SourceNode] = {}
        for node in whole.nodes:
            is_pure = node not in foreign and not node.variables
            if is_pure and all(name in constants for name in node.inputs):
                constants |= dict.fromkeys(node.outputs, node)
                continue
            phase = max((ready.get(name, 0) for name in node.inputs), default=0)
            phase += phase % 2 != (node in foreign)
            phases[phase].append(node)
            ready |= dict.fromkeys(node.outputs, phase)

        # Every partition has its own copy of the constants it reads, so that it can fold them.
        parts, wanted = list[_Partition](), set(whole.outputs)
        available = {*ready, *whole.inputs}
        for phase in sorted(phases, reverse=True):
            outputs = [name for node in phases[phase] for name in node.outputs if name in wanted]
            outputs += [] if parts else [name for name in whole.outputs if name not in available]
            if outputs:
                ordered = with_copies(phases[phase], outputs, constants)
                parts.append(_Partition(ordered, phase % 2 == 1, outputs))
                wanted.update(parts[-1].inputs)
        for name, count in Counter(name for part in parts for name in part.variables).items():
            support(count == 1, f"two parts would need the state {name!r}. Run it all in LiteRT.")
        return parts[::-1]

    @ieee_mode()
    def run(self, inputs: Mapping[str, Any], runs: int) -> dict[str, Any]:
        """If a partition fails, those before it go back to the state that they had."""
        arrays = {**self._model.checked(inputs), **self._model.constants}
        if self._needs_reset:
            raise InputError(
                "a run failed after LiteRT had advanced its part of the model's state, "
                "which cannot be undone. Call reset()."
            )
        with ExitStack() as undo:
            outputs = self._run(arrays, runs, undo)
            undo.pop_all()
        self._model.warn_once([self._notice()])
        return outputs

    def _undo_for(self, part: _Partition) -> Callable[[], None]:
        """A function that undoes the next run of a stateful partition."""
        runner, had_run = part.runner, part.has_run
        own = runner if isinstance(runner, Plan) else None
        state = own.get_state() if own else ()

        def undo() -> None:
            if not had_run:
                part.runner, part.has_run = None, False
            elif own:
                own.reset(state)
            else:
                self._needs_reset = True

        return undo

    def _run(self, inputs: Mapping[str, Any], runs: int, undo: ExitStack) -> dict[str, Any]:
        shapes = [getattr(x, "shape", None) for x in inputs.values()]
        if shapes != self._last_shapes:  # refuse before any partition has advanced its state
            for part in self._partitions:
                part.check_resizable()
        self._last_shapes, values, at = shapes, dict(inputs), 0
        while at < len(self._partitions):
            part = self._partitions[at]
            given = {name: values[name] for name in part.inputs}
            part.content = part.content or self._file.extract(part.nodes, given, part.outputs)
            undo_run = self._undo_for(part) if part.variables else None
            try:
                if part.foreign:
                    values |= self._run_foreign(part, given)
                else:
                    values |= self._run_own(part, given, runs)
            except RefusedError as refusal:
                if part.variables and part.has_run:
                    raise StateLostError(
                        "more nodes would have to run in another runtime"
                    ) from None
                self._partitions[at : at + 1] = self._split(part, refusal)
            else:
                part.has_run, at = True, at + 1
                if undo_run:
                    undo.callback(undo_run)
        return {y: np.copy(values[y]) if y in inputs else values[y] for y in self._outputs}

    def _run_own(self, part: _Partition, inputs: Mapping[str, Any], runs: int) -> dict[str, Any]:
        if part.runner is None:
            source = self._model.source.part(part.content)
            part.runner = self._plan_for(self._model.part(source, {}))
        assert isinstance(part.runner, Plan)
        return part.runner.run(inputs, runs)

    def _run_foreign(self, part: _Partition, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if part.variables and (shapes := [x.shape for x in inputs.values()]) != part.shapes:
            part.check_resizable()
            part.shapes = shapes
        try:
            job = Job(part.content, threads=self._model.options.thread_count)
            part.runner = part.runner or RUNNERS[self._file.runner].load(job)
            assert isinstance(part.runner, Runtime)
            return dict(zip(part.outputs, part.runner.run(inputs), strict=True))
        except SamebitsError:
            raise
        except Exception as error:  # these runtimes have no base class for their errors
            operators = ", ".join(dict.fromkeys(node.operator for node in part.nodes))
            raise BackendError(
                f"{self._file.runtime} cannot run {operators} either: {error}"
            ) from None

    def get_state(self) -> GraphState:
        if any(part.variables and part.has_run for part in self._partitions):
            raise InputError(
                f"the model's state cannot be copied, since {self._file.runtime} runs some of its "
                "nodes. Copy the session before its first run, or call reset() first."
            )
        return ()

    def reset(self, state: GraphState = ()) -> None:
        super().reset(state)
        self._needs_reset = False
        for part in self._partitions:
            if part.foreign or part.variables:
                part.runner, part.has_run = None, False
