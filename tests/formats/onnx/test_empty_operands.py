"""Valid nodes with an empty tensor or without an optional input, against ONNX Runtime."""

import numpy as np
import pytest

from samebits import Session
from tests.formats.onnx.nodes import assert_agrees, fixed, floats, integers, node

MS = "com.microsoft."


def cases():
    yield node("ArgMax", floats(0, 0), axis=1, keepdims=0)
    yield node("Hardmax", floats(4, 0))
    for shape in ((0, 5, 2, 2), (1, 0, 2, 2)):
        yield node("LRN", floats(*shape), size=3)
    yield node("MatMulInteger", integers("u1", 0, 3), fixed(integers("u1", 3, 2)))
    weights = fixed(integers("i1", 9, 4)), fixed(0.1, "f")
    yield node(MS + "DynamicQuantizeMatMul", floats(2, 0, 9), *weights)
    for batch, length in ((0, 3), (2, 0)):
        x, mask = floats(batch, length, 8), np.ones((batch, length), np.int32)
        yield node(MS + "Attention", x, fixed(floats(8, 24)), fixed(floats(24)), mask, num_heads=2)
    ids, shapes = np.int32([[1, 0, 5]]), ([9, 8], [4, 8], [2, 8], [8], [8])
    tables = [fixed(floats(*shape)) for shape in shapes]
    yield node(MS + "EmbedLayerNormalization", ids, None, *tables, outputs=2)


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case.name)
def test_agrees_with_onnx_runtime(case):
    assert_agrees(case.model, case.inputs)


def test_a_sum_of_no_products_is_zero():
    """ONNX Runtime leaves this result unwritten."""
    case = node("MatMulInteger", integers("u1", 4, 0), fixed(integers("u1", 0, 2)))
    (y,) = Session(case.model, backend="reference").run(case.inputs).values()
    assert y.tolist() == [[0, 0]] * 4
