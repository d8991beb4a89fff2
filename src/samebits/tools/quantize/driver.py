"""`quantize` itself, which checks its arguments and writes the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.files import StrPath, check_not_an_input
from samebits.formats import write_model
from samebits.inputs.checking import check_choice
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.images import Preprocessing
from samebits.loader import ModelSource, Source
from samebits.progress import Progress
from samebits.tools.public import public_function
from samebits.tools.quantize.calibrated import quantize_calibrated
from samebits.tools.quantize.ranges import Method
from samebits.tools.quantize.report import (
    AccuracyError,
    QuantizationReport,
)
from samebits.tools.quantize.request import QuantizeRequest
from samebits.tools.quantize.settings import Settings, format_for
from samebits.tools.quantize.weights_alone import BITS, quantize_weights


@public_function("quantising")
def quantize(
    model: ModelSource | Source,
    output: StrPath,
    data: Data | None = None,
    *,
    weights: str | None = None,
    method: Method = "mse",
    percentile: float | None = None,
    activations: str | None = None,
    min_sqnr: float | None = None,
    bias_correction: bool = True,
    keep_float: Sequence[str] = (),
    keep_sensitive: int = 0,
    io_layout: str | None = None,
    io_type: str | None = None,
    target: str | None = None,
    preprocessing: Preprocessing | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    signature: str | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> QuantizationReport:
    """Quantise `model` to the format that the suffix of `output` names, and measure the result.

    Args:
        model: a path, or the contents of a float model file.
        output: a path that ends in .tflite, .tosa or .onnx.
        data: an .npz, a folder, or a dict of arrays with one row for each sample.
        weights: "int8" or "int4" quantises weights alone. That needs no data.
        method: how ranges are chosen: "mse" for the least squared error, "minmax" or "percentile".
        percentile: for that method, the share of values that each end keeps. By default 99.99.
        activations: "int8" or "int16" throughout. By default int8, or float where that is needed.
        min_sqnr: the decibels that each output must reach: 20, or 10 if the type is fixed.
        bias_correction: let the other weights and the bias make up for each weight's rounding.
        keep_float: layers to leave in float, by name or by a pattern such as "head/*".
        keep_sensitive: leave in float this many of the layers that harm the outputs most.
        io_layout: "nhwc" puts the channels of NCHW inputs and outputs last, and "nchw" does the
            opposite.
        io_type: "int8" leaves out the quantising of inputs and the dequantising of outputs.
        target: "micro" refuses whatever TFLite Micro cannot run, and measures the file there.
        preprocessing: how images and arrays of pixels become inputs.
        shapes: fixed sizes for symbolic dimensions, which otherwise stay free if they can.
        constants: values for inputs, which then stop being inputs.
        signature: the only TFLite signature to keep. By default all are kept, and the first is
            the one that `data` calibrates.
        jobs: how many local processes share the work. The file does not depend on it.
        scheduler: the address of a Dask scheduler, whose workers then do the work.
        progress: called as `progress(activity, done, total)` while the work goes on.

    Raises:
        AccuracyError: if the file falls short of `min_sqnr`. Nothing is written then.
    """
    format = format_for(path := Path(output))
    settings = Settings(
        format,
        activations,
        method,
        percentile,
        bias_correction,
        io_layout,
        io_type,
        target,
        min_sqnr,
    )
    if keep_sensitive < 0:
        raise InputError(f"--keep-sensitive is {keep_sensitive}. Pass a number of layers.")
    if weights is not None:
        check_choice("--weights", weights, *BITS)
        if keep_sensitive or settings != Settings(format, io_layout=io_layout):
            raise InputError("--weights calibrates nothing. Leave out the options for calibration.")
    source = Source.of(model).with_signature_first(signature)
    dataset = None if data is None else open_data(data, source.model.input_names)
    check_not_an_input(path, files := [*source.files, *(dataset.files if dataset else ())])
    request = QuantizeRequest(
        source,
        path,
        settings,
        [keep_float] if isinstance(keep_float, str) else keep_float,
        preprocessing or Preprocessing(),
        shapes or {},
        constants or {},
        signature,
        jobs,
        scheduler,
    )
    if weights is not None:
        report, content = quantize_weights(request, dataset, BITS[weights])
    elif dataset is not None:
        report, content = quantize_calibrated(request, dataset, keep_sensitive)
    else:
        raise InputError(
            "activations are calibrated on samples. "
            + advice("pass them with --data", "quantise weights alone with --weights")
        )
    if report.failure:
        raise AccuracyError(report)
    write_model(path, content, files)
    return report
