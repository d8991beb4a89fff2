"""The gpu and auto back ends from Python and from the command line."""

import ctypes
import logging
import time

import pytest

from samebits import BackendError, InputError, SamebitsWarning, Session
from samebits.backends import opencl
from samebits.backends.cpu import CpuExecutable
from samebits.backends.gpu import GpuExecutable
from samebits.codegen.opencl import source
from samebits.inputs.files import random_inputs
from tests.backends.gpu.devices import faulty_driver
from tests.backends.gpu.models import integer_model, mixed_model
from tests.support.checks import assert_same_bits
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.stateful_models import running_total


def assert_runs_like_the_reference(model, **options):
    session = Session(model, **options)
    inputs = random_inputs(session.inputs)
    expected = Session(model, backend="reference").run(inputs)
    assert_same_bits(session.run(inputs).values(), expected.values())


@pytest.fixture
def no_device(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMEBITS_OPENCL", str(tmp_path / "absent.so"))


@pytest.fixture
def model_file(tmp_path):
    (path := tmp_path / "mixed.tflite").write_bytes(mixed_model())
    return path


def test_no_device_is_a_clear_error(no_device, model_file):
    done = samebits("run", model_file, "--backend", "gpu")
    assert done.status == 2
    assert "has no device" in done.stderr
    assert "use the cpu back end" in done.stderr


def test_auto_needs_no_device(no_device):
    assert_runs_like_the_reference(integer_model(), backend="auto")


@pytest.mark.parametrize(("slowed", "winner"), [(CpuExecutable, "gpu"), (GpuExecutable, "cpu")])
def test_auto_keeps_the_faster(device, slowed, winner, monkeypatch, caplog):
    run, delays = slowed.run, []

    def slow_run(self, inputs):
        delays.append(100)
        return run(self, inputs)

    clock = time.perf_counter
    monkeypatch.setattr(slowed, "run", slow_run)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    with caplog.at_level(logging.INFO, "samebits"):
        assert_runs_like_the_reference(integer_model(), backend="auto")
    assert f"auto uses {winner}" in caplog.text


def test_a_model_that_is_too_large_for_a_gpu_is_left_to_the_cpu(device, monkeypatch):
    model = onnx_model("(float[77] x) => (float[77] y) { y = Neg(x) }")
    monkeypatch.setattr(source, "_MAX_REGION", 100)
    with pytest.raises(BackendError, match=r"over 4 GiB\. Use --backend cpu\."):
        Session(model, backend="gpu")
    assert_runs_like_the_reference(model, backend="auto")


def test_wrong_settings_are_refused(monkeypatch):
    monkeypatch.setenv("SAMEBITS_GPU_WITHOUT", "denorms")
    with pytest.raises(InputError, match="denormals"):
        Session(integer_model(), backend="gpu")


def test_a_session_warns_of_what_stays_on_the_cpu(flushing):
    with pytest.warns(SamebitsWarning, match="run on the CPU .* flushes denormals"):
        assert_runs_like_the_reference(mixed_model(), backend="gpu")


def test_inspect_shows_each_part(flushing, model_file):
    report = samebits("inspect", model_file, "--backend", "gpu", "--json").json["gpu"]
    assert [(part["where"], part["bytes_from_device"]) for part in report["parts"]] == [
        ("gpu", 0),
        ("cpu", 64),
    ]
    assert (
        "the device flushes denormals" in samebits("inspect", model_file, "--backend", "gpu").stdout
    )


def test_bench_tells_copying_from_launching_and_computing(device, tmp_path):
    (path := tmp_path / "integer.tflite").write_bytes(integer_model())
    found = samebits("bench", path, "--backend", "gpu", "--seconds", 0, "--json").json
    assert {kernel["candidate"] for kernel in found["kernels"]} == {"plain"}
    times = found["gpu"]
    assert times["copy"] > 0 and times["compute"] > 0 and times["launch"] >= 0 and times["cpu"] == 0


def test_a_failed_build_is_an_error_with_its_log_and_leaks_nothing(pocl, tmp_path, monkeypatch):
    driver = faulty_driver(tmp_path, prelude="#define k0 k0 oops\n")
    monkeypatch.setenv("SAMEBITS_OPENCL", str(driver))
    opencl.chosen_device()
    live = ctypes.c_int.in_dll(ctypes.CDLL(str(driver)), "live")
    assert live.value == 1  # the device's context
    with pytest.raises(BackendError, match=r"(?s)cannot build the kernels.*error"):
        Session(integer_model(), backend="gpu")
    assert live.value == 1


def test_a_damaged_binary_is_built_again(device, tmp_path):
    def open_and_close():
        address = opencl.host().sb_gpu_open(
            None, device.name.encode(), 0, bytes(tmp_path), opencl.SbGpuError()
        )
        assert address
        opencl.host().sb_gpu_close(address)

    open_and_close()
    (binary,) = tmp_path.iterdir()
    written = binary.stat().st_mtime_ns
    open_and_close()
    assert binary.stat().st_mtime_ns == written
    damaged = binary.read_bytes()[:-100] + bytes(range(100))
    binary.write_bytes(damaged)
    open_and_close()
    assert binary.read_bytes() != damaged


@pytest.mark.parametrize("backend", ["gpu", "auto"])
def test_state_follows_the_shapes(device, backend):
    session = Session(running_total(), backend=backend)
    found = [session.run({"x": [1] * length})["y"].tolist() for length in (2, 3, 3, 2)]
    assert found == [[1, 1], [3, 3, 3], [6, 6, 6], [9, 9]]
