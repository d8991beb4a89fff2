from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.errors import InputError
from samebits.files import check_not_an_input


@with_option_groups
def check(
    model: options.Model,
    fixed: ModelOptions,
    target: Annotated[
        str | None, options.target("a runner, such as micro, litert or onnxruntime")
    ] = None,
    signature: options.Signature = None,
    float16: Annotated[bool, Option("--float16", help="Its floats are to run in float16.")] = False,
    fix: Annotated[bool, Option("--fix", help="Repair what is certain, in a copy.")] = False,
    output: Annotated[Path | None, options.output("Where the copy goes.")] = None,
    json: options.Json = False,
) -> None:
    """Find what may make a model give another answer elsewhere. It needs no input."""
    if fix != (output is not None):
        raise InputError("a repair is written to a new file. Pass both --fix and -o OUT.")
    if output:
        check_not_an_input(output, fixed.files)
    report = samebits.check(
        model,
        target,
        float16=float16,
        fix=output,
        shapes=fixed.shapes,
        constants=fixed.constants,
        signature=signature,
    )
    display.result(report, json)
    if report.remaining:
        raise Exit(1)
