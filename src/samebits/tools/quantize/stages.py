"""A run in stages, so that the tensors of only one stage are in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from samebits.ir import Array, Graph, Node, Value
from samebits.ir.graph import readers_of
from samebits.layers.layer import data_of

_STAGE_BYTES = 48 << 20
_MOST_STAGES = 8  # since each compiles its own kernels
_KEPT_SHARE = 1 / 8  # of a stage's bytes, that later stages may read


@dataclass(frozen=True, eq=False)
class StageOfRun:
    """Consecutive nodes. Those `results` that are `kept` are outputs, or read by later stages."""

    inputs: Sequence[Value]
    results: Sequence[Value]
    kept: Sequence[Value]


def _bytes(values: Sequence[Value]) -> int:
    return sum(x.type.size * x.dtype.numpy.itemsize for x in values)


def stages_of(graph: Graph) -> list[StageOfRun]:
    """A stage that is large enough ends at the next place where little has to be kept."""
    last_read = {x: readers[-1].serial for x, readers in readers_of(graph).items()}
    total = _bytes([y for node in graph.nodes for y in node.outputs])
    enough, outputs = max(_STAGE_BYTES, total // _MOST_STAGES), set(graph.outputs.values())
    stages, nodes, live, size = list[StageOfRun](), list[Node](), list[Value](), 0
    for node in graph.nodes:
        nodes.append(node)
        size += _bytes(node.outputs)
        live = [x for x in (*live, *node.outputs) if last_read.get(x, -1) > node.serial]
        if node is graph.nodes[-1] or (size >= enough and _bytes(live) <= size * _KEPT_SHARE):
            made = dict.fromkeys(y for x in nodes for y in x.outputs)
            read = dict.fromkeys(x for y in nodes for x in y.inputs)
            inputs = [x for x in read if x not in made and not x.is_constant]
            kept = dict.fromkeys([*live, *(y for y in made if y in outputs)])
            results = [y for y in made if y.dtype.is_float or y in kept]
            stages.append(StageOfRun(inputs, results, list(kept)))
            nodes, live, size = [], [], 0
    return stages


class LazyTensors(Mapping[Value, Array]):
    """The `tensors` of one run. Reading one runs its stage, and forgets the stage before.

    So read them in order, forwards or backwards. `tensors` has the value of the graph for each key,
    and each array passes through `convert`.
    """

    def __init__(
        self,
        tensors: Mapping[Value, Value],
        parameters: Mapping[Value, Array],
        stages: Mapping[Value, StageOfRun],
        run: Callable[[StageOfRun, list[Array]], list[Array]],
        convert: Callable[[Array], Array],
    ):
        self._tensors, self._stages, self._run, self._convert = tensors, stages, run, convert
        self._kept, self._latest = dict(parameters), dict[Value, Array]()

    def computed(self, x: Value) -> Array:
        """One of the tensors, or any output of the graph."""
        if x.is_constant:
            return data_of(x)
        if x not in self._kept and x not in self._latest:
            stage = self._stages[x]
            inputs = list(map(self.computed, stage.inputs))
            self._latest = {}
            self._latest = dict(zip(stage.results, self._run(stage, inputs)))
            self._kept |= {y: self._latest[y] for y in stage.kept}
        return self._kept[x] if x in self._kept else self._latest[x]

    def __getitem__(self, x: Value) -> Array:
        return self._convert(self.computed(self._tensors[x]))

    def __contains__(self, x: object) -> bool:
        return x in self._tensors

    def __iter__(self) -> Iterator[Value]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
