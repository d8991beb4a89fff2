"""The options that several commands share. Each is declared here once, with its one meaning."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

SIGNATURE = Option(metavar="KEY", help="Take only this signature of a TFLite file.")
DATA = Option("--data", metavar="DATA", help="An .npz, or a folder of images or .npy files.")

Model = Annotated[
    Path, Argument(metavar="MODEL", help="An ONNX, TFLite, TOSA, StableHLO or .pt2 file.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead.")]
Backend = Annotated[str, Option(metavar="cpu|gpu|auto|reference", help="What runs the model.")]
Threads = Annotated[int | None, Option(help="Threads for work on the CPU.")]
Numerics = Annotated[
    str | None,
    Option(
        metavar="PROFILE",
        help="The arithmetic that samebits follows. By default, the format's own.",
    ),
]
Floats = Annotated[
    str | None,
    Option(metavar="portable", help="The float contract for phones' GPUs and WebAssembly."),
]
Signature = Annotated[str | None, SIGNATURE]
State = Annotated[
    list[str] | None,
    Option(metavar="INPUT=OUTPUT", help="Feed an output back to an input. Both may hold a *."),
]
Seed = Annotated[
    int | None, Option(help="Chooses the random numbers, which are the same on every machine.")
]
Labels = Annotated[Path | None, Option(metavar="FILE", help="Class names, one a line.")]
IoLayout = Annotated[
    str | None,
    Option(metavar="nhwc|nchw", help="Put the channels of inputs and outputs last, or first."),
]
IoType = Annotated[
    str | None, Option(metavar="int8", help="Take and give quantised values, not floats.")
]


def output(what: str) -> Any:
    return Option("--output", "-o", help=what)


def target(choices: str) -> Any:
    return Option("--for", "--target", metavar="TARGET", help=f"Where it is to run: {choices}.")
