"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from samebits.tools.diagnose.report.drawing import drawing
from samebits.tools.diagnose.report.records import ErrorStats, LayerError
from samebits.tools.diagnose.report.text import percent
from samebits.tools.reports import printable

WIDTH, HEIGHT = 860, 200
_DECADES = 5  # the chart's axis runs from 10^-5 of a tensor's range to 10 times that range


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    y: float


def level(error: ErrorStats | None) -> float:
    """Where an error lies on the chart's logarithmic axis, measured from the top."""
    if error is None or not error.differing or error.relative <= 0:
        return HEIGHT
    share = (math.log10(min(error.relative, 10)) + _DECADES) / (_DECADES + 1)
    return round(HEIGHT - max(HEIGHT * share, 2), 1)


def _bars(tops: Sequence[float], widest: float = 28) -> list[Bar]:
    pitch = WIDTH / max(len(tops), 1)
    width = min(pitch * 0.8, widest)
    return [
        Bar(round((at + 0.5) * pitch - width / 2, 2), round(width, 2), top)
        for at, top in enumerate(tops)
    ]


def _channel_bars(errors: Sequence[float], height: float) -> list[Bar]:
    largest = max(filter(math.isfinite, errors), default=0) or 1
    return _bars([round(height * (1 - min(error / largest, 1)), 1) for error in errors])


def _visible(text: object) -> object:
    return printable(text) if type(text) is str else text


def render(report: object, layers: Sequence[LayerError]) -> str:
    """Only the template reads `report`, a `DiffReport`. The chart is computed from `layers`."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_visible
    )
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    ticks = [10.0**power for power in range(1 - _DECADES, 1)]
    return environment.from_string(template).render(
        report=report,
        width=WIDTH,
        height=HEIGHT,
        bars=_bars([level(row.alone) for row in layers]),
        ticks=[(percent(tick), level(ErrorStats(1, tick, tick))) for tick in ticks],
        level=level,
        channel_bars=_channel_bars,
        drawing=drawing,
        zip=zip,
    )
