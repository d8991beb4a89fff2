"""Models that leave sizes free, in `diff`, `check` and `instrument`."""

import numpy as np
import pytest

from samebits import InputError, check, diff, instrument
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model

W = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
FREE = "(float[N, T, 8] x) => (float[N, T, 8] y)"


def model(body, ends=FREE, **constants):
    return onnx_model(f"{ends} {{ p = MatMul(x, w) {body} }}", w=W, **constants)


def centred(mean="m = ReduceMean(p, time)", **constants):
    return model(f"{mean} y = Sub(p, m)", time=[1], **constants)


def by_a_traced_length(length):
    return centred("s = ReduceSum(p, time) m = Div(s, length)", length=np.float32(length))


def test_a_sound_conversion_passes_at_every_size():
    report = diff(model("y = Tanh(p)"), model("t = Tanh(p) y = Identity(t)"))
    assert report.verdict == "identical"
    assert all(f"x={shape}" in str(report) for shape in ("1x64x8", "2x64x8", "1x32x8"))


def test_a_length_that_was_built_into_a_constant():
    a, b = centred(), by_a_traced_length(64)
    assert "at x=1x32x8, and not at x=1x64x8" in diff(a, b).faults[0].explanation
    assert diff(a, b, shapes={"x": (1, 64, 8)}).verdict in ("identical", "rounding")


def test_a_batch_that_was_built_into_a_reshape():
    b = model("r = Reshape(p, shape) y = Tanh(r)", shape=[1, 64, 8])
    (fault,) = diff(model("y = Tanh(p)"), b).faults
    assert fault.cause == "refused" and "at x=2x64x8" in fault.explanation
    assert "convert again with this axis free" in fault.fix


def test_samples_that_one_side_mixes():
    b = centred("m = ReduceMean(p, both)", both=[0, 1])
    assert "at x=2x64x8" in diff(centred(), b).faults[0].explanation


def test_a_size_at_which_the_original_fails_is_no_fault():
    body = "r = Reshape(p, shape) y = Tanh(r)"
    a, b = (model(f"{body} {more}", shape=[1, 64, 8]) for more in ("", "z = Neg(y)"))
    report = diff(a, b)
    assert report.verdict == "identical" and "A itself fails at x=2x64x8" in str(report)


def test_a_size_that_gives_only_nan_is_not_called_sound():
    body = """n = Shape <end = 1> (x) f = Cast <to = 1> (n) room = Sub(limit, f)
        root = Sqrt(room) y = Mul(p, root)"""
    a, b = (model(f"{body} {more}", limit=np.float32(1.5)) for more in ("", "z = Neg(y)"))
    notes = " ".join(diff(a, b).notes)
    assert "Nothing can be concluded at x=2x64x8" in notes
    assert "No fault shows at x=1x32x8 either" in notes


def test_a_file_with_fixed_sizes_gives_them_to_the_other():
    free = onnx_model("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Abs(x) }")
    fixed = tflite_model(
        op("ABS", [tensor("float32", [2, 5, 7, 3])], tensor("float32", [2, 5, 7, 3]))
    )
    report = diff(free, fixed)
    assert report.verdict == "identical" and "x=2x3x5x7" in str(report)
    assert "B has fixed a size that A leaves free" in str(report)
    assert diff(fixed, free).verdict == "identical"


def test_the_length_of_a_data_set_that_shows_the_fault(tmp_path):
    for length in (10, 6):
        np.save(tmp_path / f"{length}.npy", np.resize(W, (1, length, 8)))
    report = diff(centred(), by_a_traced_length(10), data=tmp_path)
    assert report.faults[0].proved and f"The worst are {tmp_path / '6.npy'}." in str(report)


def test_sizes_that_the_model_does_not_take_are_asked_for(tmp_path):
    a = model(
        "y = Reshape(p, shape)", "(float[N, T, 8] x) => (float[N, M, 24] y)", shape=[0, -1, 24]
    )
    for call in (lambda: diff(a, a), lambda: instrument(a, tmp_path / "out.onnx")):
        with pytest.raises(InputError, match=r"fails at x=1x64x8.*shapes="):
            call()
    assert "fails at x=1x64x8" in str(check(a))
    assert diff(a, a, shapes={"x": (1, 6, 8)}).verdict == "identical"


def test_a_size_that_is_given_for_one_input_holds_for_the_others():
    graph = "(float[N, T] x, float[N, T] z) => (float[N, T] y) { y = Add(x, z) }"
    report = diff(
        onnx_model(graph), onnx_model(graph.replace("x, z", "z, x")), shapes={"x": (3, 5)}
    )
    assert report.verdict == "identical" and "sizes open" not in str(report)


@pytest.mark.parametrize("shape", [(2, 8), (5, 8)])
def test_a_raw_dump_gives_the_one_free_size(shape, saved, tmp_path):
    path = saved("m.onnx", model("y = Neg(p)", "(float[N, 8] x) => (float[N, 8] y)"))
    (tmp_path / "dump").mkdir()
    (x := np.resize(W, shape)).tofile(tmp_path / "dump/x.bin")
    (-x @ W).tofile(tmp_path / "dump/y.bin")
    assert diff(f"{path}@dump:{tmp_path}/dump").verdict in ("identical", "rounding")
