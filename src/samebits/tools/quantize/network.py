"""The float graph that is being quantised, which each worker makes again from the file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from samebits.errors import InputError, InvalidModelError, UnsupportedError
from samebits.formats.ops.random import without_randomness
from samebits.formats.writing.sizes import Axis
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Sample
from samebits.ir import Array, Graph, Node, TensorInfo, Value, kind_of
from samebits.ir.sizes import with_sizes
from samebits.loader import Source, to_tosa
from samebits.numerics.profiles import ONNX, Profile
from samebits.tools.quantize.preparation import has_narrow_weights, prepare
from samebits.tools.quantize.programs import NetworkProgram, Shapes
from samebits.tools.quantize.stages import LazyTensors, StageOfRun, stages_of

T = TypeVar("T")


@dataclass(frozen=True)
class NetworkSpec:
    """What a worker needs to build a `FloatNetwork`.

    Attributes:
        inputs: those that the data fills, as they are declared.
        shapes: the nominal ones, which are the first sample's. The plan is made for them.
        dimensions: the free sizes that the file should keep.
        keeps_packed: whether weights of fewer than 8 bits may stay as they are.
        samples_vary: whether samples may differ from the first in those sizes.
    """

    source: Source
    inputs: Sequence[TensorInfo]
    shapes: Shapes
    dimensions: Mapping[str, Sequence[Axis]]
    constants: Mapping[str, Array]
    preprocessing: Preprocessing
    bits: int
    keeps_packed: bool = False
    samples_vary: bool = False

    @property
    def varying(self) -> dict[str, Sequence[Axis]]:
        """The dimensions that can vary. A file may give unequal axes one name."""
        return {
            name: axes
            for name, axes in self.dimensions.items()
            if len(sizes := {self.shapes[x][axis] for x, axis in axes}) == 1 and 0 not in sizes
        }

    @property
    def sample_dimensions(self) -> dict[str, Sequence[Axis]]:
        return self.varying if self.samples_vary else {}


class OtherSizesError(InputError):
    """The network cannot be made for a sample's sizes."""


class OneSizeError(Exception):
    """The work must start again with every sample at the first one's sizes. The text says why."""


class FloatNetwork:
    """`tensors` lists the float tensors. Processes refer to one by its position in that list.

    `packed` are the layers whose weights stay in fewer than 8 bits.
    """

    def __init__(self, spec: NetworkSpec, shapes: Shapes | None = None):
        self.spec, self.source, self.shapes = spec, spec.source, shapes or spec.shapes
        first = self.source.model.for_signature(None, shares_variables=False)
        graph = without_randomness(first.read(self.shapes, spec.constants))
        self.graph = prepare(graph, spec.bits, spec.keeps_packed)
        self.packed = list(filter(has_narrow_weights, self.graph.nodes))
        self.values = [*self.graph.parameters, *(y for x in self.graph.nodes for y in x.outputs)]
        self.tensors = [x for x in self.values if x.dtype.is_float and x.type.size]
        self.positions = {x: position for position, x in enumerate(self.tensors)}
        self.readers: dict[Value, list[Node]] = {x: [] for x in self.tensors}
        for node in self.graph.nodes:
            for x in self.readers.keys() & node.inputs:
                self.readers[x].append(node)
        self._programs: dict[StageOfRun, NetworkProgram] = {}

    def __reduce__(self) -> tuple[type[FloatNetwork], tuple[NetworkSpec]]:
        return FloatNetwork, (self.spec,)

    def resized(self, shapes: Shapes) -> FloatNetwork:
        """The network for other shapes, whose values correspond to these one by one."""
        if shapes is self.shapes:
            return self
        try:
            other = FloatNetwork(self.spec, shapes)
        except (InvalidModelError, UnsupportedError) as error:
            raise OtherSizesError(f"the model does not take its sizes: {error}") from None
        if other._structure != self._structure or any(y.formula for y in other.graph.results):
            raise OtherSizesError("at its sizes, the model has other layers than at the first's.")
        return other

    @cached_property
    def _structure(self) -> list[object]:
        """Each value's operator, rank and operands, without the sizes."""
        numbers = {x: at for at, x in enumerate(self.values)}
        return [
            (x.op and x.op.name, x.rank, x in self.positions, [*map(numbers.get, x.operands)])
            for x in self.values
        ]

    def shapes_of(self, inputs: Mapping[str, Array]) -> Shapes:
        """The object `shapes` itself, if they are those."""
        found = {name: inputs[name].shape for name in self.shapes}
        return self.shapes if found == self.shapes else found

    @cached_property
    def _builder(self) -> InputBuilder:
        """Along an axis that is not free, it resizes an image to the nominal size."""
        free = {axis for axes in self.spec.sample_dimensions.values() for axis in axes}
        inputs = []
        for info in self.spec.inputs:
            sizes = enumerate(zip(info.shape or self.shapes[info.name], self.shapes[info.name]))
            shape = (own if (info.name, at) in free else size for at, (own, size) in sizes)
            inputs.append(replace(info, shape=tuple(shape)))
        return InputBuilder(self.source.model, inputs, self.spec.preprocessing)

    def feed(self, sample: Sample) -> dict[str, Array]:
        arrays = self._builder(sample)
        groups = self.spec.sample_dimensions.values()
        sizes = [arrays[name].shape[axis] for (name, axis), *_ in groups]
        for name, shape in with_sizes(self.shapes, groups, sizes).items():
            if (x := arrays[name]).shape != shape or (not x.size and shape != self.shapes[name]):
                wanted = list(shape if x.size else self.shapes[name])
                raise InputError(f"its {name!r} has the shape {list(x.shape)}, and not {wanted}.")
            if kind_of(x.dtype) == "f" and np.isnan(x).any():
                raise InputError(f"its {name!r} holds NaN.")
        return arrays

    def feed_again(self, sample: Sample) -> dict[str, Array]:
        try:
            return self.feed(sample)
        except InputError as error:
            raise InputError(f"the data changed while it was in use: {error} Run again.") from None

    def program(
        self, derive: Callable[[FloatNetwork], Graph], identity: object, profile: Profile = ONNX
    ) -> NetworkProgram:
        """`derive` makes a graph from this network, or from a resized one.

        The `repr` of `identity` tells that graph apart in the cache.
        """
        spec = self.spec
        model = self.source.recipe(self.shapes, spec.constants).key
        return NetworkProgram(
            lambda shapes: to_tosa(derive(self.resized(shapes)), profile),
            repr((model, spec.bits, spec.keeps_packed, identity, profile.name)),
            self.shapes,
            spec.varying,
            is_large=len(self._stages) > 1,
        )

    def observe(
        self,
        inputs: Mapping[str, Array],
        convert: Callable[[Array], Array] = np.asarray,
        keys: Sequence[Value] = (),
    ) -> LazyTensors:
        """All `tensors` of a run from the initial state. `keys` may be a resized network's."""
        parameters = {x: inputs[name] for name, x in self.graph.inputs.items()}
        parameters |= {state.value: state.initial for state in self.graph.states}
        tensors = dict(zip(keys or self.tensors, self.tensors))
        run = partial(self._run_stage, self.shapes_of(inputs))
        return LazyTensors(tensors, parameters, self._stage_of, run, convert)

    def outputs_in(self, tensors: LazyTensors) -> list[Array]:
        return list(map(tensors.computed, self.graph.outputs.values()))

    @cached_property
    def _stages(self) -> list[StageOfRun]:
        return stages_of(self.graph)

    @cached_property
    def _stage_of(self) -> dict[Value, StageOfRun]:
        return {y: stage for stage in self._stages for y in stage.results}

    def _run_stage(self, shapes: Shapes, stage: StageOfRun, inputs: Sequence[Array]) -> list[Array]:
        def graph_in(network: FloatNetwork) -> Graph:
            own = dict(zip(self.values, network.values))
            ends = (numbered(own[x] for x in side) for side in (stage.inputs, stage.results))
            return replace(network.graph, inputs=next(ends), outputs=next(ends), states=())

        if stage not in self._programs:
            identity = [len(x.results) for x in self._stages], self._stages.index(stage)
            self._programs[stage] = self.program(graph_in, identity)
        return self._programs[stage].run(numbered(inputs), shapes)


def numbered(items: Iterable[T]) -> dict[str, T]:
    return {str(at): x for at, x in enumerate(items)}


def layer_name(x: Value) -> str:
    """What the user can call the layer that makes `x`, or the input `x`."""
    if x.node and x.node.sources:
        first = x.node.sources[0]  # TensorFlow's converter joins the names of all that it fused
        return first.partition(";")[0] or first
    return x.label.name if x.label else "an unnamed layer"
