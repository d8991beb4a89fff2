from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.files import check_not_an_input


@with_option_groups
def instrument(
    model: options.Model,
    output: Annotated[Path, options.output("Where the copy goes.")],
    fixed: ModelOptions,
    tensor: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A tensor to add. By default, some from all over the graph."),
    ] = None,
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Write a model with inner tensors as extra outputs, so that any device can dump them."""
    check_not_an_input(output, fixed.files)
    report = samebits.instrument(
        model,
        output,
        tensors=tensor or (),
        shapes=fixed.shapes,
        constants=fixed.constants,
        signature=signature,
    )
    display.result(report, json)
