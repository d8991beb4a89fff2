"""What quantising a model cost. Errors are ratios of signal to noise, in decibels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.errors import SamebitsError
from samebits.inputs.samples import Unreadable
from samebits.ir import Quantization, TensorInfo
from samebits.runners import RUNNERS
from samebits.tools.reports import Block, Report, TextTable, json_object, sample_count, size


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
class QuantizationReport(Report):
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

    def lines(self) -> Iterator[Block]:
        table, summary = self._weights_table() if self.weights else self._layers_table()
        yield table
        yield ""
        if self.errors:
            samples = sample_count(self.samples, self.unreadable)
            if self.judged:
                which = "held out" if self.held_out else "that it was fitted to,"
                samples = f"{self.judged} {which} of {samples}"
            yield f"The file in {RUNNERS[self.runner].title}, on {samples}:"
            yield TextTable(
                ["output", "type", ">SQNR", ">largest error"],
                (
                    [x.name, info, _decibels(x.sqnr), f"{x.largest_error:.3g}"]
                    for x, info in zip(self.errors, self.outputs)
                ),
            )
            yield ""
        if self.failure:
            yield f"Nothing was written: {self.failure}", "bad"
            return
        yield f"Wrote {self.path} ({size(self.size)}), with {summary} in integers."
        if self.layers:
            yield (
                f"It has {self.size / self.source_size:.0%} of the source's size, and does "
                f"{self.integer_share:.0%} of the multiply-adds in integers."
            )
        if self.integer_sqnr is not None:
            yield (
                f"Sensitive layers stay in float, since int8 gave {_decibels(self.integer_sqnr)}. "
                "For hardware without floats, pass --activations int8."
            )
        if not self.errors:
            yield "Its outputs were not measured. `samebits eval` compares it with its source."

    def _weights_table(self) -> tuple[TextTable, str]:
        rows = ([x.name, f"{x.count:,}", _decibels(x.sqnr), x.form] for x in self.weights)
        table = TextTable(["weights", ">count", ">SQNR", "stored as"], rows)
        return table, f"{sum(x.count for x in self.weights if x.sqnr is not None):,} weights"

    def _layers_table(self) -> tuple[TextTable, str]:
        probed = any(x.sensitivity is not None for x in self.layers)
        table = TextTable(
            ["layer", "operator", ">SQNR", *[">alone"] * probed, "result"],
            (
                [
                    x.name,
                    x.operator,
                    _decibels(x.sqnr),
                    *[_decibels(x.sensitivity)] * probed,
                    x.quantization or f"float{', int8 weights' * x.int8_weights}: {x.reason}",
                ]
                for x in self.layers
            ),
        )
        integer = sum(x.quantization is not None for x in self.layers)
        return table, f"{integer} of {len(self.layers)} layers"


def _decibels(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.1f} dB"


class AccuracyError(SamebitsError):
    """The quantised model is too far from the float one, so nothing was written."""

    def __init__(self, report: QuantizationReport):
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.failure)
