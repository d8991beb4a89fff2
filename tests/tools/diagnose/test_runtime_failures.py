"""What `diff` reports when a runtime refuses, is missing, or changes when it is watched."""

import shlex
import sys

import numpy as np
import pytest

from samebits import BackendError, diff, evaluate
from samebits.runners import RunFailure, RunResult, execute
from samebits.tools.diagnose.capture import sides
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model
from tests.tools.diagnose import networks


def test_a_refusal_is_a_finding_with_the_runtimes_reason(saved):
    path = saved("m.onnx", onnx_model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=99))
    (finding,) = diff(path, path).faults[:1]
    assert finding.cause == "refused" and "opset" in finding.explanation.lower()


def test_a_fault_that_watching_hides_is_still_reported(saved, monkeypatch):
    def shy(runner, job, runs, timeout):
        results = execute(runner, job, runs, timeout)
        hidden = runner.name == "litert" and not job.watch
        return [RunResult([-y for y in x.outputs]) for x in results] if hidden else results

    monkeypatch.setattr(sides, "execute", shy)
    # Few layers, since diff tries every cause in every layer before it gives up.
    x, inner, y = (tensor("float32", [1, 8]) for _ in range(3))
    path = saved("m.tflite", tflite_model(op("TANH", [x], inner), op("LOGISTIC", [inner], y)))
    report = diff(f"{path}@litert-ref", path)
    assert report.verdict == "diverged" and "not watched" in report.faults[0].explanation


def test_places_after_the_last_detection_raise_no_alarm(saved):
    """The runtimes leave in them what an earlier layer had in that memory."""
    raw, once, twice, boxes = (tensor("float32", [1, 64, 4]) for _ in range(4))
    scores = tensor("float32", [1, 64, 3])
    options = {"max_detections": 20, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 1e6, "nms_iou_threshold": 0.5}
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


def test_a_refusal_says_if_the_runtime_works_without_its_optimisations(saved, monkeypatch):
    def without_xnnpack(runner, job, runs, timeout):
        return (
            RunFailure("refused", "no")
            if runner.name == "litert"
            else execute(runner, job, runs, timeout)
        )

    monkeypatch.setattr(sides, "execute", without_xnnpack)
    a, b = saved("a.onnx", networks.as_onnx()), saved("b.tflite", networks.as_tflite())
    (fault,) = diff(a, b).faults
    assert diff(a, shlex.split(fault.fix.removesuffix("."))[-1]).verdict == "rounding"
