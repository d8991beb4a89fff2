import io
import json
import zipfile
from collections import Counter

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BufferT, MetadataT, SignatureDefT, TensorMapT

from samebits import InputError, Session, UnsupportedError, convert
from samebits.formats.tflite.schema import unpack
from samebits.ir import DType
from samebits.layers import Bounds
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.evaluate import evaluate
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize import quantize
from samebits.tools.quantize.ranges import chosen_range
from samebits.tools.quantize.statistics import Statistics
from tests.support import corpus
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import edited, op, subgraph, tensor, tflite_model
from tests.tools.quantize import models
from tests.tools.quantize.models import images, normal, saved

# Eight bits give a normal signal about 40 dB, and a few layers cost some. A fault leaves under 20.
GOOD = 28


def least_sqnr(source, quantised, data):
    return min(evaluate([source, quantised], data).results[1].agreement.sqnr.values())


@pytest.mark.parametrize(
    "file, runner, activations",
    [
        ("q.onnx", "onnxruntime-exact", "int8"),
        pytest.param("q.onnx", "onnxruntime", "int16", marks=pytest.mark.slow),
        ("q.tflite", "micro", "int8"),
        ("q.tflite", "litert-ref", "int16"),
        ("q.tosa", "reference", "int8"),
    ],
)
def test_every_format_stays_close_on_unseen_data(tmp_path, file, runner, activations):
    if runner == "micro":
        pytest.importorskip("tflite_micro")
    source = saved(tmp_path, models.classifier())
    report = quantize(source, tmp_path / file, {"x": images(64)}, activations=activations)
    assert {x.quantization.dtype for x in report.layers} == {DType(activations)}
    assert all(x.sqnr > GOOD for x in (*report.layers, *report.errors))
    assert ("HardSwish" in [x.operator for x in report.layers]) == (activations == "int8")
    assert [str(x) for x in report.inputs] == ["float32[1,3,8,8]"]
    assert least_sqnr(source, f"{report.path}@{runner}", {"image": images(16, seed=2)}) > GOOD


@pytest.mark.parametrize(
    "file, activations, dtype",
    [
        ("q.onnx", "int8", "float16"),
        ("q.tflite", "int8", "float32"),
        pytest.param("q.tflite", "int8", "float16", marks=pytest.mark.slow),
        pytest.param("q.onnx", "int16", "float32", marks=pytest.mark.slow),
        pytest.param("q.tflite", "int16", "float32", marks=pytest.mark.slow),
        pytest.param("q.tosa", "int8", "float32", marks=pytest.mark.slow),
        pytest.param("q.tosa", "int16", "float32", marks=pytest.mark.slow),
    ],
)
def test_many_kinds_of_layer(tmp_path, file, activations, dtype):
    source, data = models.segmenter(dtype), {"x": images(4)}
    report = quantize(source, tmp_path / file, data, activations=activations)
    if activations == "int8":
        assert [x.operator for x in report.layers if x.quantization is None] == ["Cos"]
    assert min(x.sqnr for x in report.errors) > GOOD


def test_an_onnx_file_is_qdq_with_its_channels_first_and_reads_back_as_integers(tmp_path):
    report = quantize(models.classifier(), tmp_path / "q.onnx", {"x": images(8)})
    model = onnx.load(report.path)
    onnx.checker.check_model(model, full_check=True)
    kinds = Counter(node.op_type for node in model.graph.node)
    assert (kinds["Conv"], kinds["Gemm"], kinds["Transpose"]) == (2, 1, 0)
    nodes = Source(report.path).model.read({"image": (1, 3, 8, 8)}).nodes
    assert [x.op.name for x in nodes if not x.output.quantization] == ["Dequantize"]
    weights = [x.inputs[1].quantization for x in nodes if x.op.name == "Convolution"]
    assert [len(q.scales) for q in weights] == [8, 8]


def test_the_command_writes_a_full_integer_model_for_a_microcontroller(tmp_path):
    np.savez(tmp_path / "data.npz", x=images(8))
    source, output = saved(tmp_path, models.classifier()), tmp_path / "q.tflite"
    arguments = "quantize", source, "--data", tmp_path / "data.npz", "-o", output, "--for", "micro"
    found = samebits(*arguments, "--io-type", "int8", "--io-layout", "nhwc", "--json").json
    assert (found["inputs"][0]["shape"], found["inputs"][0]["dtype"]) == ([1, 8, 8, 3], "int8")
    assert found["samples"] == 8 and found["errors"][0]["sqnr"] > GOOD
    assert all(x.output.dtype is DType.INT8 for x in Source(output).model.read().nodes)
    json.dumps(found, allow_nan=False)


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_scores_that_are_joined_with_boxes_survive(tmp_path, suffix):
    source, data = saved(tmp_path, models.detector()), {"x": normal(32, 6)}
    report = quantize(source, tmp_path / f"q.{suffix}", data)
    (join,) = (x for x in report.layers if x.quantization is None)
    assert "'boxes'" in join.reason and "'scores'" in join.reason and not report.warnings
    inputs = {"x": data["x"][:1]}
    (wanted,) = OnnxRuntime(source).run(inputs)
    found = Session(report.path, backend="reference").run(inputs)["found"]
    assert abs(wanted - found)[0, 4:].max() < 0.02  # five steps of a sigmoid's result


def test_an_int8_output_has_one_scale_and_a_warning_says_so(tmp_path):
    source, data = saved(tmp_path, models.detector()), {"x": normal(32, 6)}
    (warning,) = quantize(source, tmp_path / "q.tflite", data, io_type="int8").warnings
    assert all(name in warning for name in ("'boxes'", "'scores'", "--keep-float 'join'"))
    apart = quantize(source, tmp_path / "q.tflite", data, io_type="int8", keep_float=["jo*"])
    assert not apart.warnings


def test_rare_events_keep_their_small_probabilities(tmp_path):
    source = onnx_model(
        "(float[1, 4] x) => (float[1, 16] y) { logits = Gemm(x, w, b) y = Sigmoid(logits) }",
        w=normal(4, 16, spread=0.5),
        b=np.full(16, -10, np.float32),
    )
    assert quantize(source, tmp_path / "q.onnx", {"x": normal(16, 4)}).errors[0].sqnr > GOOD


def test_the_layer_that_harms_most_stays_in_float(tmp_path):
    source = models.cancelling()
    data = {"x": normal(32, 8, seed=3)}
    report = quantize(source, tmp_path / "q.tflite", data, activations="int8", keep_sensitive=1)
    assert [x.name for x in report.layers if x.quantization is None] == ["middle"]
    assert report.errors[0].sqnr > GOOD and not report.warnings


def test_bias_correction_cancels_the_average_error_of_the_weights(tmp_path):
    weights = np.full((2, 8, 3, 3), 0.003, np.float32)  # each rounds to zero beside the one below
    weights[:, 0, 1, 1] = 1
    source = onnx_model(
        "(float[1, 8, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
        w=weights,
    )
    x = normal(32, 8, 4, 4) + 3

    def mean_error(**options):
        path = quantize(source, tmp_path / "q.onnx", {"x": x}, min_sqnr=0, **options).path
        exact, rounded = (OnnxRuntime(m, level="ORT_DISABLE_ALL") for m in (source, path))
        return np.mean([rounded.run({"x": r})[0] - exact.run({"x": r})[0] for r in x[:, None]])

    assert abs(mean_error()) < 0.01 and mean_error(bias_correction=False) < -0.4


def test_a_dead_channel_keeps_its_bias(tmp_path):
    weights = normal(4, 3) * np.float32([1, 1e-12, 0])
    source = onnx_model(
        "(float[1, 4] x) => (float[1, 3] y) { y = Gemm(x, w, b) }",
        w=weights,
        b=np.float32([0, 5, -4]),
    )
    assert quantize(source, tmp_path / "q.tflite", {"x": normal(16, 4)}).errors[0].sqnr > GOOD


@pytest.mark.parametrize("file", ["q.onnx", pytest.param("q.tflite", marks=pytest.mark.slow)])
def test_a_mask_works_even_if_calibration_never_saw_padding(tmp_path, file):
    source = saved(tmp_path, models.transformer())
    ids = np.random.default_rng(0).integers(0, 20, (32, 6))
    mask = np.ones((32, 6), np.float32)
    report = quantize(source, tmp_path / file, {"ids": ids, "mask": mask})
    products = [x for x in report.layers if x.operator in ("FullyConnected", "BatchMatMul")]
    assert len(products) == 5 and all(x.quantization for x in products)
    mask[:, 4:] = 0
    assert least_sqnr(source, f"{report.path}@reference", {"ids": ids[:4], "mask": mask[:4]}) > 25


def test_methods_differ_in_how_they_treat_a_rare_large_value():
    x = np.append(normal(1_000_000), np.float32(40))[:, None]
    seen = Statistics.of(x[:1234], False) + Statistics.of(x[1234:], False)
    ranges = {
        method: chosen_range(seen, Bounds(), DType.INT8, method, 99.9)
        for method in ("minmax", "percentile", "mse")
    }
    assert ranges["minmax"] == (x.min(), 40)
    assert ranges["percentile"] == pytest.approx(np.percentile(x, [0.1, 99.9]), rel=2**-7)  # a bin

    def squared_error(low, high):
        step = (high - low) / 255
        return np.square(np.rint(np.clip(x, low, high) / step) * step - x).sum()

    best = min(squared_error(-low, high) for low in (3, 4, 5) for high in range(4, 41, 4))
    assert squared_error(*ranges["mse"]) < 1.02 * best < 0.7 * squared_error(*ranges["minmax"])


@pytest.mark.parametrize(
    "output, options, message",
    [
        ("q.pt", {}, "End it in .tflite, .tosa, .onnx"),
        ("model.onnx", {}, "overwrite an input"),
        ("absent/q.onnx", {}, "no such folder"),
        ("q.onnx", {"method": "kl"}, "mse or minmax or percentile"),
        ("q.onnx", {"percentile": 99}, "goes with --method percentile"),
        ("q.onnx", {"keep_float": ["stern"]}, "Did you mean 'stem'"),
        ("q.onnx", {"keep_float": ["*"]}, "no layer is left"),
        ("q.onnx", {"target": "micro"}, "about TFLite files"),
        ("q.onnx", {"min_sqnr": np.nan}, "number of decibels"),
        ("q.onnx", {"jobs": 0}, "from 1 to"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(tmp_path, output, options, message):
    source = saved(tmp_path, models.classifier())
    with pytest.raises(InputError, match=message):
        quantize(source, tmp_path / output, {"x": images(2)}, **options)
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == models.classifier()


def test_samples_with_nan_are_named_and_a_quantised_model_is_refused(tmp_path):
    x = images(4)
    x[2, 0, 0, 0] = np.nan
    report = quantize(models.classifier(), tmp_path / "q.onnx", {"x": x})
    assert report.samples == 3 and [x.name for x in report.unreadable] == ["data[2]"]
    with pytest.raises(InputError, match="quantised already"):
        quantize(report.path, tmp_path / "again.onnx", {"x": x})


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("tflite", marks=pytest.mark.slow)])
def test_packed_weights_stay_packed_unless_all_must_be_integers(tmp_path, suffix):
    source = onnx_model(
        "(float[1, 64] x) => (float[1, 8] y) { [packed] a = MatMul(x, w) [head] y = MatMul(a, v) }",
        w=normal(64, 128),
        v=normal(128, 8),
    )
    packed = quantize(source, tmp_path / f"int4.{suffix}", weights="int4", keep_float=["y"]).path
    data, path = {"x": normal(8, 64)}, tmp_path / f"q.{suffix}"
    report = quantize(packed, path, data)
    assert [x.reason and "packed" in x.reason for x in report.layers] == [True, None]
    assert report.size < packed.stat().st_size and report.errors[0].sqnr > GOOD
    assert quantize(packed, path, data, activations="int8").integer_share == 1


def test_a_tflite_models_description_and_labels_survive(tmp_path):
    def describe(model):
        for name, content in [("TFLITE_METADATA", b"a cat or a dog"), ("plan", b"offsets")]:
            model.metadata = [*(model.metadata or ()), MetadataT(name, len(model.buffers))]
            model.buffers.append(BufferT(np.frombuffer(content, np.uint8)))

    x, y = (tensor("float32", [1, 8], name=name) for name in "xy")
    model = tflite_model(op("FULLY_CONNECTED", [x, normal(8, 8), None], y))
    with zipfile.ZipFile(source := io.BytesIO(edited(model, describe)), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    report = quantize(source.getvalue(), tmp_path / "q.tflite", {"x": normal(32, 8)})
    assert any("'plan'" in notice for notice in report.notices)
    file = unpack(report.path.read_bytes(), "the file")
    assert [bytes(file.buffers[x.buffer].data) for x in file.metadata] == [b"a cat or a dog"]
    assert zipfile.Path(report.path, "labels.txt").read_text() == "cat\ndog\n"


def test_the_other_signatures_stay_in_the_file(tmp_path):
    def dense(name, weights):
        x, y = (tensor("float32", [1, 8], name=f"{name}_{end}") for end in "xy")
        return op("FULLY_CONNECTED", [x, weights, None], y)

    def sign(model):
        model.signatureDefs = [
            SignatureDefT(
                [TensorMapT("x", graph.inputs[0])], [TensorMapT("y", graph.outputs[0])], key, at
            )
            for at, (key, graph) in enumerate(zip(("encode", "decode"), model.subgraphs))
        ]

    weights, x = normal(2, 8, 8), normal(1, 8)
    others = [subgraph(dense("decode", weights[1]))]
    source = edited(tflite_model(dense("encode", weights[0]), subgraphs=others), sign)
    report = quantize(source, tmp_path / "q.tflite", {"x": x})
    assert "('decode') stay in float" in report.notices[-1]
    litert = Interpreter(str(report.path))
    encoded, decoded = (litert.get_signature_runner(key)(x=x)["y"] for key in ("encode", "decode"))
    assert GOOD < Deviation.of(encoded, x @ weights[0].T).sqnr < 60
    assert Deviation.of(decoded, x @ weights[1].T).sqnr > 100
    quantize(source, report.path, {"x": x}, signature="decode")
    assert list(Interpreter(str(report.path)).get_signature_list()) == ["decode"]


def test_a_tosa_program_is_refused_for_what_it_is(tmp_path):
    convert(models.classifier(), tmp_path / "m.tosa", shapes={"image": images(1).shape})
    with pytest.raises(InputError, match="no layers left"):
        quantize(tmp_path / "m.tosa", tmp_path / "q.onnx", {"image": images(2)})


@pytest.fixture
def digits():
    arrays = np.load(corpus.shared("models/inputs/mnist_test_500.npz"))
    x, y = arrays["x"] / np.float32(255), arrays["y"]
    return {"x": x[:100]}, {"x": x[100:], "y": y[100:]}


def test_mnist_loses_at_most_two_digits(tmp_path, digits):
    source = corpus.model("mnist_opset8")
    path = quantize(source, tmp_path / "q.tflite", digits[0]).path
    before, after = evaluate([source, path], digits[1]).results
    assert before.correct == 395 and after.correct >= 393


@pytest.mark.slow
def test_a_stateful_model_starts_afresh_for_each_sample(tmp_path, digits):
    source = corpus.model("mnist_lstm_float")
    report = quantize(source, tmp_path / "q.tflite", digits[0])
    assert report.errors[0].sqnr > GOOD
    with pytest.raises(UnsupportedError, match="state that is kept between runs"):
        quantize(source, tmp_path / "q.onnx", digits[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppocr_v2_cls", "yunet_n_320", "mobilenet_v2_224_float"])
def test_closer_than_onnx_runtimes_quantiser(tmp_path, name):
    from benchmarks.quantizers import compare

    means = {file: np.mean(ratios) for file, (ratios, _) in compare(name, tmp_path).items()}
    theirs = means.pop("theirs.onnx")
    assert min(means.values()) >= theirs + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "dinov2"])
def test_transformers_come_out_good_and_small(tmp_path, name):
    from benchmarks.quantizers import compare

    for file, (ratios, _) in compare(name, tmp_path, files=["ours.onnx", "ours.tflite"]).items():
        size = sum(x.stat().st_size for x in Source(corpus.exported(name)).files)
        assert min(ratios) >= 20 and (tmp_path / file).stat().st_size < 0.4 * size
