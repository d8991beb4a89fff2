from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.cli.parsing import parse_ranged_shapes, parse_state

if TYPE_CHECKING:
    from samebits.tools.compile.report import CompilationReport, CompiledModel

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
    if json:
        display.print_json(report.to_json())
    else:
        _show(report)


def _show(report: CompilationReport) -> None:
    for model in report.models:
        _show_model(model)
    isas, folder = ", ".join(report.isas), report.path
    display.say(f"\n{report.target} ({isas}), weights {display.size(report.weights)}")
    for path, size in report.files.items():
        if path.endswith((".so", ".dylib", ".dll", ".a", ".wasm")):
            display.say(f"  {folder / path}: {display.size(size)}")
    display.say(f"  headers, sources, CMake files and an example are in {folder}")
    if report.plugin_for:
        display.say(f"  the shared library also plugs into {' and '.join(report.plugin_for)}")
    if "AndroidManifest.xml" in report.files:
        display.say(f"  to reach the GPU, an app needs the lines in {folder}/AndroidManifest.xml")
    if footprint := report.footprint:
        flash, ram, stack = map(display.size, (footprint.flash, footprint.ram, footprint.stack))
        display.say(
            f"flash {flash}, RAM {ram} with {stack} of stack, for all of the example firmware"
        )


def _show_model(model: CompiledModel) -> None:
    display.say(f"{model.name}: arena {display.size(model.arena)}", "bold")
    types = iter(model.types)
    for side, tensors in (("input", model.inputs), ("output", model.outputs)):
        for index, info in enumerate(tensors):
            display.say(f"  {side} {index}: {info.name}, {next(types)}")
    inputs = {x.name for x in model.inputs}
    for size in model.ranges or ():
        axes = [f"{name} axis {axis}" for name, axis in size.axes if name in inputs]
        if len(axes) > 1:
            display.say(f"  one size: {', '.join(axes)}")
        elif not axes:
            tensors_held = display.counted(len(size.axes), "tensor")
            display.say(f"  state: {tensors_held} of up to {size.high} positions")
    if model.refused:
        display.say(f"  the model refuses some combinations, such as {model.refused}")
