"""Whatever floating-point mode another library leaves on, the bits are those of IEEE 754."""

import ctypes
import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits import Session
from samebits.backends.toolchain.zig import architecture, build_host_library
from samebits.numerics import float_mode, functions
from tests.support.command import samebits as command
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import classifier, images, normal, saved

# Values of MXCSR and of FPCR.
MODES = {
    "x86_64": {"flush": 0x9FC0, "down": 0x3F80, "up": 0x5F80, "all": 0xFFC0},
    "aarch64": {"flush": 1 << 24, "down": 2 << 22, "up": 1 << 22, "all": 7 << 22},
}.get(architecture())
CONTROL = """
#ifdef __x86_64__
int get(void) { return __builtin_ia32_stmxcsr() & ~0x3f; }
void set(int x) { __builtin_ia32_ldmxcsr(x); }
#else
int get(void) { return __builtin_arm_rsr64("fpcr"); }
void set(int x) { __builtin_arm_wsr64("fpcr", x); }
#endif
"""
pytestmark = pytest.mark.skipif(not MODES, reason="sets the processor's control register")


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    (source := tmp_path_factory.mktemp("control") / "control.c").write_text(CONTROL)
    build_host_library([source], [], source.with_suffix(".so"))
    return ctypes.CDLL(str(source.with_suffix(".so")))


@contextmanager
def left_on(control, mode):
    clean = control.get()
    control.set(MODES[mode])
    try:
        with np.errstate(all="raise"):
            yield
            assert control.get() == MODES[mode] and np.geterr()["under"] == "raise"
    finally:
        control.set(clean)


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("reference", "flush"), ("reference", "down"), ("reference", "up"), ("cpu", "all")],
)
def test_folding_narrowing_running_and_what_is_cached(control, backend, mode):
    scales = np.repeat([1e-40, 1], 8)
    a, b = (normal(16, seed=1) * scales).astype("f4"), normal(16, seed=2)
    x = np.random.default_rng(3).standard_normal(16) * scales
    graph = "(float[16] x) => (float[16] y) {folded = Mul(a, b) y = Add(x, folded)}"
    model, expected = onnx_model(graph, a=a, b=b), (x.astype("f4") + a * b).tobytes()
    narrow = x.astype("f4")
    with left_on(control, mode):
        session = Session(model, backend=backend)
        found = [session.run({"x": given})["y"].tobytes() for given in (x, narrow)]
        with np.errstate(all="ignore"):
            assert (narrow + a * b).tobytes() != expected
    assert found == [expected] * 2
    assert Session(model, backend=backend).run({"x": x})["y"].tobytes() == expected


def test_threads_that_start_in_such_a_mode(control):
    graph = "(float[1,64,32,32] x) => (float[1,64,30,30] y) {y = Conv(x, w)}"
    model, tiny = onnx_model(graph, w=normal(64, 64, 3, 3)), normal(1, 64, 32, 32, spread=1e-41)
    tiny[..., 4:, :] = 0  # denormals are slow
    expected = Session(model, threads=1).run({"x": tiny})["y"]
    with left_on(control, "all"):
        found = Session(model, threads=2).run({"x": tiny})["y"]
    assert expected.any() and found.tobytes() == expected.tobytes()


def test_the_mode_is_restored_after_an_error(control):
    with left_on(control, "all"), pytest.raises(samebits.InvalidModelError):
        Session(b"")


def test_every_tool_writes_and_says_the_same(control, tmp_path):
    source, data = saved(tmp_path, classifier()), {"x": images(8), "y": [0, 1, 2, 3] * 2}
    quantized, converted, library = (tmp_path / x for x in ("q.tflite", "c.tflite", "library"))

    def outcome(progress=None):
        reports = [
            samebits.quantize(source, quantized, data, progress=progress),
            samebits.convert(source, converted).verification,
            samebits.evaluate([f"{quantized}@reference"], data, progress=progress).results,
            samebits.diff(f"{source}@reference", f"{quantized}@reference").findings,
            samebits.check(quantized),
            command("compile", source, "--target", "c", "-o", library).status,
        ]
        return reports, [x.read_bytes() for x in (quantized, converted, *library.glob("src/*.c"))]

    expected = outcome()
    with left_on(control, "all"):
        found = outcome(progress=lambda *_: control.set(MODES["up"]))
    assert found == expected


def test_the_coefficients_of_a_module_that_is_imported_in_such_a_mode(control):
    script = f"""
import ctypes, pickle, sys
ctypes.CDLL(sys.argv[1]).set({MODES["up"]})
from samebits.numerics import functions
pickle.dump([functions._FORMATS, functions._SIN_TAIL_64], sys.stdout.buffer)
"""
    arguments, root = [sys.executable, "-c", script, control._name], Path(*samebits.__path__).parent
    found = pickle.loads(subprocess.check_output(arguments, cwd=root))
    assert found == [functions._FORMATS, functions._SIN_TAIL_64]


@pytest.mark.parametrize("mode", ["flush", "down", "up"])
def test_a_mode_that_cannot_be_left_is_refused(control, mode, monkeypatch):
    monkeypatch.setattr(float_mode, "_select_default", lambda: lambda: None)
    with left_on(control, mode), pytest.raises(samebits.BackendError, match="floating-point mode"):
        Session(classifier())
