"""Compiled code gives the reference's bytes, whatever the instruction set and thread count."""

import numpy as np
import pytest

from samebits import tosa
from samebits.codegen.cpu import prologues, target
from samebits.codegen.program import build_program
from samebits.ir import DType, Graph, TensorType, Value, constant
from tests.support import isas
from tests.support.checks import run_everywhere
from tests.support.marks import slow_except
from tests.support.random_graphs import RandomGraph

DTYPES = [
    DType.INT8,
    DType.FLOAT32,
    DType.UINT8,
    DType.FLOAT16,
    DType.INT8,
    DType.INT8,
    DType.BFLOAT16,
]


def check(seed, names):
    case = RandomGraph(seed, DTYPES[seed % len(DTYPES)])
    run_everywhere(case.graph, case.inputs, list(map(isas.runnable, names)), threads=(1, 2, 7))


@pytest.mark.parametrize("isa", isas.NAMES)
@pytest.mark.parametrize("seed", range(4))
def test_same_bits(seed, isa):
    check(seed, [isa])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 140))
def test_same_bits_in_further_graphs(seed):
    """The sets share one run of the reference. The test above says which cannot run here."""
    check(seed, filter(isas.can_run, isas.NAMES))


@pytest.mark.parametrize(
    ("isa", "dtype"),
    [*((isa, DType.FLOAT32) for isa in isas.X86), ("avx512vnni", DType.INT8)],
)
@pytest.mark.parametrize("seed", slow_except([0], [0, 5, 6, 8, 9, 11]))
def test_a_pointwise_layer_may_feed_a_depthwise_one(seed, isa, dtype, monkeypatch):
    monkeypatch.setattr(prologues, "_UNCACHED_BYTES", 0)
    monkeypatch.setattr(RandomGraph, "STEPS", [lambda self, x: self.depthwise(self.pointwise(x))])
    case, runnable = RandomGraph(seed, dtype, chains=4, depth=1), isas.runnable(isa)
    assert any(
        s.group.fused_producer
        for s in build_program(case.graph, target.CpuTarget(runnable)).launches
    )
    run_everywhere(case.graph, case.inputs, [runnable], threads=(1, 3))


def test_a_fused_producer_makes_each_row_that_a_long_stride_needs(monkeypatch):
    monkeypatch.setattr(prologues, "_UNCACHED_BYTES", 0)
    data = np.random.default_rng(0).integers(-128, 128, (3, 19, 5, 8), np.int8)
    x, bias = Value(TensorType(DType.INT8, data[:1].shape)), constant([0], DType.INT32)
    total = tosa.Conv()(x, constant(data[1, :8, :1, None]), bias)
    between = tosa.Rescale(DType.INT8)(total, constant(1, DType.INT32), constant(9, DType.INT8))
    y = tosa.DepthwiseConv(tosa.Window((7, 1)))(between, constant(data[2, :5, ..., None]), bias)
    run_everywhere(Graph.of([x], [y]), [data[:1]], [isas.runnable("avx512vnni")])


@pytest.mark.parametrize(
    "counts", [[12], pytest.param(range(1, 34), marks=pytest.mark.slow)], ids=["12", "all"]
)
def test_depthwise_channels_that_fill_part_of_a_vector(counts):
    """Loads of 12 bytes can crash clang: see `SB_LOAD`."""
    rng, window = np.random.default_rng(0), tosa.Window(padding=((1, 1), (1, 1)))
    for channels in counts:
        data = [rng.integers(-128, 128, (1, 3, width, channels), np.int8) for width in (4, 7)]
        xs = [Value(TensorType(DType.INT8, x.shape)) for x in data]
        weights = constant(rng.integers(-128, 128, (3, 3, channels, 1), np.int8))
        bias = constant([0], DType.INT32)
        ys = [tosa.DepthwiseConv(window, -110)(x, weights, bias) for x in xs]
        run_everywhere(Graph.of(xs, ys), data, [isas.runnable("avx512vnni")])
