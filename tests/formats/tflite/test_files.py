"""The ways in which a file stores its tensors, and the ways in which it may be damaged."""

import warnings

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from samebits import (
    InvalidModelError,
    SamebitsError,
    SamebitsWarning,
    Session,
    UnsupportedError,
    layers,
)
from samebits.loader import Source
from tests.formats.tflite import test_operators, test_recurrent
from tests.formats.tflite.oracles import Case, assert_like_home, f, feeds, noise, ours, theirs
from tests.formats.tflite.test_control import tensor_list_model
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import const, edited, op, tensor, tflite_model


def dense_layer(weights, bias=None):
    x, y = tensor("int8", [40, 7], 0.05, 3), tensor("int8", [40, 5], 0.11, -2)
    return op("FULLY_CONNECTED", [x, weights, bias], y)


WEIGHTS, BIAS = noise((5, 7), "int8") >> 4, np.int32([700, -300, 0, 12, 999])
SCALES = np.float32([0.01, 0.02, 0.03, 0.04, 0.05])


def test_int4_weights_are_unpacked():
    nibbles = np.append(WEIGHTS, 0).astype(np.uint8) & 15
    weights = tensor("int4", WEIGHTS.shape, 0.03)
    weights.data = (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    Case("both", dense_layer(weights)).check()


def test_float16_weights_are_widened():
    weights = f(5, 7)
    widen = op("DEQUANTIZE", [noise((5, 7), "float16")], weights)
    Case("litert-ref", widen, op("FULLY_CONNECTED", [f(2, 7), weights], f(2, 5))).check()


def level(size=0, starts=None, indices=None):
    table = schema.DimensionMetadataT()
    table.denseSize = size
    if starts:
        table.format = schema.DimensionType.SPARSE_CSR
        table.arraySegmentsType = table.arrayIndicesType = schema.SparseIndexVector.Uint8Vector
        table.arraySegments, table.arrayIndices = schema.Uint8VectorT(), schema.Uint8VectorT()
        table.arraySegments.values, table.arrayIndices.values = starts, indices
    return table


@pytest.mark.parametrize(
    ("order", "blocked", "levels", "count"),
    [
        ([0, 1], None, [level(4), level(0, [0, 2, 2, 3, 5], [0, 5, 1, 2, 3])], 5),
        ([0, 1], None, [level(0, [0, 2], [1, 3]), level(0, [0, 1, 3], [4, 0, 5])], 3),
        ([0, 1, 2], [1], [level(4), level(0, [0, 1, 1, 3, 4], [1, 0, 1, 0]), level(3)], 12),
        ([0, 1, 2, 3], [0, 1], [level(2), level(0, [0, 2, 3], [0, 2, 1]), level(2), level(2)], 12),
    ],
)
def test_sparse_weights_are_made_dense(order, blocked, levels, count):
    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap, sparsity.dimMetadata = order, blocked, levels
    stored, dense = tensor("float32", [4, 6], sparsity=sparsity), f(4, 6)
    stored.data = noise(count).tobytes()
    Case("litert-ref", op("DENSIFY", [stored], dense), op("ADD", [f(4, 6), dense], f(4, 6))).check()


def test_weights_may_follow_the_flatbuffer_at_any_alignment_and_so_may_metadata():
    plain = tflite_model(dense_layer(const(WEIGHTS, SCALES), const(BIAS, SCALES * 0.05)))

    def move_bias(model):
        bias = model.buffers[-1]
        bias.data, bias.offset, bias.size = None, 4001, BIAS.nbytes

    moved = edited(plain, move_bias).ljust(4001, b"\0") + BIAS.tobytes() + b"PK\x03\x04 labels.txt"
    runs = feeds(plain)
    assert_same_bits(ours(moved, runs), theirs("micro", plain, runs))
    with pytest.raises(InvalidModelError, match="has 9 bytes, but needs 20"):
        Session(moved[:4010])


def test_a_float_bias_is_quantised_and_stays_visible():
    weights, steps = const(WEIGHTS, SCALES), SCALES * np.float32(0.05)
    right = tflite_model(dense_layer(weights, const(BIAS, steps)))
    wrong = tflite_model(dense_layer(weights, (BIAS * steps).astype(np.float32)))
    runs = feeds(right)
    with pytest.warns(SamebitsWarning, match="float32 bias"):
        assert_same_bits(ours(wrong, runs), theirs("micro", right, runs))
    bias = Source(wrong).model.read().nodes[-1].inputs[2]
    assert isinstance(bias.op, layers.Quantize)
    assert bias.operands[0].dtype.is_float


def test_a_wrong_bias_scale_is_ignored_as_the_runtimes_do_and_stays_visible():
    model = tflite_model(dense_layer(const(WEIGHTS, SCALES), const(BIAS, SCALES)))
    with pytest.warns(SamebitsWarning, match="declares a scale"):
        assert_like_home(model, feeds(model), "both")
    bias = Source(model).model.read().nodes[-1].inputs[2]
    assert bias.quantization.scales == tuple(SCALES)


def test_an_uncalibrated_scale_saturates():
    x, y = tensor("int8", [3], 0.1), tensor("int8", [3], 3e-35, 5)
    (found,) = ours(
        tflite_model(op("MUL", [x, const(np.int8([1]), 0.1)], y)), [{"t0": np.int8([-1, 0, 1])}]
    )
    assert found.tolist() == [-128, 5, 127]


def test_an_output_may_be_listed_twice_or_be_an_input():
    x, y = f(3), f(3)
    model = tflite_model(op("NEG", [x], y), outputs=[y, x, y])
    assert_like_home(model, feeds(model), "litert-ref")


def test_shape_arithmetic_follows_a_resized_input():
    x, shape, batch = (
        tensor("float32", [1, 2, 3], shapeSignature=[-1, 2, 3]),
        tensor("int32", [3]),
        tensor("int32", []),
    )
    new_shape = tensor("int32", [2])
    model = tflite_model(
        op("SHAPE", [x], shape, outType="INT32"),
        op("STRIDED_SLICE", [shape, [0], [1], [1]], batch, shrinkAxisMask=1),
        op("PACK", [batch, 6], new_shape, valuesCount=2),
        op("RESHAPE", [x, new_shape], f(1, 6)),
    )
    assert_like_home(model, [{"t0": noise((n, 2, 3))} for n in (1, 4)], "litert-ref")


def test_everything_unsupported_is_named_in_one_message():
    x, middle = f(2, 4), f(2, 4)
    model = tflite_model(
        op("FlexErf", [x], middle),
        op("HASHTABLE_SIZE", [middle], f(1)),
        op("FULLY_CONNECTED", [x, noise((4, 4))], f(2, 4), weightsFormat=1),
    )
    with pytest.raises(UnsupportedError, match=r"(?s)FlexErf.*HASHTABLE_SIZE.*weightsFormat"):
        Session(model)


def damaged(content, rng):
    """Cut short, or with a few of its bytes changed."""
    if rng.random() < 0.1:
        return content[: rng.integers(len(content))]
    changed = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        changed[rng.integers(8, len(changed))] = rng.choice([0, 1, 2, 3, 4, 127, 255])
    return bytes(changed)


def survives_damage(content, rng, times):
    """How many damaged copies are refused. Any other exception escapes."""
    refused = 0
    for _ in range(times):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SamebitsWarning)
                Session(damaged(content, rng), backend="reference")
        except SamebitsError:
            refused += 1
    return refused


def test_a_damaged_file_is_read_or_refused():
    rng = np.random.default_rng(0)
    cases = [*test_operators.CASES.values(), *test_recurrent.CASES.values()][::7]
    models = [tensor_list_model(3), *(tflite_model(*case.operators) for case in cases)]
    assert sum(survives_damage(model, rng, 10) for model in models) > len(models)
