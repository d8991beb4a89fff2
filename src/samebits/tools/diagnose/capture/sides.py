"""One side of a comparison: a model, what runs it, and the tensors that the run gave."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError
from samebits.ir import Array, Graph, Node, TensorType, Value
from samebits.layers.lstm import Lstm
from samebits.loader import ModelSource, Source
from samebits.numerics.profiles import Profile, profile_named
from samebits.runners import Job, RunFailure, Runner, RunResult, execute, runner_named, split_runner
from samebits.runners.own import read_for
from samebits.runners.table import DUMP
from samebits.tools.diagnose.capture.dumps import TENSOR_SUFFIXES, Dump
from samebits.tools.diagnose.graph.dequantized import to_real, to_stored
from samebits.tools.diagnose.graph.subgraphs import Network, Segment

Feed = Mapping[str, Array]
Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of the work that is finished."""


@dataclass(frozen=True)
class Subject:
    """`MODEL@RUNNER`, parsed. `runner` is None for a dump, and `chosen` if it was not a default."""

    source: Source
    runner: Runner | None
    dump: Path | None = None
    chosen: bool = False

    @staticmethod
    def parse(given: ModelSource | Subject, before: Source | None = None) -> Subject:
        """A bare `@RUNNER` stands for the model `before`."""
        if isinstance(given, Subject):
            return given
        name: str | None
        if before and isinstance(given, str) and given[:1] == "@" and not Path(given).exists():
            source, name = before, given[1:]
        else:
            model, name = split_runner(given) if isinstance(given, str | Path) else (given, None)
            source = Source(model)
        if name and name.startswith(DUMP):
            return Subject(source, None, Path(name.removeprefix(DUMP)).expanduser(), True)
        return Subject(source, runner_named(name, source.model.format), None, name is not None)

    @property
    def file(self) -> str:
        return str(self.source.path or f"the {self.source.model.format} model")

    @property
    def runner_name(self) -> str:
        return self.runner.name if self.runner else f"{DUMP}{self.dump}"

    @property
    def profile(self) -> Profile:
        numerics = self.runner and self.runner.numerics
        return profile_named(numerics) if numerics else self.source.profile

    @property
    def files(self) -> tuple[Path, ...]:
        """Those of the model, and the tensors of its dump."""
        dumped = self.dump.rglob("*") if self.dump else ()
        return (*self.source.files, *(x for x in dumped if x.suffix.lower() in TENSOR_SUFFIXES))

    def open_dump(self, graph: Graph | None = None) -> Dump:
        assert self.dump is not None
        model = self.source.model
        return Dump(self.dump, model.tensor_names(graph), model.has_tensor_indices)

    def __str__(self) -> str:
        return f"{self.file}@{self.runner_name}"


def same_bits(a: Iterable[Array], b: Iterable[Array]) -> bool:
    return all(np.array_equal(x, y, np.asarray(x).dtype.kind == "f") for x, y in zip(a, b))


def labelled(graph: Graph) -> dict[str, list[Value]]:
    """The values that hold each of the file's tensors: a view shares its operand's label."""
    found: dict[str, list[Value]] = {}
    for node in graph.nodes:
        for value in node.outputs:
            if value.label:
                found.setdefault(value.label.name, []).append(value)
    return found


def _type_in_file(value: Value) -> TensorType:
    if not (value.label and value.label.perm):
        return value.type
    return tosa.transpose(value, value.label.perm).type


def as_value(tensor: Array, value: Value) -> Array:
    """A tensor of the file, laid out as the value that is labelled with it."""
    perm = value.label.perm if value.label else None
    if perm is None:
        return tensor.reshape(value.shape)
    return tensor.reshape([value.shape[axis] for axis in perm]).transpose(tosa.inverse(perm))


@dataclass(eq=False)
class Trace:
    """The stored values of one run. What the runner did not show is computed from what it did.

    `rules` holds the arithmetic that was seen to reproduce each node.
    """

    network: Network
    observed: dict[Value, Array]
    rules: dict[Node, Profile]
    previous: Trace | None = None
    _filled: dict[Value, Array] = field(default_factory=dict)

    @property
    def is_replayed(self) -> bool:
        """Whether nothing but the inputs was observed."""
        return not any(value.node for value in self.observed)

    def stored(self, value: Value) -> Array:
        if value.data is not None:
            return value.data
        if value in self.observed:
            return self.observed[value]
        if value not in self._filled:
            self._filled[value] = self._compute(value)
        return self._filled[value]

    def real(self, value: Value) -> Array:
        return to_real(self.stored(value), value.type)

    def _compute(self, value: Value) -> Array:
        for state in self.network.graph.states:
            if state.value is value:
                return self.previous.stored(state.update) if self.previous else state.initial
        segment = self.network.segment(value, self.observed.keys() | self._filled.keys())
        if not segment.steps:  # it depends on constants alone
            return replace(segment, inputs=()).replay([])
        return self.run(segment, [self.stored(x) for x in segment.inputs])

    def run(self, segment: Segment, stored: Sequence[Array]) -> Array:
        """What this side makes of other inputs. Integers are exact; floats are only close."""
        if segment.is_float:
            reals = [to_real(x, value.type) for x, value in zip(stored, segment.inputs)]
            return to_stored(segment.evaluate(reals), segment.output.type)
        seen = (self.rules[step.node] for step in segment.anchors if step.node in self.rules)
        return segment.replay(stored, next(seen, None))


class Side:
    """A subject that has been read for the shapes of `feed`. `unread` says why not, if it was not.

    Args:
        frozen: inputs that count as constants.
        like: a side whose graph to use, since it has the same file.
    """

    def __init__(
        self, subject: Subject, feed: Feed, frozen: Collection[str] = (), like: Side | None = None
    ):
        self.subject, self.frozen = subject, tuple(name for name in frozen if name in feed)
        self.network: Network | None = None
        self.unread: str | None = None
        self.outputs: list[dict[str, Array]] = []
        self.traces: list[Trace] = []
        self.failure: RunFailure | None = None
        self.notes: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the file's tensors, as far as they were seen."""

        # Saturating an LSTM's gates is a fault to find, and not part of what a file means.
        profile = replace(subject.profile, lstm_sum="wide")
        if like is not None:
            self.network, self.unread = like.network and like.network.under(profile), like.unread
            return
        try:
            self.network = Network(read_for(subject.source.model, feed, self.frozen), profile)
        except (UnsupportedError, InvalidModelError) as error:
            if subject.runner is None or subject.runner.package is None:
                raise
            self.unread = str(error)

    def job(self, watch: Sequence[str] = ()) -> Job:
        return Job.of(self.subject.source, watch, self.frozen)

    def run(self, feeds: Sequence[Feed], timeout: float, watch: bool = True) -> None:
        """Run once as a user would, for `outputs`, and once more watched, for `traces`."""
        runner, graph = self.subject.runner, self.network and self.network.graph
        names = list(labelled(graph)) if graph and watch else []
        if graph and watch:  # an LSTM's state is a tensor that a runtime can show
            names += [state.name for state in graph.states if isinstance(state.update.op, Lstm)]
        if runner is None:
            self._load_dump(feeds[0])
            return
        own = runner.package is None  # watching never changes the bits of our back ends
        plain = execute(runner, self.job(names if own else ()), feeds, timeout)
        if isinstance(plain, RunFailure):
            self.failure = plain
            self.record(feeds, [RunResult([])] * len(feeds))
            return
        declared = [info.name for info in self.subject.source.model.outputs]
        self.outputs = [dict(zip(declared, result.outputs)) for result in plain]
        watched = plain if own or not names else execute(runner, self.job(names), feeds, timeout)
        if isinstance(watched, RunFailure):
            self.notes.append(
                f"{runner.name} could not show its inner tensors ({watched.message}), so only its "
                "outputs were judged."
            )
            watched = plain
        self.record(feeds, watched)

    def _load_dump(self, feed: Feed) -> None:
        assert self.network is not None
        graph = self.network.graph
        dump = self.subject.open_dump(graph)
        types = {name: _type_in_file(values[-1]) for name, values in labelled(graph).items()}
        ends = {name: x.type for name, x in (*graph.inputs.items(), *graph.outputs.items())}
        tensors = dump.read(types | ends)
        tensors |= {name: tensors[name].reshape(ends[name].shape) for name in ends.keys() & tensors}
        self.outputs = [{name: tensors[name] for name in graph.outputs if name in tensors}]
        self.record([{**feed, **tensors}], [RunResult([], tensors)])
        if dump.strangers:
            listed = ", ".join(dump.strangers[:3]) + " and more" * (len(dump.strangers) > 3)
            self.notes.append(f"No tensor of the model goes with {listed} in the dump.")

    def record(self, feeds: Sequence[Feed], results: Sequence[RunResult]) -> None:
        if self.network is None:
            return
        graph, rules = self.network.graph, dict[Node, Profile]()
        holders = labelled(graph) | {state.name: [state.update] for state in graph.states}
        for feed, result in zip(feeds, results):
            observed = {value: feed[name] for name, value in graph.inputs.items()}
            ends = dict(zip(graph.outputs, result.outputs))
            ends |= {name: y for name, y in result.tensors.items() if name in graph.outputs}
            for name, tensor in result.tensors.items():
                for value in holders.get(name, ()):
                    if (tensor.size, tensor.dtype) == (value.type.size, value.dtype.numpy):
                        observed[value] = as_value(tensor, value)
            for name, tensor in ends.items():
                if isinstance(tensor, np.ndarray) and tensor.size == graph.outputs[name].type.size:
                    observed[graph.outputs[name]] = tensor.reshape(graph.outputs[name].shape)
            self.shapes |= {
                name: np.shape(x) for name, x in {**result.tensors, **ends, **feed}.items()
            }
            previous = self.traces[-1] if self.traces else None
            self.traces.append(Trace(self.network, observed, rules, previous))
