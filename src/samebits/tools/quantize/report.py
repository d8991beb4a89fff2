"""What quantising a model cost. Errors are ratios of signal to noise, in decibels."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.errors import SamebitsError
from samebits.inputs.samples import Unreadable
from samebits.ir import Quantization, TensorInfo
from samebits.tools.reports import json_object


@dataclass(frozen=True)
class LayerReport:
    """A quantised layer, or one that stays in float for `reason`.

    Attributes:
        sqnr: of its result against the float model's, including the errors of all layers before it.
        sensitivity: of the outputs when this layer alone is quantised, if that was estimated.
    """

    name: str
    operator: str
    quantization: Quantization | None
    sqnr: float | None
    sensitivity: float | None
    reason: str | None
    int8_weights: bool

    def to_json(self) -> dict[str, Any]:
        return json_object(
            name=self.name,
            operator=self.operator,
            scale=self.quantization and self.quantization.scale,
            zero_point=self.quantization and self.quantization.zero_point,
            sqnr=self.sqnr,
            sensitivity=self.sensitivity,
            float_because=self.reason,
            int8_weights=self.int8_weights,
        )


@dataclass(frozen=True)
class WeightReport:
    """A tensor of `count` weights, how `--weights` stored it, and the error of that rounding."""

    name: str
    count: int
    form: str
    sqnr: float | None


@dataclass(frozen=True)
class OutputReport:
    name: str
    sqnr: float
    largest_error: float


@dataclass(frozen=True)
class QuantizationReport:
    """The result of `samebits.quantize`.

    Attributes:
        samples: how many it was calibrated and measured on, without the `unreadable` ones.
        errors: of the written file in `runner`, against the float model, on `judged` samples.
        weights: in place of `layers`, if weights alone were quantised.
        held_out: whether those are samples that calibration did not fit to.
        integer_share: of the multiply-adds, which integer layers do.
        integer_sqnr: of the worst output before layers were widened to float, if any were.
        failure: why nothing was written, in the report of an `AccuracyError`.
    """

    path: Path
    size: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    samples: int
    unreadable: tuple[Unreadable, ...]
    layers: tuple[LayerReport, ...]
    runner: str
    errors: tuple[OutputReport, ...]
    warnings: tuple[str, ...]
    notices: tuple[str, ...]
    weights: tuple[WeightReport, ...] = ()
    judged: int = 0
    held_out: bool = True
    integer_share: float = 0
    integer_sqnr: float | None = None
    source_size: int = 0
    failure: str | None = None

    def to_json(self) -> dict[str, Any]:
        return json_object(
            output=self.path,
            bytes=self.size,
            inputs=self.inputs,
            outputs=self.outputs,
            samples=self.samples,
            judged=self.judged,
            held_out=self.held_out,
            unreadable=self.unreadable,
            layers=[x.to_json() for x in self.layers],
            weights=self.weights,
            integer_share=self.integer_share,
            integer_sqnr=self.integer_sqnr,
            runner=self.runner,
            errors=self.errors,
            warnings=self.warnings,
            notices=self.notices,
            written=self.failure is None,
            failure=self.failure,
        )


class AccuracyError(SamebitsError):
    """The quantised model is too far from the float one, so nothing was written."""

    def __init__(self, report: QuantizationReport):
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.failure)
