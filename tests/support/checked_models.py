"""Models of one node that rejects some values of one input."""

from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.formats.ops import arrays, checks
from samebits.ir import DType, Graph, State, TensorType, Value, constant, sources
from tests.formats.onnx.nodes import fixed, floats, node
from tests.support.tflite_models import const, op, tensor, tflite_model

WRAPS_TO_ONE = 2**32 + 1


@dataclass(frozen=True, eq=False)
class Checked:
    """`inputs` are valid, and stay so with any of `good` as the last element of input `varied`."""

    name: str
    model: bytes
    inputs: dict
    varied: str
    good: tuple
    bad: tuple
    unjudged: tuple = ()  # bad, but the home runtime reads outside its tensor instead of stopping

    def with_value(self, value):
        x = self.inputs[self.varied].copy()
        x.flat[-1] = value
        return self.inputs | {self.varied: x}


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def onnx(varied, good, bad, *arguments, **attributes):
    case = node(*arguments, **attributes)
    name = f"{case.name}-{varied}-{case.inputs[varied].dtype}"
    return Checked(name, case.model, case.inputs, varied, good, bad)


def tflite(good, bad, kind, operands, result, unjudged=(), **options):
    """An array is the varied input, and so is a pair of an array and its scale and zero point."""
    inputs, tensors = {}, []
    for x in operands:
        if isinstance(x, np.ndarray | tuple):
            inputs["x"], *scale = x if isinstance(x, tuple) else [x]
            x = tensor(inputs["x"].dtype, inputs["x"].shape, *scale, name="x")
        tensors.append(x)
    model = tflite_model(op(kind, tensors, replace(result, name="y0"), **options))
    return Checked(f"{kind}-{inputs['x'].dtype}", model, inputs, "x", good, bad, unjudged)


def _recurrent(kind, gates, **attributes):
    weights = fixed(floats(1, 2 * gates, 2)), fixed(floats(1, 2 * gates, 2))
    operands = floats(3, 2, 2), *weights, None, i32(2, 3)
    return onnx("x4", (0, 1, 3), (-1, 4), kind, *operands, hidden_size=2, **attributes)


def _grouped_attention(good, bad, queries, total, cache, rotations=None):
    q, k, v = (floats(1, queries, 16) for _ in range(3))
    past = [floats(1, 1, cache, 16) for _ in range(2)]
    tables = [fixed(floats(rotations, 8)) for _ in range(2)] if rotations else []
    operands = q, k, v, *past, i32(total - 1), fixed(total, np.int32), *tables
    attributes = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": int(bool(tables)), "outputs": 3}
    case = onnx("x5", good, bad, "com.microsoft.GroupQueryAttention", *operands, **attributes)
    return replace(case, name=f"{case.name}-{queries}-{total}-{cache}")


TABLE, ROWS = fixed(floats(5, 3)), floats(2, 3)
IN_FIVE = (-5, -1, 0, 4), (-6, 5, 30000)
IN_FIVE_WIDE = IN_FIVE[0], (*IN_FIVE[1], WRAPS_TO_ONE, -(2**63))
IN_THREE = (-3, 2), (-4, 3, 4, WRAPS_TO_ONE)
NONZERO = (-1, 1, 7), (0,)
_ANGLES = fixed(floats(5, 2)), fixed(floats(5, 2))
_EMBEDDINGS = (
    *(i32([0, 1]), i32([0, 1])),
    *(fixed(floats(rows, 4)) for rows in (5, 4, 2)),
    *(fixed(floats(4)), fixed(floats(4)), None, i32([0, 1])),
)
_HEADS = floats(1, 1, 2, 4), floats(1, 1, 3, 4), floats(1, 1, 3, 4)

ONNX = [
    onnx("x1", *IN_FIVE_WIDE, "Gather", TABLE, i64(1, 2)),
    onnx("x1", *IN_FIVE, "Gather", TABLE, i32(1, 2)),
    onnx("x1", *IN_THREE, "GatherElements", TABLE, i64([0, 1], [1, 0]), axis=1),
    onnx("x1", *IN_THREE, "GatherND", TABLE, i64([4, 0], [1, 0])),
    onnx("x1", *IN_THREE, "GatherND", TABLE, np.zeros((5, 1), np.int64), batch_dims=1),
    onnx("x1", *IN_FIVE_WIDE, "ScatterElements", TABLE, i64([1, 2, 3]), ROWS[:1]),
    onnx("x1", *IN_FIVE_WIDE, "ScatterND", TABLE, i64([1], [2]), ROWS),
    onnx(
        "x2",
        (0, 3),
        (-1, 4, WRAPS_TO_ONE),
        "TensorScatter",
        floats(1, 5, 3),
        ROWS[None],
        i64(1),
        opset=24,
    ),
    onnx(
        "x2",
        (0, 4, 7, WRAPS_TO_ONE),
        (-1,),
        "TensorScatter",
        floats(1, 5, 3),
        ROWS[None],
        i64(1),
        opset=24,
        mode="circular",
    ),
    onnx(
        "x1",
        (1, 3),
        (-1, 4, WRAPS_TO_ONE),
        "MaxUnpool",
        floats(1, 1, 2),
        i64([[0, 2]]),
        kernel_shape=[2],
        strides=[2],
    ),
    onnx("x1", (0, 2, -1, -3), (3, -4, WRAPS_TO_ONE), "NegativeLogLikelihoodLoss", ROWS, i64(0, 1)),
    onnx(
        "x1", (0, 2, -100), (3, -4), "NegativeLogLikelihoodLoss", ROWS, i64(0, 1), ignore_index=-100
    ),
    onnx("x1", (0, 2, 255), (3, -4), "SoftmaxCrossEntropyLoss", ROWS, i64(0, 1), ignore_index=255),
    *(
        onnx(
            "x2",
            (0, batch - 1),
            (-1, batch),
            "RoiAlign",
            floats(batch, 1, 4, 4),
            fixed([[0, 0, 2, 2]], np.float32),
            i64(0),
            sampling_ratio=batch,
        )
        for batch in (1, 2)
    ),
    onnx("x1", (0, 2), (-1, 3, WRAPS_TO_ONE), "ReverseSequence", ROWS, i64(1, 2, 1)),
    _recurrent("RNN", 1),
    _recurrent("GRU", 3, direction="reverse"),
    _recurrent("LSTM", 4),
    *(onnx("x1", *NONZERO, "Div", x, x) for x in (i32(5, 6), i64(5, 6))),
    onnx("x1", (1, 255), (0,), "Div", *[np.array([5, 6], np.uint8)] * 2),
    onnx("x1", (0, 2), (), "Div", ROWS, ROWS),
    *(onnx("x1", (3, 2**32), (0,), "Mod", i64(5, 6), i64(5, 6), fmod=fmod) for fmod in (0, 1)),
    onnx(
        "x0",
        (-1, 3, -4, WRAPS_TO_ONE),
        (),
        "OneHot",
        i64(0, 1),
        fixed(3),
        fixed([0, 1], np.float32),
    ),
    onnx(
        "x3",
        (0, 4),
        (-1, 5, WRAPS_TO_ONE),
        "RotaryEmbedding",
        _HEADS[0],
        *_ANGLES,
        i64([0, 1]),
        opset=23,
    ),
    onnx("x1", (0, 4), (-1, 5), "com.microsoft.RotaryEmbedding", _HEADS[0], i64([0, 1]), *_ANGLES),
    onnx(
        "x1",
        (0, 3),
        (-1, 4, WRAPS_TO_ONE),
        "com.microsoft.RotaryEmbedding",
        _HEADS[0],
        i64(0),
        *_ANGLES,
        interleaved=1,
    ),
    onnx(
        "x6",
        (1, 3),
        (-1, 4, WRAPS_TO_ONE),
        "Attention",
        *_HEADS,
        None,
        None,
        None,
        i64(2),
        opset=24,
    ),
    onnx(
        "x4",
        (1, 3, 0, 4, -1),
        (),
        "com.microsoft.MultiHeadAttention",
        *(x[0] for x in _HEADS),
        None,
        i32(2),
        num_heads=1,
    ),
    *(
        onnx(
            varied,
            (0, rows - 1),
            (-1, rows),
            "com.microsoft.EmbedLayerNormalization",
            *_EMBEDDINGS,
            outputs=2,
        )
        for varied, rows in (("x0", 5), ("x1", 2), ("x8", 4))
    ),
    onnx(
        "x1",
        sum(IN_FIVE_WIDE, ()),
        (),
        "com.microsoft.GatherBlockQuantized",
        fixed(np.arange(80).reshape(5, 16), np.uint8),
        i64(1, 2),
        fixed(floats(5, 2)),
        block_size=16,
    ),
    _grouped_attention((0, 4), (-1, 5), queries=1, total=5, cache=4),
    _grouped_attention((2, 4), (1, 8), queries=3, total=5, cache=8, rotations=8),
    _grouped_attention((0, 2), (-1, 3), queries=3, total=3, cache=0),
]

_TABLE, _FOUR = floats(5, 3).tolist(), [4, -5, 6, 7]
_FROM_ZERO = (0, 4), (-1, 5, 30000)


def _floats(*shape):
    return tensor("float32", shape)


TFLITE = [
    tflite(*_FROM_ZERO, "GATHER", [_TABLE, i32(1, 2)], _floats(2, 3)),
    tflite((0, 4), (-1, 5, WRAPS_TO_ONE), "GATHER", [_TABLE, i64(1, 2)], _floats(2, 3)),
    tflite((0, 2), (-1, 3, 15), "GATHER_ND", [_TABLE, i32([4, 0], [1, 0])], _floats(2)),
    tflite(*_FROM_ZERO, "EMBEDDING_LOOKUP", [i32(1, 2), _TABLE], _floats(2, 3)),
    tflite(*_FROM_ZERO, "SCATTER_ND", [i32([1], [2]), _TABLE[:2], [5, 3]], _floats(5, 3)),
    tflite((1, 4), (-1, 5), "SPARSE_TO_DENSE", [i32(0, 2), [5], [1.0, 2.0], 0.0], _floats(5)),
    tflite((-7, -1, 2), (3,), "UNSORTED_SEGMENT_SUM", [_TABLE[:2], i32(0, 1), 3], _floats(3, 3)),
    tflite(
        (-1, 0, 3), (), "REVERSE_SEQUENCE", [_TABLE[:2], i32(1, 2)], _floats(2, 3), (4,), seqDim=1
    ),
    tflite((0, 1), (-1, 2), "SLICE", [_TABLE, i32(3, 0), [2, 2]], _floats(2, 2)),
    tflite(
        (-6, -1, 4),
        (),
        "STRIDED_SLICE",
        [_TABLE, i32(1), [0], [1]],
        _floats(3),
        (5,),
        shrinkAxisMask=1,
    ),
    tflite(
        (-1, 9, WRAPS_TO_ONE), (), "DYNAMIC_UPDATE_SLICE", [_TABLE[0], [1.0], i64(1)], _floats(3)
    ),
    tflite((-1, 3), (), "ONE_HOT", [i32(0, 1), 3, 1.0, 0.0], _floats(2, 3), axis=-1),
    *(
        tflite(*NONZERO, kind, [_FOUR, i32(1, 2, 3, 4)], tensor("int32", [4]))
        for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD")
    ),
    *(
        tflite((0, 2), (), kind, [_TABLE[0], floats(3)], _floats(3))
        for kind in ("DIV", "FLOOR_MOD")
    ),
    tflite((-1, 2), (0,), "FLOOR_DIV", [_TABLE[0], floats(3)], _floats(3)),
    tflite((0, 2), (-1,), "POW", [_FOUR, i32(1, 2, 3, 4)], tensor("int32", [4])),
    *(
        tflite(
            (2, 4, 100),
            (zero,),
            "DIV",
            [const(np.array([9, 20], dtype), 0.5, zero), (np.array([7, 9], dtype), 0.25, zero)],
            tensor(dtype, [2], 0.1, zero),
        )
        for dtype, zero in (("int8", 3), ("uint8", 3), ("int16", 0))
    ),
    *(
        tflite(
            (zero, 100),
            (zero - 1,),
            kind,
            [(np.array([7, 9], dtype), 0.25, zero)],
            tensor(dtype, [2], 0.1, zero),
        )
        for kind in ("RSQRT", "SQRT")
        for dtype, zero in (("int8", 3), ("int16", 0))
    ),
]


def accumulator():
    """A TOSA graph that adds `60 / divisor + 10 * index` to its state, which starts at one."""
    index, divisor = (Value(TensorType(dtype, (1,))) for dtype in (DType.INT64, DType.INT32))
    before = Value(TensorType(DType.INT32, (1,)))
    with sources("quotient"):
        total = tosa.add(before, tosa.intdiv(60, checks.divisor(divisor)))
    with sources('100% "odd"\\'):
        row = arrays.gather(constant([0, 10, 20], DType.INT32), checks.indices(index, 3), 0)
    total = tosa.add(total, row)
    state = State("total", i32(1), before, total)
    return Graph({"index": index, "divisor": divisor}, {"total": total}, (state,))
