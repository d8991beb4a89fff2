"""What the module for an output format is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from samebits.content import Content
from samebits.formats.writing.sizes import FreeShapes, shape_at
from samebits.formats.writing.state import WrittenState
from samebits.ir import Array, Graph, TensorInfo, Value
from samebits.loader import Source
from samebits.runners import RUNNERS
from samebits.tools.convert.free_sizes import FreeSizes, resized
from samebits.tools.convert.interface import InterfaceChange
from samebits.tools.convert.report import Verification


@dataclass(frozen=True)
class ExportRequest:
    """A model to export.

    Attributes:
        graph: its model graph, with the inputs and outputs that the file is to have.
        interface: how those differ from the source's own.
        samples: inputs to verify on, as the source takes them, frozen ones included.
        target: the runtime or device that the user named, if any.
        free: the sizes that vary in `graph`, if any do.
    """

    source: Source
    graph: Graph
    interface: InterfaceChange
    samples: Sequence[Mapping[str, Array]]
    target: str | None
    free: FreeSizes | None = None

    @property
    def source_is_tflite(self) -> bool:
        return RUNNERS["litert"].reads(self.source.model)

    @property
    def is_quantized(self) -> bool:
        """Whether any activation has a scale. Quantised weights alone do not count."""
        values = (x for node in self.graph.nodes for x in node.inputs + node.outputs)
        return any(x.quantization and not x.is_constant for x in values)

    @property
    def free_shapes(self) -> FreeShapes | None:
        return self.free.in_file(self.interface) if self.free else None

    def at_all_sizes(self, results: Iterable[Value]) -> list[ExportRequest]:
        """What to verify: these samples, and more at other values of the free sizes.

        Call it once the file is written, with the `results` of the graph that was written.
        """
        if (free := self.free) is None:
            return [self]
        shapes = map(free.shapes_at, free.points_to_verify(results))
        others = [resized(self.samples[0], each) for each in shapes]
        if self.graph.states:  # runtimes differ in whether state survives a resize
            return [self, *(replace(self, samples=[x, x]) for x in others)]
        return [replace(self, samples=[*self.samples, *others])]

    def declared(self, values: Mapping[str, Value]) -> tuple[TensorInfo, ...]:
        """The inputs or the outputs of a written graph, with free sizes at their nominal values."""
        point = self.free.nominal if self.free else ()
        return tuple(
            TensorInfo.of(name, x.type.with_shape(shape_at(x.shape, point)))
            for name, x in values.items()
        )

    def runs(self) -> tuple[list[dict[str, Array]], list[dict[str, Array]]]:
        """The samples as the source takes them, and as the converted model does."""
        pairs = list(map(self.interface.feeds, self.samples))
        return [source for source, _ in pairs], [converted for _, converted in pairs]


@dataclass(frozen=True)
class ExportResult:
    """A file and its verification, passed or not. `ConversionReport` describes the fields.

    `float_parts` may repeat a node, and is reported only for a quantised model.
    """

    content: Content
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operators: Mapping[str, int]
    verification: Verification
    float_parts: Sequence[str] = ()
    notices: Sequence[str] = ()
    state: tuple[WrittenState, ...] = ()


Exporter = Callable[[ExportRequest], ExportResult]
"""It reports what it cannot keep exact through `passes.approximations.approximated`."""
