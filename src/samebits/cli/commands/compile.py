from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from samebits.cli import display
from samebits.cli.options import (
    Floats,
    Json,
    Numerics,
    ShapeOptions,
    StatePairs,
    with_option_groups,
)
from samebits.progress import activity

if TYPE_CHECKING:
    from samebits.tools.compile.models import LibraryModel

_TARGETS = (
    "host, linux-x86_64, linux-arm64, android-arm64, android-x86_64, macos-arm64, macos-x86_64, "
    "windows-x86_64, windows-arm64, cortex-m4, cortex-m55, hexagon, riscv64, wasm, "
    "or c for portable source alone."
)


def _ranges(model: LibraryModel) -> dict[str, object]:
    if model.ranged is None:
        return {}
    free = [{"low": x.values[0], "high": x.values[-1], "axes": x.axes} for x in model.ranged.free]
    return {"ranges": free, "programs": len(model.ranged.pieces)}


@with_option_groups
def compile(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Model files, of any format.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The library's folder.")],
    fixed: ShapeOptions,
    target: Annotated[str, Option(help=_TARGETS)] = "host",
    name: Annotated[str | None, Option(help="As in libNAME.so. By default, the model's.")] = None,
    isa: Annotated[
        str | None, Option(help="Leave out instruction sets newer than this, to save space.")
    ] = None,
    numerics: Numerics = None,
    floats: Floats = None,
    state: StatePairs = None,
    signature: Annotated[
        list[str] | None, Option(metavar="KEY", help="A TFLite signature. By default, all.")
    ] = None,
    gpu: Annotated[bool, Option("--gpu", help="Add the OpenCL delegate.")] = False,
    trace: Annotated[
        bool, Option("--trace", help="Let the library show or save every tensor, for diff.")
    ] = False,
    json: Json = False,
) -> None:
    """Build a C library of the models. A size in --shape may be a range, as in ids=1x1..512."""
    from samebits.tools.compile.package import library_name, write_package
    from samebits.tools.compile.platforms import platform_named
    from samebits.tools.compile.requests import requested_models

    platform, name = platform_named(target).up_to(isa), library_name(name, models)
    with activity("compiling"):
        found = requested_models(
            models,
            fixed.shape or (),
            fixed.const or (),
            numerics,
            trace,
            state or (),
            signature or (),
            floats,
        )
        package = write_package(found, platform, name, output, gpu)
    for notice in dict.fromkeys(notice for model in found for notice in model.notices):
        display.note(f"warning: {notice}")
    isas, footprint = [isa.name for isa in platform.isas], package.footprint
    if json:
        described = [
            {
                "name": model.name,
                "inputs": [info.to_json() for info in model.inputs],
                "outputs": [info.to_json() for info in model.outputs],
                "arena": arena,
                "self_test_hash": model.self_test.digest.hex(),
            }
            | _ranges(model)
            for model, arena in zip(found, package.arena_sizes)
        ]
        report: dict[str, object] = {"name": name, "target": platform.name, "isas": isas}
        report |= {"floats": package.floats}
        report |= {"models": described, "weights": package.weights_size, "files": package.files}
        return display.print_json(report | (asdict(footprint) if footprint else {}))

    for model, arena in zip(found, package.arena_sizes):
        display.say(f"{model.name}: arena {display.size(arena)}", "bold")
        for side, tensors in (("input", model.inputs), ("output", model.outputs)):
            for index, info in enumerate(tensors):
                display.say(f"  {side} {index}: {info.name}, {model.describe(info)}")
        for free in model.ranged.free if model.ranged else ():
            axes = [f"{x} axis {at}" for x, at in free.axes if x in {y.name for y in model.inputs}]
            if len(axes) > 1:
                display.say(f"  one size: {', '.join(axes)}")
            elif not axes:
                display.say(
                    f"  state: {len(free.axes)} tensor(s) of up to {free.values[-1]} positions"
                )
        if model.ranged and len(model.ranged.misfits):
            example = model.ranged.options(model.ranged.misfits.largest)
            display.say(f"  the model refuses some combinations, such as {example}")
    display.say(
        f"\n{platform.name} ({', '.join(isas)}), weights {display.size(package.weights_size)}"
    )
    for path, size in package.files.items():
        if path.endswith((".so", ".dylib", ".dll", ".a", ".wasm")):
            display.say(f"  {output / path}: {display.size(size)}")
    display.say(f"  headers, sources, CMake files and an example are in {output}")
    if "AndroidManifest.xml" in package.files:
        display.say(f"  to reach the GPU, an app needs the lines in {output}/AndroidManifest.xml")
    if footprint:
        flash, ram, stack = map(display.size, (footprint.flash, footprint.ram, footprint.stack))
        display.say(
            f"flash {flash}, RAM {ram} with {stack} of stack, for all of the example firmware"
        )
    return None
