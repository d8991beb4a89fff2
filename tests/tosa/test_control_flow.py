import numpy as np
import pytest

from samebits import tosa
from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.backends.reference import ReferenceExecutable
from samebits.ir import DType, Graph, State, TensorType, Value, constant
from tests.support.checks import run_everywhere


def integers(*shape):
    return Value(TensorType(DType.INT32, shape))


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (1, 1), (10, 55), (200, -552082539)])
def test_a_loop_may_swap_what_it_carries(count, expected):
    limit = integers()
    zero, one = constant(0, DType.INT32), constant(1, DType.INT32)
    _, fibonacci, _ = tosa.while_loop(
        lambda i, a, b: [tosa.greater(limit, i)],
        lambda i, a, b: [tosa.add(i, 1), b, tosa.add(a, b)],
        [zero, zero, one],
    )
    assert run_everywhere(Graph.of([limit], [fibonacci]), [np.array(count, "i4")]) == [expected]


def collatz_steps(start, counted):
    def step(n, steps):
        (following,) = tosa.cond_if(
            tosa.equal(tosa.bitwise_and(n, 1), 0),
            lambda: [tosa.intdiv(n, 2)],
            lambda: [tosa.add(tosa.mul(n, 3), 1)],
        )
        return [following, tosa.add(steps, 1)]

    return tosa.while_loop(lambda n, _: [tosa.greater(n, 1)], step, [start, counted])[1]


def test_a_branch_inside_a_loop_counts_collatz_steps():
    steps = collatz_steps(start := integers(), constant(0, DType.INT32))
    assert run_everywhere(Graph.of([start], [steps]), [np.array(27, "i4")]) == [111]


@pytest.mark.parametrize("backend", [ReferenceExecutable, CpuExecutable])
def test_state_lasts_until_reset(backend):
    x, total = integers(2), integers(2)
    state = State("total", np.array([10, 20], "i4"), total, tosa.add(total, x))
    executable = backend(Recipe("running total", lambda: Graph({"x": x}, {"y": total}, (state,))))
    seen = [executable.run([np.array([1, 2], "i4")])[0].tolist() for _ in range(2)]
    executable.reset()
    seen.append(executable.run([np.array([1, 2], "i4")])[0].tolist())
    assert seen == [[10, 20], [11, 22], [10, 20]]
