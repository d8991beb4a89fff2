"""What `inspect` found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samebits.formats.tosa.validator import Requirements
from samebits.inputs.state import StatePair
from samebits.ir import TensorInfo
from samebits.tools.inspect.output_sizes import OutputSizes
from samebits.tools.reports import json_object

if TYPE_CHECKING:
    from samebits.backends.gpu import GpuPartition


@dataclass(frozen=True)
class GpuPlacement:
    """What the gpu back end would run where, on this process's device."""

    device: str
    driver: str
    is_gpu: bool
    lacks: Sequence[str]
    parts: Sequence[GpuPartition]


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


@dataclass(frozen=True)
class InspectionReport:
    """The result of `samebits.inspect`.

    Attributes:
        outputs: as the file declares them. `output_sizes` gives their sizes from the inputs'.
        can_resize: whether the file declares fixed sizes, and those hold only until a resize.
        source_operators: how many of each kind the file has.
        program: None if the model is `unsupported`, or if its shapes are `unknown`. Each says why.
    """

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
