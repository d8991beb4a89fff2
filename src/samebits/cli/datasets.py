"""The options and the display that `quantize` and `eval` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from samebits.cli import display
from samebits.cli.options import ImageOptions, ShapeOptions

if TYPE_CHECKING:
    from samebits.inputs.samples import Unreadable

DATA = Option("--data", metavar="DATA", help="An .npz, or a folder of images or .npy files.")
DataPath = Annotated[Path, DATA]


@dataclass(frozen=True)
class DataOptions(ImageOptions, ShapeOptions):
    jobs: Annotated[int, Option("--jobs", "-j", help="Local processes that share the work.")] = 1
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the work.")
    ] = None


def show_notices(unreadable: Sequence[Unreadable], notices: Sequence[str]) -> None:
    for notice in notices:
        display.note(f"note: {notice}")
    for sample in unreadable:
        display.note(f"warning: cannot use {sample.name}: {sample.reason}")


def sample_count(samples: int, unreadable: Sequence[Unreadable]) -> str:
    left_out = f" ({len(unreadable)} more could not be used)" if unreadable else ""
    return f"{samples} sample{'s' * (samples != 1)}{left_out}"
