"""The float graph that is being quantised, which each worker makes again from the file."""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.content import release_heap, release_pages
from samebits.errors import InputError
from samebits.formats.ops.random import without_randomness
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Sample
from samebits.ir import Array, Graph, Node, Shape, TensorInfo, Value, kind_of
from samebits.loader import to_tosa
from samebits.numerics.profiles import ONNX, Profile
from samebits.tools.evaluate.sample_runner import PortableModel
from samebits.tools.quantize.preparation import prepare
from samebits.tools.quantize.stages import Stage, Trace, stages_of

Run = Callable[[Mapping[str, Array]], list[Array]]


@dataclass(frozen=True)
class NetworkSpec:
    """What a worker needs to build a `FloatNetwork`. `inputs` are those that the data fills."""

    model: PortableModel
    inputs: Sequence[TensorInfo]
    constants: Mapping[str, Array]
    preprocessing: Preprocessing
    bits: int


class FloatNetwork:
    """`tensors` lists the float tensors. Processes refer to one by its position in that list."""

    def __init__(self, spec: NetworkSpec, shapes: Mapping[str, Shape] | None = None):
        self.spec, source = spec, spec.model.open()
        shapes = shapes or {x.name: x.static_shape or () for x in spec.inputs}
        first = source.model.for_signature(None, shares_variables=False)
        graph = without_randomness(first.read(shapes, spec.constants))
        self.graph, self.signatures = prepare(graph, spec.bits), source.model.signatures
        values = [*self.graph.parameters, *(y for node in self.graph.nodes for y in node.outputs)]
        self.tensors = [x for x in values if x.dtype.is_float and x.type.size]
        self.positions = {x: position for position, x in enumerate(self.tensors)}
        self.readers: dict[Value, list[Node]] = {x: [] for x in self.tensors}
        for node in self.graph.nodes:
            for x in self.readers.keys() & node.inputs:
                self.readers[x].append(node)
        self._builder = InputBuilder(source.model, spec.inputs, spec.preprocessing)
        self._key = source.recipe(shapes, spec.constants).key, spec.bits
        self._programs: dict[Stage, Run] = {}

    def __reduce__(self) -> tuple[type[FloatNetwork], tuple[NetworkSpec]]:
        return FloatNetwork, (self.spec,)

    def feed(self, sample: Sample) -> dict[str, Array]:
        arrays = self._builder(sample)
        for info in self.spec.inputs:
            if arrays[info.name].shape != info.shape:  # the model may take other sizes
                raise InputError(f"its shape differs from {info}, which is being quantised.")
            if kind_of(info.dtype) == "f" and np.isnan(arrays[info.name]).any():
                raise InputError(f"its {info.name!r} holds NaN.")
        return arrays

    def feed_again(self, sample: Sample) -> dict[str, Array]:
        try:
            return self.feed(sample)
        except InputError as error:
            raise InputError(f"the data changed while it was in use: {error} Run again.") from None

    def compile(
        self, graph: Graph, results: Sequence[Value], identity: object, profile: Profile = ONNX
    ) -> Run:
        """A function that gives `results`, starting from the initial state each time.

        `graph` is derived from this network. The `repr` of `identity` tells it apart in the cache.
        """
        exposed = replace(graph, outputs={str(at): y for at, y in enumerate(results)})
        key = hashlib.sha256(repr((self._key, identity, profile.name)).encode()).hexdigest()
        is_large = len(self._stages) > 1
        recipe = Recipe(key, lambda: to_tosa(exposed, profile), maps_weights=is_large)
        executable = CpuExecutable(recipe)
        if is_large:
            gc.collect()  # the lowered graph has cycles, and holds weights
            release_heap()

        def run(inputs: Mapping[str, Array]) -> list[Array]:
            executable.reset()
            found = executable.run([inputs[x.name] for x in executable.signature.inputs])
            if is_large:
                executable.release_arena()
                release_pages()
            return found

        return run

    def observe(
        self, inputs: Mapping[str, Array], convert: Callable[[Array], Array] = np.asarray
    ) -> Trace:
        """All `tensors` of a run from the initial state."""
        parameters = {x: inputs[name] for name, x in self.graph.inputs.items()}
        parameters |= {state.value: state.initial for state in self.graph.states}
        return Trace(self.positions, parameters, self._stage_of, self._run_stage, convert)

    def outputs_in(self, trace: Trace) -> list[Array]:
        return list(map(trace.computed, self.graph.outputs.values()))

    @cached_property
    def _stages(self) -> list[Stage]:
        return stages_of(self.graph)

    @cached_property
    def _stage_of(self) -> dict[Value, Stage]:
        return {y: stage for stage in self._stages for y in stage.results}

    def _run_stage(self, stage: Stage, inputs: Sequence[Array]) -> list[Array]:
        names = list(map(str, range(len(inputs))))
        if stage not in self._programs:
            graph = replace(self.graph, inputs=dict(zip(names, stage.inputs)), states=())
            identity = [len(x.results) for x in self._stages], self._stages.index(stage)
            self._programs[stage] = self.compile(graph, stage.results, identity)
        return self._programs[stage](dict(zip(names, inputs)))


def name_of(x: Value) -> str:
    """What the user can call the layer that makes `x`, or the input `x`."""
    if x.node and x.node.sources:
        first = x.node.sources[0]  # TensorFlow's converter joins the names of all that it fused
        return first.partition(";")[0] or first
    return x.label.name if x.label else "an unnamed layer"
