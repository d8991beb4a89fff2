"""Pieces of the text that `diff` and `check` print."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from samebits.ir import kind_of
from samebits.tools.reports import Line

_LISTED_NAMES, _LISTED_NUMBERS = 6, 4


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.095 else f"{100 * share:.2g}%"


def row_lines(rows: Mapping[str, str | None]) -> Iterator[Line]:
    return ((f"   {name:6} {text}", "text") for name, text in rows.items() if text)


def table_lines(rows: Sequence[Sequence[str]], sides: str) -> Iterator[Line]:
    """The first row has the headings. `sides` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for position, row in enumerate(rows):
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths))
        yield f"  {'  '.join(cells)}".rstrip(), "text" if position else "aside"


def note_lines(notes: Sequence[str]) -> Iterator[Line]:
    for position, note in enumerate(notes):
        yield "\n" * (position == 0) + f"note: {note}", "aside"


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def first_numbers(numbers: ArrayLike) -> str:
    flat = np.ravel(numbers)
    shown = [f"{x:.4g}" if kind_of(flat.dtype) == "f" else str(x) for x in flat[:_LISTED_NUMBERS]]
    return ", ".join([*shown, "..."] if flat.size > _LISTED_NUMBERS else shown)


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
