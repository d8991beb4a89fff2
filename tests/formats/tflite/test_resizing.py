"""Inputs with other sizes than the file declares, against LiteRT."""

import logging

import numpy as np
import pytest

from samebits import InputError, Session
from samebits.runners.litert import LiteRt
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import op, tensor, tflite_model


def whole_numbers(*shape):
    """Sums of their products are exact, so every runtime gives the same bits."""
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def dense():
    x, y = tensor("float32", [1, 4], name="x"), tensor("float32", [1, 2])
    return tflite_model(op("FULLY_CONNECTED", [x, whole_numbers(2, 4), None], y))


def pooled():
    x, y = tensor("float32", [1, 4, 4, 2], name="x"), tensor("float32", [1, 2, 2, 2])
    options = {"filterHeight": 2, "filterWidth": 2, "strideH": 2, "strideW": 2}
    return tflite_model(op("MAX_POOL_2D", [x], y, padding="VALID", **options))


def with_computed_shapes():
    """As TensorFlow writes `reshape(dense(x), [batch, length, 2])[:, 1:] + range(length - 1)`."""
    x = tensor("float32", [1, 3, 4], name="x", shapeSignature=[-1, -1, 4])
    shape, target, steps = (tensor("int32", [n]) for n in (3, 3, 2))
    batch, length, count = (tensor("int32", []) for _ in range(3))
    rows, y, cut, z = (tensor("float32", s) for s in ([3, 2], [1, 3, 2], [1, 2, 2], [1, 2, 2]))
    ramp, column = tensor("float32", [2]), tensor("float32", [2, 1])
    return tflite_model(
        op("SHAPE", [x], shape, outType="INT32"),
        op("STRIDED_SLICE", [shape, [0], [1], [1]], batch, shrinkAxisMask=1),
        op("STRIDED_SLICE", [shape, [1], [2], [1]], length, shrinkAxisMask=1),
        op("PACK", [batch, length, 2], target, valuesCount=3),
        op("FULLY_CONNECTED", [x, whole_numbers(2, 4), None], rows),
        op("RESHAPE", [rows, target], y),
        op("STRIDED_SLICE", [y, [0, 1], [0, 0], [1, 1]], cut, beginMask=1, endMask=3),
        op("SUB", [length, 1], count),
        op("RANGE", [0, count, 1], steps),
        op("CAST", [steps], ramp),
        op("EXPAND_DIMS", [ramp, 1], column),
        op("ADD", [cut, column], z),
    )


def assert_as_in_litert(session, model, *shape):
    inputs = {"x": whole_numbers(*shape)}
    assert_same_bits(list(session.run(inputs).values()), LiteRt(model).run(inputs))


def test_one_more_program_serves_every_marked_size(caplog):
    session = Session(model := with_computed_shapes())
    with caplog.at_level(logging.INFO, "samebits"):
        for batch, length in (2, 7), (3, 20), (1, 3), (17, 5), (4, 64):
            assert_as_in_litert(session, model, batch, length, 4)
    assert caplog.text.count("specialising the model again") == 1


def test_a_batch_needs_no_mark(tmp_path):
    (path := tmp_path / "dense.tflite").write_bytes(model := dense())
    session, stale = Session(path), Session(path)
    for batch in 3, 1, 9:
        assert_as_in_litert(session, model, batch, 4)
    path.write_bytes(pooled())
    with pytest.raises(InputError, match="has changed since the model was opened"):
        stale.run({"x": whole_numbers(0, 4)})


def test_other_axes_are_resized_on_request():
    with pytest.raises(InputError, match=r"resize the input with --shape.*`shapes="):
        Session(model := pooled()).run({"x": whole_numbers(1, 7, 6, 2)})
    assert_as_in_litert(Session(model, shapes={"x": [1, 7, 6, 2]}), model, 1, 7, 6, 2)
    with pytest.raises(InputError, match=r"larger than.*'x' \[1, 1, 6, 2\]"):
        Session(model, shapes={"x": [1, 1, 6, 2]})
