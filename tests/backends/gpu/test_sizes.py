"""One compilation for many sizes, on the gpu back end."""

import logging
import time

import numpy as np
import pytest

from samebits import InputError, SamebitsWarning, Session
from samebits.backends.cpu import CpuExecutable
from samebits.backends.gpu import GpuExecutable
from tests.support import corpus
from tests.support.checks import assert_same_bits
from tests.support.fed_back_models import CASES
from tests.support.onnx_models import onnx_model
from tests.support.stateful_models import running_total

RANDOM = np.random.default_rng(0)
# On a device that flushes denormals, the integers stay there and the floats go to the CPU.
MIXED = onnx_model(
    """(int64[n] ids) => (float[n, n] y) {
        rows = Gather(table, ids)  sums = MatMulInteger(rows, w)  h = Cast<to = 1>(sums)
        small = Mul(h, tiny)  k = Transpose(h)  y = MatMul(small, k)
    }""",
    table=RANDOM.integers(-128, 128, (50, 8), np.int8),
    w=RANDOM.integers(-128, 128, (8, 12), np.int8),
    tiny=np.float32(1e-44),
)


def compilations(caplog):
    return sum(record.msg.startswith("compiling") for record in caplog.records)


def assert_serves_every_length(caplog):
    caplog.set_level(logging.INFO, "samebits")
    gpu, reference = Session(MIXED, backend="gpu"), Session(MIXED, backend="reference")
    for length in (5, 2, 131, 3, 4, 9, 200, 8):
        inputs = {"ids": RANDOM.integers(50, size=length)}
        assert_same_bits(gpu.run(inputs).values(), reference.run(inputs).values())
    with pytest.raises(InputError, match="77"):
        gpu.run({"ids": np.array([1, 2, 3, 4, 5, 77])})
    assert compilations(caplog) == 1


def test_one_program_serves_every_length(device, caplog):
    assert_serves_every_length(caplog)


def test_so_does_one_that_is_partly_on_the_cpu(flushing, caplog):
    with pytest.warns(SamebitsWarning, match="kernels run on the CPU"):
        assert_serves_every_length(caplog)


def test_auto_chooses_for_each_size_with_one_program_and_one_state(device, monkeypatch, caplog):
    """By this clock the GPU takes a fixed time, and the CPU a time for each element."""
    costs, used = [], []

    def timed(kind, cost):
        def run(self, inputs, run=kind.run):
            costs.append(cost(inputs[0].size))
            used.append(kind)
            return run(self, inputs)

        monkeypatch.setattr(kind, "run", run)

    session = Session(running_total(), backend="auto")
    reference = Session(running_total(), backend="reference")
    timed(CpuExecutable, lambda size: size)
    timed(GpuExecutable, lambda size: 30)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(costs))
    caplog.set_level(logging.INFO, "samebits")
    for length in (3, 200, 5, 300, 4, 150):
        inputs = {"x": [1] * length}
        assert_same_bits(session.run(inputs).values(), reference.run(inputs).values())
        assert used[-1] is (GpuExecutable if length > 30 else CpuExecutable)
    assert caplog.text.count("auto uses") == 2
    assert compilations(caplog) <= 2  # one for each side, unless the cache has it


@pytest.mark.slow
@pytest.mark.parametrize("floats", ["default", "portable"])
@pytest.mark.parametrize("backend", ["gpu", "auto"])
@pytest.mark.parametrize("name", ["group query", "concat"])
def test_a_growing_cache_is_not_compiled_for_each_length(device, name, backend, floats, caplog):
    case, options = CASES[name], {"state": CASES[name].state, "floats": floats}
    cpu = Session(case.model, **options)
    runs = case.runs(1, [3, 1, 1, 1, 2, 1, 1, 1])
    expected = [cpu.run(inputs) for inputs in runs]
    session = Session(case.model, backend=backend, **options)
    caplog.set_level(logging.INFO, "samebits")
    for inputs, outputs in zip(runs, expected):
        assert_same_bits(session.run(inputs).values(), outputs.values())
    assert caplog.text.count("kernels for OpenCL") <= 2  # for an empty cache, and for any other


def _sentences():
    for batch, length in (1, 9), (1, 5), (3, 17), (2, 2), (1, 1), (2, 70):
        ids = RANDOM.integers(1000, 9000, (batch, length))
        mask = np.arange(length) <= RANDOM.integers(length, size=(batch, 1))
        yield {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": ids * 0}


def _images():
    for batch, *sides in (1, 96, 128), (1, 160, 64), (2, 64, 64), (1, 32, 32), (1, 224, 192):
        yield {"input": 255 * RANDOM.random((batch, 3, *sides), "f4")}


@pytest.mark.slow
@pytest.mark.parametrize("floats", ["default", "portable"])
@pytest.mark.parametrize(
    ("find", "name", "calls"),
    [(corpus.exported, "minilm", _sentences), (corpus.model, "yunet_n_dynamic", _images)],
)
def test_a_real_model_is_compiled_once(device, find, name, calls, floats, caplog):
    caplog.set_level(logging.INFO, "samebits")
    cpu, *others = (Session(find(name), backend=x, floats=floats) for x in ("cpu", "gpu", "auto"))
    for inputs in calls():
        expected = cpu.run(inputs)
        for session in others:
            assert_same_bits(session.run(inputs).values(), expected.values())
    assert "specialising" not in caplog.text
