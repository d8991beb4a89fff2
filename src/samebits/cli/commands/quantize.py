from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import DataOptions, with_option_groups
from samebits.files import check_not_an_input


@with_option_groups
def quantize(
    model: options.Model,
    output: Annotated[Path, options.output("A .tflite, .tosa or .onnx file.")],
    given: DataOptions,
    data: Annotated[Path | None, options.DATA] = None,
    weights: Annotated[
        Literal["int8", "int4"] | None, Option(help="Quantise weights alone, with no data needed.")
    ] = None,
    method: Annotated[
        Literal["mse", "minmax", "percentile"], Option(help="How ranges are chosen.")
    ] = "mse",
    percentile: Annotated[float | None, Option(help="For that method; 99.99 by default.")] = None,
    activations: Annotated[
        Literal["int8", "int16"] | None,
        Option(help="One type throughout. By default int8, or float where that is needed."),
    ] = None,
    min_sqnr: Annotated[
        float | None,
        Option(metavar="DB", help="What each output must reach: 20, or 10 if the type is fixed."),
    ] = None,
    bias_correction: Annotated[
        bool, Option(help="Make up for the rounding of the weights.")
    ] = True,
    keep_float: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave this layer in float. * matches any.")
    ] = None,
    keep_sensitive: Annotated[
        int, Option(metavar="N", help="Leave the N most harmful layers in float.")
    ] = 0,
    io_layout: options.IoLayout = None,
    io_type: options.IoType = None,
    target: Annotated[str | None, options.target("micro. What it cannot run is refused")] = None,
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Quantise a float model on a data set, and report the error of each layer."""
    check_not_an_input(output, given.files)
    try:
        report = samebits.quantize(
            model,
            output,
            data,
            weights=weights,
            method=method,
            percentile=percentile,
            activations=activations,
            min_sqnr=min_sqnr,
            bias_correction=bias_correction,
            keep_float=keep_float or (),
            keep_sensitive=keep_sensitive,
            io_layout=io_layout,
            io_type=io_type,
            target=target,
            preprocessing=given.preprocessing,
            shapes=given.shapes,
            constants=given.constants,
            signature=signature,
            jobs=given.jobs,
            scheduler=given.scheduler,
        )
    except samebits.AccuracyError as error:
        report = error.report
    display.result(report, json)
    display.remarks(report.notices)
    display.left_out(report.unreadable)
    display.remarks(warnings=report.warnings)
    if report.failure:
        raise Exit(1)
