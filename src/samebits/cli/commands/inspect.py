from __future__ import annotations

from typing import Annotated

from typer import Exit, Option

import samebits
from samebits.cli import BAD_INPUT, display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.cli.parsing import parse_state


@with_option_groups
def inspect(
    model: options.Model,
    fixed: ModelOptions,
    state: options.State = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    backend: options.Backend = "cpu",
    ir: Annotated[bool, Option("--ir", help="Print the layers, and the TOSA program.")] = False,
    json: options.Json = False,
) -> None:
    """Show a model's interface, operators, work, memory and TOSA needs, or what is unsupported."""
    report = samebits.inspect(
        model,
        shapes=fixed.shapes,
        constants=fixed.constants,
        state=parse_state(state),
        signature=signature,
        numerics=numerics,
        floats=floats,
        backend=backend,
        ir=ir,
    )
    display.result(report, json)
    if report.program:
        display.remarks(warnings=report.program.notices)
    elif report.unknown:
        display.remarks([f"the work and the memory are not known, since {report.unknown}"])
    else:
        display.note(f"error: {report.unsupported}")
        raise Exit(BAD_INPUT)
