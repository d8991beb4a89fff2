"""What `inspect` found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from samebits.formats.tosa.validator import Requirements
from samebits.inputs.state import StatePair
from samebits.ir import TensorInfo
from samebits.ir.floats import PORTABLE
from samebits.tools.inspect.output_sizes import OutputSizes
from samebits.tools.reports import Block, Report, TextTable, interface_table, json_object, size

if TYPE_CHECKING:
    from samebits.backends.gpu import GpuPartition

_MAX_OPERATORS, _NAME_WIDTH = 4, 32


@dataclass(frozen=True)
class GpuPlacement:
    """What the gpu back end would run where, on this process's device."""

    device: str
    driver: str
    is_gpu: bool
    lacks: Sequence[str]
    parts: Sequence[GpuPartition]

    def lines(self) -> Iterator[Block]:
        kind = "" if self.is_gpu else ", which is not a GPU"
        yield f"\ndevice: {self.device} (driver {self.driver}){kind}"
        if self.lacks:
            yield f"lacks: {', '.join(self.lacks)}"
        yield TextTable(
            ["on", ">kernels", ">to gpu", ">from gpu", "first layer", "operators", "why"],
            (
                [
                    part.where,
                    part.kernels,
                    size(part.bytes_to_device),
                    size(part.bytes_from_device),
                    "".join(part.layers[:1])[:_NAME_WIDTH],
                    " ".join(part.operators[:_MAX_OPERATORS])
                    + " ..." * (len(part.operators) > _MAX_OPERATORS),
                    part.reason,
                ]
                for part in self.parts
            ),
        )


@dataclass(frozen=True)
class ProgramFacts:
    """What is known once the model has been read for fixed shapes.

    Attributes:
        layers, operators: how many of each kind it has, before and after it is lowered to TOSA.
        tosa: what a TOSA file of it needs, or else why there can be none.
        macs: its multiply-adds. Those in a loop or a branch count once.
        weights, arena, state: bytes, for portable code.
        ir: the text of the layers and of the TOSA program, if it was asked for.
    """

    layers: Mapping[str, int]
    operators: Mapping[str, int]
    tosa: Requirements | str
    macs: int
    kernels: int
    weights: int
    arena: int
    state: int
    notices: Sequence[str]
    gpu: GpuPlacement | None
    ir: Mapping[str, str] | None

    def to_json(self) -> dict[str, Any]:
        unsupported = {"tosa": {"unsupported": self.tosa}} if isinstance(self.tosa, str) else None
        return {key: x for key, x in json_object(self, unsupported).items() if x is not None}

    def lines(self) -> Iterator[Block]:
        yield f"layers: {_counts(self.layers)}"
        yield f"TOSA: {_counts(self.operators)}"
        verdict = "not possible:" if isinstance(self.tosa, str) else "needs"
        yield f"as a TOSA 1.0 file: {verdict} {self.tosa}"
        yield f"work: {self.macs:,} multiply-adds in {self.kernels} kernels"
        memory = {"weights": self.weights, "arena": self.arena, "state": self.state}
        used = (f"{use} {size(count)}" for use, count in memory.items() if count)
        yield f"memory: {', '.join(used) or 'none'}"
        if self.gpu:
            yield from self.gpu.lines()
        for title, text in (self.ir or {}).items():
            yield f"\n{title} {text}"


@dataclass(frozen=True)
class InspectionReport(Report):
    """The result of `samebits.inspect`.

    Attributes:
        outputs: as the file declares them. `output_sizes` gives their sizes from the inputs'.
        can_resize: whether the file declares fixed sizes, and those hold only until a resize.
        source_operators: how many of each kind the file has.
        program: None if the model is `unsupported`, or if its shapes are `unknown`. Each says why.
    """

    model: str
    format: str
    numerics: str
    floats: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[StatePair, ...]
    output_sizes: OutputSizes | None
    can_resize: bool
    source_operators: Mapping[str, int]
    program: ProgramFacts | None = None
    unknown: str | None = None
    unsupported: str | None = None

    def to_json(self) -> dict[str, Any]:
        interface = {
            "format": self.format,
            "numerics": self.numerics,
            "floats": self.floats,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "fed_back": {x.name: y.name for x, y in self.state},
            "output_sizes": self.output_sizes,
            "source_operators": self.source_operators,
        }
        if self.program:
            return json_object(interface, self.program.to_json())
        if self.unsupported:
            return json_object(interface, error=self.unsupported)
        return json_object(interface, unknown=self.unknown)

    def lines(self) -> Iterator[Block]:
        contract = " and portable floats" * (self.floats == PORTABLE)
        yield f"{self.model}: {self.format}, with {self.numerics} numerics{contract}\n"
        outputs, sizes = list(self.outputs), self.output_sizes
        if sizes and not self.can_resize:
            outputs = [replace(y, shape=sizes.shapes[y.name]) for y in outputs]
        yield interface_table(self.inputs, outputs)
        if self.state:
            yield ""
            yield TextTable(["state", "from", "type"], ([x.name, y.name, x] for x, y in self.state))
        for name, shape in sizes.shapes.items() if sizes and self.can_resize else ():
            yield f"\nafter a resize, {name!r} is [{','.join(map(str, shape))}]"
        if sizes and sizes.conditions:
            yield f"\nthe outputs have these sizes where {' and '.join(sizes.conditions)}"
        yield f"\noperators: {_counts(self.source_operators)}"
        if self.program:
            yield from self.program.lines()


def _counts(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in operators.items()) or "none"
