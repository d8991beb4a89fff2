"""The options that decide what `quantize` writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from samebits.errors import InputError
from samebits.inputs.checking import check_choice, checked_suffix
from samebits.ir import DType
from samebits.numerics.profiles import MICRO, ONNX, TOSA, Profile
from samebits.tools.convert.driver import OUTPUT_FORMATS, ConversionOptions, OutputFormat
from samebits.tools.convert.interface import LAYOUTS
from samebits.tools.quantize.ranges import Method

GOOD_SQNR = 20.0  # decibels: the noise is a tenth of the signal
_MAX_SQNR = 150  # float32 itself gives no more
_USABLE_SQNR = 10.0  # a third


@dataclass(frozen=True)
class FileFormat:
    """What `quantize` must know about a format that it writes, beyond what `convert` knows.

    Attributes:
        name: as in `Model.format`, and the suffix of its files.
        profiles: for 8 and for 16 bits, the arithmetic in which each layer's error is measured.
        has_tflite_kernels: whether its layers are TFLite's. Those fix the scale of a softmax,
            a sigmoid and a tanh, and give a 16-bit layer a 64-bit bias.
        is_for_integers: whether it suggests hardware without floats.
    """

    name: str
    profiles: Mapping[int, Profile]
    has_tflite_kernels: bool = True
    is_for_integers: bool = False
    has_state: bool = True
    has_weights_in_blocks: bool = True

    @property
    def conversion(self) -> OutputFormat:
        return OUTPUT_FORMATS[f".{self.name}"]


TFLITE_FILE = FileFormat("tflite", {8: MICRO, 16: MICRO})
TOSA_FILE = FileFormat(
    "tosa", {8: TOSA, 16: TOSA}, is_for_integers=True, has_weights_in_blocks=False
)
ONNX_FILE = FileFormat("onnx", {8: ONNX, 16: MICRO}, has_tflite_kernels=False, has_state=False)


def format_for(path: Path) -> FileFormat:
    formats = {f".{x.name}": x for x in (TFLITE_FILE, TOSA_FILE, ONNX_FILE)}
    format = formats[checked_suffix(path, formats)]
    if not path.parent.is_dir():  # say so now, and not after the calibration
        raise InputError(f"cannot write {path}: there is no such folder. Choose another path.")
    return format


@dataclass(frozen=True)
class Settings:
    """`format` is that of the output. The others are arguments of `quantize`."""

    format: FileFormat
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
        self.format.conversion.check_options(self.target, None)
        if self.percentile is not None and not (
            self.method == "percentile" and 50 < self.percentile <= 100
        ):
            raise InputError("--percentile goes with --method percentile, and lies from 50 to 100.")
        if self.min_sqnr is not None and not abs(self.min_sqnr) <= _MAX_SQNR:
            raise InputError(
                f"--min-sqnr is {self.min_sqnr}. Pass a number of decibels, up to {_MAX_SQNR}."
            )
        if self.io_type and self.dtype is not DType.INT8:
            raise InputError("--io-type int8 needs 8-bit activations. Leave out one of the two.")

    @property
    def dtype(self) -> DType:
        return DType(self.activations or "int8")

    @property
    def profile(self) -> Profile:
        return self.format.profiles[self.dtype.bits]

    @property
    def conversion(self) -> ConversionOptions:
        return ConversionOptions(self.format.conversion, self.io_layout, False, self.target)

    @property
    def may_widen(self) -> bool:
        """Whether layers may become float ones. An integer interface or TOSA suggests an NPU."""
        return not (self.activations or self.target or self.io_type or self.format.is_for_integers)

    @property
    def required_sqnr(self) -> float:
        if self.min_sqnr is not None:
            return self.min_sqnr
        return GOOD_SQNR if self.may_widen else _USABLE_SQNR
