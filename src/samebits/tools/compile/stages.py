"""A model whose data decides a size, cut where a session cuts it. `stages.c` runs it.

Each stage is compiled as a model with ranges is. Its free sizes are those that earlier stages
find. A count's range follows from the shapes, and a computed length's from range analysis.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import InputError, SamebitsError, UnsupportedError
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.partitions import SourceNode
from samebits.formats.refusals import RefusedError
from samebits.formats.staging import counted_axis, staged
from samebits.ir import Array, DType, Graph, Shape, TensorInfo, Value, constant
from samebits.ir.sizes import bounds, hint, structure
from samebits.loader import Source
from samebits.passes.tensor_ranges import range_of
from samebits.session.stages import Stage, split
from samebits.tools.compile.boxes import Boxes
from samebits.tools.compile.covering import MAX_SYMBOLS, Covering, FreeSize, RangedShape, shape_text
from samebits.tosa.sizes import size_array

_MAX_LENGTH = 1 << 24  # of a computed size. A wider range comes from its type, and bounds nothing


@dataclass(frozen=True, eq=False)
class _Size:
    """A size that the data decides. Axes that are sure to be equal have the same object."""

    values: range


@dataclass(frozen=True)
class _Tensor:
    """An input of the model, or else one of the `results` of a stage's pieces."""

    dtype: DType
    sizes: tuple[int | _Size, ...]
    results: Sequence[Value] = ()

    @property
    def ranges(self) -> RangedShape:
        return tuple(x.values if isinstance(x, _Size) else x for x in self.sizes)

    @property
    def top(self) -> Shape:
        return tuple(x.values[-1] if isinstance(x, _Size) else x for x in self.sizes)

    def elements(self, name: str) -> list[FreeSize]:
        """A free size for each element, for a stage that uses the values as sizes."""
        if self.dtype not in (DType.INT32, DType.INT64) or self.ranges != self.top:
            raise _refusal(f"a size that follows from the {self.dtype} values of {name!r}")
        ends = [end for result in self.results for end in range_of(result).ends]
        if max(map(abs, ends)) > _MAX_LENGTH:
            raise UnsupportedError(
                f"{name!r} decides a size, and nothing bounds it, so no arena would do. "
                "Clip that integer to the least and the most that it can be, and export again."
            )
        values = range(min(ends), max(ends) + 1)
        return [FreeSize(values, ((name, at),), True) for at in range(math.prod(self.top))]


class StageCovering(Covering):
    """The pieces of one stage. Their outputs are padded to the most that they can hold.

    One further output has an axis and a count for each of those, which say where to cut it.
    `lengths` are the inputs whose elements are sizes. They are symbols, and no input of a graph.
    """

    most_boxes = 1 << 16  # the user did not choose these ranges, and would not know why it is slow

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, _Tensor],
        lengths: Mapping[str, _Tensor],
        constants: Mapping[str, Array],
        counts_name: str,
    ):
        super().__init__(source, {name: x.ranges for name, x in inputs.items()}, constants)
        self._lengths, self._counts_name = lengths, counts_name
        self._counts: dict[Graph, dict[tuple[str, int], Value]] = {}  # of each output's axis
        self._axes: dict[_Size, list[tuple[str, int]]] = {}
        for name, x in inputs.items():
            for axis, size in enumerate(x.sizes):
                if isinstance(size, _Size):
                    self._axes.setdefault(size, []).append((name, axis))
        self.free = [size for name, x in lengths.items() for size in x.elements(name)]
        self.free += (FreeSize(size.values, tuple(axes)) for size, axes in self._axes.items())
        if len(self.free) > MAX_SYMBOLS:
            raise _refusal(f"more than {MAX_SYMBOLS} sizes from the data at once")
        self._cover_all()

    @property
    def tensor_names(self) -> list[str]:
        """The tensor in each of its programs' memory regions."""
        return [*self.pieces[0].graph.inputs, *self.pieces[0].graph.outputs]

    @property
    def misfit_rule(self) -> str:
        names = " with ".join(x.name for x in self.free)
        return f"the nodes that follow do not take that {names}"

    def results(self) -> dict[str, _Tensor]:
        """Two axes have one size if, in every piece, they have one count or one expression."""
        graphs = [piece.graph for piece in self.pieces]
        known: dict[Hashable, _Size] = {
            tuple(structure(graph.inputs[name].shape[axis]) for graph in graphs): size
            for size, ((name, axis), *_) in self._axes.items()
        }

        def size_of(name: str, axis: int) -> int | _Size:
            padded = [graph.outputs[name].shape[axis] for graph in graphs]
            counts = [self._counts[graph].get((name, axis)) for graph in graphs]
            lows, highs = zip(*map(bounds, padded))
            values = range(0 if any(counts) else max(min(lows), 0), max(highs) + 1)
            key = tuple(count or structure(size) for count, size in zip(counts, padded))
            return known.setdefault(key, _Size(values)) if len(values) > 1 else values.start

        found = {}
        for name, y in graphs[0].outputs.items():
            sizes = tuple(size_of(name, axis) for axis in range(y.rank))
            found[name] = _Tensor(y.dtype, sizes, [graph.outputs[name] for graph in graphs])
        return found

    def options(self, sizes: Sequence[int | range]) -> str:
        return ", ".join(f"{x.name} = {n}" for x, n in zip(self.free, sizes)) or "these inputs"

    def _may_vary(self, size: int) -> bool:
        """This adds no guard, so a count of 0 may share a program with others."""
        return hint(size) != 0

    def _lower(self, sizes: Sequence[int]) -> Graph:
        constants = dict(self.constants)
        for name, x in self._lengths.items():
            elements = [n for free, n in zip(self.free, sizes) if free.axes[0][0] == name]
            constants[name] = size_array(elements, x.top)
        with staged(True):
            graph = self.source.model.read(self.shapes_at(sizes), constants)
        graph = self.source.to_tosa(graph)
        own = {y.name: graph.outputs[y.name] for y in self.source.model.outputs}
        counts = {counted_axis(name): n for name, n in graph.outputs.items() if name not in own}
        pairs = {name: [constant([-1, 0], DType.INT32)] for name in own}
        for (name, axis), count in counts.items():
            pairs[name] = [constant([axis], DType.INT32), tosa.reshape(count, (1,))]
        own[self._counts_name] = tosa.concat([x for pair in pairs.values() for x in pair], 0)
        graph = replace(graph, outputs=own)
        self._counts[graph] = counts
        return graph

    def _check(self) -> None:
        if not (graphs := [piece.graph for piece in self.pieces]):
            raise InputError(f"{self._reason}.")
        if any(graph.states for graph in graphs):
            raise _refusal("both random numbers and a size that the data decides")
        if not self._has_one_rank_for_each_output:
            raise _refusal("a tensor whose rank the data decides")

    def _error(self, reason: str, pending: Boxes) -> SamebitsError:
        names = ", ".join(x.name for x in self.free)
        return _refusal(f"as many programs as these sizes from the data need together: {names}")


class LibraryStages:
    """`tensors` are the inputs, the outputs, and then what only the `stages` see, at their top."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape], constants: Mapping[str, Array]):
        self._source, self._constants, model = source, constants, source.model
        inputs = [x for x in model.inputs if x.name not in constants]
        self._tensors = {x.name: _Tensor(DType.of(x.dtype), shapes[x.name]) for x in inputs}
        self.stages: list[StageCovering] = []
        outputs = [y.name for y in model.outputs]
        if any(x.name in outputs for x in model.inputs):
            raise _refusal("both an input that is an output and a size that the data decides")
        file = model.partitioner()
        assert file
        self._file = file
        self._add_or_cut(source, file.nodes, outputs)
        declared = {x.name: x.quantization for x in (*inputs, *model.outputs)}
        self.tensors = tuple(
            TensorInfo(name, (x := self._tensors[name]).top, x.dtype.numpy, declared.get(name))
            for name in declared | self._tensors
        )

    def index(self, name: str) -> int:
        return [x.name for x in self.tensors].index(name)

    def shape_text(self, name: str) -> str:
        return shape_text(self._tensors[name].ranges, ",")

    def _add_or_cut(
        self, part: Source, nodes: Sequence[SourceNode], outputs: Sequence[str]
    ) -> None:
        try:
            return self._add(part)
        except RefusedError as refusal:
            known = {*self._tensors, *self._constants}
            steps = split(self._file, nodes, known, outputs, refusal.waiting)
            if not refusal.waiting or (len(steps) < 2 and isinstance(steps[0], Stage)):
                raise
        for step in steps:
            if not isinstance(step, Stage):
                raise _refusal(f"the If {step.node.locations[0]!r}, whose branches decide a size")
            samples = {name: self._sample(name) for name in step.inputs}
            content = self._file.extract(step.nodes, samples, step.outputs)
            source = Source(content, self._source.profile.name, self._source.floats)
            self._add_or_cut(source, step.nodes, step.outputs)
        return None

    def _sample(self, name: str) -> Array:
        if name in self._constants:
            return self._constants[name]
        return np.broadcast_to(np.zeros((), (x := self._tensors[name]).dtype.numpy), x.top)

    def _add(self, part: Source) -> None:
        names, lengths = [x.name for x in part.model.inputs], dict[str, _Tensor]()
        constants = {name: x for name, x in self._constants.items() if name in names}
        inputs = {name: self._tensors[name] for name in names if name not in constants}
        counts_name = f"\0{len(self.stages)}"  # which no tensor of a file has
        while True:
            try:
                stage = StageCovering(part, inputs, lengths, constants, counts_name)
                break
            except NeedsValuesError as needed:
                if not all(self._tensors[name].results for name in needed.names):
                    raise  # only --const can give an input of the model
                lengths |= {name: inputs.pop(name) for name in needed.names}
        self.stages.append(stage)
        self._tensors |= stage.results()


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"a library cannot have {what}. "
        "Export the model up to the node that decides the size, or run it in a session."
    )
