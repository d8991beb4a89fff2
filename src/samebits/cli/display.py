"""Writing to the terminal. Whatever comes from a user's file stays plain text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from samebits.ir import TensorInfo
from samebits.tools.reports import as_json

if TYPE_CHECKING:
    from samebits.inputs.samples import Unreadable


def printable(text: object) -> str:
    """With control characters, which could command the terminal, spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def console(errors: bool = False) -> Console:
    stream = sys.stderr if errors else sys.stdout
    width = None if stream.isatty() else 1000  # a pipe has no edge to wrap at
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def say(text: object = "", style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def note(text: object) -> None:
    """For everything that is not the command's result."""
    print(printable(text), file=sys.stderr)  # during progress, this stream prints above its lines


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` aligns its column to the right."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        side = "right" if heading.startswith(">") else "left"
        grid.add_column(printable(heading.removeprefix(">")), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console().print(grid)


def interface(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
    sides = ("input", inputs), ("output", outputs)
    table(["", "name", "type"], ([side, x.name, x] for side, xs in sides for x in xs))


def report(lines: Iterable[tuple[str, str]], verdict_style: str) -> None:
    """The report of `diff` or `check`. Each line comes with its kind, which decides its style."""
    styles = {"verdict": verdict_style, "heading": "bold", "aside": "dim"}
    for line, kind in lines:
        say(line, styles.get(kind))


def remarks(notices: Iterable[str] = (), warnings: Iterable[str] = ()) -> None:
    for kind, texts in (("note", notices), ("warning", warnings)):
        for text in texts:
            note(f"{kind}: {text}")


def left_out(samples: Iterable[Unreadable]) -> None:
    remarks(warnings=(f"cannot use {x.name}: {x.reason}" for x in samples))


def print_json(document: object) -> None:
    print(json.dumps(as_json(document), indent=2))


def sample_count(samples: int, unreadable: Sequence[Unreadable]) -> str:
    others = f" ({len(unreadable)} more could not be used)" if unreadable else ""
    return counted(samples, "sample") + others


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
