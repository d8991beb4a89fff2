from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.files import check_not_an_input
from samebits.loader import Source


@with_option_groups
def convert(
    model: options.Model,
    output: Annotated[Path, options.output("A .tflite, .onnx, .tosa or .mlir file.")],
    inputs: InputOptions,
    io_layout: options.IoLayout = None,
    io_type: options.IoType = None,
    target: Annotated[str | None, options.target("micro. What it cannot run is refused")] = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    signature: options.Signature = None,
    keep_failed: Annotated[
        bool, Option("--keep-failed", help="Write the file even if verification fails.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Convert a model, and verify the result in a real runtime."""
    source = Source(model, numerics, floats)
    check_not_an_input(output, inputs.files)
    arrays = inputs.arrays(source.for_signature(signature).interface)
    try:
        report = samebits.convert(
            source,
            output,
            inputs=arrays,
            shapes=inputs.shapes,
            constants=inputs.constants,
            io_layout=io_layout,
            io_type=io_type,
            target=target,
            numerics=numerics,
            signature=signature,
            keep_failed=keep_failed,
        )
    except samebits.VerificationError as failure:
        report = failure.report
    display.remarks(report.notices)
    display.result(report, json)
    if not report.verification.passed:
        raise Exit(1)
