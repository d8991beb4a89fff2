"""Each cause is named in the right layer, and nothing is named where nothing is wrong."""

import json

import numpy as np
import pytest

from samebits import diff
from samebits.runners import RUNNERS, Job, execute
from samebits.tools.diagnose.causes.table import CAUSES
from tests.support import corpus
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, edited, op, tensor, tflite_model
from tests.tools.diagnose import networks
from tests.tools.diagnose.campaign import campaign, dump
from tests.tools.diagnose.planter import PLANTS, plant

needs_micro = pytest.mark.skipif(not RUNNERS["micro"].installed, reason="needs tflite-micro")
SAMPLES = (
    *("activation", "bias-missing", "bias-scale", "bias-type", "channel-order", "flatten-order"),
    *("none", "onnx2tf-kws", "padding", "per-channel", "weight-layout", "zero-point"),
)


def named(report):
    return [(x.cause, x.b_tensor, x.proved) for x in report.findings if x.cause != "rounding"]


def planted_in(cause, seed=0):
    sound = networks.as_tflite() if cause == "fp16" else networks.as_int8()
    return sound, plant(sound, cause, {"x": networks.PIXELS}, np.random.default_rng(seed))


def test_every_cause_is_planted_or_comes_from_a_runtime():
    elsewhere = {"gate-order", "operator", "parameter", "preprocessing"}  # see test_substitutions
    runtimes = {"pair-saturation", "gate-saturation", "accuracy-level"}
    assert {x.name for x in CAUSES} == {*PLANTS, *elsewhere, *runtimes}


@pytest.mark.parametrize("original", ["tflite", "float onnx"])
@pytest.mark.parametrize("cause", PLANTS)
def test_a_fault_in_a_file(cause, original, saved):
    sound, planted = planted_in(cause)
    a, x = (
        (sound, networks.PIXELS) if original == "tflite" else (networks.as_onnx(), networks.IMAGE)
    )
    name = {"tflite": "t_image" if cause == "fp16" else "t_pixels", "float onnx": "image"}[original]
    report = diff(a, f"{saved('b.tflite', planted.content)}@litert-opt", inputs={name: x})
    ((found, place, proved),) = named(report)
    assert (found, proved) == (cause, True) and place in planted.names


@pytest.mark.parametrize("cause", PLANTS)
def test_a_fault_on_a_device(cause, saved, tmp_path):
    sound, planted = planted_in(cause)
    dump(tmp_path / "dump", sound, planted.content, {"x": networks.PIXELS})
    inputs = {"t_image" if cause == "fp16" else "t_pixels": networks.PIXELS}
    report = diff(f"{saved('m.tflite', sound)}@dump:{tmp_path}/dump", inputs=inputs)
    assert named(report) == [(cause, planted.old_name, True)]


@pytest.mark.parametrize("cause", ["bias-missing", "bias-type", "padding", "per-channel"])
def test_the_faulty_file_may_come_first(cause):
    sound, planted = planted_in(cause)
    (finding,) = diff(planted.content, sound).faults
    assert (finding.cause, finding.b_tensor) == (cause, planted.old_name)


def test_several_faults_are_all_found_in_graph_order():
    def spoil(model):
        graph = model.subgraphs[0]
        _, _, dw, mix, *_ = graph.operators
        model.buffers[graph.tensors[dw.inputs[2]].buffer].data = np.zeros(32, np.uint8)
        dw.builtinOptions.fusedActivationFunction = 1
        weights = model.buffers[graph.tensors[mix.inputs[1]].buffer]
        weights.data = weights.data.reshape(8, 8).T.copy().ravel()

    report = diff(networks.as_onnx(), edited(networks.as_int8(), spoil))
    assert [(x.cause, x.a_tensor, x.b_tensor) for x in report.faults] == [
        ("bias-missing", "dw", "t_dw"),
        ("activation", "dw", "t_dw"),
        ("weight-layout", "mix", "t_mix"),
    ]


def test_other_weights_are_a_parameter():
    def spoil(model):
        graph = model.subgraphs[0]
        weights = model.buffers[graph.tensors[graph.operators[3].inputs[1]].buffer]
        weights.data = np.random.default_rng(0).integers(0, 127, 64).astype(np.uint8)

    report = diff(networks.as_onnx(), edited(networks.as_int8(), spoil))
    assert named(report) == [("parameter", "t_mix", True)]
    assert "the weights" in report.faults[0].explanation


def dense(weights, scales):
    x, y = tensor("int8", [1, weights.shape[1]], 0.02), tensor("int8", [1, 4], 0.02, name="y")
    operands = [x, const(weights, scales), None]
    return tflite_model(op("FULLY_CONNECTED", operands, y, fusedActivationFunction="RELU"))


def test_weights_of_the_other_sign():
    weights = np.random.default_rng(0).integers(-127, 128, (4, 16)).astype(np.int8)
    report = diff(dense(weights, 0.002), dense(weights ^ np.int8(-128), 0.002))
    assert named(report) == [("zero-point", "y", True)]


def test_other_weights_are_not_proved_a_wrong_scale_by_one_value():
    weights, scales = np.full((4, 16), 50, np.int8), [0.001, 0.002, 0.003, 0.004]
    other = weights.copy()
    other[3, ::2] = 0
    x = {"t0": np.full((1, 16), 20, np.int8)}
    report = diff(dense(weights, scales), dense(other, scales), inputs=x)
    assert named(report) == [("parameter", "y", True)]


def test_rounding_names_both_rules(saved):
    rng = np.random.default_rng(0)
    path = saved("m.tflite", networks.as_int8())
    for _ in range(20):  # the rules part on one value in a few hundred
        inputs = {"t_pixels": rng.uniform(-1, 1, networks.PIXELS.shape).astype(np.float32)}
        report = diff(f"{path}@litert-ref", f"{path}@litert", inputs=inputs)
        assert report.verdict != "diverged"
        for finding in report.findings:
            if finding.operator == "Convolution":
                # The error is measured between dequantised values, which are rounded.
                assert finding.proved and finding.error.steps == pytest.approx(1, abs=0.01)
                assert "double rounding" in finding.explanation and "fp32" in finding.explanation
                return
    raise AssertionError("the two kernel sets never differed")


def _large_products():
    graph = """(uint8[1, 8, 4, 4] x) => (uint8[1, 4, 4, 4] y) {
        y = QLinearConv(x, one, u0, w, one, s0, large, u0)
    }"""
    weights = np.random.default_rng(0).integers(60, 128, (4, 8, 1, 1)).astype(np.int8)
    scales = {"one": np.float32(1), "large": np.float32(1000)}
    return onnx_model(graph, w=weights, u0=np.uint8(0), s0=np.int8(0), **scales), weights


def test_pair_saturation_is_proved_from_a_dump(saved, tmp_path):
    model, weights = _large_products()
    x = np.random.default_rng(1).integers(0, 256, (1, 8, 4, 4)).astype(np.uint8)
    pairs = (x.astype(int) * weights).reshape(4, 4, 2, 4, 4).sum(axis=2)
    y = np.rint(pairs.clip(-32768, 32767).sum(axis=1) / 1000).astype(np.uint8)
    (folder := tmp_path / "dump").mkdir()
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y[None])
    assert named(diff(f"{saved('m.onnx', model)}@dump:{folder}")) == [
        ("pair-saturation", "y", True)
    ]


def test_pair_saturation_is_found_in_onnx_runtime_exactly_where_it_happens(saved):
    model, _ = _large_products()
    inputs = {"x": np.full((1, 8, 4, 4), 250, np.uint8)}
    plain, exact = (
        execute(RUNNERS[name], Job(model), [inputs])[0].outputs[0]
        for name in ("onnxruntime", "onnxruntime-exact")
    )
    expected = [] if np.array_equal(plain, exact) else [("pair-saturation", "y", True)]
    assert named(diff(saved("m.onnx", model), inputs=inputs)) == expected


@needs_micro
def test_a_float_bias_under_micro(saved):
    path = saved("m.tflite", networks.as_int8(float_bias="dw"))
    for report in (diff(networks.as_onnx(), f"{path}@micro"), diff(f"{path}@micro"), diff(path)):
        assert named(report) == [("bias-type", "t_dw", True)]


def test_a_refusal_is_traced_to_the_float_bias():
    report = diff(networks.as_onnx(), networks.as_int8(float_bias="dw"))
    assert report.verdict == "diverged" and named(report) == [("bias-type", "t_dw", True)]
    assert report.faults[0].a_tensor == "dw"


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_faults(name):
    folder = corpus.shared(f"faults/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    inputs = dict(np.load(folder / "input.npz"))
    report = diff(folder / "model.onnx", folder / "model.tflite", inputs=inputs)
    assert report.verdict in expected["verdict"]
    if "cause" in expected:
        assert named(report)[0] == (expected["cause"], expected["b_tensor"], True)
        assert expected["a_layer"] in report.findings[0].a_layer
    if name == "onnx2tf-kws":
        assert named(report)[1] == ("activation", expected["b_tensor"], True)
    else:
        assert len(report.faults) == ("cause" in expected)


@needs_micro
@pytest.mark.slow
def test_gate_saturation():
    report = diff(corpus.model("dtln_lstm_int8"))
    assert {(x.cause, x.runner, x.proved) for x in report.faults} == {
        ("gate-saturation", "micro", True)
    }


@pytest.mark.slow
def test_two_hundred_planted_faults():
    outcomes = list(campaign(200))
    assert [(x.cause, x.model, x.wrong) for x in outcomes if x.wrong] == []
    assert all(x.found or x.unshown for x in outcomes)
    assert sum(x.found for x in outcomes) >= 199
