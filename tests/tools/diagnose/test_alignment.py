"""Files that mean the same in different ways raise no alarm, and what is not aligned is said."""

import numpy as np
import pytest

from samebits import diff, quantize
from samebits.formats.tflite.writer import write_tflite
from samebits.inputs.files import default_shape
from samebits.loader import Source
from samebits.tools.diagnose.compare import all_runners
from tests.support import corpus
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model
from tests.tools.diagnose import networks

RNG = np.random.default_rng(0)
W1, W2 = (RNG.standard_normal((4, 4, 3, 3)).astype(np.float32) / 6 for _ in range(2))
BIAS = RNG.standard_normal(4).astype(np.float32)
GAIN, SHIFT = np.float32([[0.5, 1, 2, 3], [1, -2, 0.3, 0]]).reshape(2, 4, 1, 1)
POOL = "<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"


def image_model(body, output="float[1, 4, 6, 6] y", **constants):
    graph = f"(float[1, 4, 6, 6] x) => ({output}) {{ {body} }}"
    return onnx_model(graph, **{"w1": W1, "w2": W2, "b": BIAS} | constants)


def conv(y, x, *parameters):
    return f"{y} = Conv<pads = [1, 1, 1, 1]>({x}, {', '.join(parameters)})\n"


def assert_agree(a, b, **options):
    for report in (diff(a, b, **options), diff(b, a)):
        assert report.verdict in ("identical", "rounding"), str(report)
        assert not report.unaligned


@pytest.mark.parametrize("b", [networks.as_tflite, networks.as_int8])
def test_other_names_layout_and_types(b):
    assert_agree(networks.as_onnx(), b())


def test_other_scales():
    ranges = networks.calibrate()
    wider = {n: x if n == "scores" else (1.3 * x[0], 1.2 * x[1]) for n, x in ranges.items()}
    assert_agree(networks.as_tflite(ranges), networks.as_tflite(wider))


def test_factors_for_each_channel_are_a_fault_unless_a_later_layer_takes_them_out():
    def network(factors, undone):
        body = conv("c", "x", "w1") + "r = Relu(c)" + conv("d", "r", "w2", "b") + "y = Relu(d)"
        damping = np.float32([1, 1, 1, 0.01]).reshape(4, 1, 1)
        w2 = W2 * damping / (factors if undone else 1)
        return image_model(body, w1=W1 * factors[..., None], w2=w2)

    factors = np.float32([1, 1, 1, 3]).reshape(4, 1, 1)
    sound = network(np.ones_like(factors), undone=False)
    first = diff(sound, network(factors, undone=False)).faults[0]
    assert first.a_tensor in ("c", "r") and first.proved
    assert_agree(sound, network(GAIN, undone=True))


def test_a_function_against_its_parts():
    parts = "s = Add(c, three) t = Clip(s, zero, six) u = Mul(c, t) h = Div(u, six)\n"
    numbers = {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
    first, last = conv("c", "x", "w1", "b"), conv("y", "h", "w2")
    whole = image_model(first + "h = HardSwish(c)\n" + last)
    assert_agree(whole, image_model(first + parts + last, **numbers))


def test_a_relu_that_moved_past_a_pool():
    pool, first = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>", conv("c", "x", "w1", "b")
    early = image_model(f"{first} r = Relu(c) y = {pool}(r)", "float[1, 4, 3, 3] y")
    late = image_model(f"{first} p = {pool}(c) y = Relu(p)", "float[1, 4, 3, 3] y")
    assert_agree(early, late)


def test_scales_that_moved_between_layers():
    body, k = (
        conv("c", "x", "w1", "b") + "r = Relu(c)\n" + conv("y", "r", "w2"),
        np.float32([1, 2, 4, 8]),
    )
    moved = image_model(body, w1=W1 * k[:, None, None, None], b=BIAS * k, w2=W2 / k[:, None, None])
    assert_agree(image_model(body), moved)


def test_inputs_and_outputs_that_are_renamed_and_reordered():
    a = onnx_model(
        """(float[2, 9] p, float[2, 9] q) => (float[2, 9] u, float[2, 9] v) {
            s = Sigmoid(p) u = Sub(s, q) v = Tanh(q)
        }"""
    )
    first, second, inner, u, v = (tensor("float32", [2, 9]) for _ in range(5))
    operators = (
        op("LOGISTIC", [second], inner),
        op("SUB", [inner, first], u),
        op("TANH", [first], v),
    )
    assert_agree(a, tflite_model(*operators, inputs=[first, second], outputs=[v, u]))


def test_channels_last_when_all_sizes_are_equal():
    a = onnx_model(
        f"(float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) {{ {conv('y', 'x', 'w')} }}", w=W1
    )
    x, y = (tensor("float32", [1, 4, 4, 4]) for _ in range(2))
    b = tflite_model(op("CONV_2D", [x, W1.transpose(0, 2, 3, 1), np.zeros(4, "f4")], y))
    assert_agree(a, b)


def test_another_operator_is_blamed_and_not_its_successor():
    a, b = (
        image_model(conv("c", "x", "w1") + f"h = {function}(c)\n" + conv("y", "h", "w2"))
        for function in ("Sigmoid", "Tanh")
    )
    (finding,) = diff(a, b).faults
    assert (finding.cause, finding.b_tensor, finding.proved) == ("activation", "h", True)
    assert "Tanh in place of the Sigmoid" in finding.explanation


@pytest.mark.parametrize(
    ("one", "other"),
    [("Add(c, x)", "Mul(c, x)"), (f"MaxPool{POOL}(c)", f"AveragePool{POOL}(c)")],
    ids=["sum", "pool"],
)
def test_another_operator_is_named_on_both_sides(one, other):
    a, b = (
        image_model(conv("c", "x", "w1") + f"h = {layer}\n" + conv("y", "h", "w2"))
        for layer in (one, other)
    )
    assert [(x.cause, x.a_tensor, x.b_tensor) for x in diff(a, b).faults] == [
        ("operator", "h", "h")
    ]


def test_a_lost_function_is_named_where_it_is_missing():
    first = conv("c", "x", "w1")
    whole = image_model(first + "h = HardSwish(c)\n" + conv("y", "h", "w2"))
    (finding,) = diff(whole, image_model(first + conv("y", "c", "w2"))).faults
    assert (finding.cause, finding.a_tensor, finding.b_tensor) == ("activation", "h", "c")


@pytest.mark.parametrize(
    ("changes", "cause", "tensor"),
    [
        ({"gain": GAIN[::-1]}, "channel-order", "m"),
        ({"gain": GAIN + 1}, "parameter", "m"),
        ({"shift": 0 * SHIFT}, "bias-missing", "y"),
        ({"shift": SHIFT[::-1]}, "bias-permuted", "y"),
    ],
)
def test_a_fault_in_a_normalisation_is_not_its_neighbours(changes, cause, tensor):
    body, sound = "t = Tanh(x) m = Mul(t, gain) y = Add(m, shift)", {"gain": GAIN, "shift": SHIFT}
    (finding,) = diff(image_model(body, **sound), image_model(body, **sound | changes)).faults
    assert (finding.cause, finding.b_tensor) == (cause, tensor)


def test_a_faulty_branch_does_not_take_its_siblings_partner():
    body = conv("p", "x", "w1") + conv("q", "x", "w2") + "t = Tanh(p) y = Sub(t, q)"
    noisy = W2 + RNG.standard_normal(W2.shape).astype(np.float32) / 10
    assert [x.b_tensor for x in diff(image_model(body), image_model(body, w1=noisy)).faults] == [
        "p"
    ]


def test_a_fault_in_a_convolution_that_was_split_into_its_groups():
    rest, w = "t = Tanh(c)\n" + conv("y", "t", "w2"), W1[:, :2]
    whole = image_model("c = Conv<group = 2, pads = [1, 1, 1, 1]>(x, w)\n" + rest, w=w)
    body = (
        "p, q = Split<axis = 1, num_outputs = 2>(x)\n" + conv("r", "p", "u") + conv("s", "q", "v")
    )
    body += "c = Concat<axis = 1>(r, s)\n" + rest
    assert_agree(whole, image_model(body, u=w[:2], v=w[2:]))
    assert [x.b_tensor for x in diff(whole, image_model(body, u=w[:2], v=w[:2])).faults] == ["c"]


def rounded(y, x, scale):
    return f"{y}_q = QuantizeLinear({x}, {scale}, z) {y} = DequantizeLinear({y}_q, {scale}, z)\n"


def quantized_model(body, output="float[1, 4, 6, 6] y", **constants):
    scales = {"fine": np.float32(0.002), "coarse": np.float32(0.05), "z": np.int8(0)}
    return image_model(rounded("i", "x", "coarse") + body, output, **scales | constants)


def test_a_bias_that_was_rounded_coarsely():
    body = conv("c", "i", "w1", "b") + rounded("y", "c", "coarse")
    assert_agree(image_model(conv("y", "x", "w1", "b")), quantized_model(body, b=BIAS + 0.01))


def test_a_normalisation_with_quantised_parameters():
    body = "{} = InstanceNormalization({}, gain, b)\n"
    stored = {"g": np.int8([127, 100, 80, 61]), "step": np.float32(0.01)}
    dequantized = "gain = DequantizeLinear(g, step, z) " + body.format("n", "i")
    dequantized += rounded("y", "n", "coarse")
    a = image_model(body.format("y", "x"), gain=np.float32([1.27, 1.004, 0.796, 0.614]))
    assert_agree(a, quantized_model(dequantized, **stored))


def test_a_slice_between_two_roundings():
    cut, output = "{} = Slice({}, start, end, axes)\n", "float[1, 4, 2, 6] y"
    ends = {"start": [0], "end": [2], "axes": [2]}
    a = image_model(conv("c", "x", "w1") + cut.format("s", "c") + "y = Abs(s)", output, **ends)
    body = conv("c", "i", "w1") + cut.format("s", "c") + rounded("r", "s", "coarse") + "y = Abs(r)"
    assert_agree(a, quantized_model(body, output, **ends))


def test_a_comparison_of_rounded_numbers():
    output, zero = "bool[1, 4, 6, 6] y", np.float32(0)
    a = image_model(conv("c", "x", "w1") + "y = Greater(c, zero)", output, zero=zero)
    body = conv("c", "i", "w1") + rounded("r", "c", "coarse") + "y = Greater(r, zero)"
    assert_agree(a, quantized_model(body, output, zero=zero))


def test_arithmetic_on_bare_integers():
    resize, output = 'Resize<mode = "linear">({}, , twice)\n', "float[1, 4, 12, 12] y"
    twice = np.float32([1, 1, 2, 2])
    a = image_model(f"m = Mul(x, x) r = {resize.format('m')} y = Tanh(r)", output, twice=twice)
    body = f"m = Mul(i, i) {rounded('n', 'm', 'coarse')} u = {resize.format('n_q')}"
    body += "r = DequantizeLinear(u, coarse, z) y = Tanh(r)"
    x = RNG.uniform(-2.6, 2.6, (1, 4, 6, 6)).astype(np.float32)  # a few squares saturate
    report = diff(a, quantized_model(body, output, twice=twice), inputs={"x": x})
    assert report.verdict == "rounding", str(report)


def test_only_a_real_input_shows_that_a_range_is_a_little_too_narrow():
    body = "t = Tanh(i)\n" + rounded("y", "t", "fine")
    a, b = image_model("y = Tanh(x)"), quantized_model(body, fine=np.float32(0.005))
    report = diff(a, b)
    assert report.verdict == "inconclusive" and "Pass real data" in str(report)
    x = 3 * RNG.standard_normal((1, 4, 6, 6)).clip(-2, 2).astype(np.float32)
    assert [finding.cause for finding in diff(a, b, inputs={"x": x}).faults] == ["calibration"]


def test_a_range_that_is_far_too_narrow_shows_on_any_input():
    a, b = image_model("y = Tanh(x)"), quantized_model("t = Tanh(i)\n" + rounded("y", "t", "fine"))
    x = RNG.standard_normal((1, 4, 6, 6)).astype(np.float32)
    for report in (diff(a, b), diff(a, b, inputs={"x": x})):
        assert [finding.cause for finding in report.faults] == ["calibration"]


def test_our_own_quantiser_raises_no_alarm(tmp_path):
    """It corrects each bias for the rounding of the weights."""
    a, x = image_model(conv("y", "x", "w1", "b")), RNG.normal(3, 0.1, (8, 4, 6, 6)).astype("f4")
    path = quantize(a, tmp_path / "q.tflite", {"x": x}).path
    assert diff(a, path, inputs={"x": x[:1]}).verdict == "rounding"


def test_padding_that_changes_the_size():
    valid = image_model("y = Conv(x, w1, b)", "float[1, 4, 4, 4] y")
    report = diff(image_model(conv("y", "x", "w1", "b")), valid)
    assert (report.faults[0].cause, report.faults[0].proved) == ("padding", True)


def test_an_output_without_a_partner_is_no_agreement():
    first = conv("y", "x", "w1")
    more = image_model(
        first + "z = GlobalAveragePool(y)", "float[1, 4, 6, 6] y, float[1, 4, 1, 1] z"
    )
    report = diff(more, image_model(first))
    assert report.verdict == "diverged" and report.faults[0].a_tensor == "z"
    assert "z" in report.unaligned[0]


def test_inputs_that_cannot_be_matched():
    report = diff(networks.as_onnx(), image_model("y = Relu(x)"))
    assert report.verdict == "diverged" and "inputs cannot be matched" in str(report)


SHAPES = {
    "ppocr_v2_cls": {"x": (1, 3, 48, 192)},
    "ppocr_v4_det": {"x": (1, 3, 96, 96)},
    "yunet_n_dynamic": {"input": (1, 3, 96, 128)},
    "silero_vad": {"input": (1, 512), "state": (2, 1, 128)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.model_names("onnx"))
def test_no_false_alarm_on_a_conversion(name):
    source, shapes = Source(corpus.model(name)), SHAPES.get(name, {})
    constants = {"sr": np.array(16000)} if name == "silero_vad" else {}
    sizes = {x.name: shapes.get(x.name) or default_shape(x) for x in source.model.inputs}
    converted = write_tflite(source.legalized(source.model.read(sizes, constants))).content
    report = diff(source.path, converted, shapes=shapes, constants=constants)
    assert report.verdict != "diverged" and not report.unaligned, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in corpus.model_names("tflite") if x != "dtln_lstm_int8"])
def test_no_false_alarm_across_runners(name, monkeypatch):
    monkeypatch.setattr(all_runners, "ON_REQUEST", ("gpu",))  # one runs only in XNNPACK and ours
    report = diff(corpus.model(name))
    assert report.verdict != "diverged", str(report)
