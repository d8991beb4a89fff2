"""Non-maximum suppression against LiteRT."""

import numpy as np
import pytest

from tests.formats.tflite.oracles import Case, assert_agree, f, feeds, noise, ours, theirs
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import const, op, tensor, tflite_model

BOXES, CLASSES, MOST = 120, 4, 12


def detector(form, per_box=1, background=1, **options):
    anchors = np.random.default_rng(0).integers(40, 200, (BOXES, 4))
    shapes = (1, BOXES, 4), (1, BOXES, CLASSES + background)
    if form == "uint8":
        operands = [tensor(form, shapes[0], 0.02, 128), tensor(form, shapes[1], 1 / 256)]
        operands.append(const(anchors.astype(form), 1 / 256))
    else:
        operands = [f(*shapes[0]), f(*shapes[1]), const(anchors.astype(form) / 256)]
    options = {
        "max_detections": MOST,
        "max_classes_per_detection": per_box,
        "num_classes": CLASSES,
        "nms_score_threshold": 0.0,
        "nms_iou_threshold": 0.4,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    } | options
    results = [f() for _ in range(4)]  # the converter does not know their shapes
    return tflite_model(op("TFLite_Detection_PostProcess", operands, results, **options))


@pytest.mark.parametrize("form", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 0, "nms_score_threshold": 0.97, "nms_iou_threshold": 0.05},
        {"nms_score_threshold": 99.0},
        {"per_box": 2},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2},
    ],
    ids=str,
)
def test_detections_are_litert_s(form, options):
    model = detector(form, **options)
    runs = feeds(model)
    found, expected = ours(model, runs), theirs("litert-ref", model, runs)
    # LiteRT leaves the places after the last detection unwritten.
    filled = int(expected[3][0]) * options.get("per_box", 1)
    assert [y.shape for y in found] == [y.shape for y in expected]
    assert_agree(*([*(y[:, :filled] for y in ys[:3]), ys[3]] for ys in (found, expected)))
    assert not any(y[:, filled:].any() for y in found[:3])


@pytest.mark.parametrize("regular", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_detections_have_the_same_bits(regular):
    model = detector("uint8", use_regular_nms=regular, nms_score_threshold=0.9)
    runs = feeds(model, 2)
    assert_same_bits(ours(model, runs, backend="cpu"), ours(model, runs))


@pytest.mark.parametrize("score_limit", [-1.0, 1.9])
@pytest.mark.parametrize("version", [4, 5])
def test_non_max_suppression_is_litert_s(version, score_limit):
    operands = [f(BOXES, 4), f(BOXES), MOST, 0.1, score_limit, 0.0][: version + 1]
    results = [tensor("int32", [MOST]), *[f(MOST)] * (version - 4), tensor("int32", [])]
    operator = op(f"NON_MAX_SUPPRESSION_V{version}", operands, results)
    Case("litert-ref", operator, given=[noise(BOXES, seed=version)]).check()
