from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import samebits
from samebits.cli import display
from samebits.cli.options import Json, ModelPath, ShapeOptions, with_option_groups
from samebits.errors import InputError
from samebits.files import check_not_an_input
from samebits.loader import Source


@with_option_groups
def check(
    model: ModelPath,
    shapes: ShapeOptions,
    runner: Annotated[
        str | None, Option("--for", metavar="RUNNER", help="Such as micro, litert or onnxruntime.")
    ] = None,
    float16: Annotated[bool, Option("--float16", help="Its floats are to run in float16.")] = False,
    fix: Annotated[bool, Option("--fix", help="Repair what is certain, in a copy.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Where the copy goes.")] = None,
    json: Json = False,
) -> None:
    """Find what may make a model give another answer elsewhere. It needs no input."""
    if fix != (output is not None):
        raise InputError("a repair is written to a new file. Pass both --fix and -o OUT.")
    if output:
        check_not_an_input(output, shapes.files)
    source = Source(model)
    frozen = shapes.constants(source.model)
    report = samebits.check(
        source, runner, float16=float16, fix=output, shapes=shapes.shapes, constants=frozen
    )
    if json:
        display.print_json(report.to_json())
    else:
        display.report(report.lines(), "bold red" if report.remaining else "bold green")
    if report.remaining:
        raise Exit(1)
