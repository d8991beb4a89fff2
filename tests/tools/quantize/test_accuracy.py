"""A good model or none: equalisation, rounding, sensitivity, and the choice of precision."""

import numpy as np
import onnx
import onnxruntime
import pytest

from samebits import AccuracyError, Preprocessing, diff, layers, quantize
from samebits.ir import DType, TensorType, Value, constant
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize import planner, stages
from samebits.tools.quantize.gradients import backpropagate
from samebits.tools.quantize.moments import Moments
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec
from samebits.tools.quantize.weights import InputMoments, rounded_parameters, weight_scales
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.quantize import models
from tests.tools.quantize.models import normal, saved

ROWS = {"x": normal(32, 8, seed=3)}
slow = pytest.mark.slow


def sqnr(source, path, name, rows):
    """In ONNX Runtime with its usual optimisations, on other rows than those of calibration."""
    sides = OnnxRuntime(source), OnnxRuntime(path, config={"session.x64quantprecision": "1"})
    exact, found = (np.array([x.run({name: row[None]})[0] for row in rows]) for x in sides)
    return Deviation.of(found, exact).sqnr


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("tflite", marks=slow)])
def test_an_outlier_costs_its_layers_their_integer_activations_but_not_their_size(tmp_path, suffix):
    """One feature is huge and no layer reads it, as in a transformer's residual stream."""
    offsets, ignoring = np.zeros(64, np.float32), normal(64, 64, seed=2, spread=0.1)
    offsets[0], ignoring[0] = 1000, 0
    source = onnx_model(
        """(float[N, 64] x) => (float[N, 64] y) {
            [first] a = MatMul(x, w1) b = Relu(a) [second] c = Gemm(b, w2, offsets)
            d = Abs(c) [third] e = MatMul(d, w3) f = Relu(e) [fourth] y = MatMul(f, w1)
        }""",
        w1=normal(64, 64, spread=0.1),
        w2=normal(64, 64, seed=1, spread=0.1),
        offsets=offsets,
        w3=ignoring,
    )
    report = quantize(source, tmp_path / f"q.{suffix}", {"x": normal(32, 64, seed=4)})
    products = [x for x in report.layers if x.operator == "FullyConnected"]
    assert [x.name for x in products if not x.quantization] == ["second", "third"]
    assert all(x.int8_weights for x in products) and report.integer_share == 0.5
    assert report.integer_sqnr < 10 < 22 < report.errors[0].sqnr
    assert (report.samples, report.judged, report.held_out) == (32, 8, True)
    if suffix == "onnx":
        assert sqnr(source, report.path, "x", normal(16, 64, seed=5)) > 22


@pytest.mark.parametrize(
    "file, options",
    [
        ("q.tflite", ["--activations", "int8"]),
        pytest.param("q.tflite", ["--for", "micro"], marks=slow),
        pytest.param("q.onnx", ["--io-type", "int8"], marks=slow),
        pytest.param("q.tosa", [], marks=slow),
    ],
)
def test_where_int8_is_required_and_poor_nothing_is_written(tmp_path, file, options):
    np.savez(data := tmp_path / "data.npz", **ROWS)
    arguments = saved(tmp_path, models.cancelling()), "--data", data, "-o", tmp_path / file
    outcome = samebits("quantize", *arguments, *options, "--json")
    assert outcome.status == 1 and not outcome.json["written"] and not (tmp_path / file).exists()
    assert "cost most are 'middle'" in outcome.json["failure"]


def test_a_class_number_is_judged_by_its_scores_and_weights_that_harm_stay_float(tmp_path):
    source = models.cancelling("s = MatMul(b, w3) y = ArgMax<axis = 1>(s)", "int64[1, 1] y")
    report = quantize(source, tmp_path / "q.onnx", ROWS)
    assert [x.name for x in report.layers if not x.int8_weights] == ["middle"]
    assert report.integer_sqnr < 10


@pytest.mark.parametrize(
    "last", ["Round(s)", *(pytest.param(x, marks=slow) for x in ("Sign(s)", "Cast<to = 6>(s)"))]
)
def test_a_rounded_output_is_judged_before_its_rounding(tmp_path, last):
    source = onnx_model(f"(float[1, 8] x) => (y) {{ s = MatMul(x, w) y = {last} }}", w=normal(8, 8))
    data = {"x": normal(512, 8).clip(-0.5, 0.5)}  # enough for some held-out value to flip
    report = quantize(source, tmp_path / "q.onnx", data, min_sqnr=30)
    assert report.integer_share == 1 and report.errors[0].sqnr < 30


@pytest.mark.parametrize("loud", [0, pytest.param(4, marks=slow)])
def test_silent_samples_neither_judge_nor_calibrate_alone(tmp_path, loud):
    """Of eight samples, those at 1 and 4 would be held out."""
    rows = np.zeros((8, 8), np.float32)
    rows[loud] = normal(8)
    options = {"activations": "int8", "min_sqnr": 90}
    with pytest.raises(AccuracyError, match="try --keep-sensitive 2, or") as failure:
        quantize(models.cancelling(), tmp_path / "q.onnx", {"x": rows}, **options)
    assert not failure.value.report.held_out


@pytest.mark.parametrize("io_type", [None, pytest.param("int8", marks=slow)])
def test_onnx_runtime_fuses_the_layers_around_a_residual_sum(tmp_path, io_type):
    source = onnx_model(
        """(float[1, 8, 4, 4] x) => (y) {
            a = Conv(x, w) b = Conv(a, w) c = Add(a, b) y = Conv(c, w) }""",
        w=normal(8, 8, 1, 1, spread=0.3),
    )
    report = quantize(source, tmp_path / "q.onnx", {"x": normal(8, 8, 4, 4)}, io_type=io_type)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnxruntime.InferenceSession(report.path, options)
    kinds = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert (kinds.count("QLinearConv"), kinds.count("QLinearAdd")) == (3, 1)
    ends = *session.get_inputs(), *session.get_outputs()
    assert {x.type for x in ends} == {f"tensor({io_type or 'float'})"}


@slow
def test_the_user_sets_the_figure(tmp_path):
    path, source = tmp_path / "q.onnx", models.cancelling()
    assert quantize(source, path, ROWS, min_sqnr=-100).integer_share == 1
    with pytest.raises(AccuracyError, match="90 dB is required") as failure:
        quantize(source, path, ROWS, min_sqnr=90)
    assert 30 < failure.value.report.errors[0].sqnr < 90


@slow
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_many_kinds_of_layer_can_be_widened(tmp_path, suffix, dtype):
    data = {"x": models.images(8)}
    report = quantize(models.segmenter(dtype), tmp_path / f"q.{suffix}", data, min_sqnr=43)
    assert report.integer_sqnr < 43 <= min(x.sqnr for x in report.errors)


@slow
def test_a_factor_that_depends_on_a_size_is_not_frozen_by_equalisation(tmp_path):
    source = onnx_model(
        """(float[1, T, 8] x) => (float[1, T, 8] y) {
            size = Shape<start = 1, end = 2>(x) count = Cast<to = 1>(size)
            a = Sin(x) b = Mul(a, gain) c = Sin(b) d = Mul(c, count) y = MatMul(d, matrix)
        }""",
        gain=UNEVEN,
        matrix=normal(8, 8) / UNEVEN[:, None],
    )
    report = quantize(source, tmp_path / "q.onnx", {"x": normal(16, 4, 8)})
    if Source(report.path).model.inputs[0].static_shape is None:
        assert sqnr(source, report.path, "x", normal(4, 3, 8, seed=1)) > 20
    assert sqnr(source, report.path, "x", normal(4, 4, 8, seed=1)) > 20


UNEVEN = np.float32([1, 0.01, 0.03, 0.01, 1, 0.02, 0.01, 0.1])
EQUALISED = {
    "relu6, pool and depthwise": """a = Conv(x, narrow) b = Clip(a, zero, six)
        c = MaxPool<kernel_shape = [2, 2]>(b) y = Conv<group = 8>(c, depthwise)""",
    "sum, gate and groups": """a = Conv(x, narrow) b = Conv(x, other) c = Add(a, b)
        h = Conv(x, even) g = Sigmoid(h) d = Mul(g, c)
        e = LeakyRelu(d) y = Conv<group = 2>(e, grouped)""",
    "normalisation": "a = LayerNormalization(x, gain, gain) y = MatMul(a, matrix)",
}


@pytest.mark.parametrize(
    "body", [pytest.param(x, id=k, marks=[slow] * ("sum" not in k)) for k, x in EQUALISED.items()]
)
def test_narrow_channels_that_matter_are_equalised(tmp_path, monkeypatch, body):
    each = UNEVEN.reshape(8, 1, 1, 1)
    source = onnx_model(
        f"(float[N, 8, H, 8] x) => (float[N, ?, ?, ?] y) {{ {body} }}",
        narrow=normal(8, 8, 1, 1, spread=0.3) * each,
        other=normal(8, 8, 1, 1, seed=1, spread=0.3) * each,
        depthwise=normal(8, 1, 3, 3) / each,
        grouped=normal(2, 4, 1, 1) / UNEVEN.reshape(2, 4, 1, 1),
        even=normal(8, 8, 1, 1, seed=4, spread=0.3),
        matrix=normal(8, 8) / UNEVEN[:, None],
        gain=UNEVEN,
        zero=np.float32(0),
        six=np.float32(6),
    )

    def result():
        data, options = {"x": normal(32, 8, 12, 8, seed=2)}, {"activations": "int8", "min_sqnr": -9}
        path = quantize(source, tmp_path / "q.onnx", data, **options).path
        return sqnr(source, path, "x", normal(8, 8, 5, 8, seed=3).clip(-2, 2))

    equalised = result()
    row = normal(1, 8, 6, 8, seed=2)
    assert diff(source, tmp_path / "q.onnx", inputs={"x": row}).verdict == "rounding"
    monkeypatch.setattr(planner, "channel_groups", lambda *_: [])
    assert equalised > result() + 8


def test_an_embedding_table_becomes_int8(tmp_path):
    table = normal(1024, 32) * np.logspace(-3, 0, 1024, dtype=np.float32)[:, None]
    source = onnx_model(
        "(int64[1, 4] ids) => (float[1, 4, 32] e, float[1, 4, 8] y) {"
        "e = Gather(table, ids) y = MatMul(e, w) }",
        table=table,
        w=normal(32, 8),
    )
    ids = np.random.default_rng(0).integers(0, 1024, (32, 4))
    report = quantize(source, tmp_path / "q.onnx", {"ids": ids})
    assert report.size < 0.35 * len(source)
    assert sqnr(source, report.path, "ids", np.arange(8).reshape(2, 4)) > 40  # the smallest rows


def test_weights_make_up_for_each_other_on_inputs_that_they_have_not_seen():
    mixing = normal(8, 200)  # the inputs lie near a subspace, as a layer's usually do
    seen, unseen = (
        normal(512, 8, seed=n) @ mixing + normal(512, 200, seed=n + 1) / 4 for n in (1, 3)
    )
    weights, bias, peaks = normal(16, 200, seed=5), np.zeros(16, np.float32), abs(seen).max(axis=0)
    x = Value(TensorType(DType.FLOAT32, seen.shape))
    node = layers.FullyConnected()(x, constant(weights), constant(bias)).node
    q = weight_scales(weights, bias, None)

    def noise(moments):
        steps = rounded_parameters(node, weights, bias, q, moments)[0].data
        return np.square(unseen @ (q.real(steps) - weights).T).sum()

    second = Moments.of(node, seen, peaks, 128, 0)
    assert noise(InputMoments(np.zeros(200), peaks, second)) < noise(None) / 4


def spec_of(source):
    shapes = {x.name: x.static_shape for x in source.model.inputs}
    return NetworkSpec(source, source.model.inputs, shapes, {}, {}, Preprocessing(), 8)


def test_gradients_agree_with_finite_differences_in_onnx_runtime():
    content = onnx_model(
        """(float[1, 4, 7, 6] x) => (float[1, 4, ?, ?] y) {
            a = Conv<group = 2, pads = [0, 1, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w)
            b = Tanh(a)
            c = ConvTranspose<group = 2, strides = [2, 2], pads = [1, 0, 0, 1]>(b, w)
            d = Conv<group = 4>(c, depthwise)
            e = MaxPool<kernel_shape = [2, 2]>(d)
            f = AveragePool<kernel_shape = [2, 1]>(e)
            g = InstanceNormalization(f, gain, gain)
            h = Concat<axis = 3>(g, f)
            t = Transpose<perm = [0, 1, 3, 2]>(h)
            i = MatMul(h, t)
            scaled = Div(i, ten)
            is_low = Less(i, ten)
            j = Where(is_low, scaled, masked)
            k = Softmax(j)
            y = MatMul(k, g)
        }""",
        w=normal(4, 2, 3, 2, spread=0.3),
        depthwise=normal(4, 1, 2, 2),
        gain=normal(4),
        ten=np.float32(10),
        masked=np.float32(1),
    )
    assert_gradient_agrees(content)


@slow
@pytest.mark.parametrize(
    "body",
    [
        "y = AveragePool<kernel_shape = [3, 3], pads = [1, 2, 1, 0], strides = [2, 1]>(x)",
        "y = MaxPool<kernel_shape = [2, 3], dilations = [2, 1], pads = [1, 1, 0, 1]>(x)",
        "a = LogSoftmax<axis = 1>(x) b = ReduceMax(a, axes) y = Add(b, x)",
        'a = Pad<mode = "reflect">(x, pads) b = Tile(a, twice) y = Pad(b, pads, gain)',
        "a = Exp(x) b = Pow(a, x) c = Div(x, b) y = Max(c, x)",
        "a = Gelu(x) b = PRelu(a, gain) c = HardSwish(b) y = Mul(c, c)",
        "a = LayerNormalization<axis = 2>(x, gain) b = ReduceL2(x, axes) y = Sub(b, a)",
        "a = ConvTranspose<dilations = [2, 1], output_padding = [1, 0], strides = [2, 1]>(x, w)"
        "y = Relu(a)",
        "a = ReduceMean<keepdims = 0>(x, axes) b = Gather<axis = 1>(a, twice)"
        "t = Transpose<perm = [0, 2, 1]>(b) y = MatMul(x, t)",
    ],
)
def test_each_derivative(body):
    constants = {"axes": [1], "pads": [0, 0, 1, 0, 0, 1, 0, 2], "twice": [1, 1, 2, 1]}
    constants |= {"gain": np.float32([-0.5]), "w": normal(4, 2, 3, 2)}
    assert_gradient_agrees(
        onnx_model(f"(float[1, 4, 7, 6] x) => (y) {{ {body} }}", opset=20, **constants)
    )


def assert_gradient_agrees(content):
    source, x = Source(content), normal(1, 4, 7, 6)
    spec = spec_of(source)
    network = FloatNetwork(spec)
    trace = network.observe({"x": x})
    (y,) = network.outputs_in(trace)
    seeds = {network.graph.outputs["y"]: (projection := normal(*y.shape, seed=1))}
    start = network.graph.inputs["x"]
    found = sum(parts.get(start, 0) for *_, parts in backpropagate(network.graph, trace, seeds))
    runtime, step = OnnxRuntime(content), 1e-3
    expected = [
        np.vdot(projection, runtime.run({"x": x + dx})[0] - runtime.run({"x": x - dx})[0])
        for dx in np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape) * step
    ]
    # Slopes of elementwise functions are differences over about 1%, which is 40 dB.
    assert Deviation.of(found, np.array(expected) / 2 / step).sqnr > 30


def test_a_run_in_stages_gives_the_same_tensors_in_either_order(monkeypatch):
    source = Source(models.transformer())
    spec = spec_of(source)
    feed = {x.name: abs(normal(*x.shape)).astype(x.dtype) for x in spec.inputs}
    expected = [x.tobytes() for x in FloatNetwork(spec).observe(feed).values()]
    monkeypatch.setattr(stages, "_STAGE_BYTES", 0)
    monkeypatch.setattr(stages, "_MOST_STAGES", 4)
    monkeypatch.setattr(stages, "_KEPT_SHARE", 1)
    network = FloatNetwork(spec)
    assert len(stages.stages_of(network.graph)) > 1
    for step in 1, -1:
        trace = network.observe(feed)
        assert [trace[x].tobytes() for x in network.tensors[::step]] == expected[::step]
