"""`--weights`, judged in ONNX Runtime and LiteRT against the float file."""

import numpy as np
import onnx
import pytest

import samebits
from samebits import InputError
from samebits.formats.rounded_weights import Grid
from samebits.formats.tflite.schema import operator_name, unpack
from samebits.runners import RUNNERS, Job, execute
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.blocks import round_rows
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, op, tensor, tflite_model

# One rounding of normal weights gives about 21 and 42 dB. A wrong layout gives about 0.
LEAST_SQNR = {"int4": 15, "int8": 33}
RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def outputs_in(runner, content, feed):
    outcome = execute(RUNNERS[runner], Job(content), [feed])
    assert isinstance(outcome, list), outcome
    return outcome[0].outputs


def quantized(content, path, weights, feed, *runners):
    """Checks the file's outputs in `runners` and in samebits. Returns the report."""
    report = samebits.quantize(content, path, weights=weights)
    expected = outputs_in(runners[0], content, feed)
    for name in (*runners, "reference"):
        for found, wanted in zip(outputs_in(name, path.read_bytes(), feed), expected, strict=True):
            assert found.shape == wanted.shape
            assert LEAST_SQNR[weights] < Deviation.of(found, wanted).sqnr < 60
    return report


TIED = """(int64[n] ids) => (float[n, 96] y) {
    table = Transpose(w)
    rows = Gather(table, ids)
    y = MatMul(rows, w) }"""
BRANCHES = """(bool c, float[2, 64] x) => (float[2, 64] y) {
    y = If(c) <then_branch = a () => (float[2, 64] p) { p = MatMul(x, w) },
               else_branch = b () => (float[2, 64] q) { q = Gemm<transB = 1>(x, w) }> }"""
ONNX_CASES = {
    "tied": (TIED, {"w": normal(256, 96)}, {"ids": np.array([0, 95, -1, 7])}, 1),
    "branches": (BRANCHES, {"w": normal(64, 64)}, {"c": np.array(False), "x": normal(2, 64)}, 2),
    "short last block": (
        "(float[2, 3, 77] x) => (float[2, 3, 45] y) { y = MatMul(x, w) }",
        *({"w": normal(77, 45)}, {"x": normal(2, 3, 77)}, 1),
    ),
    "bias": (
        "(float[2, 96] x) => (float[2, 40] y) { y = Gemm<transB = 1>(x, w, b) }",
        *({"w": normal(40, 96), "b": normal(1, 40) * 9}, {"x": normal(2, 96)}, 1),
    ),
    "factor": (
        "(float[2, 96] x) => (float[2, 40] y) { t = Transpose(w) y = Gemm<alpha = 3.0>(x, t) }",
        *({"w": normal(40, 96)}, {"x": normal(2, 96)}, 1),
    ),
    "float16": (
        "(float16[2, 64] x) => (float16[2, 48] y) { y = MatMul(x, w) }",
        *({"w": normal(64, 48, dtype=np.float16)}, {"x": normal(2, 64, dtype=np.float16)}, 1),
    ),
    "float16 behind a cast": (
        "(float[2, 64] x) => (float[2, 48] y) { c = Cast<to = 1>(w) y = MatMul(x, c) }",
        *({"w": normal(64, 48, dtype=np.float16)}, {"x": normal(2, 64)}, 1),
    ),
    "nodes out of order": (
        "(float[2, 96] x) => (float[2, 40] y) { y = MatMul(x, t) t = Transpose(w) }",
        *({"w": normal(40, 96)}, {"x": normal(2, 96)}, 1),
    ),
    "names that are taken": (
        '(float[2, 96] x) => (float[2, 40] y) { h = Gemm(x, w, b) ["h/bias"] y = Neg(h) }',
        *({"w": normal(96, 40), "b": normal(40)}, {"x": normal(2, 96)}, 1),
    ),
    "tiny weights": (
        "(float[2, 64] x) => (float[2, 48] y) { y = MatMul(x, w) }",
        *({"w": normal(64, 48) * 1e-9}, {"x": normal(2, 64)}, 1),
    ),
    "convolutions": (
        "(float[1, 8, 5, 5] x) => (float[1, 9, 5, 5] y) { h = Conv(x, v) y = ConvTranspose(h, w) }",
        *({"v": normal(32, 8, 3, 3), "w": normal(32, 9, 3, 3)}, {"x": normal(1, 8, 5, 5)}, 2),
    ),
}


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("case", ONNX_CASES)
def test_onnx(case, weights, tmp_path):
    graph, constants, feed, forms = ONNX_CASES[case]
    path = tmp_path / "m.onnx"
    quantized(
        onnx_model(graph, **constants), path, weights, feed, "onnxruntime", "onnxruntime-plain"
    )
    stored = [onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer]
    assert [x.itemsize for x in stored if x.size > 1000] == [1] * forms


def test_an_index_beyond_the_table_is_still_an_error(tmp_path):
    samebits.quantize(onnx_model(TIED, w=normal(256, 96)), tmp_path / "m.onnx", weights="int4")
    job = Job((tmp_path / "m.onnx").read_bytes())
    assert (
        "out of data bounds"
        in execute(RUNNERS["onnxruntime"], job, [{"ids": np.array([96])}]).message
    )


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_tied_table_is_stored_once_after_a_conversion(suffix, tmp_path):
    content = onnx_model(TIED.replace("[n", "[1, n"), w=normal(256, 96))
    options = {"weights": "int4", "shapes": {"ids": (1, 4)}}
    report = samebits.quantize(content, tmp_path / f"m.{suffix}", **options)
    assert [x.form for x in report.weights] == ["int4 in blocks of 32"]
    assert report.size < 256 * 96 * 0.75


def test_the_second_reader_of_tied_weights_can_keep_floats(tmp_path):
    content, path = onnx_model(TIED, w=normal(256, 96)), tmp_path / "m.onnx"
    report = samebits.quantize(content, path, weights="int4", keep_float=["y"])
    assert [x.form for x in report.weights] == ["int4 in blocks of 32", "float: it was named"]
    assert [x.op_type for x in onnx.load(path).graph.node][-2:] == [
        "GatherBlockQuantized",
        "MatMul",
    ]


def test_what_stays_in_float_is_named(tmp_path):
    body = 'h = MatMul(x, w) g = Add(h, b) y = Einsum<equation = "ab,bc->ac">(g, v)'
    constants = {"w": normal(32, 1024), "b": normal(1, 1024), "v": normal(1024, 2)}
    content = onnx_model(f"(float[2, 32] x) => (float[2, 2] y) {{ {body} }}", **constants)
    report = samebits.quantize(content, tmp_path / "m.onnx", weights="int8")
    assert [(x.name, x.form) for x in report.weights[1:]] == [("v", "float: Einsum reads it")]


def test_a_custom_operator_is_no_obstacle(tmp_path):
    x, h, y = (tensor(np.float32, [1, 32]) for _ in range(3))
    content = tflite_model(
        op("FULLY_CONNECTED", [x, normal(32, 32), None], h),
        op("Mine", [h, const(normal(32, 32), name="v")], y),
    )
    report = samebits.quantize(content, tmp_path / "m.tflite", weights="int8")
    assert report.weights[1].form == "float: custom operator Mine reads it"
    assert "not loaded" in report.notices[0]


def test_a_damaged_attribute_is_an_error(tmp_path):
    content = onnx_model(TIED.replace("Transpose", "Transpose<perm = 1>"), w=normal(256, 96))
    with pytest.raises(samebits.InvalidModelError, match="perm of node 'table'"):
        samebits.quantize(content, tmp_path / "m.onnx", weights="int8")


def tflite_network(dtype):
    table, filters = normal(64, 256, dtype=dtype), normal(16, 3, 3, 8, dtype=dtype)
    weights, first = [const(table), const(filters)], []
    if dtype == np.float16:
        expanded = [tensor(np.float32, x.shape) for x in weights]
        first, weights = [op("DEQUANTIZE", [x], [y]) for x, y in zip(weights, expanded)], expanded
    ids, image = tensor(np.int32, [3], name="ids"), tensor(np.float32, [1, 4, 4, 8], name="image")
    rows, bias = tensor(np.float32, [3, 256]), np.zeros(16, np.float32)
    content = tflite_model(
        *first,
        op("GATHER", [weights[0], ids], [rows]),
        op("FULLY_CONNECTED", [rows, weights[0], None], [tensor(np.float32, [3, 64])]),
        op("CONV_2D", [image, weights[1], bias], [tensor(np.float32, [1, 4, 4, 16])]),
    )
    return content, {"ids": np.array([0, 63, 5], np.int32), "image": normal(1, 4, 4, 8)}


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tflite(dtype, weights, tmp_path):
    content, feed = tflite_network(dtype)
    report = quantized(
        content, path := tmp_path / "m.tflite", weights, feed, "litert", "litert-opt"
    )
    assert report.size < 64 * 256 * int(weights[3]) // 8 + 5000  # the tied table is stored once
    model = unpack(path.read_bytes(), "the file")
    names = [
        operator_name(model.operatorCodes[x.opcodeIndex]) for x in model.subgraphs[0].operators
    ]
    assert names == ["DEQUANTIZE", "GATHER", "FULLY_CONNECTED", "DEQUANTIZE", "CONV_2D"]


def test_another_format_is_converted_and_data_measures_the_file(tmp_path):
    content = onnx_model(
        "(float[1, 64] x) => (float[1, 48] y) { y = MatMul(x, w) }", w=normal(64, 48)
    )
    report = samebits.quantize(content, tmp_path / "m.tflite", {"x": normal(5, 64)}, weights="int4")
    assert report.samples == 5 and report.runner == "litert"
    # A product has the relative noise of its weights, but five samples only estimate it.
    assert report.errors[0].sqnr == pytest.approx(report.weights[0].sqnr, abs=2)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_the_search_beats_the_scale_that_covers_a_block(has_zero_points):
    blocks = (rows := normal(64, 256)).reshape(-1, 32)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    step = (high - low) / 15 if has_zero_points else np.maximum(high / 7, low / -8)
    found, error = round_rows(rows, Grid(4, True, has_zero_points))
    real = (found.stored - found.zero_points[..., None]) * found.scales[..., None].astype("f")
    assert Deviation.of(real, rows).sqnr == pytest.approx(error.sqnr)
    assert error.sqnr > Deviation.of(np.rint(blocks / step) * step, blocks).sqnr + 0.3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", {}, 'data=.*weights="int8"'),
        ("m.onnx", {"weights": "int3"}, "int4"),
        ("m.tosa", {"weights": "int8"}, "TOSA has no"),
        ("m.onnx", {"weights": "int8", "activations": "int16"}, "calibrates nothing"),
        ("m.onnx", {"weights": "int8", "keep_float": ["v"]}, "is called 'v'"),
        ("m.onnx", {"weights": "int8", "keep_float": ["w"]}, "no float layer"),
    ],
)
def test_refusals(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.quantize(onnx_model(TIED, w=normal(256, 96)), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_infinite_weights_stay_as_they_are():
    assert round_rows(np.full((32, 32), -np.inf, np.float32), Grid()) is None
