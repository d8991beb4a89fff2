"""The command and the function: the interface of the result, options and errors."""

import io
import zipfile

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

from samebits import InputError, InvalidModelError, Session, UnsupportedError, convert
from samebits.formats.tflite.schema import operator_name, schema, unpack
from tests.formats.tflite.test_recurrent import CASES as RECURRENT
from tests.support import corpus
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import edited, op, tensor, tflite_model
from tests.tools.convert.models import conv, float_network, quantised


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tflite"


@pytest.fixture
def network(tmp_path):
    (path := tmp_path / "network.onnx").write_bytes(float_network())
    return path


def interface(path):
    """As LiteRT sees it."""
    interpreter = Interpreter(str(path))
    details = interpreter.get_input_details() + interpreter.get_output_details()
    return [(x["name"], x["dtype"].__name__, x["shape"].tolist()) for x in details]


def test_the_command_reports_and_writes(network, out):
    outcome = samebits("convert", network, "-o", out)
    assert outcome.status == 0
    assert "Verified" in outcome.stdout and "2 CONV_2D" in outcome.stdout
    assert "stay free: 'N'" in outcome.stderr and "seeded" in outcome.stderr
    image = [1, 4, 4, 4]
    assert interface(out) == [
        ("x", "float32", image),
        ("map", "float32", image),
        ("scores", "float32", [1, 3]),
    ]


def test_json_shape_and_input(network, out, tmp_path):
    np.save(given := tmp_path / "x.npy", np.ones((3, 4, 4, 4), np.float32))
    for option in (["--shape", "x=3x4x4x4"], ["--input", given]):
        report = samebits("convert", network, "-o", out, "--json", *option).json
        assert report["verification"]["passed"] and len(report["notices"]) == ("--input" in option)
        assert report["bytes"] == out.stat().st_size
        assert report["outputs"][1]["shape"] == [3, 3]


def test_names_and_order_survive_and_the_signature_runs(out):
    model = onnx_model("""(float[2] z, float[2] a, float[2] unused) => (float[2] y, float[2] b,
        float[2] z) { y = Sub(z, a) b = Identity(y) }""")
    convert(model, out)
    assert [name for name, *_ in interface(out)] == ["z", "a", "unused", "y", "b", "z"]
    z, a = np.float32([5, 7]), np.float32([1, 2])
    outputs = Interpreter(str(out)).get_signature_runner()(z=z, a=a, unused=a)
    assert {name: y.tolist() for name, y in outputs.items()} == {
        "y": [4, 5],
        "b": [4, 5],
        "z": [5, 7],
    }


def test_the_file_is_reproducible_aligned_and_of_low_versions(out):
    convert(conv(), out)
    content = out.read_bytes()
    convert(conv(), out)
    assert out.read_bytes() == content
    start, model = np.frombuffer(content, np.uint8).ctypes.data, schema.Model.GetRootAs(content)
    buffers = [model.Buffers(at).DataAsNumpy() for at in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - start) % 16 for buffer in buffers} == {0}
    versions = {operator_name(c): c.version for c in unpack(content, "").operatorCodes}
    assert versions == {"QUANTIZE": 1, "TRANSPOSE": 2, "PAD": 2, "CONV_2D": 3, "DEQUANTIZE": 2}


def test_nhwc_leaves_no_transpose(network, out):
    assert convert(network, out).operators["TRANSPOSE"] == 2
    assert "TRANSPOSE" not in convert(network, out, io_layout="nhwc").operators
    x = np.random.default_rng(0).standard_normal((1, 4, 4, 4), np.float32)
    expected = Session(network, backend="reference").run({"x": x})
    found = Session(out, backend="reference").run({"x": x.transpose(0, 2, 3, 1)})
    assert_floats_agree([found["map"]], [expected["map"].transpose(0, 2, 3, 1)])


CONV = "Conv<pads = [1, 1, 1, 1]>"
TO_NCHW, TO_NHWC = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
IMAGES = {
    "shuffled": f"""a = SpaceToDepth<blocksize = 2>(x) b = Slice(a, zero, four, one)
        c = {CONV}(b, w) y = DepthToSpace<blocksize = 2, mode = "CRD">(c)""",
    "strided": f"a = Slice(x, zero, four, three, two) c = {CONV}(a, w) y = ArgMax<axis = 1>(c)",
    "gathered": f"""a = Pad<mode = "reflect">(x, pads) c = {CONV}(a, w)
        y = Resize<mode = "cubic">(c, "", scales)""",
    "pooled": f"c = {CONV}(x, w) y = GlobalAveragePool(c)",
}
NOT_IMAGES = {
    "channels_last": f"""a = Pad<mode = "reflect">(x, pads) t = {TO_NCHW}(a) c = {CONV}(t, w)
        u = {TO_NHWC}(c) y = Softmax(u)""",
    "attention": f"t = {TO_NHWC}(x) p = MatMul(t, x) y = {TO_NCHW}(p)",
}


@pytest.mark.parametrize("name", IMAGES | NOT_IMAGES)
def test_nhwc_follows_the_axes_to_a_window_although_all_sizes_are_equal(name, out):
    numbers = {
        word: np.int64([n]) for n, word in enumerate(["zero", "one", "two", "three", "four"])
    }
    model = onnx_model(
        f"(float[1, 4, 4, 4] x) => (y) {{ {(IMAGES | NOT_IMAGES)[name]} }}",
        w=np.random.default_rng(0).standard_normal((4, 4, 3, 3), np.float32),
        pads=np.int64([0, 0, 1, 0, 0, 0, 1, 0]),
        scales=np.float32([1, 1, 2, 2]),
        **numbers,
    )
    assert len(convert(model, out, io_layout="nhwc").notices) == (0 if name in IMAGES else 2)


def test_nhwc_leaves_alone_what_is_not_an_nchw_image(out):
    model = onnx_model(
        """(float[1, 5, 6, 3] x) => (y) {
            t = Transpose<perm = [0, 3, 1, 2]>(x)
            c = Conv(t, w)
            y = Transpose<perm = [0, 2, 3, 1]>(c) }""",
        w=np.ones((2, 3, 1, 1), np.float32),
    )
    report = convert(model, out, io_layout="nhwc")
    assert [shape for *_, shape in interface(out)] == [[1, 5, 6, 3], [1, 5, 6, 2]]
    assert ["keeps its layout" in notice for notice in report.notices] == [True, True]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_int8_leaves_only_the_layer(dtype, out):
    report = convert(conv(dtype=dtype), out, io_layout="nhwc", io_type="int8")
    assert report.operators == {"PAD": 1, "CONV_2D": 1}
    assert interface(out) == [("x", "int8", [1, 7, 6, 4]), ("y", "int8", [1, 4, 3, 4])]


@pytest.mark.parametrize(("io_type", "dtype"), [(None, "uint8"), ("int8", "int8")])
def test_a_uint8_interface_stays_unless_asked(io_type, dtype, out):
    model = onnx_model(
        """(uint8[1, 9] x) => (uint8[1, 9] y) {
            a = DequantizeLinear(x, s, z) r = Add(a, a) y = QuantizeLinear(r, s, z) }""",
        s=np.float32(0.1),
        z=np.uint8(100),
    )
    convert(model, out, io_type=io_type)
    assert [kind for _, kind, _ in interface(out)] == [dtype, dtype]
    assert Interpreter(str(out)).get_input_details()[0]["quantization"][0] == np.float32(0.1)


def test_a_frozen_input_is_gone(out):
    model = onnx_model("(float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }")
    with pytest.raises(InputError, match="--const"):
        convert(model, out)
    convert(model, out, constants={"s": [2, 3]})
    assert interface(out) == [("x", "float32", [6]), ("y", "float32", [2, 3])]


def test_float16_keeps_its_interface_and_its_size(out):
    weights = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16)
    model = onnx_model("(float16[1, 64] x) => (y) { m = MatMul(x, w) y = Tanh(m) }", w=weights)
    report = convert(model, out)
    assert [kind for _, kind, _ in interface(out)] == ["float16", "float16"]
    assert report.size < 1.5 * weights.nbytes and report.operators["CAST"] == 2


def test_a_tflite_model_converts_to_the_same_bits(out, tmp_path):
    convert(conv(), first := tmp_path / "first.tflite")
    assert convert(first, out).verification.comparisons[0].error == 0
    inputs = {"x": np.ones((1, 4, 7, 6), np.float32)}
    ours = [list(Session(path, backend="reference").run(inputs).values()) for path in (first, out)]
    assert_same_bits(*ours)


@pytest.mark.parametrize("name", ["svdf-int8-state", "lstm-int16"])
def test_a_model_that_only_micro_runs_converts(name, out):
    pytest.importorskip("tflite_micro")
    report = convert(tflite_model(*RECURRENT[name].operators), out)
    assert "Micro" in report.verification.method


def test_a_source_that_literts_reference_kernel_runs_wrongly_converts(out):
    x, y = (tensor("float32", [1, 2, 2, 8]) for _ in "xy")
    options = {"radius": 2, "bias": 1.0, "alpha": 0.5, "beta": 0.75}
    report = convert(tflite_model(op("LOCAL_RESPONSE_NORMALIZATION", [x], y, **options)), out)
    assert "XNNPACK" in report.verification.method


def test_a_masked_assignment_converts_in_the_form_that_its_refusal_advises(out):
    def model(body):
        text = f"(float[9] x) => (float[9] y) {{ mask = Greater(x, zero) {body} }}"
        return onnx_model(text, zero=np.float32(0))

    masked = model("""n = NonZero(mask) at = Transpose(n) picked = GatherND(x, at)
        new = Log(picked) y = ScatterND(x, at, new)""")
    with pytest.raises(UnsupportedError, match=r"where\(mask, f\(x\), x\)"):
        convert(masked, out)
    convert(model("new = Log(x) y = Where(mask, new, x)"), out)
    inputs = {"x": np.arange(-4, 5, dtype=np.float32)}
    found, expected = (Session(x, backend="reference").run(inputs)["y"] for x in (out, masked))
    assert_same_bits([found], [expected])


def test_what_tosa_refuses_converts_to_the_format_that_it_advises(out):
    model = onnx_model("(float[400] x) => (y, at) { y, at = TopK(x, k) }", k=np.int64([300]))
    with pytest.raises(UnsupportedError, match=r"top 300.*Write a \.tflite"):
        convert(model, out.with_suffix(".tosa"))
    assert convert(model, out).operators["TOPK_V2"] == 1


def test_a_tflite_models_signature_keys_survive(out):
    convert(source := corpus.model("mnist_lstm_float"), out)
    before, after = (Interpreter(str(path)).get_signature_list() for path in (source, out))
    assert before == after


def test_a_tflite_models_description_and_labels_survive(out):
    def describe(model):
        for name, content in [("TFLITE_METADATA", b"a cat or a dog"), ("plan", b"offsets")]:
            model.metadata = [*(model.metadata or ()), schema.MetadataT(name, len(model.buffers))]
            model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))

    x, y = tensor("float32", [2]), tensor("float32", [2])
    source = io.BytesIO(edited(tflite_model(op("NEG", [x], y)), describe))
    with zipfile.ZipFile(source, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    (notice,) = convert(source.getvalue(), out).notices
    assert "'plan'" in notice
    file = unpack(out.read_bytes(), "the file")
    assert [bytes(file.buffers[entry.buffer].data) for entry in file.metadata] == [
        b"a cat or a dog"
    ]
    with zipfile.ZipFile(out) as archive:
        assert archive.read("labels.txt") == b"cat\ndog\n"
    with pytest.raises(InvalidModelError, match="appended"):
        convert(source.getvalue().replace(b"PK\x03\x04", b"oops"), out)


def test_an_opset_newer_than_onnx_runtime_is_verified(out):
    model = onnx_model("(float[4] x) => (y) { y = Relu(x) }", onnx.defs.onnx_opset_version())
    assert convert(model, out).verification.comparisons


def test_a_model_that_needs_positive_inputs_is_verified_on_them(out):
    model = onnx_model(
        "(float[1, 40] x) => (y) { l = Log(x) m = MatMul(l, w) y = Relu(m) }",
        w=np.random.default_rng(0).standard_normal((40, 5), np.float32),
    )
    report = convert(model, out)
    assert report.verification.comparisons and not report.verification.met_nan


def test_agreeing_on_nan_is_pointed_out(out):
    model = onnx_model("(float[9] x) => (y) { e = Exp(x) n = Neg(e) y = Sqrt(n) }")
    (notice,) = convert(model, out).notices
    assert "NaN" in notice


def test_for_micro_refuses_by_source_node(out):
    model = onnx_model(
        "(float[4] x) => (y) { [smooth] g = Gelu(x) [product] y = ReduceProd(g) }", opset=20
    )
    convert(model, out)
    with pytest.raises(UnsupportedError, match=r"(?s)GELU.*'smooth'.*REDUCE_PROD.*'product'"):
        convert(model, out, target="micro")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["-o", "model.pt"], ".tflite"),
        (["--io-layout", "hwc"], "Use nhwc or nchw"),
        (["--io-type", "int8"], "Quantise it first"),
        (["--for", "npu"], "Use micro"),
        (["--numerics", "micro"], "Leave --numerics out"),
        (["--shape", "x=1x2"], "[1, 2]"),
        (["-o", "no/such/folder/model.tflite"], "Choose another path"),
    ],
)
def test_bad_options_are_explained(options, advice, network, out):
    outcome = samebits("convert", network, "-o", out, *options)
    assert (outcome.status, advice in outcome.stderr, out.exists()) == (2, True, False)


def test_the_source_is_never_overwritten(out):
    convert(quantised("r = Relu(a)", (1, 3)), out)
    with pytest.raises(InputError, match="overwrite"):
        convert(out, out, io_type="int8")
