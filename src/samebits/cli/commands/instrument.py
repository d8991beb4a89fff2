from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import samebits
from samebits.cli import display
from samebits.cli.options import Json, ModelPath, ShapeOptions, with_option_groups
from samebits.files import check_not_an_input
from samebits.loader import Source


@with_option_groups
def instrument(
    model: ModelPath,
    output: Annotated[Path, Option("--output", "-o", help="Where the copy goes.")],
    shapes: ShapeOptions,
    tensor: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A tensor to add. By default, some from all over the graph."),
    ] = None,
    json: Json = False,
) -> None:
    """Write a model with inner tensors as extra outputs, so that any device can dump them."""
    check_not_an_input(output, shapes.files)
    source = Source(model)
    frozen = shapes.constants(source.model)
    added = samebits.instrument(
        source, output, tensors=tensor or (), shapes=shapes.shapes, constants=frozen
    )
    if json:
        display.print_json({"written": str(output), "added": added})
        return
    display.say(f"Wrote {output}, with {display.counted(len(added), 'more output')}.")
    for position, name in enumerate(added, start=len(source.model.outputs)):
        display.say(f"  output {position}: {name}")
    display.say("\nRun it on the device, save its inputs and outputs in a folder, and then:")
    display.say(f"  samebits diff {shlex.quote(f'{output}@dump:FOLDER')}")
