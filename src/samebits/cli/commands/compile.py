from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.cli.parsing import parse_ranged_shapes, parse_state

_TARGETS = (
    "host, linux-x86_64, linux-arm64, android-arm64, android-x86_64, macos-arm64, macos-x86_64, "
    "windows-x86_64, windows-arm64, cortex-m4, cortex-m55, hexagon, riscv64, wasm, "
    "or c for portable source alone"
)


@with_option_groups
def compile(
    models: Annotated[list[Path], Argument(metavar="MODEL", help="Model files, of any format.")],
    output: Annotated[Path, options.output("The library's folder.")],
    fixed: ModelOptions,
    target: Annotated[str, options.target(_TARGETS)] = "host",
    name: Annotated[str | None, Option(help="As in libNAME.so. By default, the model's.")] = None,
    isa: Annotated[
        str | None, Option(help="Leave out instruction sets newer than this, to save space.")
    ] = None,
    state: options.State = None,
    signature: Annotated[list[str] | None, options.SIGNATURE] = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    gpu: Annotated[bool, Option("--gpu", help="Add the OpenCL delegate.")] = False,
    trace: Annotated[
        bool, Option("--trace", help="Let the library show or save every tensor, for diff.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Build a C library of the models.

    A size in --shape may be a range, as in ids=1x1..512.
    """
    report = samebits.compile(
        models,
        output,
        target=target,
        name=name,
        isa=isa,
        shapes=parse_ranged_shapes(fixed.shape or ()),
        constants=fixed.constants,
        state=parse_state(state),
        signature=signature,
        numerics=numerics,
        floats=floats,
        gpu=gpu,
        trace=trace,
    )
    display.remarks(warnings=report.warnings)
    display.result(report, json)
