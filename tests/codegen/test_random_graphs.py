"""Compiled code gives the reference's bytes, whatever the instruction set and thread count."""

import pytest

from samebits.codegen import loops
from samebits.ir import DType
from tests.support import isas
from tests.support.checks import run_everywhere
from tests.support.random_graphs import RandomGraph

DTYPES = [DType.INT8, DType.FLOAT32, DType.INT8, DType.UINT8, DType.FLOAT16, DType.INT8]
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 200))]


@pytest.mark.parametrize("isa", isas.NAMES)
@pytest.mark.parametrize("seed", SEEDS)
def test_same_bits(seed, isa, monkeypatch):
    monkeypatch.setattr(loops, "PARALLEL_COST", 0)  # or these small kernels would use one thread
    case = RandomGraph(seed, DTYPES[seed % len(DTYPES)])
    run_everywhere(case.graph, case.inputs, [isas.runnable(isa)], threads=(1, 2, 3))
