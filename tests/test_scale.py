"""Long graphs and large weights, judged by counting. `make bench-size` has times and sizes."""

import cProfile
import inspect
import pstats
import sys
import tracemalloc

import numpy as np
import pytest

import samebits
from benchmarks import model_size
from samebits import Session, content
from samebits.backends import native, weights
from samebits.codegen import memory
from samebits.codegen.constants import packing
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.memory.tight_plan import plan_tightly
from samebits.codegen.program import build_program
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from tests.support.checks import assert_same_bits
from tests.support.long_models import SHAPES, long_model
from tests.support.onnx_models import onnx_model


def lowered(model):
    source = Source(model)
    return source.to_tosa(source.model.read())


def growth(work, small, large):
    """How many times as many functions `work` calls for the larger of two arguments."""
    counts = []
    for argument in (small, small, large):  # the first round imports
        profile = cProfile.Profile()
        profile.runcall(work, argument)
        counts.append(pstats.Stats(profile).total_calls)
    return counts[2] / counts[1]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", ["onnx", pytest.param("tflite", marks=pytest.mark.slow)])
def test_importing_takes_linear_work(format, shape):
    assert growth(lowered, *(long_model(format, shape, n) for n in (24, 120))) < 5.5


def test_so_does_a_quantise_that_must_climb_a_long_way():
    def model(count):
        joins = " ".join(f"t{n + 1} = Concat<axis = 0>(t{n}, t0)" for n in range(count))
        graph = f"(float[1] t0) => (uint8[] y) {{{joins} y = QuantizeLinear(t{count}, s)}}"
        return onnx_model(graph, s=np.float32(1))

    assert growth(lambda model: Source(model).model.read(), model(24), model(120)) < 5.5


def test_so_does_compiling_a_very_wide_join():
    graphs = (lowered(long_model("onnx", "fan", count)) for count in (70, 210))
    assert growth(lambda graph: build_program(graph, CpuTarget(GENERIC)), *graphs) < 3.3


def test_which_keeps_its_order():
    model = long_model("onnx", "fan", 70)
    reference, cpu = (Session(model, backend=name) for name in ("reference", "cpu"))
    inputs = random_inputs(cpu.inputs)
    assert_same_bits(cpu.run(inputs).values(), reference.run(inputs).values())


def test_so_does_planning_for_tensors_that_are_all_live():
    def plan(count):
        blocks = [memory.MemoryBlock(16, first=at, last=count) for at in range(count)]
        assert plan_tightly(blocks, 16, {}) == 16 * count

    assert growth(plan, 100, 500) < 7  # n log n


def test_and_for_lifetimes_inside_each_other():
    def plan(count):
        sizes = np.random.default_rng(0).integers(1, 1000, count).tolist()
        blocks = [
            memory.MemoryBlock(n, first=at, last=2 * count - at) for at, n in enumerate(sizes)
        ]
        assert memory.plan_arena(blocks, 1) == sum(sizes)

    assert growth(plan, 100, 500) < 7  # n log n


def test_a_merged_layer_remembers_every_source_once_and_in_order():
    (node,) = Source(long_model("onnx", "merging", 1200)).model.read().nodes
    assert node.sources == tuple(f"t{at}" for at in range(1, 1201))


@pytest.mark.parametrize("suffix", [".tflite", pytest.param(".tosa", marks=pytest.mark.slow)])
def test_nothing_recurses_along_the_graph(suffix, tmp_path):
    output, limit = tmp_path / f"model{suffix}", sys.getrecursionlimit()
    samebits.convert(long_model("onnx", "ladder", 3), output)  # imports need a deep stack
    sys.setrecursionlimit(len(inspect.stack(0)) + 80)
    try:
        assert samebits.convert(long_model("onnx", "ladder", 150), output).verification.passed
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.slow
@pytest.mark.parametrize("form", model_size.FORMS)
@pytest.mark.parametrize(("width", "layers"), [(1024, 9), (3072, 1)])
def test_weights_are_never_held_whole(form, width, layers, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "HELD_BYTES", 1 << 20)
    monkeypatch.setattr(packing, "_GATHERED_BYTES", 8 << 20)
    monkeypatch.setattr(weights, "_READ_BYTES", 1 << 20)
    path = model_size.write_large_model(tmp_path, form, width, layers, "float32")
    inputs, outputs = {"x0": np.ones((1, width), "f4")}, []
    lowered(path), native.runtime_library()  # which import what is needed
    for backend in ("reference", "cpu", "cpu"):
        tracemalloc.start()
        try:
            outputs.append(Session(path, backend=backend).run(inputs)[f"x{layers}"].tobytes())
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 18 << 20, backend  # half of them
    assert len(set(outputs)) == 1
