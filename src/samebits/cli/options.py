"""Options that several commands share, and what they resolve to."""

from __future__ import annotations

import contextlib
import functools
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Argument, Option

from samebits.cli.display import note
from samebits.errors import InputError
from samebits.files import StrPath, read_file
from samebits.formats.interface import ModelInterface
from samebits.inputs.checking import (
    batch_axis,
    checked_shape,
    checked_value,
    listed,
    unfrozen_inputs,
)
from samebits.inputs.decoding import ImageFile
from samebits.inputs.files import parse_constants, parse_shapes, random_inputs, read_inputs
from samebits.inputs.images import Fit, GivenInput, ImageLayout, Preprocessing
from samebits.inputs.state import parse_state, state_pairs
from samebits.ir import Array, Shape
from samebits.numerics.float_mode import ieee_mode

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="An ONNX, TFLite, TOSA, StableHLO or .pt2 file.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead.")]
Backend = Annotated[str, Option(help="cpu, gpu, auto or reference.")]
Floats = Annotated[
    str | None,
    Option(metavar="portable", help="The float contract for phones' GPUs and WebAssembly."),
]
Numerics = Annotated[
    str | None, Option(help="The arithmetic to follow. By default, the format's own.")
]
Signature = Annotated[
    str | None, Option(metavar="KEY", help="The TFLite signature to run. By default, the first.")
]
StatePairs = Annotated[
    list[str] | None,
    Option(metavar="INPUT=OUTPUT", help="Feed an output back to an input. Both may hold a *."),
]
Threads = Annotated[int | None, Option(help="Threads for the cpu back end.")]
IoLayout = Annotated[
    str | None,
    Option(metavar="nhwc|nchw", help="Put the channels of inputs and outputs last, or first."),
]
IoType = Annotated[
    str | None, Option(metavar="int8", help="Take and give quantised values, not floats.")
]
ForRuntime = Annotated[
    str | None, Option("--for", metavar="micro", help="Refuse what this runtime cannot run.")
]


def _image_option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Images")


@dataclass(frozen=True)
class ImageOptions:
    mean: Annotated[str | None, _image_option("Subtracted after scaling: M, or R,G,B.")] = None
    std: Annotated[str | None, _image_option("Then divided by: S, or R,G,B.")] = None
    scale: Annotated[str | None, _image_option("Multiplies each pixel first: 1, 1/255...")] = None
    bgr: Annotated[bool, _image_option("Put blue first.", "--bgr")] = False
    layout: Annotated[ImageLayout | None, _image_option("Where the shape does not show it.")] = None
    fit: Annotated[Fit, _image_option("How an image gets the input's proportions.")] = "stretch"
    background: Annotated[str, _image_option("The colour behind transparent pixels.")] = "white"

    @property
    def preprocessing(self) -> Preprocessing:
        try:
            mean, std = (
                tuple(map(float, (x or "").replace(",", " ").split()))
                for x in (self.mean, self.std)
            )
        except ValueError:
            raise InputError("write --mean and --std as numbers, like 0.485,0.456,0.406.") from None
        scale = None if self.scale is None else _fraction(self.scale)
        return Preprocessing(mean, std, scale, self.bgr, self.layout, self.fit, self.background)


def _fraction(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / float(below if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"cannot read --scale {text}. Write it like 0.5 or 1/255.") from None


@ieee_mode()
def _load_plugin(path: Path) -> None:
    read_file(path)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # so that it cannot corrupt --json's output
            runpy.run_path(str(path), run_name="samebits_plugin")
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(
            f"the plugin {path} failed{where} with {type(error).__name__}: {error}. Correct it."
        ) from error


@dataclass(frozen=True)
class ShapeOptions:
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=1x3x224x224", help="Fix an input's shape.")
    ] = None
    const: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Freeze an input.")] = None
    plugin: Annotated[
        list[Path] | None, Option(metavar="FILE.py", help="Run this file, which defines operators.")
    ] = None

    def __post_init__(self) -> None:
        for path in self.plugin or ():
            _load_plugin(path)

    @property
    def files(self) -> list[StrPath]:
        """The input files, which no output may overwrite."""
        return list(self.plugin or ())

    @property
    def shapes(self) -> dict[str, Shape]:
        return parse_shapes(self.shape or [])

    def constants(self, model: ModelInterface) -> dict[str, Array]:
        return parse_constants(self.const or [], model)


@dataclass(frozen=True)
class InputOptions(ImageOptions, ShapeOptions):
    input: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help=".npz, .npy, .pb, .bin or an image. Else, random data."),
    ] = None

    def __post_init__(self) -> None:
        if not self.has_source and self.preprocessing != Preprocessing():
            raise InputError("the image options do not apply to random data. Add --input FILE.")
        super().__post_init__()

    @property
    def has_source(self) -> bool:
        """Whether the user gave any data."""
        return bool(self.input)

    @property
    def files(self) -> list[StrPath]:
        """Every path that an `--input` could mean, since a name may hold an equals sign too."""
        splits = (argument.split("=") for argument in self.input or ())
        paths = ("=".join(parts[at:]) for parts in splits for at in range(len(parts)))
        return [*paths, *super().files]

    def spelled(self) -> tuple[list[str], list[str]]:
        """The options that were given, as arguments: those for the model, and those for inputs."""
        found: tuple[list[str], list[str]] = [], []
        for_model = {option.name for option in fields(ShapeOptions)}
        for option in fields(self):
            given = getattr(self, option.name)
            for value in given if isinstance(given, list) else [given] * (given != option.default):
                words = [f"--{option.name}"] + [str(value)] * (value is not True)
                found[option.name not in for_model].extend(words)
        return found

    def arrays(self, model: ModelInterface, state: Sequence[str] | None = None) -> dict[str, Array]:
        """A checked value for each input that is not frozen or `state`, in the model's order."""
        constants = self.constants(model)
        held = [x.name for x, _ in state_pairs(model, parse_state(state or ()), constants)]
        inputs = unfrozen_inputs(model, self.shapes, {*constants, *held})
        if not self.input:
            arrays = random_inputs(inputs)
            note("No --input was given, so this uses seeded random data.")
            return arrays
        found = read_inputs(self.input, model, inputs)
        if missing := [info for info in inputs if info.name not in found]:
            raise InputError(f"no value was given for {listed(missing)}. Add --input NAME=FILE.")
        given = [GivenInput(info, found[info.name]) for info in inputs]
        for info, value in given:
            if not isinstance(value, ImageFile):  # a wrong shape would confuse preprocessing
                checked_shape(model, info, value.shape, batch_axis(info))
        arrays = self.preprocessing.prepare(given)
        for notice in self.preprocessing.notices(given):
            note(f"note: {notice}")
        return {
            x.name: arrays[x.name] if x.dtype == object else checked_value(model, x, arrays[x.name])
            for x in inputs
        }


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the fields of each dataclass parameter of `command` as options of their own."""
    hints = get_type_hints(command, include_extras=True)
    groups = {
        name: hint for name, hint in hints.items() if isinstance(hint, type) and is_dataclass(hint)
    }
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if name not in groups:
            parameters.append(
                parameter.replace(annotation=hints[name], kind=parameter.KEYWORD_ONLY)
            )
            continue
        members = get_type_hints(groups[name], include_extras=True)
        parameters += [
            inspect.Parameter(
                f.name, parameter.KEYWORD_ONLY, default=f.default, annotation=members[f.name]
            )
            for f in fields(groups[name])
        ]

    @functools.wraps(command)
    def expanded(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(
                **{field.name: options.pop(field.name) for field in fields(group)}
            )
        command(**options)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
