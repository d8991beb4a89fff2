"""Runners survive their runtimes, and show tensors without changing them."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from samebits import BackendError, diff, evaluate
from samebits.runners import RUNNERS, Job, Result, execute, isolation, split_runner
from samebits.tools.diagnose.capture import sides
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model
from tests.tools.diagnose import networks

FOREVER = onnx_model(
    """(float[1] x) => (float[1] y) {
        y = Loop<body = again (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
            on = Identity(go) w = Sin(v)
        }>(trips, yes, x)
    }""",
    trips=np.int64(2**62),
    yes=np.True_,
)
ONE = [{"x": np.ones(1, np.float32)}]
RELU = onnx_model("(float[1] x) => (float[1] y) { y = Relu(x) }")


def test_a_hang_is_a_result_and_the_next_job_runs():
    assert execute(RUNNERS["onnxruntime"], Job(FOREVER), ONE, timeout=1).kind == "hang"
    assert execute(RUNNERS["onnxruntime"], Job(RELU), ONE)[0].outputs[0] == 1


def test_a_crash_is_a_result():
    execute(RUNNERS["onnxruntime"], Job(RELU), ONE)
    child = isolation._idle[os.getpid(), "onnxruntime"].process
    threading.Timer(0.2, child.send_signal, [signal.SIGTERM]).start()
    failure = execute(RUNNERS["onnxruntime"], Job(FOREVER), ONE)
    assert failure.kind == "crash" and "Terminated" in failure.message


def test_a_refusal_is_a_finding_with_the_runtimes_reason(saved):
    path = saved("m.onnx", onnx_model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=99))
    (finding,) = diff(path, path).faults[:1]
    assert finding.cause == "refused" and "opset" in finding.explanation.lower()


def test_watching_keeps_xnnpack_on():
    job, rng = Job(networks.as_tflite(), watch=["t_dw", "t_head"]), np.random.default_rng(0)
    runs = [{"x": rng.standard_normal(networks.PIXELS.shape, np.float32)} for _ in range(4)]
    plain, watched, builtin = (
        [result.outputs[0].tobytes() for result in execute(RUNNERS[name], given, runs)]
        for name, given in (("litert", Job(job.content)), ("litert", job), ("litert-opt", job))
    )
    assert plain == watched != builtin


def test_watching_keeps_onnx_runtime_fused():
    """A fused Gemm ignores the scale of its bias, and an unfused one honours it."""
    model = networks.with_a_wrong_bias_scale()
    runs = [{"x": np.zeros((1, 4), np.float32)}]
    (plain,) = execute(RUNNERS["onnxruntime"], Job(model), runs)
    (watched,) = execute(RUNNERS["onnxruntime"], Job(model, watch=["q", "r"]), runs)
    np.testing.assert_array_equal(watched.outputs[0], plain.outputs[0])
    np.testing.assert_allclose(watched.tensors["r"] * 0.1, plain.outputs[0], 1e-6)


def test_a_fault_that_watching_hides_is_still_reported(saved, monkeypatch):
    def shy(runner, job, runs, timeout):
        results = execute(runner, job, runs, timeout)
        hidden = runner.name == "litert" and not job.watch
        return [Result([-y for y in x.outputs]) for x in results] if hidden else results

    monkeypatch.setattr(sides, "execute", shy)
    path = saved("m.tflite", networks.as_tflite())
    report = diff(f"{path}@litert-ref", path)
    assert report.verdict == "diverged" and "not watched" in report.faults[0].explanation


def test_exact_onnx_runtime_takes_weights_that_are_shared():
    model = onnx_model(
        """(uint8[1, 2] x) => (int32[1, 2] y) {
            a = QLinearMatMul(x, one, u0, w, one, s0, large, u0)
            b = QLinearMatMul(a, one, u0, w, one, s0, large, u0)
            y = Cast<to = 6>(b)
        }""",
        w=np.full((2, 2), 100, np.int8),
        u0=np.uint8(0),
        s0=np.int8(0),
        one=np.float32(1),
        large=np.float32(200),
    )
    (result,) = execute(RUNNERS["onnxruntime-exact"], Job(model), [{"x": np.uint8([[250, 250]])}])
    assert result.outputs[0].tolist() == [[250, 250]]


def test_litert_prints_no_banner():
    code = "import sys, samebits.runners.litert as x; x.LiteRt(sys.stdin.buffer.read())"
    done = subprocess.run(
        [sys.executable, "-c", code], input=networks.as_tflite(), capture_output=True, check=True
    )
    assert done.stderr == b""


def test_places_after_the_last_detection_raise_no_alarm(saved):
    """The runtimes leave in them what an earlier layer had in that memory."""
    raw, once, twice, boxes = (tensor("float32", [1, 64, 4]) for _ in range(4))
    scores = tensor("float32", [1, 64, 3])
    options = {"max_detections": 20, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 99.0, "nms_iou_threshold": 0.5}
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 5.0)
    operands = [boxes, scores, np.full((64, 4), 0.5, np.float32)]
    results = [tensor("float32", shape) for shape in ([1, 20, 4], [1, 20], [1, 20], [1])]
    model = tflite_model(
        *(op("NEG", [x], y) for x, y in ((raw, once), (once, twice), (twice, boxes))),
        op("TFLite_Detection_PostProcess", operands, results, **options),
    )
    assert diff(saved("m.tflite", model)).verdict == "identical"


@pytest.mark.parametrize("command", [diff, lambda model: evaluate(model, {})])
def test_a_missing_runtime_says_how_to_install_it(command, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    with pytest.raises(BackendError, match=r'pip install "samebits\[micro]"'):
        command(f"{saved('m.tflite', networks.as_tflite())}@micro")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("m.onnx", ("m.onnx", None)),
        ("v@2/m.onnx", ("v@2/m.onnx", None)),
        ("v@2/m.tflite@micro", ("v@2/m.tflite", "micro")),
        ("m.tflite@dump:me@board", ("m.tflite", "dump:me@board")),
    ],
)
def test_splitting_a_runner_from_its_model(text, parts):
    path, runner = split_runner(text)
    assert (str(path), runner) == parts
