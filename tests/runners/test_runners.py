"""Runners survive their runtimes, and show tensors without changing them."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from samebits.runners import RUNNERS, Job, execute, isolation, split_runner
from tests.support.onnx_models import onnx_model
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
    np.testing.assert_allclose(watched.tensors["r"] * 0.1, plain.outputs[0], 1e-6)  # in float32


@pytest.mark.slow
def test_watching_products_that_onnx_runtime_fuses_at_two_levels():
    """Those of an attention layer become a Gemm only at the second level, as in wav2vec2."""
    model = onnx_model(
        """(float[1, 3, 4] x) => (float[1, 3, 4] y) {
            a = MatMul(x, w)  b = Add(a, one)  n = LayerNormalization(b, one, one)
            q0 = MatMul(n, w)  q = Add(q0, one)
            k0 = MatMul(n, w2)  k = Add(k0, one)
            v0 = MatMul(n, w3)  v = Add(v0, one)
            mixed = Max(q, k, v)  o0 = MatMul(mixed, w)  o = Add(o0, one)  y = Add(n, o)
        }""",
        **{name: n * np.eye(4, dtype="f4") for n, name in enumerate(["w", "w2", "w3"], 1)},
        one=np.ones(4, "f4"),
    )
    runs = [{"x": np.zeros((1, 3, 4), np.float32)}]
    (watched,) = execute(RUNNERS["onnxruntime"], Job(model, watch=["mixed"]), runs)
    assert (watched.tensors["mixed"] == 4).all() and (watched.outputs[0] == 6).all()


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


def test_our_runners_follow_an_input_whose_value_decides_a_shape():
    model = onnx_model("(float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }")
    runs = [{"x": np.ones(1, "f4"), "n": np.array([n])} for n in (2, 3, 2)]
    results = execute(RUNNERS["reference"], Job(model), runs)
    assert [result.outputs[0].shape for result in results] == [(2,), (3,), (2,)]
