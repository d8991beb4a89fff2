"""Showing the reports of `diff` and `check`."""

from __future__ import annotations

from collections.abc import Iterable

from samebits.cli import display


def show(lines: Iterable[tuple[str, str]], verdict_style: str) -> None:
    styles = {"verdict": verdict_style, "heading": "bold", "aside": "dim"}
    for line, kind in lines:
        display.say(line, styles.get(kind))
