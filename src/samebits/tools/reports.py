"""What all reports share: their two forms, text and JSON, and how figures are written."""

from __future__ import annotations

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Literal

import numpy as np

from samebits.ir import TensorInfo

PIPE_WIDTH = 1000  # a pipe or a string has no edge to wrap at


class TextTable:
    """A heading that starts with `>` aligns its column to the right. Narrow columns fold."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[object]]):
        self.headings, self.rows = headings, list(rows)

    def __rich__(self) -> object:
        from rich import table, text

        grid = table.Table(box=None, pad_edge=False, header_style="bold")
        for heading in self.headings:
            title = text.Text(printable(heading.removeprefix(">")))
            grid.add_column(
                title, justify="right" if heading[:1] == ">" else "left", overflow="fold"
            )
        for row in self.rows:
            grid.add_row(*(text.Text(printable(cell)) for cell in row))
        return grid

    def __str__(self) -> str:
        from rich.console import Console

        out = io.StringIO()
        Console(file=out, width=PIPE_WIDTH, force_terminal=False, force_jupyter=False).print(self)
        return out.getvalue().removesuffix("\n")


Style = Literal["text", "heading", "aside", "passed", "good", "caution", "unsure", "bad"]
Line = tuple[str, Style]
Block = str | Line | TextTable


class Report(ABC):
    """What a command found. `str(report)` is its standard output, and `to_json()` its --json."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @abstractmethod
    def lines(self) -> Iterator[Block]: ...

    def __str__(self) -> str:
        return "\n".join(printable(x[0] if isinstance(x, tuple) else x) for x in self.lines())


def as_json(item: Any) -> Any:
    """`item` in JSON's own types. It has no NaN or infinity, so those become None."""
    if isinstance(item, TensorInfo):
        return as_json(item.to_json())
    if is_dataclass(item):
        return {x.name: as_json(getattr(item, x.name)) for x in fields(item)}
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        return as_json(item._asdict())
    if isinstance(item, Mapping):
        return {str(key): as_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(as_json, item))
    if isinstance(item, np.generic):
        return as_json(item.item())
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return None if isinstance(item, float) and not math.isfinite(item) else item


def json_object(*parts: Any, **members: Any) -> dict[str, Any]:
    """One object with the members of each of `parts` that is not None, and then `members`."""
    objects = (as_json(part) for part in (*parts, members) if part is not None)
    return {key: value for each in objects for key, value in each.items()}


def interface_table(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> TextTable:
    sides = ("input", inputs), ("output", outputs)
    return TextTable(["", "name", "type"], ([side, x.name, x] for side, xs in sides for x in xs))


def printable(text: object) -> str:
    """With control characters, which could command a terminal or hide a name, spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def counted(count: float, noun: str) -> str:
    return f"{count:.12g} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    for unit, factor in (("µs", 1e6), ("ms", 1e3)):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:.3g} s"


def size(count: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} bytes"


def sample_count(samples: int, unreadable: Sequence[object]) -> str:
    others = f" ({len(unreadable)} more could not be used)" if unreadable else ""
    return counted(samples, "sample") + others
