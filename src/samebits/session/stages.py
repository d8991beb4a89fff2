"""Running a model in stages, where its data decides a size.

The file is cut before each node that needs such a size. A stage is a model of its own, and the
sizes that earlier stages found are just the sizes, or the values, of its inputs. So it compiles
with symbols as any model does, and its guards are checked before it starts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import SizeLimitError, require
from samebits.formats.partitions import Choice, Partitioner, SourceNode
from samebits.formats.refusals import RefusedError
from samebits.ir import Array
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel
from samebits.session.plan import Plan
from samebits.session.specialization import MAY_BE_EMPTY
from samebits.session.subgraphs import inputs_of, with_copies
from samebits.session.whole import WholeModel

Axes = tuple[int | str, ...] | str
"""The axes of a tensor, as a stage declares them. A string stands for each of any number."""


@dataclass
class Stage:
    """It has a model for each set of ranks of its inputs, since a branch may change a rank."""

    nodes: Sequence[SourceNode]
    outputs: Sequence[str]
    inputs: Sequence[str] = ()
    models: dict[tuple[int, ...], WholeModel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.inputs = inputs_of(self.nodes)


@dataclass
class _Branches:
    """An If that runs between two stages. A branch is cut into stages when it is first taken."""

    node: SourceNode
    choice: Choice
    stages: dict[bool, _Stages] = field(default_factory=dict)


class StagedModel(Plan):
    """It has no state besides its random numbers, since a model with state cannot be staged."""

    def __init__(self, model: ConfiguredModel, file: Partitioner, waiting: Collection[str]):
        """`waiting` are the locations of nodes that are already known to need a later stage."""
        axes: dict[str, Axes] = {x.name: x.shape or "?" for x in model.inputs}
        axes |= {name: x.shape for name, x in model.constants.items()}
        outputs = [y.name for y in model.interface.outputs]
        self._model = model
        self._stages = _Stages(model, file, axes, outputs, model.constants, waiting)

    @ieee_mode()
    def run(self, inputs: Mapping[str, ArrayLike], runs: int) -> dict[str, Array]:
        return self._stages.run({**self._model.checked(inputs), **self._model.constants}, runs)


class _Stages:
    """Those of the main graph of the `whole` model, or of a branch in it."""

    def __init__(
        self,
        whole: ConfiguredModel,
        file: Partitioner,
        inputs: Mapping[str, Axes],
        outputs: Sequence[str],
        frozen: Container[str] = (),
        waiting: Collection[str] = (),
    ):
        self._whole, self._file, self._axes = whole, file, dict(inputs)
        self._outputs, self._frozen = outputs, frozen
        defined = {*inputs, *(name for node in file.nodes for name in node.outputs)}
        for name in (name for node in file.nodes for name in node.inputs):
            require(name in defined, f"nothing computes the tensor {name!r}")
        computed = [name for name in outputs if name not in inputs]
        self._parts = split(file, file.nodes, inputs, computed, waiting)

    def run(self, inputs: Mapping[str, Array], runs: int) -> dict[str, Array]:
        values, at = dict(inputs), 0
        while at < len(self._parts):
            if isinstance(part := self._parts[at], _Branches):
                values |= self._run_branch(part, values, runs)
            else:
                try:
                    values |= self._run_stage(part, values, runs)
                except RefusedError as refusal:
                    self._parts[at : at + 1] = self._cut(part, refusal)
                    continue
            at += 1
        return {y: np.copy(values[y]) if y in inputs else values[y] for y in self._outputs}

    def _cut(self, stage: Stage, refusal: RefusedError) -> list[Stage | _Branches]:
        if refusal.too_large:
            raise SizeLimitError(
                f"the data asks for too large a result: {refusal.too_large[0]}. "
                "Correct the input that this size comes from."
            ) from None
        if not refusal.waiting:
            raise refusal
        parts = split(self._file, stage.nodes, self._axes, stage.outputs, refusal.waiting)
        if all(isinstance(x, Stage) for x in parts) and len(parts) < 2:
            raise refusal
        return parts

    def _run_stage(self, stage: Stage, values: Mapping[str, Array], runs: int) -> dict[str, Array]:
        given = {name: values[name] for name in stage.inputs}
        if (ranks := tuple([x.ndim for x in given.values()])) not in stage.models:
            stage.models[ranks] = self._open(stage, given)
        unfrozen = {name: x for name, x in given.items() if name not in self._frozen}
        return stage.models[ranks].run(unfrozen, runs)

    def _open(self, stage: Stage, given: Mapping[str, Array]) -> WholeModel:
        source = self._whole.source.part(self._file.extract(stage.nodes, given, stage.outputs))
        axes = {name: self._axes[name] for name in given}
        shapes = {n: (x,) * given[n].ndim if isinstance(x, str) else x for n, x in axes.items()}
        model = source.model
        model.inputs = [replace(x, shape=shapes[x.name]) for x in model.inputs]
        if model.can_resize:  # even sizes that an earlier stage fixed may then change
            model.resizable = {name: frozenset(range(x.ndim)) for name, x in given.items()}
        constants = {name: x for name, x in given.items() if name in self._frozen}
        source.check_interface()
        opened = WholeModel(self._whole.part(source, constants, is_stage=True))
        static_outputs = opened.compile_if_static()

        counted = {name for node in stage.nodes if node.counts for name in node.outputs}
        follows_counts = any(MAY_BE_EMPTY in shape for shape in shapes.values())
        for y in static_outputs or model.outputs:
            if static_outputs:
                self._axes[y.name] = tuple(MAY_BE_EMPTY if n == "?" else n for n in y.shape or ())
            else:
                self._axes[y.name] = MAY_BE_EMPTY if follows_counts or y.name in counted else "?"
        return opened

    def _run_branch(
        self, branches: _Branches, values: Mapping[str, Array], runs: int
    ) -> dict[str, Array]:
        condition = values[branches.choice.operands[0]]
        require(
            condition.dtype == bool and condition.size == 1,
            f"the condition of node {branches.node.locations[0]!r} must be one bool value",
        )
        branch = branches.choice.branches[taken := bool(condition.item())]
        if taken not in branches.stages:
            axes = {inner: self._axes[outer] for inner, outer in branch.inputs.items()}
            branches.stages[taken] = _Stages(self._whole, branch.file, axes, branch.outputs)
            self._axes |= dict.fromkeys(branches.node.outputs, MAY_BE_EMPTY)
        given = {inner: values[outer] for inner, outer in branch.inputs.items()}
        found = branches.stages[taken].run(given, runs)
        return {outer: found[y].copy() for outer, y in zip(branches.choice.results, branch.outputs)}


def split(
    file: Partitioner,
    nodes: Sequence[SourceNode],
    inputs: Collection[str],
    outputs: Sequence[str],
    waiting: Collection[str],
) -> list[Stage | _Branches]:
    """Each node goes into the earliest stage that it can.

    Constants, shapes and the like are *copied* into every stage that reads them, to fold there.
    """
    members: dict[int, list[SourceNode]] = defaultdict(list)
    branches: dict[int, list[_Branches]] = defaultdict(list)
    copied: dict[str, SourceNode] = {}
    ready: dict[str, int] = {}  # the first stage that can read a tensor
    known: dict[str, int] = {}  # the first that has it as an input, and can take a size from it
    for node in nodes:
        waits = any(location in waiting for location in node.locations)
        first = max((ready.get(name, 0) for name in node.inputs), default=0)
        after = max((known.get(name, 0) for name in node.inputs), default=0)
        if (waits or node.counts) and (choice := file.choice(node)):
            branches[first].append(_Branches(node, choice))
            first = after = first + 1
        elif not node.counts and (node.is_repeated or all(x in copied for x in node.inputs)):
            copied |= dict.fromkeys(node.outputs, node)
            first = after if waits else first
        else:
            members[first := after if waits else first].append(node)
            first, after = first + node.counts, first + 1
        ready |= dict.fromkeys(node.outputs, first)
        known |= dict.fromkeys(node.outputs, after)

    given = {x for node in nodes for x in node.inputs if x not in ready} | set(inputs)
    parts, wanted = list[Stage | _Branches](), dict.fromkeys(outputs)
    last = max([*members, *branches, *(ready.get(name, 0) for name in outputs)], default=0)
    for number in range(last, -1, -1):
        for part in reversed(branches[number]):
            parts.append(part)
            wanted |= dict.fromkeys(part.choice.operands)
        results = [name for node in members[number] for name in node.outputs if name in wanted]
        results += (
            name
            for name in wanted
            if (name in copied or (name not in ready and name not in given))
            and ready.get(name, 0) == number
        )
        if results:
            parts.append(stage := Stage(with_copies(members[number], results, copied), results))
            wanted |= dict.fromkeys(stage.inputs)
    return parts[::-1]
