"""Right numbers in wrong places, and steps that are lost, are named for what they are."""

import numpy as np
import pytest

from samebits import diff
from tests.support.onnx_models import onnx_model
from tests.tools.diagnose.test_alignment import conv, image_model
from tests.tools.diagnose.test_substitutions import LAST, assert_named, noise


def ints(*numbers):
    return np.int64(numbers)


def test_a_pixel_shuffle_in_another_mode():
    weights = noise(8, 4, 3, 3, spread=0.2)
    body = conv("c", "x", "w1") + 'd = DepthToSpace<blocksize = 2, mode = "{}">(c) y = Tanh(d)'
    a, b = (
        image_model(body.format(x), "float[1, 2, 12, 12] y", w1=weights) for x in ("CRD", "DCR")
    )
    assert_named(a, b, "channel-order", "y", "the same values in another order")


def test_a_class_token_at_the_other_end():
    graph = "(float[1, 5, 4] x) => (float[1, 6, 4] y) {{ j = Concat<axis = 1>({}) y = Tanh(j) }}"
    token = noise(1, 1, 4)
    a, b = (onnx_model(graph.format(x), t=token) for x in ("t, x", "x, t"))
    assert_named(a, b, "channel-order", "j", "in the order [1, 0]")


def test_heads_that_are_joined_without_a_transposition():
    graph = """(float[1, 3, 5, 4] x) => (float[1, 5, 6] y) {{
        h = Tanh(x) t = {}(h) r = Reshape(t, rows) y = MatMul(r, w)
    }}"""
    constants = {"rows": ints(1, 5, 12), "w": noise(12, 6)}
    moves = "Transpose<perm = [0, 2, 1, 3]>", "Identity"
    (finding,) = diff(*(onnx_model(graph.format(x), **constants) for x in moves)).faults
    assert (finding.cause, finding.proved) == ("input-layout", True)
    assert "without transposing" in finding.explanation and "y" in finding.b_layer.split(", ")


def test_padding_that_repeats_the_edge():
    body = 'p = Pad<mode = "{}">(x, pads) y = Conv(p, w1)'
    pads, output = ints(0, 0, 1, 0, 0, 0, 1, 0), "float[1, 4, 6, 4] y"
    a, b = (image_model(body.format(x), output, pads=pads) for x in ("reflect", "edge"))
    (finding,) = diff(a, b).faults
    assert finding.cause == "padding" and "(edge)" in finding.explanation


def test_four_bit_weights_that_are_packed_in_the_other_order():
    weights = noise(8, 4, 16)
    steps = abs(weights).max(axis=2, keepdims=True) / 7
    packed = (np.rint(weights / steps) * steps).reshape(-1, 2)[:, ::-1]
    graph = "(float[4, 64] x) => (float[4, 8] y) { y = Gemm<transB = 1>(x, w) }"
    a, b = (onnx_model(graph, w=w.reshape(8, 64)) for w in (weights, packed))
    assert_named(a, b, "weight-layout", "y", "neighbouring weights exchanged")


def test_weight_scales_in_reverse_order():
    stored, scales = np.int8(noise(8, 32, spread=30)), np.linspace(0.01, 0.03, 8, dtype="f4")
    graph = "(float[4, 32] x) => (float[4, 8] y) {{ {} y = Gemm<transB = 1>(x, w) }}"
    a = onnx_model(graph.format(""), w=(stored + noise(8, 32).clip(-1, 1) / 3) * scales[:, None])
    b = onnx_model(graph.format("w = DequantizeLinear<axis = 0>(q, s)"), q=stored, s=scales[::-1])
    assert_named(a, b, "per-channel", "y", "in reverse order")


@pytest.mark.parametrize("step", ["Mul(c, gains)", "BatchNormalization(c, scale, b, b, variance)"])
def test_a_lost_step_that_reading_folds_away(step):
    scale = np.float32([0.5, -2, 3, 0.1])
    constants = {"scale": scale, "gains": scale.reshape(4, 1, 1), "variance": scale**2 + 1}
    a = image_model(conv("c", "x", "w1", "b") + f"h = {step}\n" + LAST, **constants)
    b = image_model(conv("h", "x", "w1", "b") + LAST)
    assert_named(a, b, "operator", "h", f"leaves out the {step.split('(')[0]}")


class TestBothDirections:
    W, R, B = noise(2, 20, 4), noise(2, 20, 5), noise(2, 40)

    def model(self, change=lambda x: x):
        graph = """(float[3, 1, 4] x) => (float[3, 2, 1, 5] y) {
            y = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r, b)
        }"""
        return onnx_model(graph, w=change(self.W), r=change(self.R), b=change(self.B))

    def test_with_each_others_weights(self):
        faults = diff(self.model(), self.model(lambda x: x[::-1])).faults
        assert [(x.cause, x.proved) for x in faults] == [("weight-layout", True)] * 2


class TestAttention:
    WEIGHTS = noise(3, 8, 8, spread=0.5)
    OUT = noise(8, 8)

    def model(self, heads=4, order=None):
        """With an `order`, the queries, keys and values are projected at once."""
        project = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
        weights = dict(zip(("wq", "wk", "wv"), self.WEIGHTS))
        if order:
            project = "p = MatMul(x, w) q, k, v = Split<axis = 2, num_outputs = 3>(p)"
            weights = {"w": np.hstack(self.WEIGHTS[order])}
        graph = f"""(float[1, 5, 8] x) => (float[1, 5, 8] y) {{
            {project} q2 = Reshape(q, split) k2 = Reshape(k, split) v2 = Reshape(v, split)
            q3 = Transpose<perm = [0, 2, 1, 3]>(q2) k3 = Transpose<perm = [0, 2, 3, 1]>(k2)
            v3 = Transpose<perm = [0, 2, 1, 3]>(v2) s = MatMul(q3, k3) e = Softmax(s)
            o = MatMul(e, v3) t = Transpose<perm = [0, 2, 1, 3]>(o) r = Reshape(t, joined)
            y = MatMul(r, out)
        }}"""
        sizes = {"split": ints(1, 5, heads, -1), "joined": ints(1, 5, 8)}
        return onnx_model(graph, out=self.OUT, **weights, **sizes)

    def test_another_number_of_heads(self):
        assert_named(self.model(), self.model(2), "parameter", "s", "2 attention heads, not 4")

    def test_keys_and_values_that_are_packed_in_the_other_order(self):
        a, b = self.model(), self.model(order=[0, 2, 1])
        assert_named(a, b, "weight-layout", "p", "of k and v in each other's places")


def test_one_number_against_many():
    graph = """(float[4, 6] x) => (float[4, 6] y) {
        positive = Greater(x, zero) y = Where(positive, fill, x)
    }"""
    a, b = (onnx_model(graph, zero=np.float32(0), fill=x) for x in (np.float32(1), noise(4, 6)))
    assert_named(a, b, "parameter", "y", "of the 24 values")


def test_a_state_that_was_traced_as_zeros():
    graph = """(float[1, 1, 4] x, float[1, 1, 5] h, float[1, 1, 5] c)
        => (float[1, 1, 1, 5] y, float[1, 1, 5] h_out, float[1, 1, 5] c_out) {{
        y, h_out, c_out = LSTM<hidden_size = 5>(x, w, r, "", "", h, {})
    }}"""
    constants = {"w": noise(1, 20, 4), "r": noise(1, 20, 5), "zeros": np.zeros((1, 1, 5), "f4")}
    a, b = (onnx_model(graph.format(x), **constants) for x in ("c", "zeros"))
    assert_named(a, b, "state", "c", "never reads the state c")


def test_flattening_with_height_and_width_exchanged():
    graph = """(float[2, 4, 4, 4] x) => (float[2, 6] y) {{
        t = Transpose<perm = {}>(x) f = Flatten(t) y = MatMul(f, w)
    }}"""
    orders = [0, 3, 1, 2], [0, 3, 2, 1]
    weights = noise(64, 6)
    (finding,) = diff(*(onnx_model(graph.format(x), w=weights) for x in orders)).faults
    assert (finding.cause, finding.proved) == ("flatten-order", True)


def test_weights_that_were_shuffled_and_then_quantised():
    weights, scale = noise(8, 32), np.float32(0.04)
    stored = np.int8(np.rint(np.roll(weights, 1, axis=1) / scale))
    graph = "(float[4, 32] x) => (float[4, 8] y) {{ {} y = Gemm<transB = 1>(x, w) }}"
    a = onnx_model(graph.format(""), w=weights)
    b = onnx_model(graph.format("w = DequantizeLinear(q, s)"), q=stored, s=scale)
    assert_named(a, b, "weight-layout", "y", "in the wrong order")


class TestWiring:
    W1, W2, GAINS = noise(8, 8), noise(8, 8), noise(8)

    def model(self, body):
        graph = f"(float[5, 8] x) => (float[5, 8] y) {{ h = MatMul(x, w1) {body} }}"
        return onnx_model(graph, w1=self.W1, w2=self.W2, gains=self.GAINS)

    def test_a_lost_normalisation(self):
        rest = "p = MatMul({0}, w2) q = MatMul({0}, w1) y = Mul(p, q)"
        a = self.model("n = LayerNormalization(h, gains) " + rest.format("n"))
        faults = diff(a, self.model(rest.format("h"))).faults
        assert {(x.cause, x.proved) for x in faults} == {("operator", True)}
        assert "read h, not n" in faults[0].explanation

    def test_a_residual_from_after_the_normalisation(self):
        body = "n = LayerNormalization(h, gains) p = MatMul(n, w2) y = Add(p, {})"
        a, b = (self.model(body.format(x)) for x in "hn")
        assert_named(a, b, "operator", "y", "has the Add read h, not n")

    def test_a_lost_function_is_one_fault_though_two_layers_read_it(self):
        rest = "p = MatMul({0}, w2) q = MatMul({0}, w1) y = Mul(p, q)"
        a, b = self.model("t = Tanh(h) " + rest.format("t")), self.model(rest.format("h"))
        assert_named(a, b, "activation", "h", "has lost the Tanh")

    def test_the_logarithm_of_a_softmax(self):
        a, b = (self.model(f"y = {x}(h)") for x in ("Softmax", "LogSoftmax"))
        assert_named(a, b, "operator", "y", "LogSoftmax in place of Softmax")


def test_another_function_in_all_gates():
    graph = """(float[3, 1, 4] x) => (float[3, 1, 1, 5] y) {{
        y = LSTM<hidden_size = 5, activations = ["{}", "Tanh", "Tanh"]>(x, w, r)
    }}"""
    constants = {"w": noise(1, 20, 4), "r": noise(1, 20, 5)}
    a, b = (onnx_model(graph.format(x), **constants) for x in ("Sigmoid", "HardSigmoid"))
    assert_named(a, b, "activation", "y", "in place of the Sigmoid, in 3 places")


def test_a_converter_that_lost_track_of_the_layout_among_equal_sizes():
    """As onnx2tf does after a channel shuffle: it splits and convolves NCHW as if it were NHWC."""
    rng = np.random.default_rng(0)
    w = {"v": rng.standard_normal((8, 8, 1, 1), "f4"), "w": rng.standard_normal((4, 4, 1, 1), "f4")}

    def model(between):
        body = f"a = Conv(x, v) b = {between}(a) c = Slice(b, four, eight, one) y = Conv(c, w)"
        graph = f"(float[1, 8, 8, 8] x) => (float[1, 4, 8, 8] y) {{ {body} }}"
        return onnx_model(graph, one=[1], four=[4], eight=[8], **w)

    (fault,) = diff(model("Identity"), model("Transpose<perm = [0, 3, 1, 2]>")).faults
    assert fault.cause == "input-layout" and fault.explanation.startswith("B ")


def test_a_constant_that_is_broadcast_along_another_axis():
    w = np.random.default_rng(0).standard_normal((8, 8), "f4")
    graph = "(float[1,8,8] x) => (float[1,8,8] y) { p = MatMul(x, w) t = Tanh(p) y = Mul(t, g) }"
    (fault,) = diff(onnx_model(graph, w=w, g=w[0]), onnx_model(graph, w=w, g=w[0, :, None])).faults
    assert fault.explanation == "B lays the constant along axes (1,) of [1, 8, 8], not (2,)."
