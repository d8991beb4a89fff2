import pytest

from samebits.backends import cpu
from samebits.codegen import loops
from samebits.codegen.cpu import depthwise, prologues, rows


@pytest.fixture(autouse=True)
def _treat_small_kernels_as_large(monkeypatch):
    monkeypatch.setattr(loops, "PARALLEL_COST", 0)
    monkeypatch.setattr(cpu, "THREADED_COST", 0)
    monkeypatch.setattr(rows, "_LEAST_BYTES", 0)
    monkeypatch.setattr(prologues, "_LEAST_BYTES", 0)
    monkeypatch.setattr(depthwise, "_FETCHED_BYTES", 0)
