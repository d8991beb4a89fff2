"""Each operator that has no state, alone, against the runtimes that have it."""

import struct

import numpy as np
import pytest

from samebits import SamebitsWarning
from tests.formats.tflite.oracles import (
    Case,
    assert_agree,
    assert_compiled_like_reference,
    f,
    feeds,
    noise,
    ours,
    theirs,
)
from tests.support.tflite_models import const, op, tensor, tflite_model

BOTH, MICRO, LITERT = "both", "micro", "litert-ref"
FORMS = {
    "float32": (),
    "int8": (0.0473, -7),
    "uint8": (0.0473, 121),
    "int16": (0.00037, 0),
    "int32": (),
    "int64": (),
    "bool": (),
}
CASES = {}


def t(form, *shape):
    return tensor(form, shape, *FORMS[form])


def weights(*shape):
    return const(noise(shape, seed=sum(shape)))


def add(home, kind, inputs, outputs, label="", given=(), **options):
    operator = op(kind, inputs, outputs, **options)
    form = next((x.dtype for x in operator.inputs[:: -1 if kind == "SPLIT" else 1] if x), "")
    name = f"{kind}-{form.lower()}-{label}".rstrip("-")
    assert name not in CASES, name
    CASES[name] = Case(home, operator, given=given)


def movement(form, home):
    def x(*shape):
        return t(form, *shape)

    no_int16 = LITERT if form == "int16" else home
    add(home, "RESHAPE", [x(2, 3, 43), [-1, 2]], x(129, 2))
    add(home, "SQUEEZE", [x(1, 256, 1)], x(1, 256), squeezeDims=[-1])
    add(home, "SQUEEZE", [x(1, 256, 1)], x(256), "all")
    add(home, "EXPAND_DIMS", [x(16, 16), -2], x(16, 1, 16))
    add(home, "TRANSPOSE", [x(4, 5, 13), [2, 0, 1]], x(13, 4, 5))
    add(home, "REVERSE_V2", [x(4, 5, 13), [1, 2]], x(4, 5, 13))
    add(LITERT, "TILE", [x(20, 13), [2, 3]], x(40, 39))
    add(home, "BROADCAST_TO", [x(256, 1), [2, 256, 3]], x(2, 256, 3), version=2)
    add(home, "PAD", [x(20, 13), [[1, 2], [0, 3]]], x(23, 16))
    fill = const(np.array(5, form), *FORMS[form])
    add(home, "PADV2", [x(20, 13), [[1, 2], [0, 3]], fill], x(23, 16))
    for mode in ("REFLECT", "SYMMETRIC"):
        add(no_int16, "MIRROR_PAD", [x(20, 13), [[1, 2], [4, 0]]], x(23, 17), mode, mode=mode)
    add(home, "CONCATENATION", [x(16, 16), x(16, 1), x(16, 3)], x(16, 20), axis=-1)
    add(home, "PACK", [x(16, 17), x(16, 17)], x(16, 2, 17), axis=1, valuesCount=2)
    add(home, "UNPACK", [x(16, 2, 17)], [x(16, 17), x(16, 17)], axis=-2, num=2)
    add(home, "SPLIT", [1, x(16, 18)], [x(16, 6) for _ in range(3)], numSplits=3)
    add(home, "SPLIT_V", [x(16, 18), [5, -1], 1], [x(16, 5), x(16, 13)], numSplits=2)
    add(home, "SLICE", [x(20, 18), [1, 2], [-1, 15]], x(19, 15))
    add(home, "STRIDED_SLICE", [x(40, 30), [1, -2], [99, 0], [2, -3]], x(20, 10))
    add(no_int16, "GATHER", [x(5, 60, 2), [[4, 0], [59, 4]]], x(5, 2, 2, 2), axis=1)
    add(no_int16, "GATHER_ND", [x(5, 6, 90), [[4, 0], [1, 5], [2, 2]]], x(3, 90))
    add(
        home if form != "uint8" else LITERT,
        "SELECT_V2",
        [t("bool", 16, 1), x(1, 16), x(16)],
        x(16, 16),
        form,
    )
    add(LITERT, "SELECT", [t("bool", 16), x(16, 16), x(16, 16)], x(16, 16), form)
    if form != "int8":
        add(LITERT, "REVERSE_SEQUENCE", [x(5, 3, 18), [2, 5, 0]], x(5, 3, 18), seqDim=0, batchDim=1)
    if form != "int16":
        add(home, "SPACE_TO_DEPTH", [x(2, 6, 9, 3)], x(2, 2, 3, 27), blockSize=3)
        add(home, "DEPTH_TO_SPACE", [x(2, 3, 4, 12)], x(2, 6, 8, 3), blockSize=2)
        add(LITERT, "MATRIX_DIAG", [x(32, 8)], x(32, 8, 8))
        add(LITERT, "MATRIX_SET_DIAG", [x(20, 5, 3), x(20, 3)], x(20, 5, 3))
    margins = [[1, 0], [2, 2]]
    padding_home = home if form == "float32" else LITERT  # Micro ignores the zero point
    add(padding_home, "SPACE_TO_BATCH_ND", [x(2, 7, 5, 4), [2, 3], margins], x(12, 4, 3, 4))
    add(no_int16, "BATCH_TO_SPACE_ND", [x(12, 4, 3, 4), [2, 3], margins], x(2, 7, 5, 4))
    add(padding_home, "SPACE_TO_BATCH_ND", [x(2, 7, 19), [4], [[3, 2]]], x(8, 3, 19), "1d")
    add(no_int16, "BATCH_TO_SPACE_ND", [x(8, 3, 19), [4], [[3, 2]]], x(2, 7, 19), "1d")
    add(LITERT, "DILATE", [x(16, 17), [2, 3], fill], x(31, 49))


for form, home in {"float32": BOTH, "int8": BOTH, "int16": BOTH, "uint8": LITERT}.items():
    movement(form, home)

for label, (begin, end, strides, shape, masks) in {
    "open": ([1, 2, 0], [2, 3, 0], [1, -1, 2], (2, 5, 3), {"beginMask": 3, "endMask": 6}),
    "shrink": ([-1, 1], [0, 4], [1, 2], (2, 6), {"shrinkAxisMask": 1}),
    "ellipsis": ([0, 1], [0, 3], [1, 1], (4, 5, 2), {"ellipsisMask": 1}),
    "new": (
        [1, 0, 0, 2],
        [3, 0, 0, 3],
        [1] * 4,
        (2, 1, 5),
        {"newAxisMask": 2, "ellipsisMask": 4, "shrinkAxisMask": 8},
    ),
    "offset": ([1, -3, 2], [2, 2, 3], [1, 1, 1], (2, 2, 3), {"offset": True}),
    "empty": ([3, 0, 0], [1, 5, 6], [1, 1, 1], (0, 5, 6), {}),
}.items():
    add(LITERT, "STRIDED_SLICE", [f(4, 5, 6), begin, end, strides], f(*shape), label, **masks)

# Positions that are data.
add(LITERT, "SLICE", [f(5, 6), t("int32", 2), [2, 3]], f(2, 3), "moving", given=[[3, 1]])
add(
    BOTH,
    "GATHER",
    [f(2, 3, 5, 2), t("int32", 2, 4)],
    f(2, 3, 4, 2),
    "batched",
    given=[[[4, 0, 1, 1], [2, 3, 0, 4]]],
    axis=2,
    batchDims=1,
)
add(LITERT, "GATHER", [f(5, 3), t("int64")], f(3), "scalar", given=[3])
for start in ([1, 2, 0], [9, -4, 3]):
    add(
        BOTH,
        "DYNAMIC_UPDATE_SLICE",
        [f(4, 5, 3), f(2, 2, 3), t("int32", 3)],
        f(4, 5, 3),
        start[0],
        given=[start],
    )
add(
    BOTH,
    "DYNAMIC_UPDATE_SLICE",
    [t("int8", 20, 20), t("int8", 20, 3), t("int32", 2)],
    t("int8", 20, 20),
    given=[[0, 7]],
)
for label, table, result, home in [
    ("float", weights(5, 3), f(4, 3), BOTH),
    ("hybrid", const(noise((5, 256), "int8"), 0.1), f(4, 256), BOTH),
    ("rows", const(noise((5, 256), "int8"), [0.1, 0.2, 0.3, 0.4, 0.5]), f(4, 256), LITERT),
    ("int8", const(noise((5, 256), "int8"), *FORMS["int8"]), t("int8", 4, 256), BOTH),
]:
    add(home, "EMBEDDING_LOOKUP", [t("int32", 4), table], result, label, given=[[4, 0, 2, 4]])
add(LITERT, "ONE_HOT", [t("int32", 4, 5), 6, 2.0, -1.0], f(4, 6, 5), axis=1)
add(LITERT, "ONE_HOT", [t("int64", 20), 6, 2, -1], t("int32", 20, 6), axis=-1)
add(LITERT, "BUCKETIZE", [t("int32", 4, 5)], t("int32", 4, 5), boundaries=[-3.0, 0.0, 0.5, 4.0])
edges = sorted([*noise(997).tolist(), 0.0, 0.0])
probes = [[*noise(2000, seed=1), *edges, np.inf, -np.inf, np.nan]]
add(LITERT, "BUCKETIZE", [f(3002)], t("int32", 3002), given=probes, boundaries=edges)
add(LITERT, "SCATTER_ND", [[[1, 2], [0, 0], [1, 2]], f(3, 4), [2, 3, 4]], f(2, 3, 4))
add(LITERT, "SPARSE_TO_DENSE", [[[1, 2], [0, 0]], [2, 3], f(2), 7.0], f(2, 3))
add(LITERT, "SEGMENT_SUM", [f(5, 3), [0, 0, 1, 2, 2]], f(3, 3))
for kind in ("SUM", "PROD", "MAX", "MIN"):
    ids = t("int32", 5)
    add(
        LITERT,
        f"UNSORTED_SEGMENT_{kind}",
        [t("int32", 5, 3), ids, [4]],
        t("int32", 4, 3),
        given=[[3, 0, -1, 3, 1]],
    )

# Shapes.
add(BOTH, "SHAPE", [f(2, 3, 4)], t("int32", 3), outType="INT32")
add(LITERT, "RANK", [f(2, 3, 4)], t("int32"))
add(BOTH, "BROADCAST_ARGS", [[3, 1, 2], [4, 1]], t("int32", 3))
add(BOTH, "FILL", [[2, 3], f()], f(2, 3))
add(BOTH, "ZEROS_LIKE", [f(2, 3)], f(2, 3))
add(LITERT, "RANGE", [10, -3, -4], t("int32", 4))
add(LITERT, "RANGE", [0.5, 2.0, 0.1], f(15))
add(LITERT, "WHERE", [np.eye(3, dtype=bool)], t("int64", 3, 2))

# Elements.
for source, target in [
    ("int8", "float32"),
    ("int32", "int16"),
    ("bool", "int32"),
    ("int16", "int8"),
]:
    add(BOTH, "CAST", [t(source, 256)], tensor(target, [256]), target)
add(BOTH, "CAST", [f(4)], t("int32", 4), given=[[-2.9, -0.5, 1.5, 2.999]])
add(LITERT, "CAST", [t("uint8", 256)], f(256))
add(LITERT, "CAST", [f(3)], t("bool", 3), "bool", given=[[0.25, -0.0, -3]])
add(LITERT, "BITCAST", [t("int32", 19)], tensor("uint32", [19]))
add(LITERT, "BITWISE_XOR", [t("int32", 19, 1), t("int32", 19)], t("int32", 19, 19))
add(LITERT, "RIGHT_SHIFT", [t("int32", 19, 1), [0, 1, 3, 31]], t("int32", 19, 4))
add(LITERT, "FAKE_QUANT", [f(999)], f(999), min=-1.1, max=1.3, numBits=4)
add(BOTH, "LOGICAL_NOT", [t("bool", 9)], t("bool", 9))
for kind in ("LOGICAL_AND", "LOGICAL_OR"):
    add(BOTH, kind, [t("bool", 9, 1), t("bool", 9)], t("bool", 9, 9))
for kind in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"):
    add(BOTH, kind, [t("int32", 19, 1), t("int32", 19)], t("bool", 19, 19))
    add(BOTH, kind, [f(19, 1), f(19)], t("bool", 19, 19))
    for form, home in (("int8", BOTH), ("uint8", LITERT)):
        for scale in (0.031, 0.0007):  # the smaller is finer than the kernel's 1/256
            other = tensor(form, [256], scale, 3)
            add(home, kind, [t(form, 256, 1), other], t("bool", 256, 256), scale)
for kind in ("MAXIMUM", "MINIMUM"):
    for form, home in (("int8", BOTH), ("uint8", LITERT), ("float32", BOTH), ("int64", BOTH)):
        add(home, kind, [t(form, 256, 1), t(form, 256)], t(form, 256, 256))
for kind in [
    "ABS",
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LOGISTIC",
    "NEG",
    "RELU",
    "RELU6",
    "ROUND",
    "SIN",
    "SQUARE",
    "TANH",
]:
    add(BOTH, kind, [f(99)], f(99))
for kind in ["GELU", "RELU_0_TO_1", "RELU_N1_TO_1", "SIGN"]:
    add(LITERT, kind, [f(99)], f(99))
for kind in ["LOG", "RSQRT", "SQRT"]:
    add(BOTH, kind, [f(99)], f(99), given=[abs(noise(99))])
for kind in ["ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL", "PRELU", "SQUARED_DIFFERENCE", "SUB"]:
    add(BOTH, kind, [f(1, 2, 9, 5), weights(1, 1, 5)], f(1, 2, 9, 5))
# These kernels never read the scales that their tensors declare.
add(LITERT, "NEG", [t("int8", 256)], tensor("int8", [256], 0.1, 4))
for kind in ("FLOOR_DIV", "FLOOR_MOD"):
    add(LITERT, kind, [t("int8", 256), const(np.int8([7]), 0.3, 2)], t("int8", 256))
for kind in ("ADD", "MUL"):
    add(LITERT, kind, [tensor("int32", [19], 0.1), const([7], 0.2)], tensor("int32", [19], 0.3))
add(LITERT, "GELU", [f(99)], f(99), "tanh", approximate=True)
add(BOTH, "LEAKY_RELU", [f(99)], f(99), alpha=0.3)
add(LITERT, "ATAN2", [f(99), f(99)], f(99))
add(LITERT, "POW", [f(99), 3.0], f(99))
add(BOTH, "ADD_N", [f(9), f(9), f(9)], f(9))
add(
    MICRO,
    "ADD_N",
    [tensor("int8", [9999], 0.05) for _ in range(3)],
    tensor("int8", [9999], 0.11, 5),
)
add(
    LITERT,
    "CONCATENATION",
    [tensor("uint8", [256], scale, 100) for scale in (0.1, 0.025, 0.0473)],
    t("uint8", 768),
    "scales",
)

# Along axes.
for kind in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    home = LITERT if kind == "REDUCE_PROD" else BOTH
    add(home, kind, [f(3, 4, 5), [-1, 0, 2]], f(4))
    add(LITERT, kind, [t("int32", 3, 4, 5), 1], t("int32", 3, 1, 5), keepDims=True)
for form, home in (("int8", BOTH), ("int16", BOTH), ("uint8", LITERT)):
    scale, zero_point = FORMS[form]
    add(home, "SUM", [t(form, 3, 999, 2), [0, 2]], tensor(form, [999], scale * 2.3, zero_point))
    for kind in ("REDUCE_MAX", "REDUCE_MIN"):
        add(LITERT if form == "int16" else home, kind, [t(form, 2, 999), 0], t(form, 999))
for form, scale in (("int8", 0.9), ("int16", 0.06)):
    add(LITERT, "REDUCE_PROD", [t(form, 999, 3), 1], tensor(form, [999], scale))
add(BOTH, "REDUCE_ALL", [t("bool", 30, 2), 1], t("bool", 30))
add(LITERT, "REDUCE_ANY", [t("bool", 30, 2), 1], t("bool", 30))
for form, home in (("float32", BOTH), ("int8", BOTH), ("uint8", LITERT), ("bool", LITERT)):
    for kind in ("ARG_MAX", "ARG_MIN"):
        add(home, kind, [t(form, 9, 99, 2), 1], t("int32", 9, 2), outputType="INT32")
for form in ("float32", "int8", "uint8", "int32"):
    add(LITERT, "TOPK_V2", [t(form, 3, 300), 40], [t(form, 3, 40), t("int32", 3, 40)])
for exclusive, reverse in np.ndindex(2, 2):
    flags = {"label": f"{exclusive}{reverse}", "exclusive": exclusive, "reverse": reverse}
    add(BOTH, "CUMSUM", [f(3, 4, 5), -2], f(3, 4, 5), **flags)
    add(
        MICRO,
        "CUMSUM",
        [tensor("int8", [999, 5], 0.05), 1],
        tensor("int8", [999, 5], 0.11, 5),
        **flags,
    )
add(BOTH, "LOG_SOFTMAX", [f(3, 40)], f(3, 40))
add(BOTH, "L2_NORMALIZATION", [f(3, 40)], f(3, 40))
for form, home, raised in (("int8", BOTH, 0), ("uint8", LITERT, 128)):
    for shape, scale in (
        ((9000, 2), 0.003),
        ((999, 11), 0.047),
        ((200, 300), 0.01),
        ((999, 3), 0.4),
    ):
        x = tensor(form, shape, scale, raised + 9)
        add(home, "LOG_SOFTMAX", [x], tensor(form, shape, 1 / 16, raised + 127), shape[1])
        x = tensor(form, shape, scale, raised + 9)
        add(home, "L2_NORMALIZATION", [x], tensor(form, shape, 1 / 128, raised), shape[1])
add(
    "litert-opt",  # the reference kernel leaves out the last channel of the window
    "LOCAL_RESPONSE_NORMALIZATION",
    [f(1, 2, 3, 9)],
    f(1, 2, 3, 9),
    radius=2,
    bias=1.5,
    alpha=0.3,
    beta=0.75,
)

# Windows and products, whose options the reader has to get right.
add(
    BOTH,
    "L2_POOL_2D",
    [f(1, 7, 8, 2)],
    f(1, 4, 3, 2),
    strideH=2,
    strideW=3,
    filterHeight=3,
    filterWidth=2,
)
add(
    BOTH,
    "CONV_2D",
    [f(1, 9, 8, 4), weights(6, 3, 2, 2), weights(6)],
    f(1, 5, 8, 6),
    strideH=2,
    dilationWFactor=3,
)
add(
    LITERT,
    "CONV_3D",
    [f(1, 5, 6, 7, 2), weights(2, 3, 1, 2, 4), weights(4)],
    f(1, 3, 6, 7, 4),
    strideD=2,
    dilationHFactor=2,
)
add(
    LITERT,
    "CONV_3D_TRANSPOSE",
    [[1, 6, 4, 5, 4], weights(2, 3, 1, 4, 2), f(1, 3, 4, 5, 2), weights(4)],
    f(1, 6, 4, 5, 4),
    strideD=2,
)
for padding, shape in (("SAME", [1, 7, 15, 3]), ("VALID", [1, 10, 16, 3])):
    operands = [shape, weights(3, 3, 4, 2), f(1, 4, 5, 2), weights(3)]
    add(
        LITERT,
        "TRANSPOSE_CONV",
        operands,
        f(*shape),
        padding,
        padding=padding,
        strideH=2,
        strideW=3,
        fusedActivationFunction="RELU",
    )
add(BOTH, "BATCH_MATMUL", [f(2, 1, 4, 3), f(3, 5, 4)], f(2, 3, 3, 5), adjX=True, adjY=True)
for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    for flag in ("alignCorners", "halfPixelCenters"):
        add(LITERT, kind, [f(1, 4, 5, 2), [7, 3]], f(1, 7, 3, 2), flag, **{flag: True})


def spectrum(kind, *shape):
    z, flat = tensor("complex64", [3, 4, 9]), tensor("complex64", [12, 9])
    operators = op("RFFT2D", [f(*shape), [4, 16]], z), op("RESHAPE", [z, [12, 9]], flat)
    return Case(LITERT, *operators, op(kind, [flat], f(12, 9)))


CASES |= {
    "RFFT2D-REAL": spectrum("REAL", 3, 4, 16),
    "RFFT2D-IMAG": spectrum("IMAG", 3, 5, 11),
    "RFFT2D-COMPLEX_ABS": spectrum("COMPLEX_ABS", 3, 2, 20),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_its_runtimes(name):
    CASES[name].check()


@pytest.mark.slow
def test_compiled_operators_give_the_same_bits():
    assert_compiled_like_reference(CASES.values())


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 15)), (2, (9, 16))])
def test_mediapipes_transposed_convolution_agrees_with_xnnpack(padding, size):
    operands = [f(1, 4, 5, 2), weights(3, 3, 4, 2), weights(3)]
    options = struct.pack("<3i", padding, 3, 2)
    model = tflite_model(op("Convolution2DTransposeBias", operands, f(1, *size, 3), raw=options))
    runs = feeds(model)
    assert_agree(ours(model, runs), theirs("litert", model, runs))


def test_an_int8_sum_starts_from_zero_although_micros_does_not():
    x, y = tensor("int8", [4], 0.5, 10), tensor("int8", [4], 0.5, -3)
    model, runs = tflite_model(op("CUMSUM", [x, 0], y)), [{"t0": np.int8([10, 12, 9, 20])}]
    with pytest.warns(SamebitsWarning, match="zero point"):
        (found,) = ours(model, runs)
    assert found.tolist() == [-3, -1, -2, 8]
    assert theirs("micro", model, runs)[0].tolist() == (found - 10).tolist()
