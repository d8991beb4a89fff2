import pytest

from samebits.backends import cpu
from samebits.codegen import loops


@pytest.fixture(autouse=True)
def _share_small_kernels_between_threads(monkeypatch):
    monkeypatch.setattr(loops, "PARALLEL_COST", 0)
    monkeypatch.setattr(cpu, "THREADED_COST", 0)
