"""One program for lists of any length, and of none, between guard pages."""

import re
from dataclasses import replace

import numpy as np
import pytest

from samebits import Session
from samebits.backends.native import host_isas
from samebits.codegen.cpu.target import CpuTarget
from samebits.loader import Source
from samebits.session.specialization import MAY_BE_EMPTY, Specialization
from tests.support.guarded import GuardedProgram
from tests.support.marks import slow_except
from tests.support.onnx_models import onnx_model

CONSTANTS = {
    **{f"n{n}": [n] for n in (0, 1, 2, 4, 6, 20)},
    "scalar": 0,
    "order": [2, 0, 3, 1],
    "cubes": [-1, 2, 2],
    "rows": [-1, 4],
    "twice": [1, 2],
    "sides": [0, 1, 0, -1],
    "row": np.float32([1, -2, 0.5, 0]),
    "table": np.arange(16, dtype=np.float32).reshape(4, 4),
}
# Each makes Y from X, and perhaps from the second list. All have four columns. T and U are its own.
STARTS = [
    "Y = Identity(X)",
    "Y = Concat<axis=0>(X, other)",
    "Y = Concat<axis=0>(other, X, other)",
    "T = Slice(X, n0, n20, n0) Y = Concat<axis=0>(T, other)",
    "T = Shape<end=1>(X) U = Concat<axis=0>(T, n20) K = ReduceMin(U) Y, I = TopK<axis=0>(X, K)",
]
STEPS = [
    "Y = Sigmoid(X)",
    "T = Greater(X, row) Y = Where(T, X, row)",
    "Y = Softmax(X)",
    "T = ReduceMax(X, n1) Y = Sub(X, T)",
    "Y = CumSum(X, scalar)",
    "Y = Gather<axis=1>(X, order)",
    "T = ArgMax<axis=1, keepdims=0>(X) Y = Gather(table, T)",
    "T = ArgMax<axis=1>(X) U = GatherElements<axis=1>(X, T) Y = Mul(U, row)",
    "T = Reshape(X, cubes) U = Transpose<perm=[0,2,1]>(T) Y = Reshape(U, rows)",
    "T = Transpose(X) U = Neg(T) Y = Transpose(U)",
    "T = Tile(X, twice) Y = Slice(T, n2, n6, n1)",
    "Y = Pad(X, sides)",
    "Y, I = TopK(X, n4)",
]
COUNTS = [(5, 7), (0, 3), (3, 0), (0, 0), (1, 1), (17, 0), (0, 33), (65, 16)]


def generated(seed):
    rng, nodes = np.random.default_rng(seed), []
    for at, step in enumerate([STARTS[seed % len(STARTS)], *rng.choice(STEPS, 4)]):
        names = {"X": f"x{at}", "Y": f"x{at + 1}"} | {own: f"{own}{at}" for own in "TUKI"}
        nodes.append(re.sub(r"\b[A-Z]\b", lambda found, names=names: names[found[0]], step))
    graph = f"(float[a,4] x0, float[b,4] other) => (x1, x3, x5) {{ {' '.join(nodes)} }}"
    return onnx_model(graph, **CONSTANTS)


@pytest.mark.parametrize("seed", slow_except([0, 1], range(30)))
def test_one_program_serves_every_count(seed):
    source, rng = Source(model := generated(seed)), np.random.default_rng(seed)
    reference, isa = Session(model, backend="reference"), host_isas()[seed % len(host_isas())]
    declared = [replace(x, shape=(MAY_BE_EMPTY, 4)) for x in source.interface.inputs]
    shapes = {x.name: (count, 4) for x, count in zip(declared, COUNTS[0])}
    recipe = Specialization(declared, shapes, {}, free=True).recipe(source, {})
    program = GuardedProgram(recipe.lower(), CpuTarget(isa, True), recipe.symbols)
    for counts in COUNTS:
        inputs = {x.name: rng.standard_normal((n, 4), np.float32) for x, n in zip(declared, counts)}
        expected = list(reference.run(inputs).values())
        assert program.bind(counts), counts
        assert (fault := program.fault(inputs.values(), expected)) is None, f"{counts}: {fault}"
