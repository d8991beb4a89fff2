"""TFLite's STABLEHLO operators against LiteRT. `test_cache_updates` has the scatter."""

import numpy as np
import pytest

from tests.formats.tflite.oracles import assert_like_home, f, feeds
from tests.formats.tflite.test_cache_updates import combiner
from tests.support.tflite_models import op, tensor, tflite_model


def test_gather_is_like_litert():
    """One slice would end past the operand."""
    x, starts = f(3, 5, 2), tensor("int32", [4, 2])
    numbers = {"offsetDims": [1, 2], "collapsedSliceDims": [0], "startIndexMap": [0, 1]}
    node = op(
        "STABLEHLO_GATHER",
        [x, starts],
        f(4, 2, 2),
        indexVectorDim=1,
        sliceSizes=[1, 2, 2],
        **numbers,
    )
    model = tflite_model(node, inputs=[x, starts])
    runs = feeds(model, given=[[[0, 1], [2, 0], [0, 2], [1, 4]]])
    assert_like_home(model, runs, "litert-ref", factor=0)


def test_pad_is_like_litert():
    amounts = {"edgePaddingLow": [1, -1], "edgePaddingHigh": [0, 2], "interiorPadding": [2, 1]}
    model = tflite_model(op("STABLEHLO_PAD", [f(3, 4), np.float32([7])], f(8, 8), **amounts))
    assert_like_home(model, feeds(model), "litert-ref", factor=0)


@pytest.mark.parametrize(("kind", "start"), [("ADD", 0), ("MAXIMUM", -np.inf), ("MINIMUM", 0.5)])
def test_reduce_window_is_like_litert(kind, start):
    node = op(
        "STABLEHLO_REDUCE_WINDOW",
        [f(2, 6, 5), np.float32([start])],
        f(2, 3, 3),
        windowDimensions=[1, 3, 2],
        windowStrides=[1, 2, 1],
        windowDilations=[1, 1, 2],
        baseDilations=[1, 1, 1],
        padding=[0, 0, 1, 1, 0, 0],
        bodySubgraphIndex=1,
    )
    model = tflite_model(node, subgraphs=[combiner(kind)])
    assert_like_home(model, feeds(model), "litert-ref", factor=0)
