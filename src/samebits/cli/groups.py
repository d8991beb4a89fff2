"""Groups of options that commands take together, and the values that they resolve to."""

from __future__ import annotations

import contextlib
import functools
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Option

from samebits.cli import display
from samebits.cli.parsing import parse_constants, parse_fraction, parse_numbers, parse_shapes
from samebits.errors import InputError
from samebits.files import StrPath, read_file
from samebits.formats.interface import ModelInterface
from samebits.inputs.checking import (
    batch_axis,
    by_input_name,
    checked_shape,
    checked_value,
    listed,
    unfrozen_inputs,
)
from samebits.inputs.decoding import ImageFile
from samebits.inputs.files import read_inputs
from samebits.inputs.images import Fit, GivenInput, ImageLayout, Preprocessing, for_image
from samebits.inputs.state import state_pairs
from samebits.ir import Array, Shape
from samebits.numerics.float_mode import ieee_mode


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
        mean, std = parse_numbers("--mean", self.mean), parse_numbers("--std", self.std)
        scale = None if self.scale is None else parse_fraction("--scale", self.scale)
        return Preprocessing(mean, std, scale, self.bgr, self.layout, self.fit, self.background)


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
class ModelOptions:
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

    @property
    def constants(self) -> dict[str, Any]:
        return parse_constants(self.const or [])


@dataclass(frozen=True)
class DataOptions(ImageOptions, ModelOptions):
    jobs: Annotated[int, Option("--jobs", "-j", help="Local processes that share the work.")] = 1
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the work.")
    ] = None


@dataclass(frozen=True)
class InputOptions(ImageOptions, ModelOptions):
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
        for_model = {option.name for option in fields(ModelOptions)}
        for option in fields(self):
            given = getattr(self, option.name)
            for value in given if isinstance(given, list) else [given] * (given != option.default):
                words = [f"--{option.name}"] + [str(value)] * (value is not True)
                found[option.name not in for_model].extend(words)
        return found

    def arrays(
        self, model: ModelInterface, state: Mapping[str, str] | None = None
    ) -> dict[str, Array] | None:
        """A checked value for each input that is not frozen or `state`. None without `--input`."""
        if not self.input:
            display.note("No --input was given, so this uses seeded random data.")
            return None
        frozen = by_input_name(model, self.constants)
        held = [x.name for x, _ in state_pairs(model, state or {}, frozen)]
        inputs = unfrozen_inputs(model, self.shapes, {*frozen, *held})
        found = read_inputs(self.input, model, inputs)
        if missing := [info for info in inputs if info.name not in found]:
            raise InputError(f"no value was given for {listed(missing)}. Add --input NAME=FILE.")
        given = [GivenInput(info, found[info.name]) for info in inputs]
        for at, (info, value) in enumerate(given):
            if isinstance(value, ImageFile):
                given[at] = GivenInput(for_image(info, model.resizable.get(info.name, ())), value)
            else:  # a wrong shape would confuse preprocessing
                checked_shape(model, info, value.shape, batch_axis(info))
        arrays = self.preprocessing.prepare(given)
        display.remarks(self.preprocessing.notices(given))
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
