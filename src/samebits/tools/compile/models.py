"""What a library needs to know about a model, whatever the platform."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from samebits import tosa
from samebits.ir import Array, Graph, Shape, TensorInfo
from samebits.loader import Source, to_tosa
from samebits.session import Session
from samebits.tools.compile.boxes import Sizes
from samebits.tools.compile.covering import Covering, at_end, shape_text
from samebits.tools.compile.origins import Origin
from samebits.tools.compile.ranges import RangedModel
from samebits.tools.compile.self_test import (
    SelfTest,
    quickest_backend,
    record_self_test,
    record_staged_self_test,
    record_stateful_self_test,
)
from samebits.tools.compile.stages import LibraryStages
from samebits.tools.compile.state import LibraryState, StatefulModel


@dataclass(frozen=True)
class LibraryModel:
    """A model as a TOSA graph. With tracing, the graph's extra outputs are the `inner` tensors.

    If it is `ranged` or `staged`, its tensors have their top sizes, and `graph` is its first piece.
    """

    name: str
    graph: Graph
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    inner: tuple[TensorInfo, ...] | None  # None if the model is not traced
    self_test: SelfTest
    ranged: RangedModel | None = None
    sized_tests: tuple[tuple[Sizes, SelfTest], ...] = ()  # they take the place of `self_test`
    staged: LibraryStages | None = None
    origin: Origin = field(default_factory=Origin)
    file_hash: bytes = bytes(32)

    @property
    def file_key(self) -> object:
        """Equal for siblings: the models that are one graph, compiled for different shapes."""
        return self.file_hash, self.origin.hosted.external, self.origin.hosted.graph

    def read_from(self, source: Source, frozen: Mapping[str, Array]) -> LibraryModel:
        """With what the TensorFlow Lite API and the plug-ins need to know of its file."""
        inputs = {x.name for x in self.inputs}
        origin = Origin.of(source.model, self.graph, inputs, frozen)
        return replace(self, origin=origin, file_hash=source.file_digest)

    @property
    def coverings(self) -> Sequence[Covering]:
        """Its parts that have sizes to bind: each stage, or the whole if it has ranges."""
        return self.staged.stages if self.staged else [self.ranged] if self.ranged else []

    @property
    def notices(self) -> list[str]:
        graphs = self.graph, *(piece.graph for x in self.coverings for piece in x.pieces)
        return [notice for graph in graphs for notice in graph.notices]

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        """One for each of the program's memory regions, from `FIRST_TENSOR` on."""
        if self.staged:
            return self.staged.tensors
        return *self.inputs, *self.outputs, *(self.inner or ())

    def describe(self, tensor: TensorInfo) -> str:
        """An input's type with its ranges, or an output's with its sizes at the top of them."""
        if self.staged:
            return str(replace(tensor, shape=(self.staged.shape_text(tensor.name),)))
        if self.ranged and tensor in self.inputs:
            return str(replace(tensor, shape=(shape_text(self.ranged.shapes[tensor.name], ","),)))
        return f"{tensor}{' at the top of the ranges' if self.ranged else ''}"

    @property
    def untraced(self) -> Graph:
        """The graph for a delegate, whose order of kernels would overwrite traced tensors."""
        own = {y.name: self.graph.outputs[y.name] for y in self.outputs}
        return replace(self.graph, outputs=own)


def prepare(
    name: str,
    source: Source,
    shapes: Mapping[str, Shape],
    constants: Mapping[str, Array],
    trace: bool = False,
    state: LibraryState | None = None,
) -> LibraryModel:
    declared = source.model.read(shapes, constants)
    declared = state(declared) if state else declared
    graph = source.to_tosa(declared)
    expected = record_self_test(graph, source.recipe(shapes, constants, state=state).key)
    count = len(declared.outputs)
    if trace:  # after the passes that extra outputs would block, to keep the same bits
        declared = source.legalized(declared) if source.profile.legalize else declared
        declared = _with_inner_tensors(declared)
        graph = to_tosa(declared, source.profile)
    inputs, results = _interface(declared)
    inner = results[count:] if trace else None
    return LibraryModel(name, graph, inputs, results[:count], inner, expected)


def prepare_ranged(name: str, ranged: RangedModel) -> LibraryModel:
    """The self-test expects the bytes that fixed shapes give."""
    source, tests = ranged.source, []
    for sizes in ranged.test_sizes:
        recipe = source.recipe(ranged.shapes_at(sizes), ranged.constants)
        tests.append((sizes, record_self_test(recipe.lower(), recipe.key)))
    inputs, outputs = _interface(source.model.read(ranged.shapes_at(ranged.top), ranged.constants))
    graph, first = ranged.pieces[0].graph, tests[0][1]
    return LibraryModel(name, graph, inputs, outputs, None, first, ranged, tuple(tests))


def prepare_stateful(name: str, model: StatefulModel) -> LibraryModel:
    """The self-test expects the bytes that a session gives."""
    source, graph, tests = model.source, model.pieces[0].graph, []
    for runs in model.test_runs:
        rounds = list(map(model.shapes_at, runs))
        session = Session(
            source,
            backend=quickest_backend([graph]),
            shapes={name: rounds[0][name] for name in model.state.shapes},
            constants=model.constants,
            state={x.name: y.name for x, y in model.state.pairs},
        )
        tests.append((sum(runs, ()), record_stateful_self_test(session, rounds)))
    fullest = source.model.read(model.shapes_at(model.fullest), model.constants)
    (inputs, outputs), top = _interface(model.state(fullest)), at_end(model.inputs, -1)
    inputs = tuple(replace(x, shape=top[x.name]) for x in inputs)
    return LibraryModel(name, graph, inputs, outputs, None, tests[0][1], model, tuple(tests))


def prepare_staged(
    name: str, source: Source, shapes: Mapping[str, Shape], constants: Mapping[str, Array]
) -> LibraryModel:
    """The self-test expects the bytes that a session gives."""
    staged = LibraryStages(source, shapes, constants)
    graphs = [stage.pieces[0].graph for stage in staged.stages]
    session = Session(source, backend=quickest_backend(graphs), shapes=shapes, constants=constants)
    inputs, rest = staged.tensors[: len(shapes)], staged.tensors[len(shapes) :]
    outputs, expected = rest[: len(session.outputs)], record_staged_self_test(session)
    return LibraryModel(name, graphs[0], inputs, outputs, None, expected, staged=staged)


def _interface(graph: Graph) -> list[tuple[TensorInfo, ...]]:
    sides = graph.inputs, graph.outputs
    return [tuple(TensorInfo.of(key, value.type) for key, value in x.items()) for x in sides]


def _with_inner_tensors(graph: Graph) -> Graph:
    """Every tensor of the file that the graph still computes becomes an output, in its layout."""
    labelled = {y.label.name: (y, y.label) for node in graph.nodes for y in node.outputs if y.label}
    inner = {
        name: tosa.transpose(value, label.perm) if label.perm else value
        for name, (value, label) in labelled.items()
        if name not in graph.inputs and name not in graph.outputs
    }
    return replace(graph, outputs={**graph.outputs, **inner})
