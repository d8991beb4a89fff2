"""One side (A or B) of a comparison: a model, its runner, and the tensors that running it gave."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from samebits.content import using
from samebits.errors import InvalidModelError, UnsupportedError
from samebits.formats.interface import ModelInterface
from samebits.formats.refusals import NeedsSessionError
from samebits.ir import Array, Graph, Node, State, Value
from samebits.layers.lstm import Lstm
from samebits.loader import ModelSource, Source
from samebits.numerics.profiles import Profile, profile_named
from samebits.runners import (
    Job,
    RunFailure,
    Runner,
    RunResult,
    execute,
    runner_named,
    split_runner,
)
from samebits.runners.isolation import stop_children
from samebits.runners.own import read_for
from samebits.runners.runtime import Feedback
from samebits.runners.table import DUMP
from samebits.tools.diagnose.capture.dumps.files import TENSOR_SUFFIXES, Dump
from samebits.tools.diagnose.capture.dumps.forms import DumpPrecision
from samebits.tools.diagnose.capture.dumps.reading import read_dump
from samebits.tools.diagnose.capture.staged import in_stages
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.file_tensors import as_value, labelled
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.normal_form import normal_form
from samebits.tools.diagnose.graph.subgraphs import Subgraph

Feed = Mapping[str, Array]

_MANY_BYTES = 32 << 20  # of all of a model's tensors


@dataclass(frozen=True)
class RunSpec:
    """A parsed `MODEL@RUNNER`. `runner` is None for a dump, and a default unless explicit.

    `feedback` is explicit state that the runner keeps, as if the model did. With `resets`, the
    runner clears the model's own state before each call.
    """

    source: Source
    runner: Runner | None
    dump: Path | None = None
    explicit_runner: bool = False
    dump_form: str | None = None
    feedback: Sequence[Feedback] = ()
    in_normal_form: bool = False  # for comparing it with another file
    resets: bool = False

    @staticmethod
    def parse(
        given: ModelSource | RunSpec,
        before: Source | None = None,
        numerics: str | None = None,
        floats: str | None = None,
    ) -> RunSpec:
        """A bare `@RUNNER` stands for the model `before`."""
        if isinstance(given, RunSpec):
            return given
        name: str | None
        if before and isinstance(given, str) and given[:1] == "@" and not Path(given).exists():
            source, name = before, given[1:]
        else:
            model, name = split_runner(given) if isinstance(given, str | Path) else (given, None)
            arithmetic = (before.numerics, before.floats) if before else (numerics, floats)
            source = Source(model, *arithmetic)
        if name and name.startswith(DUMP):
            return RunSpec(source, None, Path(name.removeprefix(DUMP)).expanduser(), True)
        return RunSpec(source, runner_named(name, source.model.format), None, name is not None)

    @property
    def file(self) -> str:
        return str(self.source.path or f"the {self.source.model.format} model")

    @cached_property
    def interface(self) -> ModelInterface:
        """The model's inputs and outputs, without the runner's state or what `instrument` added."""
        model, kept = copy.copy(self.source.model), {x.input for x in self.feedback}
        hidden = {x.output for x in self.feedback if x.hidden} | {*model.added_outputs}
        model.inputs = [info for info in model.inputs if info.name not in kept]
        model.outputs = [info for info in model.outputs if info.name not in hidden]
        return model

    def read(self, feed: Feed, frozen: Collection[str]) -> Graph:
        """The model graph for inputs like these, in which `feedback` is state."""
        initial = {x.input: x.initial for x in self.feedback}
        graph = read_for(self.source.model, {**feed, **initial}, frozen)
        if not (self.feedback or self.source.model.added_outputs):
            return graph
        states = (
            State(x.output, x.initial, graph.inputs[x.input], graph.outputs[x.output])
            for x in self.feedback
        )
        return replace(
            graph,
            inputs={name: x for name, x in graph.inputs.items() if name not in initial},
            outputs={info.name: graph.outputs[info.name] for info in self.interface.outputs},
            states=(*graph.states, *states),
        )

    def job(self, frozen: Collection[str], watch: Sequence[str] = ()) -> Job:
        job = Job.of(self.source, watch, tuple(frozen))
        return replace(job, feedback=self.feedback, resets=self.resets)

    def has_file_of(self, other: RunSpec) -> bool:
        return self.source.content == other.source.content

    @property
    def runner_name(self) -> str:
        return self.runner.name if self.runner else f"{DUMP}{self.dump}"

    @property
    def profile(self) -> Profile:
        """The user's `numerics` apply to our back ends and to a dump, and not to other runtimes."""
        if self.runner is None or self.runner.package is None:
            return self.source.profile
        return profile_named(self.runner.numerics or self.source.model.default_numerics)

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that were read: the model's, and the dump's tensors."""
        dumped = (self.dump, *self.dump.rglob("*")) if self.dump else ()
        return (*self.source.files, *(x for x in dumped if x.suffix.lower() in TENSOR_SUFFIXES))

    def open_dump(self, graph: Graph | None = None) -> Dump:
        assert self.dump is not None
        return Dump(self.dump, self.source.model, graph)

    def __str__(self) -> str:
        return f"{self.file}@{self.runner_name}"


@dataclass(eq=False)
class RunTrace:
    """The tensors of one run. Any that was not `observed` is computed from those that were.

    `rules` has the profile that reproduced each node's bits. `previous` is the preceding run.
    `precision` has the tensors that a dump holds in fewer digits than the model does.
    """

    network: EditableNetwork
    observed: dict[Value, Array]
    rules: dict[Node, Profile]
    previous: RunTrace | None = None
    precision: dict[Value, DumpPrecision] = field(default_factory=dict)
    reproduced: set[Value] = field(default_factory=set)  # bit for bit, by a rounding rule
    _filled: dict[Value, Array] = field(default_factory=dict)

    @property
    def is_replayed(self) -> bool:
        """Whether nothing but the inputs was observed."""
        return not any(value.node for value in self.observed)

    def stored(self, value: Value) -> Array:
        if value.data is not None:
            return value.data
        if value in self.observed:
            using(value.type.nbytes)
            return self.observed[value]
        if value not in self._filled:
            self._filled[value] = self._compute(value)
        return self._filled[value]

    def dequantized(self, value: Value) -> Array:
        return dequantize(self.stored(value), value.type)

    def settle(self) -> None:
        """Computes the new state now, so that a later run need not recurse through every run."""
        for state in self.network.graph.states:
            self.stored(state.update)

    def _compute(self, value: Value) -> Array:
        for state in self.network.graph.states:
            if state.value is value:
                return self.previous.stored(state.update) if self.previous else state.initial
        subgraph = self.network.subgraph(value, self.observed.keys() | self._filled.keys())
        if not subgraph.nodes:  # it depends on constants alone
            return replace(subgraph, inputs=()).run_exact([])
        return self.run(subgraph, [self.stored(x) for x in subgraph.inputs])

    def run(self, subgraph: Subgraph, stored: Sequence[Array]) -> Array:
        """This side's result for other stored inputs: exact for integers, and close for floats."""
        if subgraph.is_float:
            arrays = [dequantize(x, value.type) for x, value in zip(stored, subgraph.inputs)]
            return quantize(subgraph.evaluate(arrays), subgraph.output.type)
        seen = (self.rules[x.original] for x in subgraph.anchors if x.original in self.rules)
        return subgraph.run_exact(stored, next(seen, None))


class Side:
    """A model, read for the shapes of `feed`, and what running it gave.

    The `frozen` inputs count as constants. `like` is a side with the same file, to share its graph.

    Attributes:
        network: None if samebits cannot read the file as one graph. `read_error` then says why.
        outputs: those of each call, when it is run as a user would run it.
        traces: the tensors of each call, when they are watched.
        shows: what is taken from the runner. The other tensors are computed from the file.
    """

    def __init__(
        self, spec: RunSpec, feed: Feed, frozen: Collection[str] = (), like: Side | None = None
    ):
        self.spec, self.frozen = spec, tuple(name for name in frozen if name in feed)
        self.network: EditableNetwork | None = None
        self.read_error: str | None = None
        self.has_stages = False
        self.outputs: list[dict[str, Array]] = []
        self.traces: list[RunTrace] = []
        self.failure: RunFailure | None = None
        self.notes: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the file's tensors that were observed
        self.shows: Literal["tensors", "outputs", "nothing"] = "tensors"

        # A runtime that saturates an LSTM's gates has a fault, so the replay must not copy it.
        profile = replace(spec.profile, lstm_sum="wide")
        if like is not None:
            self.network = like.network and like.network.with_profile(profile)
            self.read_error, self.has_stages = like.read_error, like.has_stages
        else:
            self._read(feed, profile)
        if self.has_stages and spec.runner:
            self.spec = replace(spec, runner=in_stages(spec.runner))

    def _read(self, feed: Feed, profile: Profile) -> None:
        spec = self.spec
        try:
            graph = spec.read(feed, self.frozen)
            graph = normal_form(graph) if spec.in_normal_form else graph
            self.network = EditableNetwork(graph, profile, spec.source.model)
        except (UnsupportedError, InvalidModelError) as error:
            self.has_stages = isinstance(error, NeedsSessionError)
            if spec.runner is None or not (spec.runner.package or self.has_stages):
                raise
            self.read_error = str(error)

    @property
    def is_stateful(self) -> bool:
        if self.network is None:
            return self.spec.source.model.may_have_state
        return bool(self.network.graph.states) and not self.spec.resets

    def again(self) -> Side:
        """The same side, yet to be run."""
        other = copy.copy(self)
        other.outputs, other.traces, other.failure, other.shapes = [], [], None, {}
        other.notes = list(self.notes)
        return other

    def job(self, watch: Sequence[str] = ()) -> Job:
        return self.spec.job(self.frozen, watch)

    def execute(self, feeds: Sequence[Feed], timeout: float) -> list[RunResult] | RunFailure:
        """Runs as a user would, and keeps nothing."""
        assert self.spec.runner is not None
        return execute(self.spec.runner, self.job(), feeds, timeout)

    def by_name(self, result: RunResult) -> dict[str, Array]:
        return {info.name: y for info, y in zip(self.spec.interface.outputs, result.outputs)}

    def run(
        self,
        feeds: Sequence[Feed],
        timeout: float,
        plain: list[RunResult] | RunFailure | None = None,
    ) -> None:
        """Runs as a user would, for `outputs`, and again with all tensors watched, for `traces`.

        `plain` is what the first of those runs gave, if it has been made already.
        """
        runner, graph = self.spec.runner, self.network and self.network.graph
        if runner is None:
            self._load_dump(feeds[0])
            return
        names = []
        if graph and self.shows == "tensors":  # a runtime can show an LSTM's state too
            states = (state.name for state in graph.states if isinstance(state.update.op, Lstm))
            names = [*labelled(graph), *states]
        plain = plain or self.execute(feeds, timeout)
        if isinstance(plain, RunFailure):
            self.failure = plain
            self._record(feeds, [RunResult([])] * len(feeds))
            return
        self.outputs = list(map(self.by_name, plain))
        if graph and sum(y.type.nbytes for x in graph.nodes for y in x.outputs) > _MANY_BYTES:
            stop_children()  # the idle ones still hold memory for such a model
        watched = execute(runner, self.job(names), feeds, timeout) if names else plain
        if isinstance(watched, RunFailure):
            self.notes.append(
                f"{runner.name} could not show its inner tensors ({watched.message}), so only its "
                "outputs were judged."
            )
            watched = plain
        self._record(feeds, [RunResult([])] * len(feeds) if self.shows == "nothing" else watched)

    def _load_dump(self, feed: Feed) -> None:
        if self.network is None:
            raise UnsupportedError(f"a dump needs a model that samebits reads: {self.read_error}")
        graph = self.network.graph
        dump = read_dump(self.spec.open_dump(graph), self.network, feed, self.spec.dump_form)
        ends = (*graph.outputs.items(), *graph.inputs.items())
        tensors = dump.tensors
        tensors |= {name: tensors[name].reshape(x.shape) for name, x in ends if name in tensors}
        self.outputs = [{name: tensors[name] for name in graph.outputs if name in tensors}]
        self._record([{**feed, **tensors}], [RunResult([], tensors)])
        self.traces[-1].precision = dump.precision
        self.notes += [*dump.notes, *dump.doubts]

    def _record(self, feeds: Sequence[Feed], results: Sequence[RunResult]) -> None:
        """Appends a `RunTrace` for each run, from the tensors that the runner returned."""
        if self.network is None:
            return
        graph, rules = self.network.graph, dict[Node, Profile]()
        holders = labelled(graph) | {state.name: [state.update] for state in graph.states}
        for feed, result in zip(feeds, results):
            observed = {value: feed[name] for name, value in graph.inputs.items()}
            ends = dict(zip(graph.outputs, result.outputs))
            ends |= {name: y for name, y in result.tensors.items() if name in graph.outputs}
            added = zip(reversed(self.spec.source.model.added_outputs), reversed(result.outputs))
            for name, tensor in (*added, *result.tensors.items()):
                for value in holders.get(name, ()):
                    if (tensor.size, tensor.dtype) == (value.type.size, value.dtype.numpy):
                        observed[value] = as_value(tensor, value)
            for name, tensor in ends.items():
                if isinstance(tensor, np.ndarray) and tensor.size == graph.outputs[name].type.size:
                    observed[graph.outputs[name]] = tensor.reshape(graph.outputs[name].shape)
            seen = {**result.tensors, **ends, **feed}
            self.shapes |= {name: np.shape(x) for name, x in seen.items()}
            previous = self.traces[-1] if self.traces else None
            if previous:
                previous.settle()
            self.traces.append(RunTrace(self.network, observed, rules, previous))
