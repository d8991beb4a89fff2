"""Laying out the few layers around a fault, from top to bottom, for the page."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from samebits.tools.diagnose.report.records import GraphTensor
from samebits.tools.reports import printable

_WIDTH, _HEIGHT = 176, 50  # of a box
_GAP_X, _GAP_Y = 16, 26
_LANE = 9  # between the edges that pass beside the boxes
_COLUMNS = 24  # of text in a box


@dataclass(frozen=True)
class Box:
    """`x` is its middle, and `y` its top."""

    tensor: GraphTensor
    x: int
    y: int

    @property
    def lines(self) -> list[str]:
        return [_shortened(x) for x in (self.tensor.operators, self.tensor.name, self.tensor.type)]


@dataclass(frozen=True)
class Edge:
    path: str
    head: str


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def _shortened(text: str) -> str:
    """Its start and its end, which is where a converter's long names differ."""
    text = printable(text.replace("\n", " "))
    is_wide = any(unicodedata.east_asian_width(c) in "WF" for c in text)
    room = _COLUMNS // 2 if is_wide else _COLUMNS
    return text if len(text) <= room else f"{text[: room // 4]}…{text[room // 4 + 1 - room :]}"


def _rows(tensors: Sequence[GraphTensor]) -> list[int]:
    """Each is below all its inputs. One that has none goes just above its first reader."""
    rows: list[int] = []
    for tensor in tensors:
        rows.append(max((rows[at] + 1 for at in tensor.inputs), default=0))
    for at in reversed(range(len(tensors))):
        below = [row for row, tensor in zip(rows, tensors) if at in tensor.inputs]
        rows[at] = min(below) - 1 if below else rows[at]
    return rows


def drawing(tensors: Sequence[GraphTensor]) -> Drawing:
    rows = _rows(tensors)
    pitch = _WIDTH + _GAP_X
    width = pitch * max(map(rows.count, rows))
    boxes = []
    for at, (tensor, row) in enumerate(zip(tensors, rows)):
        x = (width + pitch * (2 * rows[:at].count(row) + 1 - rows.count(row))) // 2
        boxes.append(Box(tensor, x, 2 + row * (_HEIGHT + _GAP_Y)))
    edges, lane = [], width
    for box in boxes:
        sources = sorted((boxes[at] for at in box.tensor.inputs), key=lambda x: (-x.y, x.x))
        for at, source in enumerate(sources):
            start, x, y = source.y + _HEIGHT, box.x + 12 * (2 * at + 1 - len(sources)), box.y
            if y - start > _GAP_Y:  # it skips a row, and so goes round the boxes
                lane += _LANE
                path = f"M{source.x + 24} {start}v8H{lane - _LANE}V{y - 12}H{x}V{y}"
            else:
                path = f"M{source.x} {start}C{source.x} {y - 8} {x} {start + 4} {x} {y}"
            edges.append(Edge(path, f"{x - 3},{y - 6} {x + 3},{y - 6} {x},{y}"))
    return Drawing(boxes, edges, lane, max(box.y for box in boxes) + _HEIGHT + 2)
