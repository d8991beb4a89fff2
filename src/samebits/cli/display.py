"""Writing to the terminal. Whatever comes from a user's file stays plain text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from samebits.tools.reports import PIPE_WIDTH, Block, Report, TextTable, as_json, printable

if TYPE_CHECKING:
    from samebits.inputs.samples import Unreadable

_STYLES = {
    "heading": "bold",
    "aside": "dim",
    "passed": "green",
    "good": "bold green",
    "caution": "bold yellow",
    "unsure": "bold magenta",
    "bad": "bold red",
}


def console(errors: bool = False) -> Console:
    stream = sys.stderr if errors else sys.stdout
    width = None if stream.isatty() else PIPE_WIDTH
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def say(text: object = "", style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def note(text: object) -> None:
    """For everything that is not the command's result."""
    print(printable(text), file=sys.stderr)  # during progress, this stream prints above its lines


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show([TextTable(headings, rows)])


def show(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, TextTable):
            console().print(block)
        elif isinstance(block, str):
            say(block)
        else:
            say(block[0], _STYLES.get(block[1]))


def result(report: Report, as_document: bool) -> None:
    if as_document:
        print_json(report.to_json())
    else:
        show(report.lines())


def remarks(notices: Iterable[str] = (), warnings: Iterable[str] = ()) -> None:
    for kind, texts in (("note", notices), ("warning", warnings)):
        for text in texts:
            note(f"{kind}: {text}")


def left_out(samples: Iterable[Unreadable]) -> None:
    remarks(warnings=(f"cannot use {x.name}: {x.reason}" for x in samples))


def print_json(document: object) -> None:
    print(json.dumps(as_json(document), indent=2))
