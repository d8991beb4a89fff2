import pytest

from samebits.backends import cpu
from samebits.codegen.cpu import depthwise, prologues, rows
from samebits.codegen.loop_ir import loops


@pytest.fixture(autouse=True)
def _treat_small_kernels_as_large(monkeypatch):
    monkeypatch.setattr(loops, "PARALLEL_COST", 0)
    monkeypatch.setattr(cpu, "THREADED_COST", 0)
    monkeypatch.setattr(rows, "_LEAST_BYTES", 0)
    monkeypatch.setattr(prologues, "_LEAST_BYTES", 0)
    monkeypatch.setattr(depthwise, "_FETCHED_BYTES", 0)
