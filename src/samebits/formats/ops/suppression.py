"""Non-maximum suppression, as a loop of fixed length.

A box that has been suppressed, or is missing from a result, has the score minus infinity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from samebits import tosa
from samebits.formats.ops import arrays
from samebits.ir import DType, Value, constant
from samebits.layers.scanning import scan

Corners = Sequence[Value]
"""Top, left, bottom and right, each with one entry for each box."""


def _iou(a: Corners, b: Corners) -> Value:
    """Intersection over union, which is zero where a box is empty."""

    def area(box: Corners) -> Value:
        height, width = (tosa.maximum(tosa.sub(box[n + 2], box[n]), 0) for n in (0, 1))
        return tosa.mul(height, width)

    shared = area([*map(tosa.maximum, a[:2], b[:2]), *map(tosa.minimum, a[2:], b[2:])])
    ratio = tosa.divide(shared, tosa.sub(tosa.add(area(a), area(b)), shared))
    return tosa.select(tosa.greater(shared, 0), ratio, 0)


def suppress(
    scores: Value, corners: Corners, count: int, too_close: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """The best `count` boxes for each row of `scores[rows, boxes]`, and their scores."""
    indices = constant(np.arange(scores.shape[1]), DType.INT32)

    def keep_best(alive: Value) -> list[Value]:
        best = tosa.reshape(tosa.ArgMax(1)(alive), (-1, 1))
        overlap = _iou([arrays.gather(corner, best, 0) for corner in corners], corners)
        dropped = tosa.logical_or(tosa.equal(indices, best), too_close(overlap))
        return [tosa.select(dropped, -np.inf, alive), best, arrays.gather(alive, best, 1, 1)]

    _, found = scan(keep_best, [scores], [], count)
    boxes, best_scores = (tosa.transpose(tosa.reshape(y, y.shape[:2]), (1, 0)) for y in found)
    return boxes, best_scores


def coordinates(x: Value) -> list[Value]:
    return [tosa.reshape(tosa.slice_axis(x, 1, n, n + 1), [-1]) for n in range(4)]


def best_boxes(
    boxes: Value, scores: Value, count: int, overlap_limit: Value, score_limit: Value
) -> list[Value]:
    """The indices and scores of `count` boxes of one class. Each row has two opposite corners."""
    overlap_limit, score_limit = (tosa.reshape(x, ()) for x in (overlap_limit, score_limit))
    ends = coordinates(boxes)
    corners = [*map(tosa.minimum, ends[:2], ends[2:]), *map(tosa.maximum, ends[:2], ends[2:])]
    alive = tosa.reshape(tosa.select(tosa.greater(scores, score_limit), scores, -np.inf), (1, -1))
    found = suppress(alive, corners, count, lambda x: tosa.greater_equal(x, overlap_limit))
    return [tosa.reshape(y, [count]) for y in found]
