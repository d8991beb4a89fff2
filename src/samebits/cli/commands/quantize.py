from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import DataOptions, with_option_groups
from samebits.files import check_not_an_input

if TYPE_CHECKING:
    from samebits.tools.quantize import QuantizationReport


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
    if json:
        display.print_json(report.to_json())
    else:
        _show(report)
    display.remarks(report.notices)
    display.left_out(report.unreadable)
    display.remarks(warnings=report.warnings)
    if report.failure:
        raise Exit(1)


def _decibels(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.1f} dB"


def _show(report: QuantizationReport) -> None:
    from samebits.runners import RUNNERS

    summary = _show_weights(report) if report.weights else _show_layers(report)
    display.say()
    if report.errors:
        samples = display.sample_count(report.samples, report.unreadable)
        if report.judged:
            which = "held out" if report.held_out else "that it was fitted to,"
            samples = f"{report.judged} {which} of {samples}"
        display.say(f"The file in {RUNNERS[report.runner].title}, on {samples}:")
        display.table(
            ["output", "type", ">SQNR", ">largest error"],
            (
                [x.name, info, _decibels(x.sqnr), f"{x.largest_error:.3g}"]
                for x, info in zip(report.errors, report.outputs)
            ),
        )
        display.say()
    if report.failure:
        display.say(f"Nothing was written: {report.failure}", "bold red")
        return
    display.say(f"Wrote {report.path} ({display.size(report.size)}), with {summary} in integers.")
    if report.layers:
        display.say(
            f"It has {report.size / report.source_size:.0%} of the source's size, and does "
            f"{report.integer_share:.0%} of the multiply-adds in integers."
        )
    if report.integer_sqnr is not None:
        display.say(
            f"Sensitive layers stay in float, since int8 gave {_decibels(report.integer_sqnr)}. "
            "For hardware without floats, pass --activations int8."
        )
    if not report.errors:
        display.say("Its outputs were not measured. `samebits eval` compares it with its source.")


def _show_weights(report: QuantizationReport) -> str:
    rows = ([x.name, f"{x.count:,}", _decibels(x.sqnr), x.form] for x in report.weights)
    display.table(["weights", ">count", ">SQNR", "stored as"], rows)
    return f"{sum(x.count for x in report.weights if x.sqnr is not None):,} weights"


def _show_layers(report: QuantizationReport) -> str:
    probed = any(x.sensitivity is not None for x in report.layers)
    display.table(
        ["layer", "operator", ">SQNR", *[">alone"] * probed, "result"],
        (
            [
                x.name,
                x.operator,
                _decibels(x.sqnr),
                *[_decibels(x.sensitivity)] * probed,
                x.quantization or f"float{', int8 weights' * x.int8_weights}: {x.reason}",
            ]
            for x in report.layers
        ),
    )
    integer = sum(x.quantization is not None for x in report.layers)
    return f"{integer} of {len(report.layers)} layers"
