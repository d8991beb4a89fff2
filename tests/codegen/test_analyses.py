"""The analyses that generated code trusts, each against brute force."""

import itertools

import numpy as np
import pytest

from samebits import layers, tosa
from samebits.codegen.cpu.isa import AVX512
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.graph.peephole import apply_peepholes
from samebits.codegen.loop_ir.index import Counter, Index, flatten, unflatten
from samebits.codegen.memory import MemoryBlock, centre_blocks, plan_arena
from samebits.codegen.program import build_program
from samebits.ir import DType, Graph, Quantization, TensorType, Value, constant, interpret
from samebits.layers.arranging import take
from samebits.numerics.profiles import MICRO, ONNX
from tests.support.random_values import GraphDraws


@pytest.mark.parametrize("seed", range(40))
def test_index_arithmetic_is_that_of_integers(seed):
    rng = np.random.default_rng(seed)
    counters = [Counter(0, int(high)) for high in rng.integers(1, 9, 3)]
    steps = [
        (int(rng.integers(6)), int(rng.choice([1, 2, 3, 4, 6, 8, -3])), int(rng.integers(3)))
        for _ in range(7)
    ]

    def compute(values, at_most):
        x = values[0]
        for kind, n, other in steps:
            choices = x * n + values[other], x * 4 + values[other], x + n, x // abs(n), x % abs(n)
            x = (*choices, at_most(x, n))[kind]
        return x

    index = compute([Index.of(counter) for counter in counters], Index.at_most)
    for point in itertools.product(*(range(counter.high + 1) for counter in counters)):
        expected = compute(point, min)
        assert index.substitute(dict(zip(counters, map(Index.of, point)))) == Index.of(expected)
        assert index.low <= expected <= index.high


def test_a_reshape_and_its_inverse_leave_no_division():
    offset = Index.of(Counter(0, 7 * 5 * 3 - 1))
    assert flatten(unflatten(offset, (7, 5, 3)), (7, 5, 3)) == offset


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("centred", [False, True])
def test_blocks_that_live_together_never_overlap(seed, centred):
    rng = np.random.default_rng(seed)
    spans = [(int(first), int(first + rng.integers(9))) for first in rng.integers(0, 40, 60)]
    blocks = [
        MemoryBlock(int(rng.integers(1, 999)), first=first, last=last) for first, last in spans
    ]
    size = plan_arena(blocks)
    if centred:
        size = centre_blocks(blocks, sum(b.size for b in blocks))
        assert len({(2 * b.offset + b.size + 127) // 256 for b in blocks}) < len(blocks) / 2
    assert max(block.offset + block.size for block in blocks) <= size < sum(b.size for b in blocks)
    for a, b in itertools.combinations(blocks, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_the_shortcut_for_a_sum_is_usually_found_and_always_exact():
    rng, found = np.random.default_rng(0), 0
    every = np.arange(-128, 128, dtype="i1")
    for function in ("add", "sub") * 6:
        qa, qb, qy = (
            Quantization.of(DType.INT8, rng.uniform(0.02, 0.1), rng.integers(-128, 128))
            for _ in range(3)
        )
        a, b = (
            Value(TensorType(DType.INT8, (256, 1), qa)),
            Value(TensorType(DType.INT8, (1, 256), qb)),
        )
        graph = layers.lower(Graph.of([a, b], [layers.Binary(function, output=qy)(a, b)]), MICRO)
        shorter = apply_peepholes(graph)
        found += any(node.op.name == "MUL" for node in shorter.nodes)
        inputs = [every[:, None], every[None]]
        np.testing.assert_array_equal(interpret(shorter, inputs), interpret(graph, inputs))
    assert found >= 6


@pytest.mark.parametrize("profile", [MICRO, ONNX], ids=["micro", "onnx"])
@pytest.mark.parametrize("activation", ["silu", "nested", "gate"])
def test_a_function_of_one_int8_tensor_becomes_one_table(activation, profile):
    wide, unit = Quantization.of(DType.INT8, 0.05, 7), Quantization.of(DType.INT8, 1 / 256, -128)
    x, other = (Value(TensorType(DType.INT8, (2, 128), wide)) for _ in range(2))
    factor = layers.Unary("sigmoid", output=unit)(other if activation == "gate" else x)
    if activation == "nested":
        factor = layers.Unary("tanh", output=Quantization.of(DType.INT8, 1 / 128, 0))(factor)
    y = layers.Binary("mul", output=Quantization.of(DType.INT8, 0.03, -100))(x, factor)
    shorter = apply_peepholes(graph := layers.lower(Graph.of([x, other], [y]), profile))
    assert ([node.op.name for node in shorter.nodes] == ["TABLE"]) == (activation != "gate")
    every = np.arange(-128, 128, dtype="i1").reshape(x.shape)
    inputs = [every, every[::-1]]
    np.testing.assert_array_equal(interpret(shorter, inputs), interpret(graph, inputs))


def test_a_kernel_that_reads_through_two_indices_is_the_same_text_each_time():
    """Sets of indices are ordered by their addresses, which must decide nothing."""
    draws = GraphDraws()
    x = draws.input(np.zeros((13, 5, 17), np.float16))
    picks = constant(draws.rng.integers(13, size=(17, 2)), DType.INT32)
    table = tosa.Gather()(tosa.transpose(x, (2, 0, 1)), picks)
    graph = draws.graph([take(table, 0, np.array([3, 0, 9, 16, 4]))])
    programs = [build_program(graph, CpuTarget(AVX512)) for _ in range(20)]
    assert len({tuple(launch.code for launch in x.launches) for x in programs}) == 1
