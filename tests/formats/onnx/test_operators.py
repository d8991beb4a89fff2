"""What ONNX's node tests leave out, against ONNX Runtime: constant operands, old opsets, rarer
attributes and the com.microsoft domain."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest

from samebits import InvalidModelError, Session
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.runners.runtime import import_runtime
from tests.formats.onnx.nodes import assert_agrees, fixed, floats, integers, node

F32, I32, I8, U8 = np.float32, np.int32, np.int8, np.uint8
MS = "com.microsoft."


def old_opsets():
    image = floats(2, 3, 5, 6)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield node(name, image, opset=11)
        yield node(name, image, opset=11, axis=2)
    yield node("Slice", image, opset=9, starts=[1, -4], ends=[100, -1], axes=[0, 3])
    yield node("Pad", image, opset=10, pads=[0, 0, 1, -1, 0, 1, 2, 0], value=3.0)
    yield node("Pad", image, opset=10, pads=[0, 0, 1, -1, 0, 0, 2, 3], mode="reflect")
    yield node("Clip", image, opset=9, min=-0.5)
    yield node("TopK", image, opset=9, k=2, outputs=2, axis=1)
    yield node("Squeeze", floats(1, 3, 1), opset=11, axes=[-1])
    yield node("Split", image, opset=11, axis=3, split=[1, 5], outputs=2)
    yield node("Scatter", floats(3, 2), [[2, 0]], floats(1, 2), opset=9)
    yield node("OneHot", [1, 0, 2], fixed(3), F32([2, 5]), opset=9)
    yield node("Affine", image, opset=8, alpha=2.0, beta=3.0)
    yield node("ImageScaler", image, opset=8, scale=2.0, bias=[1.0, 2.0, 3.0])
    yield node("Crop", image, opset=8, border=[1, 2, 0, 1])
    yield node("Crop", image, opset=8, border=[1, 2, 0, 0], scale=[2, 3])
    yield node("ScaledTanh", image, opset=8, alpha=2.0, beta=0.5)
    yield node("ParametricSoftplus", image, opset=8, alpha=2.0, beta=0.5)
    yield node("MeanVarianceNormalization", image, opset=8)
    yield node("MeanVarianceNormalization", image, opset=8, across_channels=1, normalize_variance=0)
    yield node(
        "BatchNormalization",
        image,
        *(fixed(abs(floats(3, 5, 6))) for _ in range(4)),
        opset=7,
        spatial=0,
    )
    for mode in ("nearest", "linear"):
        yield node("Upsample", image, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
        yield node("Resize", image, fixed([1, 1, 0.6, 0.7], F32), opset=10, mode=mode)
        yield node("Resize", image, fixed([1, 1, 0.6, 2.5], F32), opset=10, mode=mode)


def resizes():
    image = floats(1, 2, 5, 6)
    transformations = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    targets = [(fixed([1, 1, 2, 2], F32),), (fixed([1, 1, 0.5, 1.7], F32),)]
    targets += [(None, fixed([1, 2, 1, 9])), (None, fixed([1, 2, 15, 4]))]
    for transformation, target in product(transformations, targets):
        shared = {"opset": 18, "coordinate_transformation_mode": transformation}
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
            yield node("Resize", image, None, *target, nearest_mode=rounding, **shared)
        for mode, antialias in product(("linear", "cubic"), (0, 1)):
            yield node("Resize", image, None, *target, mode=mode, antialias=antialias, **shared)
    yield node("Resize", image, None, fixed([1, 3, 2, 1], F32), mode="linear")
    yield node("Resize", floats(2, 3, 7), None, fixed([1, 1, 2.5], F32))
    yield node("Resize", floats(1, 2, 3, 4, 5), None, fixed([1, 1, 2, 2, 2], F32), mode="linear")


def convolutions():
    for rank, group in product((1, 2, 3), (1, 2)):
        x, weights = floats(2, 4, *(4, 5, 3)[:rank]), floats(4, 3, *(3, 2, 2)[:rank])
        shared = {"group": group, "strides": [2, 3, 1][:rank]}
        operands = x, fixed(weights), fixed(floats(3 * group))
        yield node("ConvTranspose", *operands, pads=[1, 0] * rank, **shared)
        yield node(
            "ConvTranspose",
            *operands,
            output_padding=[1, 2, 0][:rank],
            dilations=[2] * rank,
            **shared,
        )
        yield node("ConvTranspose", *operands, output_shape=[8, 13, 3][:rank], **shared)
        yield node(
            "Conv",
            x,
            fixed(floats(6, 4 // group, *weights.shape[2:])),
            auto_pad="SAME_LOWER",
            **shared,
        )
        for padding in ("SAME_UPPER", "SAME_LOWER"):
            yield node("ConvTranspose", *operands, auto_pad=padding, **shared)
    for order in (0, 1):
        yield node(
            "MaxPool",
            floats(2, 3, 6, 5),
            outputs=2,
            kernel_shape=[3, 2],
            pads=[1, 1, 1, 0],
            strides=[2, 1],
            storage_order=order,
        )
    yield node("MaxPool", integers(U8, 2, 3, 9), kernel_shape=[3], strides=[2], ceil_mode=1)
    yield node("GlobalLpPool", floats(2, 3, 4, 5), p=3)
    yield node("LRN", floats(2, 7, 3, 4), size=5, alpha=0.3)


def integer_products():
    for given_x, given_w in product((fixed, np.asarray), repeat=2):
        x_zero, w_zero = given_x(U8(77)), given_w(U8(140))
        weights = fixed(integers(U8, 6, 2, 3, 2))
        yield node(
            "ConvInteger",
            integers(U8, 2, 4, 5, 6),
            weights,
            x_zero,
            w_zero,
            group=2,
            pads=[1, 0, 2, 1],
        )
        a, b = integers(U8, 2, 3, 9), fixed(integers(U8, 9, 4))
        yield node("MatMulInteger", a, b, x_zero, w_zero)
        yield node("MatMulInteger", a, b, x_zero, given_w(integers(U8, 4)))
        yield node("MatMulInteger", a, integers(U8, 2, 9, 4), x_zero, w_zero)
    for x in (floats(3, 40), abs(floats(9)), np.zeros(3, F32)):
        yield node("DynamicQuantizeLinear", x, outputs=3)
    yield node("DequantizeLinear", integers(I8, 2, 3), fixed([0.5, 0, 2], F32))
    b, scales = fixed(integers(U8, 9, 4)), fixed(abs(floats(4)))
    yield node(
        MS + "DynamicQuantizeMatMul",
        floats(2, 3, 9),
        b,
        scales,
        fixed(integers(U8, 4)),
        fixed(floats(4)),
    )
    yield node(MS + "MatMulIntegerToFloat", integers(U8, 3, 9), b, F32(0.1), scales, U8(9))
    for bits, zero_points in ((4, None), (4, fixed(integers(U8, 5, 2))), (4, fixed(floats(5, 3)))):
        packed = fixed(integers(U8, 5, 3, 2 * bits))
        yield node(
            MS + "MatMulNBits",
            floats(2, 40),
            packed,
            fixed(floats(5, 3)),
            zero_points,
            K=40,
            N=5,
            bits=bits,
            block_size=16,
        )


def computed_scales():
    """Both operands are uint8, since ONNX Runtime clips products of uint8 and int8 on AVX2."""
    x, result = (F32(0.02), U8(77)), (F32(0.11), U8(120))
    for scales, zero in ((F32(0.003), U8(140)), (abs(floats(6)) / 300, np.full(6, 9, U8))):
        weights = fixed(integers(U8, 6, 2, 3, 2)), scales, zero
        bias = fixed(integers(I32, 6, low=-9000, high=9000))
        image = integers(U8, 2, 4, 5, 6)
        yield node("QLinearConv", image, *x, *weights, *result, bias, group=2, pads=[1, 0, 2, 1])
        matrix = integers(U8, 9, 6), scales, zero
        yield node("QLinearMatMul", integers(U8, 2, 3, 9), *x, *matrix, *result)


def packed_tables():
    rows, gather = [[4, 0], [-1, 2]], partial(node, MS + "GatherBlockQuantized", block_size=16)
    scales = fixed(floats(5, 3))
    for bits, zero_bytes in ((2, 1), (4, 2), (8, 3)):
        for zeros in (None, fixed(integers(U8, 5, zero_bytes))):
            yield gather(fixed(integers(U8, 5, 6 * bits)), rows, scales, zeros, bits=bits)
    for narrow, low in ((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)):
        table, zeros = (fixed(integers(I8, 5, n, low=low, high=7), narrow) for n in (40, 3))
        yield gather(table, rows, scales)
        yield gather(table, rows, scales, zeros)


def recurrences():
    for (name, gates), direction in product(
        (("RNN", 1), ("GRU", 3), ("LSTM", 4)), ("forward", "reverse", "bidirectional")
    ):
        ways, states = 1 + (direction == "bidirectional"), 1 + (name == "LSTM")
        weights = [fixed(floats(ways, 3 * gates, n) / 2) for n in (4, 3)]
        head = floats(5, 2, 4), *weights, fixed(floats(ways, 6 * gates))
        initial = [floats(ways, 2, 3) for _ in range(states)]
        shared = {"outputs": 1 + states, "direction": direction, "hidden_size": 3}
        yield node(name, *head, None, *initial, **shared)
        yield node(name, *head, I32([3, 5]), *initial, clip=0.9, **shared)
        if name == "GRU":
            yield node(name, *head, linear_before_reset=1, **shared)
        if name == "LSTM":
            yield node(name, *head, None, *initial, floats(ways, 9), input_forget=1, **shared)
            functions = {"activations": ["HardSigmoid", "Softsign", "LeakyRelu"] * ways}
            parameters = {"activation_alpha": [0.3, 0.1] * ways, "activation_beta": [0.4] * ways}
            yield node(name, *head, **functions, **parameters, **shared)
            stored = [fixed(integers(U8, ways, n, 12)) for n in (4, 3)]
            scales = fixed(abs(floats(ways, 12)) / 200), fixed(np.full((ways, 12), 120, U8))
            yield node(
                MS + "DynamicQuantizeLSTM",
                head[0],
                *stored,
                head[3],
                None,
                *initial,
                None,
                *scales,
                *scales,
                **shared,
            )


def transformers():
    x, vector = floats(2, 3, 8), lambda size=8: fixed(floats(size))
    mask = I32([[1, 1, 0], [1, 1, 1]])
    for name in ("Gelu", "QuickGelu"):
        yield node(MS + name, x)
    for name in ("BiasGelu", "FastGelu"):
        yield node(MS + name, x, vector())
    yield node(MS + "SkipLayerNormalization", x, floats(2, 3, 8), vector(), vector(), vector())
    yield node(MS + "SkipSimplifiedLayerNormalization", x, floats(2, 3, 8), vector())
    yield node("SimplifiedLayerNormalization", x, vector(), opset=14)
    tables = (fixed(floats(rows, 8)) for rows in (9, 4, 2))
    yield node(
        MS + "EmbedLayerNormalization",
        integers(I32, 2, 3, low=0, high=8),
        mask,
        *tables,
        vector(),
        vector(),
        mask,
        outputs=3,
    )
    stored = [fixed(integers(U8, *shape, 8)) for shape in ([9], [4], [2], [], [])]
    parameters = [*map(fixed, abs(floats(5)) / 99), *map(fixed, integers(U8, 5))]
    yield node(MS + "QEmbedLayerNormalization", mask, mask, *stored, mask, *parameters, outputs=2)
    yield node(
        MS + "FusedMatMul", floats(3, 2, 4), floats(2, 5, 4), alpha=0.5, transB=1, transBatchA=1
    )
    yield node(
        MS + "FusedGemm",
        x[0],
        fixed(floats(8, 4)),
        vector(4),
        activation="LeakyRelu",
        activation_alpha=0.2,
    )
    yield node(
        MS + "FusedConv",
        floats(1, 2, 4, 4),
        fixed(floats(3, 2, 1, 1)),
        vector(3),
        floats(1, 3, 4, 4),
        activation="Clip",
        activation_params=[0.0, 0.7],
    )
    projection = fixed(floats(8, 24) / 3), vector(24)
    for given in (None, mask, I32([2, 3])):
        yield node(MS + "Attention", x, *projection, given, num_heads=2)
        yield node(
            MS + "MultiHeadAttention",
            floats(2, 5, 8),
            x,
            floats(2, 3, 8),
            vector(24),
            given,
            floats(1, 2, 5, 3),
            num_heads=2,
        )
    yield node(
        MS + "Attention",
        x,
        *projection,
        None,
        floats(2, 2, 2, 4, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    )
    scales = fixed(F32(0.01)), fixed(F32(0.005))
    yield node(
        MS + "QAttention",
        integers(U8, 2, 3, 8),
        fixed(integers(U8, 8, 24)),
        vector(24),
        *scales,
        mask,
        U8(120),
        fixed(U8(130)),
        num_heads=2,
    )
    heads = (floats(1, 2, 3, 4) for _ in "qkv")
    yield node("Attention", *heads, floats(3, 3), opset=23, outputs=4, qk_matmul_output_mode=2)
    caches = fixed(floats(9, 8)), fixed(floats(9, 8))
    for interleaved in (0, 1):
        for ids in ([2], [[0, 1, 5], [3, 2, 8]]):
            yield node(
                MS + "RotaryEmbedding", floats(2, 3, 32), ids, *caches, interleaved=interleaved
            )
    # A prompt, one more token, a later chunk, and a cache with room to spare.
    for new, past, total in ((3, 0, 3), (1, 4, 5), (2, 4, 6), (1, 7, 4)):
        for more in ({}, {"do_rotary": 1, "local_window_size": 2, "softcap": 2.0}):
            pairs = [floats(1, new, 32) for _ in "kv"] + [floats(1, 2, past, 16) for _ in "kv"]
            lengths = I32([total - 1]), fixed(I32(total))
            yield node(
                MS + "GroupQueryAttention",
                floats(1, new, 64),
                *pairs,
                *lengths,
                *(caches if more else ()),
                num_heads=4,
                kv_num_heads=2,
                outputs=3,
                **more,
            )
    prompt = floats(2, 6, 64), floats(2, 6, 32), floats(2, 6, 32), None, None, I32([2, 5])
    padded = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 2}
    yield node(MS + "GroupQueryAttention", *prompt, fixed(I32(6)), outputs=3, **padded)
    # No new keys: the cache is another layer's.
    for new, past, last in ((1, 6, [5]), (3, 6, [5]), (6, 6, [5]), (2, 8, [4]), (1, 6, [5, 3])):
        for more in ({}, {"do_rotary": 1, "local_window_size": 2}):
            batch = len(last)
            yield node(
                MS + "GroupQueryAttention",
                floats(batch, new, 64),
                *(floats(batch, 0, 32) for _ in "kv"),
                *(floats(batch, 2, past, 16) for _ in "kv"),
                I32(last),
                fixed(I32(6)),
                *(caches if more else ()),
                num_heads=4,
                kv_num_heads=2,
                outputs=3,
                **more,
            )
    for equation, *shapes in (
        ("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,jk", (2, 3, 4, 5), (5, 2)),
        ("i,j->ji", (3,), (4,)),
        ("ab,bc,cd->da", (2, 3), (3, 4), (4, 5)),
        ("iij,jk->i", (3, 3, 2), (2, 4)),
        ("...ij,...jk->...ik", (1, 2, 1, 4), (3, 1, 4, 2)),
        ("ca,ab", (2, 3), (3, 4)),
    ):
        yield node("Einsum", *(floats(*shape) for shape in shapes), equation=equation)


def others():
    x = floats(7, 8)
    for start, end, step in product((-20, -3, 1, 20), (-20, 2, 2**63 - 1), (1, 2, 3, -1, -3)):
        yield node("Slice", x, *(fixed([n]) for n in (start, end, 0, step)))
    yield node("Gather", floats(2, 5, 3), [[-1, 0], [2, -5]], axis=1)
    yield node("GatherElements", x, integers(np.int64, 3, 2, low=-8, high=7), axis=1)
    yield node("Cast", x * 3, to=6)
    yield node("Pow", x, fixed(3))
    yield node("Pow", x, fixed(F32([[[2]]])))
    yield node("Div", I32([7, -7, 7, -7]), I32([2, 2, -2, -2]))
    yield node("ReduceMean", I32([[7, 2], [-7, 2]]), fixed([1]))
    yield node("Clip", np.int64([1, 2**60 + 3, -5]), fixed(0), fixed(2**60 + 1))
    yield node("Gemm", x, fixed(floats(3, 8)), fixed(floats(1, 3)), transB=1)
    yield node(
        "InstanceNormalization",
        floats(2, 3, 9).astype("f2"),
        *(fixed(floats(3), "f2") for _ in "ab"),
    )
    yield node("LayerNormalization", (x * 300).astype("f2"), fixed(floats(8), "f2"))
    yield node("Det", floats(2, 4, 4))
    for name, scale in product(("Sinh", "Cosh", "Asinh", "Atan", "Softplus", "Mish"), (1e-3, 20)):
        yield node(name, x * F32(scale), opset=22)
    for mode, padding, align in product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        yield node(
            "GridSample",
            floats(2, 3, 4, 5),
            floats(2, 3, 6, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=align,
        )
    regions = F32([[0, 1, 9, 7], [-4, 2, 3, 30], [3, 3, 3.5, 3.2]])
    for opset in (10, 16):
        yield node(
            "RoiAlign",
            floats(2, 3, 6, 7),
            regions,
            [1, 0, 1],
            opset=opset,
            output_height=2,
            output_width=3,
            sampling_ratio=2,
            spatial_scale=0.5,
        )
    for length, inverse in product((8, 12), (0, 1)):
        yield node("DFT", floats(2, 10, 2), fixed(length), inverse=inverse)
    yield node("STFT", floats(2, 50, 1), fixed(7), fixed(floats(20)))


GROUPS = (old_opsets, resizes, convolutions, integer_products, computed_scales, packed_tables)
GROUPS += (recurrences, transformers, others)
CASES = [case for group in GROUPS for case in group()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_agrees_with_onnx_runtime(case):
    assert_agrees(case.model, case.inputs)


@pytest.mark.parametrize("name", ["Attention", "GroupQueryAttention", "MatMulNBits"])
def test_every_default_may_be_written_out(name):
    schemas = import_runtime(
        "onnxruntime"
    ).capi.onnxruntime_pybind11_state.get_all_operator_schema()
    (schema,) = (x for x in schemas if f"{x.domain}.{x.name}" == MS + name)
    case = next(case for case in CASES if case.name.startswith(f"{name}-21"))
    given = (model := onnx.load_from_string(case.model)).graph.node[0].attribute
    for key in schema.attributes.keys() - {attribute.name for attribute in given}:
        if default := schema.attributes[key]._default_value:
            given.append(onnx.AttributeProto.FromString(default))
    assert_agrees(model.SerializeToString(), case.inputs)


@pytest.mark.parametrize("limit", [np.inf, np.nan])
def test_a_range_without_an_end(limit):
    with pytest.raises(InvalidModelError, match="must be finite"):
        Session(node("Range", *map(fixed, F32([0, limit, 1]))).model)


def test_the_range_of_a_large_tensor_is_found_in_parts():
    test_agrees_with_onnx_runtime(node("DynamicQuantizeLinear", floats(50, 332), outputs=3))


def test_a_norm_of_order_zero():
    with pytest.raises(InvalidModelError, match="p cannot be 0"):
        Session(node("GlobalLpPool", floats(1, 2, 3, 3), p=0).model)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 2, 1), (1, 2, 1), (3, 4, 2), (2, 2, 3)]
)
def test_an_infinity_stays_within_the_transposed_kernel(kernel, stride, dilation):
    x = floats(1, 4, 4, 5)
    x[0, 1, 2, 2] = np.inf
    parameters = fixed(floats(4, 3, kernel, kernel)), fixed(floats(6))
    options = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [1, 0, 0, 1]}
    case = node("ConvTranspose", x, *parameters, group=2, **options)
    (y,) = Session(case.model, backend="reference").run(case.inputs).values()
    (expected,) = OnnxRuntime(case.model).run(case.inputs)
    np.testing.assert_allclose(y, expected, atol=1e-5)  # the sums are in another order
    assert np.isinf(y).sum() == 3 * kernel**2 and not np.isnan(y).any()
