"""Which pixel a nearest Resize takes at a tie, and what a blend of integers may give."""

from itertools import product

import numpy as np
import pytest

from samebits import Session, convert
from samebits.layers.resize import nearly_doubles
from samebits.loader import Source
from tests.formats.onnx.nodes import assert_agrees, fixed, floats, integers, node

TRANSFORMATIONS = (
    *("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
    *("align_corners", "tf_half_pixel_for_nn"),
)
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


def nearest(size, resized, transformation="half_pixel", rounding="round_prefer_ceil"):
    x = np.arange(size, dtype=np.float32).reshape(1, 1, 1, size)
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    return node("Resize", x, None, None, fixed([1, 1, 1, resized]), **options)


def run(model, inputs):
    (y,) = Session(model, backend="reference").run(inputs).values()
    return y


def test_a_tie_that_float32_misses_is_still_a_tie():
    case = nearest(20, 6)  # outputs 1 and 4 lie at 4.5 and 14.5
    assert run(case.model, case.inputs).ravel().tolist() == [1, 5, 8, 11, 15, 18]


@pytest.mark.parametrize("suffix", ["tflite", "tosa"])
def test_a_converted_model_breaks_ties_alike(suffix, tmp_path):
    case, path = nearest(20, 6), tmp_path / f"resize.{suffix}"
    convert(case.model, path)
    assert run(path, case.inputs).ravel().tolist() == [1, 5, 8, 11, 15, 18]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "pairs",
    [
        [(20, 6), (14, 4), (14, 18), (6, 20), (26, 22), (7, 1)],
        pytest.param(list(product(range(2, 65, 3), range(1, 65, 3))), marks=pytest.mark.slow),
    ],
    ids=["some", "many"],
)
def test_nearest_takes_onnx_runtimes_pixels(transformation, pairs):
    for (size, resized), rounding in product(pairs, ROUNDINGS):
        case = nearest(size, resized, transformation, rounding)
        assert_agrees(case.model, case.inputs)


def test_an_odd_size_that_is_taken_to_repeat_its_pixels_does():
    sizes = [n for n in range(1, 4000) if nearly_doubles(n, 2 * n - 1)]
    for n in sizes:
        at, size, resized = np.arange(2 * n - 1, dtype="f4"), np.float32(n), np.float32(2 * n - 1)
        for points in (at / (resized / size), at * (size / resized)):  # ONNX's, and TFLite's
            assert np.array_equal(np.floor(points), at // 2)
    case = nearest(sizes[-1], 2 * sizes[-1] - 1, "asymmetric", "floor")
    assert_agrees(case.model, case.inputs)


@pytest.mark.parametrize(
    ("dtype", "level"),
    [("uint8", 255), ("uint8", 77), ("int8", -127), ("int32", 1000), ("int32", 2**24 + 1)],
)
def test_a_flat_image_stays_flat(dtype, level):
    x = np.full((1, 1, 30, 40), level, dtype)
    forms = [("linear", 0), ("linear", 1), ("cubic", 0)] if level < 2**24 else [("linear", 0)]
    for (mode, antialias), size in product(forms, [(47, 61), (13, 17)]):
        case = node("Resize", x, None, None, fixed([1, 1, *size]), mode=mode, antialias=antialias)
        assert np.unique(run(case.model, case.inputs)).tolist() == [level]


def test_a_white_image_stays_white_when_converted(tmp_path):
    white = np.full((1, 1, 30, 40), 255, np.uint8)
    case = node("Resize", white, None, None, fixed([1, 1, 47, 61]), mode="linear")
    convert(case.model, path := tmp_path / "resize.tflite")
    assert np.unique(run(path, case.inputs)).tolist() == [255]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_blend_with_exact_weights_is_truncated_as_in_onnx_runtime(dtype):
    case = node(
        "Resize", integers(dtype, 1, 2, 5, 6), None, fixed([1, 1, 2, 4], "f"), mode="linear"
    )
    assert_agrees(case.model, case.inputs)


def test_antialiasing_over_thousands_of_pixels_is_a_few_nodes():
    x = floats(1, 2, 6000, 3)
    case = node("Resize", x, None, None, fixed([1, 2, 4, 3]), mode="linear", antialias=1)
    assert len(Source(case.model).model.read().nodes) < 20
    assert_agrees(case.model, case.inputs)
