"""The outputs have the last word, and a verdict needs evidence."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from samebits import InputError, diff, quantize
from samebits.tools.diagnose.verdict import weighing
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, edited, op, subgraph, tensor, tflite_model
from tests.tools.diagnose import networks

RNG = np.random.default_rng(0)
W, V = RNG.standard_normal((2, 16, 16)).astype(np.float32) / 4
BIAS = RNG.standard_normal(16).astype(np.float32)


def dense_model(body, ends="(float[4, 16] x) => (float[4, 16] y)", **constants):
    return onnx_model(f"{ends} {{ {body} }}", **{"w": W, "v": V, "b": BIAS} | constants)


def causes(report):
    return [(x.cause, x.proved) for x in report.faults]


class TestTheLastWord:
    def moved_bias(self, **constants):
        """The same function, with the first layer's bias added far later."""
        chain = "".join(f"n{at + 1} = Gemm(n{at}, eye) " for at in range(6))
        eye = np.roll(np.eye(16, dtype="f4"), 1, 0)
        late = BIAS @ np.linalg.matrix_power(eye, 6) @ V
        early = dense_model(f"n0 = Gemm(x, w, b) {chain} y = Gemm(n6, v)", eye=eye)
        body = f"n0 = Gemm(x, w) {chain} y = Gemm(n6, v, late)"
        return early, dense_model(body, eye=eye, late=late, **constants)

    def test_layers_that_differ_are_no_fault_if_the_outputs_agree(self):
        report = diff(*self.moved_bias())
        assert report.verdict == "rounding" and "is not counted" in str(report)

    def test_nor_are_they_blamed_for_the_outputs_rounding(self):
        report = diff(*self.moved_bias(v=V.astype("f2").astype("f4")))
        assert report.verdict == "rounding", str(report)

    def test_a_shift_that_a_softmax_ignores(self):
        body = "p = Gemm(x, w, b) y = Softmax(p)"
        assert diff(dense_model(body), dense_model(body, b=BIAS + 3)).verdict == "rounding"

    def test_a_proved_fault_is_followed_though_the_budget_is_spent(self, monkeypatch):
        monkeypatch.setattr(weighing, "_PROPAGATION_COST", 0)
        monkeypatch.setattr(weighing, "_FEWEST_PROPAGATED", 1)
        body = "p = Gemm(x, w, b) s = Softmax(p) y = Gemm(s, v)"
        report = diff(dense_model(body), dense_model(body, b=BIAS + 3, v=V.T.copy()))
        assert causes(report) == [("weight-layout", True)]

    def test_a_fault_that_the_given_input_hides_is_shown_on_another(self):
        body, x = "p = Gemm(x, w, b) r = Relu(p) y = Gemm(r, v)", np.zeros((4, 16), "f4")
        bias = np.where(np.arange(16) < 8, -abs(BIAS), abs(BIAS))
        a, b = dense_model(body, b=bias), dense_model(body, b=np.maximum(bias, 0))
        report = diff(a, b, inputs={"x": x})
        assert report.verdict == "diverged" and "not reach the outputs on your own" in str(report)

    @pytest.mark.parametrize(("gain", "found"), [(1, []), (300, [("fp16", True)])])
    def test_an_overflow_of_float16_that_a_runtime_avoids(self, gain, found):
        body = "p = Mul(x, x) m = ReduceMean(p) s = Sqrt(m) y = Div(x, s)"
        model = onnx_model(f"(float16[16] x) => (float16[16] y) {{ {body} }}")
        assert causes(diff(model, inputs={"x": (gain * BIAS).astype("f2")})) == found


class TestCalibration:
    PIXELS = RNG.uniform(0, 255, (16, 3, 8, 8)).astype(np.float32)
    NORMALISED = PIXELS / 127.5 - 1

    @pytest.mark.parametrize("reverse", [False, True])
    def test_quantised_on_other_numbers_than_it_is_fed(self, reverse, tmp_path):
        seen, fed = (self.PIXELS, self.NORMALISED)[:: -1 if reverse else 1]
        a = networks.as_onnx()
        b = quantize(a, tmp_path / "q.tflite", {"image": seen}).path
        report = diff(a, b, inputs={"image": fed[:1]})
        assert causes(report) == [("calibration", True)] and report.faults[0].a_tensor == "image"
        assert causes(diff(a, b, data={"image": fed})) == [("calibration", True)]
        assert diff(a, b, data={"image": seen}).verdict == "rounding"

    def test_outputs_that_lie_within_one_coarse_step(self, tmp_path):
        a, x = dense_model("y = Gemm(x, w)"), RNG.uniform(0, 1, (8, 4, 16)).astype(np.float32)
        b = quantize(a, tmp_path / "q.onnx", {"x": 255 * x}).path
        assert causes(diff(a, b, inputs={"x": x[0]})) == [("calibration", True)]

    def test_one_step_of_a_scale_that_both_sides_share_is_rounding(self, saved):
        """Half of the products are ties, which the two kernel sets round in other ways."""
        x, y = tensor("int8", [1, 16], 1.0, name="x"), tensor("int8", [1, 16], 2.0)
        weights = const(np.eye(16, dtype=np.int8), 1.0)
        path = saved("m.tflite", tflite_model(op("FULLY_CONNECTED", [x, weights, None], y)))
        report = diff(f"{path}@litert-ref", "@litert", inputs={"x": np.int8([[0, 1] * 8])})
        assert report.verdict == "rounding"

    def test_generated_data_keeps_to_a_range_that_follows_a_reflected_border(self):
        ends, padded = "(float[4, 14] x) => (float[4, 16] y)", 'p = Pad<mode = "reflect">(x, pads)'
        rounded = "i = QuantizeLinear(p, step, zero) d = DequantizeLinear(i, step, zero)"
        numbers = {"pads": np.int64([0, 1, 0, 1]), "step": np.float32(1 / 255), "zero": np.uint8(0)}
        a = dense_model(f"{padded} y = Gemm(p, w)", ends, **numbers)
        b = dense_model(f"{padded} {rounded} y = Gemm(d, w)", ends, **numbers)
        assert diff(a, b).verdict == "rounding"

    def test_one_coarse_tensor_is_where_the_signal_is_lost(self):
        ranges = networks.calibrate()
        ranges["joined"] = tuple(300 * end for end in ranges["joined"])
        report = diff(networks.as_onnx(), networks.as_tflite(ranges))
        assert [(x.cause, x.b_tensor) for x in report.faults] == [("calibration", "t_joined")]

    @pytest.mark.parametrize(("step", "found"), [(0.03, []), (3, ["calibration"])])
    def test_a_coarse_tensor_that_large_anchors_hide_in_the_outputs(self, step, found):
        end = "q = Gemm(r, v) t = Tanh(q) y = Add(t, anchors)"
        rounded = "i = QuantizeLinear(p, step, zero) d = DequantizeLinear(i, step, zero)"
        constants = {"anchors": 30 * W[:4], "step": np.float32(step), "zero": np.int8(0)}
        a = dense_model(f"p = Gemm(x, w) r = Abs(p) {end}", **constants)
        b = dense_model(f"p = Gemm(x, w) {rounded} r = Abs(d) {end}", **constants)
        assert [x.cause for x in diff(a, b).faults] == found


class TestOrder:
    def model(self, inputs="pqr", outputs="uvw", listed="uvw"):
        body = "s = Tanh({0}) {3} = Sub(s, {1}) {4} = Mul({1}, {2}) {5} = Sigmoid({2})"
        ends = (", ".join(f"float[2, 9] {x}" for x in names) for names in ("pqr", listed))
        return onnx_model("({}) => ({})".format(*ends) + f" {{ {body.format(*inputs, *outputs)} }}")

    @pytest.mark.parametrize(
        "changes", [{"outputs": "vuw"}, {"outputs": "vwu"}, {"inputs": "qpr"}, {"inputs": "qrp"}]
    )
    def test_names_that_changed_places(self, changes):
        assert causes(diff(self.model(), self.model(**changes))) == [("io-order", True)]

    def test_another_order_with_the_right_names_is_healthy(self):
        assert diff(self.model(), self.model(listed="wuv")).verdict == "identical"

    @pytest.mark.parametrize(("names", "status"), [("pq", 0), ("qp", 1)])
    def test_names_that_a_converter_decorated(self, names, status, saved):
        a = onnx_model("(float[9] p, float[9] q) => (float[9] y) { y = Sub(p, q) }")
        p, q = (tensor("float32", [9], name=f"serving_default_{x}:0") for x in names)
        b = tflite_model(op("SUB", [p, q], tensor("float32", [9])), inputs=[q, p])
        outcome = samebits("diff", saved("a.onnx", a), saved("b.tflite", b), "--exact")
        assert outcome.status == status and ("io-order" in outcome.stdout) == bool(status)


class TestEvidence:
    TABLE = RNG.standard_normal((1000, 16)).astype(np.float32)

    def embedding(self, table):
        ends = "(int64[1, 4] ids) => (float[1, 4, 16] y)"
        return dense_model("e = Gather(table, ids) y = MatMul(e, w)", ends, table=table)

    @pytest.mark.parametrize("rows", [slice(2, None), [777]], ids=["most", "one"])
    @pytest.mark.parametrize("inputs", [None, {"ids": [[0, 1, 1, 0]]}], ids=["generated", "given"])
    def test_rows_of_a_table(self, rows, inputs):
        other = self.TABLE.copy()
        other[rows] += 1
        report = diff(self.embedding(self.TABLE), self.embedding(other), inputs=inputs)
        assert report.verdict == "diverged"

    def test_a_mask_masks_something(self):
        ends = "(float[1, 16] x, int64[1, 16] mask) => (float[1, 16] y)"
        body = "k = Cast<to = 9>(mask) y = Where(k, x, fill)"
        a, b = (dense_model(body, ends, fill=np.float32(x)) for x in (0, 1))
        assert diff(a, b).verdict == "diverged"

    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_a_mask_of_infinities_after_a_quantised_layer(self):
        def model(scores, diagonal):
            mask = np.triu(np.full((4, 16), -np.inf, "f4"), diagonal)
            body = f"p = MatMul(x, w) {scores} m = Add(s, mask) y = Softmax(m)"
            return dense_model(body, mask=mask, step=np.float32(0.05), zero=np.int8(0))

        original = model("s = Identity(p)", 1)
        rounded = "q = QuantizeLinear(p, step, zero) s = DequantizeLinear(q, step, zero)"
        assert causes(diff(original, model(rounded, 1))) == []
        assert [x for x, _ in causes(diff(original, model(rounded, 2)))] == ["parameter"]

    def clipped(self, high):
        body = "p = Gemm(x, w, b) y = Clip(p, low, high)"
        return dense_model(body, low=np.float32(0), high=np.float32(high))

    def test_values_reach_a_clamp(self):
        assert causes(diff(self.clipped(20), self.clipped(np.inf)))[0][1]

    def test_a_clamp_after_a_sum_that_quantised_weights_drown_on_usual_inputs(self):
        def model(activation, weights):
            x, p, s = (tensor("float32", [4, 16]) for _ in range(3))
            dense = op("FULLY_CONNECTED", [x, weights, None], p)
            return tflite_model(dense, op("ADD", [p, x], s, fusedActivationFunction=activation))

        narrow = const(np.rint(W * 4).astype(np.int8), 0.25 / 8)
        report = diff(model("RELU", const(W / 8)), model("RELU6", narrow))
        assert causes(report) == [("activation", True)]

    @pytest.mark.parametrize(("step", "is_seen"), [(5 / 255, False), (12 / 255, True)])
    def test_a_clamp_counts_only_inside_the_integer_range(self, step, is_seen):
        rounded = "i = QuantizeLinear(c, step, zero) y = DequantizeLinear(i, step, zero)"
        a = dense_model("p = Gemm(x, w) y = Relu(p)")
        numbers = {"low": np.float32(0), "high": np.float32(6), "step": np.float32(step)}
        b = dense_model(
            f"p = Gemm(x, w) c = Clip(p, low, high) {rounded}", zero=np.uint8(0), **numbers
        )
        report = diff(a, b, inputs={"x": W[:4] * 4})
        assert causes(report) == [("activation", True)] * is_seen
        assert report.verdict != "inconclusive"

    def test_a_clamp_that_nothing_reaches(self):
        assert diff(self.clipped(1e9), self.clipped(1e10)).verdict == "inconclusive"

    @pytest.mark.parametrize(("limit", "verdict"), [(30, "diverged"), (1e9, "inconclusive")])
    def test_a_branch_that_is_rarely_taken(self, limit, verdict):
        body = """m = ReduceMean<keepdims = 0>(x) c = Greater(m, limit) y = If(c) <
            then_branch = rare () => (float[4, 16] t) {{ t = {}(x) }},
            else_branch = usual () => (float[4, 16] e) {{ e = Tanh(x) }}>"""
        a, b = (dense_model(body.format(f), limit=np.float32(limit)) for f in ("Abs", "Neg"))
        assert diff(a, b).verdict == verdict

    def test_nothing_but_nan(self, saved):
        body = "a = Abs(x) s = Sub(minus, a) y = Sqrt(s)"
        a, b = (saved(f"{x}.onnx", dense_model(body, minus=np.float32(-x))) for x in (1, 2))
        outcome = samebits("diff", a, b)
        assert outcome.status == 1 and outcome.stdout.startswith("INCONCLUSIVE")
        assert "NaN" in outcome.stdout and "--input" in outcome.stdout

    def test_saturated_outputs(self):
        body = "p = Gemm(x, w, b) y = Sigmoid(p)"
        a, b = (dense_model(body, w=w, b=BIAS + 1e9) for w in (W, V))
        assert diff(a, b).verdict == "inconclusive"


class TestSignatures:
    def model(self, **functions):
        graphs = [
            subgraph(op(kind, [tensor("float32", [1, 8], name="x")], tensor("float32", [1, 8])))
            for kind in functions.values()
        ]

        def sign(model):
            model.signatureDefs = [
                schema.SignatureDefT(
                    [schema.TensorMapT("x", graph.inputs[0])],
                    [schema.TensorMapT("y", graph.outputs[0])],
                    key,
                    at,
                )
                for at, (key, graph) in enumerate(zip(functions, model.subgraphs))
            ]

        return edited(tflite_model(*graphs[0].operators, subgraphs=graphs[1:]), sign)

    def test_only_the_second_differs(self):
        a, b = self.model(one="ABS", two="TANH"), self.model(one="ABS", two="LOGISTIC")
        (fault,) = diff(a, b).faults
        assert "signature 'two'" in fault.explanation
        assert diff(a, b, signature="one").verdict == "identical"

    def test_they_are_paired_by_key(self):
        a, b = self.model(one="ABS", two="TANH"), self.model(two="TANH", one="ABS")
        assert diff(a, b).verdict == "identical"

    def test_one_is_lost(self):
        assert diff(self.model(one="ABS", two="TANH"), self.model(one="ABS")).verdict == "diverged"

    def test_a_file_with_one_graph_stands_for_the_one_that_is_named(self):
        a = onnx_model("(float[1, 8] x) => (float[1, 8] y) { y = Abs(x) }")
        b = self.model(one="ABS", two="NEG")
        assert diff(a, b).verdict == "inconclusive"
        assert [diff(a, b, signature=x).verdict for x in ("one", "two")] == [
            "identical",
            "diverged",
        ]
        with pytest.raises(InputError, match="'one', 'two'"):
            diff(a, b, signature="three")


class TestData:
    def pair(self):
        body = "p = Gemm(x, w, b) y = Clip(p, low, high)"
        ends, low = "(float[N, 16] x) => (float[N, 16] y)", np.float32(0)
        return [dense_model(body, ends, low=low, high=np.float32(x)) for x in (6, np.inf)]

    def test_the_worst_sample_is_diagnosed(self, saved, tmp_path):
        x = RNG.uniform(-1, 1, (300, 16)).astype(np.float32)
        x[280] *= 50
        np.savez(tmp_path / "data.npz", x=x)
        a, b = map(saved, ("a.onnx", "b.onnx"), self.pair())
        document = samebits("diff", a, b, "--data", tmp_path / "data.npz", "--json").json
        assert document["verdict"] == "diverged" and document["findings"][0]["proved"]
        assert any("1 of 300 samples" in note and "280" in note for note in document["notes"])

    def test_samples_of_several_shapes_and_a_broken_one(self, tmp_path):
        for name, rows, gain in (("a", 2, 0.1), ("b", 3, 50), ("c", 4, 0.1)):
            np.save(tmp_path / f"{name}.npy", gain * RNG.uniform(-1, 1, (rows, 16)).astype("f4"))
        np.save(tmp_path / "d.npy", np.zeros(5, "f4"))
        report = diff(*self.pair(), data=tmp_path)
        assert report.verdict == "diverged" and "b.npy" in str(report) and "d.npy" in str(report)

    def test_under_every_runner(self):
        report = diff(self.pair()[0], data={"x": RNG.uniform(-1, 1, (5, 16))})
        assert report.verdict in ("identical", "rounding") and "of 5 samples" in str(report)

    @pytest.mark.parametrize("options", [{"steps": 0}, {"data": {"x": W}, "inputs": {"x": W}}])
    def test_bad_options(self, options):
        with pytest.raises(InputError):
            diff(*self.pair(), **options)
