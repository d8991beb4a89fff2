"""Non-maximum suppression, whose results TFLite pads to a fixed size."""

from __future__ import annotations

import struct

import numpy as np
from flatbuffers import flexbuffers

from samebits import layers, tosa
from samebits.errors import InvalidModelError, require, support
from samebits.formats.ops import arrays, suppression
from samebits.formats.ops.arrays import with_length
from samebits.formats.ops.operands import constant_integer, constant_value
from samebits.formats.ops.suppression import Corners, coordinates
from samebits.formats.tflite.call import Call, reads
from samebits.ir import DType, Value

_OPTIONS: dict[str, float | None] = {
    "max_detections": None,
    "max_classes_per_detection": 1,
    "detections_per_class": 100,
    "use_regular_nms": 0,
    "nms_score_threshold": 0,
    "nms_iou_threshold": None,
    "num_classes": None,
    **dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"]),
}
"""The options of TFLite_Detection_PostProcess, with the defaults of those that have one."""

Options = dict[str, float]


def _padded(scores: Value, *columns: Value) -> list[Value]:
    """`columns` with zeros where a score shows that nothing was found, then how many were."""
    found = tosa.greater(scores, -np.inf)
    results = [
        tosa.select(tosa.reshape(found, found.shape + (1,) * (x.rank - 1)), x, 0) for x in columns
    ]
    return [*results, tosa.Reduce("SUM", 0)(tosa.cast(found, DType.INT32))]


def _options(call: Call) -> Options:
    try:
        table = flexbuffers.GetRoot(call.custom_options).AsMap
        require(len(table) < 100, "its options are damaged")
        given = {key.AsKey: value for key, value in zip(table.Keys, table.Values)}
        numbers = {name: float(given[name].AsFloat) for name in _OPTIONS if name in given}
    except (struct.error, IndexError, KeyError, TypeError, ValueError, OverflowError):
        raise InvalidModelError("its options are damaged") from None
    options = {}
    for name, default in _OPTIONS.items():
        value = numbers.get(name, default)
        require(value is not None and abs(value) < 2**31, f"it lacks the option {name}")
        options[name] = value or 0
    counts = "max_detections", "max_classes_per_detection", "detections_per_class", "num_classes"
    require(
        all(options[name] >= 1 and options[name] % 1 == 0 for name in counts),
        "its counts must be positive",
    )
    return options


def _decoded(encodings: Value, anchors: Value, options: Options) -> Corners:
    """Each box is an offset from its anchor's centre, and the logarithm of its relative size."""
    scales = (options[f"{name}_scale"] for name in "yxhw")
    offsets, anchor = list(map(tosa.divide, coordinates(encodings), scales)), coordinates(anchors)
    centres = [tosa.fma(offsets[n], anchor[n + 2], anchor[n]) for n in (0, 1)]
    halves = [tosa.mul(tosa.mul(tosa.exp(offsets[n]), 0.5), anchor[n]) for n in (2, 3)]
    return [*map(tosa.sub, centres, halves), *map(tosa.add, centres, halves)]


@reads("custom operator TFLite_Detection_PostProcess")
def detection_postprocess(
    call: Call, encodings: Value, scores: Value, anchors: Value
) -> list[Value]:
    """Gives the boxes, their classes, their scores and their number."""
    options = _options(call)
    classes = int(options["num_classes"])
    require(
        (encodings.rank, scores.rank, anchors.shape[1:]) == (3, 3, (4,))
        and encodings.shape[:2] == scores.shape[:2] == (1, anchors.shape[0])
        and scores.shape[2] - classes in (0, 1)
        and scores.type.size,
        "it needs a batch of one, with a box, an anchor and scores for each candidate",
    )
    encodings, scores, anchors = (
        tosa.reshape(layers.Dequantize()(x) if x.quantization else x, x.shape[-2:])
        for x in (encodings, scores, anchors)
    )
    support(all(x.dtype.is_float for x in (encodings, scores, anchors)), "integers without a scale")
    corners = _decoded(encodings, anchors, options)
    scores = tosa.slice_axis(scores, 1, scores.shape[1] - classes, scores.shape[1])  # no background

    choose = _class_by_class if options["use_regular_nms"] else _by_best_class
    *columns, count = choose(scores, corners, options)
    size = int(options["max_detections"] * options["max_classes_per_detection"])
    columns = [tosa.reshape(with_length(x, 0, size), (1, size, *x.shape[1:])) for x in columns]
    return [*columns, tosa.cast(count, DType.FLOAT32)]


def _survivors(scores: Value, corners: Corners, count: int, options: Options) -> list[Value]:
    """The boxes that each column of `scores` keeps, column after column, and their scores."""
    rows, limit = tosa.transpose(scores, (1, 0)), options["nms_iou_threshold"]
    alive = tosa.select(tosa.greater_equal(rows, options["nms_score_threshold"]), rows, -np.inf)
    found = suppression.suppress(
        alive, corners, count, lambda overlap: tosa.greater(overlap, limit)
    )
    return [tosa.reshape(y, [-1]) for y in found]


def _picked(corners: Corners, boxes: Value) -> Value:
    table = tosa.concat([tosa.reshape(corner, (-1, 1)) for corner in corners], 1)
    return arrays.gather(table, boxes, 0)


def _class_by_class(scores: Value, corners: Corners, options: Options) -> list[Value]:
    """Suppresses within each class, and then takes the best of all."""
    most = int(options["max_detections"])
    per_class = min(int(options["detections_per_class"]), most)
    boxes, best = _survivors(scores, corners, per_class, options)
    best, order = tosa.TopK(min(most, best.shape[0]), 0).apply(best)
    labels = tosa.cast(tosa.intdiv(order, per_class), DType.FLOAT32)
    return _padded(best, _picked(corners, arrays.gather(boxes, order, 0)), labels, best)


def _by_best_class(scores: Value, corners: Corners, options: Options) -> list[Value]:
    """Suppresses by each box's best score, and then lists the best classes of each survivor."""
    most, per_box = int(options["max_detections"]), int(options["max_classes_per_detection"])
    boxes, best = _survivors(tosa.Reduce("MAX", 1)(scores), corners, most, options)
    top = tosa.TopK(min(per_box, scores.shape[1]), 1)
    shown, labels = top.apply(arrays.gather(scores, boxes, 0))
    picked = tosa.broadcast_to(_picked(corners, tosa.reshape(boxes, (-1, 1))), (*shown.shape, 4))
    *columns, count = _padded(best, picked, tosa.cast(labels, DType.FLOAT32), shown)
    return [*(tosa.reshape(with_length(x, 1, per_box), (-1, *x.shape[2:])) for x in columns), count]


@reads("NON_MAX_SUPPRESSION_V5")
def non_max_suppression_v5(
    call: Call,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap_limit: Value,
    score_limit: Value,
    softness: Value | None = None,
) -> list[Value]:
    """Gives the boxes' positions, their scores and their number."""
    support(not (softness and constant_value(softness, "a softness").any()), "soft suppression")
    require(scores.rank == 1 and boxes.shape == (*scores.shape, 4), "each box needs one score")
    require(scores.dtype.is_float and boxes.dtype.is_float, "boxes and scores must be floats")
    support(scores.type.size, "no boxes at all")
    count = constant_integer(most, "a number of boxes")
    positions, best = suppression.best_boxes(boxes, scores, count, overlap_limit, score_limit)
    *columns, total = _padded(best, positions, best)
    return [*columns, tosa.reshape(total, ())]


@reads("NON_MAX_SUPPRESSION_V4")
def non_max_suppression_v4(
    call: Call, boxes: Value, scores: Value, most: Value, overlap_limit: Value, score_limit: Value
) -> list[Value]:
    return non_max_suppression_v5(call, boxes, scores, most, overlap_limit, score_limit)[::2]
