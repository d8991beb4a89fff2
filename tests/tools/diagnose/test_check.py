"""`samebits check`, and its repairs."""

import os

import numpy as np
import pytest

from samebits import check, diff
from samebits.runners import RUNNERS, Job, execute
from tests.support import corpus
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, op, tensor, tflite_model
from tests.tools.diagnose import networks
from tests.tools.diagnose.planter import plant


def causes(*arguments):
    return [(hazard.cause, hazard.tensor) for hazard in check(*arguments).hazards]


def dense(weights, bias, weight_scale=0.01):
    x, y = tensor("int8", [1, weights.shape[1]], 0.1), tensor("int8", [1, len(bias)], 0.1, name="y")
    operands = [x, const(np.int8(weights), weight_scale), const(np.int32(bias), 0.1 * weight_scale)]
    return tflite_model(op("FULLY_CONNECTED", operands, y))


def test_a_sound_model_has_no_hazards(saved):
    outcome = samebits("check", saved("m.tflite", networks.as_int8()), "--for", "micro")
    assert outcome.status == 0 and outcome.stdout.startswith("No hazards for micro")


def test_a_float_bias_is_found_and_cured(saved, tmp_path):
    path = saved("m.tflite", networks.as_int8(float_bias="dw"))
    outcome = samebits("check", path, "--json")
    assert outcome.status == 1
    assert [(x["cause"], x["tensor"]) for x in outcome.json["hazards"]] == [("bias-type", "t_dw")]
    assert samebits("check", path, "--fix", "-o", fixed := tmp_path / "fixed.tflite").status == 0
    assert causes(fixed) == []
    for runner in filter(lambda name: RUNNERS[name].installed, ("litert", "micro")):
        sound = saved("sound.tflite", networks.as_int8())
        assert diff(f"{sound}@{runner}", f"{fixed}@{runner}").verdict == "identical"


@pytest.mark.parametrize("cause", ["bias-scale", "bias-type"])
def test_a_planted_bias_is_found_and_cured(cause, tmp_path):
    sound = networks.as_int8()
    planted = plant(sound, cause, {"x": networks.PIXELS}, np.random.default_rng(0))
    report = check(planted.content, fix=tmp_path / "fixed.tflite")
    assert [(x.cause, {x.tensor}) for x in report.repaired] == [(cause, planted.names)]
    assert not report.remaining and diff(sound, tmp_path / "fixed.tflite").verdict != "diverged"


def test_a_bias_scale_in_onnx_is_repaired_to_the_same_meaning(tmp_path):
    model = networks.with_a_wrong_bias_scale()
    assert causes(model) == [("bias-scale", "r")]
    check(model, fix=tmp_path / "fixed.onnx")
    assert causes(tmp_path / "fixed.onnx") == []
    job, inputs = Job((tmp_path / "fixed.onnx").read_bytes()), {"x": np.zeros((1, 4), np.float32)}
    (result,) = execute(RUNNERS["onnxruntime"], job, [inputs])
    np.testing.assert_allclose(result.outputs[0], [[1.6, -2.8]], 1e-6)  # float32 rounds them


def test_accumulator_overflow_is_found_at_its_exact_bound():
    weights, room = np.full((1, 4), 127), 2**31 - 1 - 4 * 127 * 127
    assert causes(dense(weights, [room], 1e-6)) == []
    assert causes(dense(weights, [room + 1], 1e-6)) == [("accumulator-overflow", "y")]


@pytest.mark.parametrize(("largest", "expected"), [(64, []), (65, [("pair-saturation", "y")])])
def test_pair_saturation_is_found_at_its_exact_bound(largest, expected):
    graph = "(uint8[1, 4] x) => (int32[1, 2] y) { y = MatMulInteger(x, w) }"
    model = onnx_model(graph, w=np.full((4, 2), largest, np.int8))
    assert causes(model) == expected and causes(model, "reference") == []


def test_boxes_and_scores_under_one_scale():
    logits, scores = tensor("int8", [1, 4], 0.1), tensor("int8", [1, 4], 1 / 256, -128)
    boxes, coarse, y = (
        tensor("int8", [1, n], 2.5, -128, name=f"t{at}") for at, n in enumerate((4, 4, 8), 7)
    )
    model = tflite_model(
        op("LOGISTIC", [logits], scores),
        op("QUANTIZE", [scores], coarse),
        op("CONCATENATION", [boxes, coarse], y, axis=1),
    )
    assert causes(model) == [("shared-scale", "t9")]


def test_unlike_weight_channels_under_one_scale():
    assert causes(dense(np.array([[127, 90], [1, 0], [2, -1]]), [0] * 3)) == [("shared-scale", "y")]


def test_every_operator_that_micro_lacks_is_listed():
    x, h, y = (tensor("float32", [1, 4], name=name) for name in "xhy")
    model = tflite_model(op("GELU", [x], h), op("POW", [h, [2.0]], y))
    assert causes(model, "micro") == [("missing-operator", "h"), ("missing-operator", "y")]
    assert causes(model, "litert") == causes(model) == []


def test_an_onnx_model_is_checked_for_micro_as_it_would_be_converted():
    model = onnx_model("(float[4] x) => (float[4] y) { y = Pow(x, x) }")
    assert [cause for cause, _ in causes(model, "micro")] == ["missing-operator"]


def test_what_a_runner_refuses_to_load():
    x, y = tensor("float32", [1, 4]), tensor("float32", [1, 4])
    (hazard,) = check(tflite_model(op("Mystery", [x], y)), "litert").hazards
    assert hazard.cause == "refused" and "Mystery" in hazard.explanation


def test_a_pool_that_changes_scale():
    x, y = tensor("int8", [1, 2, 2, 1], 0.1), tensor("int8", [1, 1, 1, 1], 0.2, name="y")
    pool = op("AVERAGE_POOL_2D", [x], y, filterHeight=2, filterWidth=2, padding="VALID")
    assert causes(tflite_model(pool)) == [("ignored-scale", "y")]


def test_gate_saturation_concerns_only_micro():
    path = corpus.model("dtln_lstm_int8")
    assert {cause for cause, _ in causes(path, "micro")} == {"gate-saturation"}
    assert causes(path, "litert") == []


def test_fix_copies_a_sound_model_from_a_pipe(tmp_path):
    content = onnx_model("(float[2] x) => (float[2] y) { y = Relu(x) }")
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(content)
        check(f"/dev/fd/{reader}", fix=tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == content


def test_fix_needs_a_new_file(saved):
    path = saved("m.tflite", networks.as_int8())
    assert "Pass both --fix and -o" in samebits("check", path, "--fix").stderr
    assert "would overwrite an input" in samebits("check", path, "--fix", "-o", path).stderr


class TestFloat16:
    @staticmethod
    def total(side, dtype="float"):
        signature = f"({dtype}[1, {side}, {side}] x) => ({dtype}[1, 1, 1] y)"
        ends = np.array([0, 6], "f4" if dtype == "float" else "f2")
        body = "c = Clip(x, low, high) y = ReduceSum(c, axes)"
        return onnx_model(
            f"{signature} {{ {body} }}", low=ends[0], high=ends[1], axes=np.int64([1, 2])
        )

    @staticmethod
    def norm(dtype, before="Identity"):
        return onnx_model(
            f"""({dtype}[2, 32] x) => ({dtype}[2, 32] y) {{
                t = {before}(x) p = Mul(t, t) v = ReduceMean(p, axes) s = Sqrt(v) y = Div(t, s)
            }}""",
            axes=np.int64([1]),
        )

    @pytest.mark.parametrize("dtype", ["float", "float16"])
    def test_a_bounded_sum(self, dtype):
        assert causes(self.total(105, dtype)) == [
            ("float16-overflow", "y")
        ]  # 105 * 105 * 6 = 66,150
        assert causes(self.total(104, dtype)) == []
        assert bool(causes(self.total(105, dtype), "cpu")) == (dtype == "float16")

    def test_the_squares_of_a_normalisation(self):
        (hazard,) = check(self.norm("float16")).hazards
        assert (hazard.tensor, hazard.detail) == ("v", "from ±256")
        assert causes(self.norm("float16", "Tanh")) == causes(self.norm("float")) == []
        assert [x.tensor for x in check(self.norm("float"), float16=True).hazards] == ["v"]

    def test_one_operator_normalises_in_float32(self):
        graph = "(float16[2, 4] x) => (float16[2, 4] y) { y = LayerNormalization(x, gain) }"
        assert check(onnx_model(graph, gain=np.ones(4, "f2")), float16=True).hazards == ()

    def test_a_mask(self):
        model = onnx_model("(float[4] x) => (float[4] y) { y = Mul(x, m) }", m=np.float32(-1e9))
        assert causes(model) == []
        assert [x.detail for x in check(model, float16=True).hazards] == ["1e+09"]


@pytest.mark.parametrize(
    ("batch", "body", "expected"),
    [
        ("N", "q, s, z = DynamicQuantizeLinear(x) y = Mul(x, s)", ["x"]),
        ("4", "q, s, z = DynamicQuantizeLinear(x) y = Mul(x, s)", ["x"]),
        ("1", "q, s, z = DynamicQuantizeLinear(x) y = Mul(x, s)", []),
        ("N", "t = Transpose(x) s = Softmax(t) y = Transpose(s)", ["s"]),
        ("N", "y = Softmax(x)", []),
        ("seq_len", "y = Softmax<axis = 0>(x)", []),
    ],
)
def test_rows_that_depend_on_their_batch(batch, body, expected):
    model = onnx_model(f"(float[{batch}, 6] x) => (float[{batch}, 6] y) {{ {body} }}")
    assert causes(model) == [("batch-dependent", name) for name in expected]
