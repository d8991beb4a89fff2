"""Showing the activities that are under way, on standard error if that is a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from samebits.cli import display
from samebits.progress import reporting_progress
from samebits.tools.reports import printable

if TYPE_CHECKING:
    from rich.live import Live

_BRIEF = 0.3  # seconds. A line for a shorter activity would only flicker
_BAR_WIDTH = 20


@dataclass
class _Line:
    activity: str
    total: int
    done: int = 0
    began: float = field(default_factory=time.monotonic)


class ProgressLines:
    """A line for each activity. They are gone whenever none is under way, so results may follow."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._live: Live | None = None
        self._is_hidden = False

    def __call__(self, activity: str, done: int, total: int) -> None:
        if self._is_hidden:
            return
        if not done:
            self._lines.append(_Line(activity, total))
            self._live = self._live or self._started()
        # A loop that an error has left may end after the activity around it.
        elif named := [at for at, line in enumerate(self._lines) if line.activity == activity]:
            self._lines[at := named[-1]].done = done
            if done == total and at:
                del self._lines[at:]
            elif done == total:
                self._erase()

    def hide(self) -> None:
        """For good, as when a command begins to print while it still works."""
        self._is_hidden = True
        self._erase()

    def _started(self) -> Live:
        from rich.live import Live

        console = display.console(errors=True)
        live = Live(
            console=console, transient=True, redirect_stdout=False, get_renderable=self._table
        )
        live.start()
        return live

    def _erase(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._lines = None, []

    def _table(self) -> Table:
        from rich.progress_bar import ProgressBar

        grid, now = Table.grid(padding=(0, 1)), time.monotonic()
        for depth, line in enumerate(self._lines.copy()):  # another thread changes the list
            if depth and now - line.began < _BRIEF:
                break
            is_counted = line.total > 1
            grid.add_row(
                Text("  " * depth + printable(line.activity), no_wrap=True),
                Text(f"{now - line.began:.0f} s", "dim", justify="right"),
                ProgressBar(line.total, line.done, _BAR_WIDTH) if is_counted else "",
                Text(f"{line.done}/{line.total}" * is_counted),
            )
        return grid


@contextmanager
def progress_shown() -> Iterator[ProgressLines]:
    lines = ProgressLines()
    try:
        with reporting_progress(lines if sys.stderr.isatty() else None):
            yield lines
    finally:
        lines.hide()
