"""Constants, attributes, operators and gates that differ are named, with both values."""

import numpy as np
import pytest

from samebits import diff
from samebits.numerics.agreement import magnitudes
from samebits.runners import RUNNERS, Job, execute
from samebits.tools.convert.report import TensorDifference
from tests.support import corpus
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import edited, op, tensor, tflite_model
from tests.tools.diagnose.test_alignment import BIAS, POOL, W1, W2, conv, image_model

RNG = np.random.default_rng(3)
LAST = conv("y", "h", "w2")


def noise(*shape, spread=1.0):
    return (RNG.standard_normal(shape) * spread).astype(np.float32)


def assert_named(a, b, cause, tensor, words, **options):
    (finding,) = diff(a, b, **options).faults
    assert (finding.cause, finding.b_tensor, finding.proved) == (cause, tensor, True)
    assert words in finding.explanation


def assert_healthy(a, b, layers=1, **options):
    """No replay fails, so nothing is left for the outputs to excuse."""
    report = diff(a, b, **options)
    assert report.verdict in ("identical", "rounding") and "not counted" not in str(report)
    assert not report.unaligned and len(report.layers) >= layers


@pytest.mark.parametrize(
    ("one", "other", "cause", "words"),
    [
        ("HardSigmoid(c)", "HardSigmoid<alpha = 0.25>(c)", "parameter", "alpha 0.25, not 0.2"),
        ("LeakyRelu(c)", "LeakyRelu<alpha = 0.1>(c)", "parameter", "alpha 0.1, not 0.01"),
        ("HardSwish(c)", "Relu(c)", "activation", "Relu in place of the HardSwish"),
        (f"MaxPool{POOL}(c)", f"AveragePool{POOL}(c)", "operator", "AveragePooling in place of"),
        ("Sub(c, x)", "Sub(x, c)", "operator", "operands of the Sub in the other order"),
        (
            "Conv<pads = [1, 1, 1, 1]>(c, w1)",
            "Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(c, w1)",
            "parameter",
            "dilation (2, 2), not (1, 1)",
        ),
    ],
)
def test_another_layer(one, other, cause, words):
    a, b = (image_model(conv("c", "x", "w1", "b") + f"h = {x}\n" + LAST) for x in (one, other))
    assert_named(a, b, cause, "h", words)


def test_a_lost_residual():
    first = "t = Tanh(x)\n" + conv("u", "t", "w2") + conv("c", "u", "w1")
    a, b = image_model(first + "h = Add(c, t)\n" + LAST), image_model(first + conv("y", "c", "w2"))
    assert_named(a, b, "operator", "c", "leaves out the Add with t")


def test_one_changed_weight():
    changed = W1.copy()
    changed[2, 1, 0, 2] = 3
    a, b = (image_model(conv("h", "x", "w1") + LAST, w1=w) for w in (W1, changed))
    assert_named(a, b, "parameter", "h", f"[2, 0, 2, 1] is 3, not {W1[2, 1, 0, 2]:.6g}")


def test_a_slope_that_one_file_has_folded_into_the_layer():
    a = image_model(conv("c", "x", "w1", "b") + "h = HardSigmoid(c)\n" + LAST)
    body, ends = conv("c", "x", "w1", "b") + "h = Clip(c, zero, one)\n" + LAST, np.float32([0, 1])
    b = image_model(body, w1=W1 / 4, b=BIAS / 4 + 0.5, zero=ends[0], one=ends[1])
    assert_named(a, b, "parameter", "h", "alpha 0.25, not 0.2")


class TestBatchNorm:
    SCALE, MEAN, VARIANCE = np.float32([[1, -2, 0.5, 3], [0.3, 0, -1, 2], [0.01, 0.1, 0.002, 1]])

    def model(self, epsilon=1e-5, weights=W1, folded=False):
        if folded:
            gain = self.SCALE / np.sqrt(self.VARIANCE + np.float32(epsilon))
            weights, bias = weights * gain.reshape(4, 1, 1, 1), BIAS - self.MEAN * gain
            return image_model(conv("h", "x", "w1", "b") + LAST, w1=weights, b=bias)
        body = (
            conv("c", "x", "w1") + f"h = BatchNormalization<epsilon = {epsilon:f}>(c, s, b, m, v)"
        )
        return image_model(body + LAST, w1=weights, s=self.SCALE, m=self.MEAN, v=self.VARIANCE)

    @pytest.mark.parametrize("folded", [False, True])
    def test_another_epsilon(self, folded):
        b = self.model(1e-3, folded=folded)
        assert_named(self.model(), b, "parameter", "h", "epsilon 0.001, not 1e-05")

    @pytest.mark.parametrize("folded", [False, True])
    def test_weights_that_were_transposed_before_it(self, folded):
        a, b = (self.model(weights=w, folded=folded) for w in (W1, W1.swapaxes(0, 1).copy()))
        assert_named(a, b, "weight-layout", "h", "stores the weights as")


class TestPreprocessing:
    SOUND = image_model(conv("h", "x", "w1", "b") + LAST)

    def test_in_operators(self):
        body = "m = Mul(x, two) s = Sub(m, one)\n" + conv("h", "s", "w1", "b") + LAST
        b = image_model(body, one=np.float32(1), two=np.float32(2))
        assert_named(self.SOUND, b, "preprocessing", "h", "x × 2 - 1")
        assert (
            "has no Mul with 2, and has no Sub with 1" in diff(b, self.SOUND).faults[0].explanation
        )

    def test_before_a_quantiser_that_generated_data_must_not_saturate(self):
        scaled = "m = Mul(x, two) s = Sub(m, one) "
        rounded = "q = QuantizeLinear(s, step, zero) d = DequantizeLinear(q, step, zero)\n"
        numbers = {"one": np.float32(1), "two": np.float32(2), "step": np.float32(1 / 255)}
        body = scaled + rounded + conv("h", "d", "w1", "b") + LAST
        b = image_model(body, zero=np.uint8(0), **numbers)
        assert [(x.cause, x.proved) for x in diff(self.SOUND, b).faults] == [
            ("preprocessing", True)
        ]

    def test_folded_into_the_first_layer(self):
        scales, shifts = np.float32([[2, 3, 4, 5], [1, 2, 0.5, 3]]).reshape(2, 4, 1, 1)
        moved = {"w1": W1 * scales, "b": BIAS - (W1 * shifts).sum(axis=(1, 2, 3))}
        b = image_model(conv("h", "x", "w1", "b") + LAST, **moved)
        assert_named(self.SOUND, b, "preprocessing", "h", "x × [2, 3, 4, 5] - [1, 2, 0.5, 3]")

    def test_not_in_a_later_layer(self):
        b = image_model(conv("h", "x", "w1", "b") + LAST, w2=2 * W2)
        assert_named(self.SOUND, b, "parameter", "y", "multiplied by 2")


def reordered(stacked, order):
    return stacked.reshape(len(order), -1)[order].reshape(stacked.shape)


class TestRecurrent:
    STEPS, SIZE = 3, 5
    W, R, B = noise(20, 4), noise(20, 5), noise(20)
    HEAD = noise(5, 3)

    def operator(self, kind="LSTM", order=(0, 1, 2, 3), attributes=""):
        w, r, b = (reordered(x[: 5 * len(order)], list(order)) for x in (self.W, self.R, self.B))
        graph = f"""(float[3, 1, 4] x) => (float[1, 1, 3] y) {{
            all, h = {kind}<hidden_size = 5 {attributes}>(x, w, r, b) y = MatMul(h, head)
        }}"""
        biases = np.concatenate([b, 0 * b])[None]
        return onnx_model(graph, w=w[None], r=r[None], b=biases, head=self.HEAD)

    def spelled_out(self, order=(0, 2, 3, 1), recurrence=R):
        """It reads its gates as input, forget, cell, output."""
        body = "x0, x1, x2 = Split<num_outputs = 3>(x)\n"
        for t in range(self.STEPS):
            body += f"""p{t} = MatMul(x{t}, w) q{t} = MatMul(h{t}, r) s{t} = Add(p{t}, q{t})
                z{t} = Add(s{t}, b) i{t}, f{t}, g{t}, o{t} = Split<axis = 2, num_outputs = 4>(z{t})
                si{t} = Sigmoid(i{t}) sf{t} = Sigmoid(f{t}) tg{t} = Tanh(g{t}) so{t} = Sigmoid(o{t})
                k{t} = Mul(sf{t}, c{t}) n{t} = Mul(si{t}, tg{t}) c{t + 1} = Add(k{t}, n{t})
                tc{t} = Tanh(c{t + 1}) h{t + 1} = Mul(so{t}, tc{t})\n"""
        w, r, b = (reordered(x, list(order)).T.copy() for x in (self.W, recurrence, self.B))
        graph = f"(float[3, 1, 4] x) => (float[1, 1, 3] y) {{ {body} y = MatMul(h3, head) }}"
        zero = np.zeros((1, 1, 5), np.float32)
        return onnx_model(graph, w=w, r=r, b=b, h0=zero, c0=zero, head=self.HEAD)

    def test_an_operator_against_its_parts(self):
        assert_healthy(self.operator(), self.spelled_out(), layers=2)

    @pytest.mark.parametrize(
        ("kind", "order", "words"),
        [
            ("LSTM", (0, 2, 1, 3), "forget gate's for the output"),
            ("GRU", (1, 0, 2), "reset gate's"),
        ],
    )
    def test_gates_in_another_order(self, kind, order, words):
        a, b = self.operator(kind, sorted(order)), self.operator(kind, order)
        assert_named(a, b, "gate-order", "h", words)

    def test_parts_that_are_given_the_operators_order(self):
        pair = self.operator(), self.spelled_out((0, 1, 2, 3))
        for a, b in (pair, pair[::-1]):
            assert [(x.cause, x.proved) for x in diff(a, b).faults] == [("gate-order", True)]

    def test_one_time_step_with_its_two_products_joined(self):
        interface = "(float[1, 4] x, float[1, 5] s) => (float[1, 5] y)"
        gates = """i, o, f, g = Split<axis = 1, num_outputs = 4>(z)
            si = Sigmoid(i) so = Sigmoid(o) sf = Sigmoid(f) tg = Tanh(g) k = Mul(sf, s)
            n = Mul(si, tg) c = Add(k, n) tc = Tanh(c) y = Mul(so, tc)"""
        apart = "p = Gemm<transB = 1>(x, w) q = Gemm<transB = 1>(s, r) z = Add(p, q)"
        joined = "j = Concat<axis = 1>(x, s) z = Gemm<transB = 1>(j, w)"
        a = onnx_model(f"{interface} {{ {apart} {gates} }}", w=self.W, r=self.R)
        weights = reordered(np.hstack([self.W, self.R]), [0, 2, 1, 3])
        b = onnx_model(f"{interface} {{ {joined} {gates} }}", w=weights)
        assert {(x.cause, x.proved) for x in diff(a, b).faults} == {("gate-order", True)}

    def test_a_changed_weight_in_its_parts(self):
        changed = self.R.copy()
        changed[7, 2] = 4
        (finding,) = diff(self.operator(), self.spelled_out(recurrence=changed)).faults
        assert finding.cause == "parameter" and "[7, 2] is 4" in finding.explanation

    def test_where_a_gru_resets(self):
        a, b = (self.operator("GRU", (0, 1, 2), f", linear_before_reset = {n}") for n in (1, 0))
        assert_named(a, b, "parameter", "h", "linear_before_reset 0, not 1")

    @pytest.mark.slow
    def test_a_few_changed_weights_of_an_integer_layer(self):
        def spoil(model):
            graph = model.subgraphs[0]
            weights = model.buffers[graph.tensors[graph.operators[0].inputs[6]].buffer]
            weights.data = np.concatenate([np.zeros(60, np.uint8), weights.data[60:]])

        b = edited(corpus.model("mnist_lstm_int8").read_bytes(), spoil)
        name = "tfl.unidirectional_sequence_lstm"
        assert_named(corpus.model("mnist_lstm_float"), b, "parameter", name, "in 3 of 80 rows")

    @pytest.mark.slow
    def test_floats_against_integers(self):
        assert_healthy(corpus.model("mnist_lstm_float"), corpus.model("mnist_lstm_int8"), layers=3)


class TestDynamicQuantisation:
    STORED, OFFSETS = RNG.integers(-64, 64, (16, 8)).astype(np.int8), noise(8, spread=0.02)
    INTERFACE = "(float[4, 16] x) => (float[4, 8] y)"

    def pair(self, offsets, zero_point="z"):
        plain = f"{self.INTERFACE} {{ p = Gemm(x, w, b) y = Tanh(p) }}"
        dynamic = f"""{self.INTERFACE} {{
            q, s, z = DynamicQuantizeLinear(x) t = MatMulInteger(q, w, {zero_point})
            f = Cast<to = 1>(t) k = Mul(s, step) m = Mul(f, k) p = Add(m, b) y = Tanh(p)
        }}"""
        step = np.float32(0.004)
        return (
            onnx_model(
                plain, w=(self.STORED + noise(16, 8).clip(-1, 1) / 3) * step, b=self.OFFSETS
            ),
            onnx_model(dynamic, w=self.STORED, step=step, b=offsets, none=np.uint8(0)),
        )

    def test_is_healthy(self):
        assert_healthy(*self.pair(self.OFFSETS), layers=2)

    def test_a_bias_that_is_smaller_than_its_rounding(self):
        assert_named(*self.pair(0 * self.OFFSETS), "bias-missing", "p", "adds no bias")

    def test_an_ignored_zero_point(self):
        assert_named(*self.pair(self.OFFSETS, "none"), "zero-point", "p", "zero point")


def test_float16_weights_are_rounding():
    def model(dtype):
        x, y = (tensor("float32", [1, 6, 6, 4]) for _ in range(2))
        weights = W1.astype(dtype).astype("f4").transpose(0, 2, 3, 1)
        return tflite_model(op("CONV_2D", [x, weights, BIAS.astype(dtype).astype("f4")], y))

    report = diff(model("f4"), model("f2"))
    assert report.verdict == "rounding" and {x.cause for x in report.findings} == {"rounding"}


def test_weights_in_blocks_of_four_bits_are_rounding():
    weights = noise(8, 4, 16)
    steps = abs(weights).max(axis=2, keepdims=True) / 7
    graph = "(float[4, 64] x) => (float[4, 8] y) { y = Gemm<transB = 1>(x, w) }"
    coarse = np.rint(weights / steps) * steps
    a, b, c = (onnx_model(graph, w=w.reshape(8, 64)) for w in (weights, coarse, 1.1 * coarse))
    assert not diff(a, b).faults
    assert [x.cause for x in diff(a, c).faults] == ["parameter"]


class TestOutliers:
    MASK = np.where(np.tri(6), 0, -1e9).astype(np.float32)

    def test_each_has_its_own_magnitude(self):
        assert magnitudes(np.float32([-1e9, -2, 3])).tolist() == [1e9, 5, 5]
        assert magnitudes(np.float32([1e-9, 1, 100])) == 100
        assert magnitudes(np.float32([1, 20, 400, 8000])) == 8000

    def test_a_mask_does_not_hide_a_lost_attention_bias(self):
        graph = """(float[6, 6] x) => (float[6, 6] y) {
            t = Transpose(x) s = MatMul(x, t) m = Add(s, mask) y = Softmax(m)
        }"""
        a, b = (onnx_model(graph, mask=self.MASK + bias) for bias in (noise(6, 6), 0))
        assert [(x.cause, x.proved) for x in diff(a, b).faults] == [("parameter", True)]
        other = onnx_model(graph, mask=np.maximum(self.MASK, -10000))
        assert_healthy(b, other)

    def test_nor_does_one_that_is_folded_into_the_bias(self):
        graph = "(float[4, 6] x) => (float[4, 6] y) { s = Gemm(x, w, b) y = Softmax(s) }"
        w, mask = noise(6, 6), self.MASK[3]
        a, b = (onnx_model(graph, w=w, b=bias) for bias in (mask + w[0], mask))
        assert_named(a, b, "bias-missing", "s", "adds no bias")

    def test_nor_does_it_in_a_conversion(self):
        def agrees(found):
            return TensorDifference.of("y", "litert", found, self.MASK).agrees

        assert agrees(self.MASK * np.float32(1.00001)) and not agrees(self.MASK + 0.01)


def test_two_roundings_that_onnx_runtime_merges():
    graph = """(float[256] x) => (float[256] y) {
        a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
        c = QuantizeLinear(b, t, u) y = DequantizeLinear(c, t, u)
    }"""
    scales = {"s": np.float32(0.11), "z": np.uint8(100), "t": np.float32(0.03), "u": np.uint8(120)}
    report = diff(onnx_model(graph, **scales), inputs={"x": noise(256)})
    assert report.verdict == "rounding"
    assert all(x.proved and "two QDQ pairs in a row" in x.explanation for x in report.findings)


def test_a_rounding_rule_is_named_and_not_its_kernels():
    folder = corpus.shared("cases/rounding-rule-named")
    path, inputs = folder / "model.tflite", dict(np.load(folder / "input.npz"))
    report = diff(f"{path}@litert-ref", inputs=inputs)
    (finding,) = (x for x in report.findings if x.cause == "rounding")
    assert "follows double rounding, and litert-ref fp64 rounding" in finding.explanation


def test_the_exact_runner_takes_signed_activations():
    graph = "(int8[1, 8] x) => (int8[1, 2] y) { y = QLinearMatMul(x, one, z, w, one, z, large, z) }"
    weights, x = np.full((8, 2), 127, np.int8), np.full((1, 8), 127, np.int8)
    model = onnx_model(graph, w=weights, one=np.float32(1), large=np.float32(2000), z=np.int8(0))
    (result,) = execute(RUNNERS["onnxruntime-exact"], Job(model), [{"x": x}])
    assert result.outputs[0].tolist() == [[round(8 * 127 * 127 / 2000)] * 2]
