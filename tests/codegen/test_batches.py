"""A batch runs in several passes only where that cannot change the result."""

import secrets

import numpy as np
import pytest

from samebits import tosa
from samebits.backends import cpu
from samebits.backends.executable import Recipe
from samebits.codegen import memory
from samebits.codegen.graph import batches
from samebits.ir import DType, Graph, TensorType, Value, constant, interpret
from samebits.ir.sizes import symbol
from samebits.ir.symbols import Symbols
from tests.support.checks import assert_same_bits, run_everywhere
from tests.support.random_graphs import RandomGraph

SHAPE = 4, 2, 4, 3
ROWS = constant(np.arange(4, dtype="f4").reshape(4, 1, 1, 1))
MIXING = {
    "a sum over the batch": lambda x: tosa.sub(x, tosa.Reduce("SUM", 0)(x)),
    "a reversed batch": tosa.Reverse(0),
    "a constant for each row": lambda x: tosa.add(x, ROWS),
    "a batch that moves inwards": lambda x: tosa.transpose(x, (2, 1, 0, 3)),
    "joined batches": lambda x: tosa.concat([x, tosa.exp(x)], 0),
    "a repeated batch": tosa.Tile((2, 1, 1, 1)),
    "a padded batch": lambda x: tosa.pad(x, [(2, 0), (0, 0), (0, 0), (0, 0)]),
    "some rows": lambda x: tosa.slice_axis(x, 0, 1, 3),
    "a window over rows": lambda x: tosa.MaxPool((2, 1), tosa.Window(padding=((1, 0), (0, 0))))(
        tosa.reshape(x, (1, 8, 4, 3))
    ),
    "every row with every row": lambda x: tosa.add(
        tosa.reshape(x, (96, 1)), tosa.reshape(x, (1, 96))
    ),
    "rows as weights": lambda x: tosa.MatMul()(
        tosa.reshape(x, (1, 8, 12)), tosa.reshape(x, (1, 12, 8))
    ),
}


@pytest.fixture(autouse=True)
def _split_small_batches(monkeypatch):
    monkeypatch.setattr(memory, "_CACHED_BYTES", 1)


@pytest.mark.parametrize("case", MIXING)
def test_rows_that_meet_are_kept_together(case):
    x = Value(TensorType(DType.FLOAT32, SHAPE))
    assert batches.split_batch(Graph.of([x], [tosa.exp(x)]))[1] == 4
    assert batches.split_batch(Graph.of([x], [MIXING[case](tosa.exp(x))]))[1] == 1


def any_batch():
    symbols = Symbols()
    return symbols, Value(TensorType(DType.FLOAT32, (symbol(symbols, "n", 4, 1, 99), *SHAPE[1:])))


@pytest.mark.parametrize("case", MIXING)
def test_so_are_those_of_a_batch_that_varies(case):
    _, x = any_batch()
    assert batches.batch_symbol(Graph.of([x], [tosa.exp(x)])) == 0
    assert batches.batch_symbol(Graph.of([x], [MIXING[case](tosa.exp(x))])) is None


def test_a_batch_that_varies_runs_in_passes_unless_its_size_is_used():
    symbols, x = any_batch()
    assert batches.batch_symbol(Graph.of([x], [tosa.mul(x, x.shape[0])])) is None
    graph = Graph.of([x], [tosa.Reduce("SUM", 2)(tosa.exp(x))])
    executable = cpu.CpuExecutable(Recipe(secrets.token_hex(), lambda: graph, symbols))
    for batch in (6, 1, 5):
        assert executable.bind([batch]) is None and len(executable._passes) == batch
        values = np.random.default_rng(0).standard_normal((batch, *SHAPE[1:]), "f4")
        expected = tosa.Reduce("SUM", 2)(tosa.exp(constant(values))).data
        assert_same_bits(executable.run([values]), [expected])


def test_the_passes_of_random_graphs_add_up_to_the_whole():
    split = 0
    for seed in range(90):
        case = RandomGraph(seed, (DType.INT8, DType.FLOAT32)[seed % 2], chains=1, sizes=(1, 2, 5))
        part, passes = batches.split_batch(case.graph)
        if passes > 1:
            split += 1
            results = [interpret(part, [x]) for x in np.split(case.inputs[0], passes)]
            joined = [np.concatenate(parts, None) for parts in zip(*results)]
            assert_same_bits(joined, [y.ravel() for y in interpret(case.graph, case.inputs)])
    assert split > 10


def test_the_threads_are_chosen_for_the_whole_batch(monkeypatch):
    x = Value(TensorType(DType.FLOAT32, (16, 4, 8192)))
    recipe = Recipe(secrets.token_hex(), lambda: Graph.of([x], [tosa.exp(x)]))
    one_pass = sum(
        instruction["shared_cost"] for instruction in cpu.CpuExecutable(recipe).instructions
    )
    monkeypatch.setattr(cpu, "THREADED_COST", 2 * one_pass)
    assert one_pass and cpu.CpuExecutable(recipe, threads=2).threads == 2


def test_the_cpu_back_end_runs_every_pass():
    x, y = (Value(TensorType(DType.FLOAT32, shape)) for shape in (SHAPE, (4, 1, 1, 1)))
    graph = Graph.of([x, y], [tosa.add(x, y), tosa.Reduce("SUM", 2)(x), x])
    assert batches.split_batch(graph)[1] == 4
    rng = np.random.default_rng(0)
    run_everywhere(graph, [rng.standard_normal(v.shape, "f4") for v in (x, y)])
