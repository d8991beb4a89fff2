"""Pieces of the text that `diff` and `check` print."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

Line = tuple[str, Literal["verdict", "heading", "text", "aside"]]
_LISTED_NAMES = 6


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.095 else f"{100 * share:.2g}%"


def row_lines(rows: Mapping[str, str | None]) -> Iterator[Line]:
    return ((f"   {name:6} {text}", "text") for name, text in rows.items() if text)


def note_lines(notes: Sequence[str]) -> Iterator[Line]:
    for position, note in enumerate(notes):
        yield "\n" * (position == 0) + f"note: {note}", "aside"


def some_of(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")
