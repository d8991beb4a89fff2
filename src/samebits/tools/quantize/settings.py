"""The options that decide what `quantize` writes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from samebits.errors import InputError
from samebits.inputs.checking import check_choice, checked_suffix
from samebits.ir import DType
from samebits.tools.convert.interface import LAYOUTS
from samebits.tools.quantize.ranges import Method

GOOD_SQNR = 20.0  # decibels: the noise is a tenth of the signal
_MAX_SQNR = 150  # float32 itself gives no more
_USABLE_SQNR = 10.0  # a third


def format_for(path: Path) -> str:
    suffix = checked_suffix(path, (".tflite", ".tosa", ".onnx"))
    if not path.parent.is_dir():  # say so now, and not after the calibration
        raise InputError(f"cannot write {path}: there is no such folder. Choose another path.")
    return suffix.removeprefix(".")


@dataclass(frozen=True)
class Settings:
    """`format` is that of the output. The others are arguments of `quantize`."""

    format: str
    activations: str | None = None
    method: Method = "mse"
    percentile: float | None = None
    bias_correction: bool = True
    io_layout: str | None = None
    io_type: str | None = None
    target: str | None = None
    min_sqnr: float | None = None

    def __post_init__(self) -> None:
        check_choice("--method", self.method, *get_args(Method))
        check_choice("--activations", self.activations, "int8", "int16")
        check_choice("--io-layout", self.io_layout, *LAYOUTS)
        check_choice("--io-type", self.io_type, "int8")
        check_choice("--for", self.target, "micro")
        if self.percentile is not None and not (
            self.method == "percentile" and 50 < self.percentile <= 100
        ):
            raise InputError("--percentile goes with --method percentile, and lies from 50 to 100.")
        if self.min_sqnr is not None and not abs(self.min_sqnr) <= _MAX_SQNR:
            raise InputError(
                f"--min-sqnr is {self.min_sqnr}. Pass a number of decibels, up to {_MAX_SQNR}."
            )
        if self.target and self.format != "tflite":
            raise InputError("--for is about TFLite files. Leave it out, or write a .tflite file.")
        if self.io_type and self.dtype is not DType.INT8:
            raise InputError("--io-type int8 needs 8-bit activations. Leave out one of the two.")

    @property
    def dtype(self) -> DType:
        return DType(self.activations or "int8")

    @property
    def may_widen(self) -> bool:
        """Whether layers may become float ones. An integer interface or TOSA suggests an NPU."""
        return not (self.activations or self.target or self.io_type or self.format == "tosa")

    @property
    def required_sqnr(self) -> float:
        if self.min_sqnr is not None:
            return self.min_sqnr
        return GOOD_SQNR if self.may_widen else _USABLE_SQNR
