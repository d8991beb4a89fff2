"""The cheap forms of RESCALE, on each side of every step of the result."""

import numpy as np
import pytest

from samebits import tosa
from samebits.codegen.cpu.isa import AVX512
from samebits.codegen.operators.rescale import FloatRescale, plan_rescale
from samebits.ir import DType, Graph, TensorType, Value, constant
from tests.support import isas
from tests.support.checks import run_everywhere

_ENDS = np.array(DType.INT32.min), np.array(DType.INT32.max)


def rescaled(op, multipliers, shifts):
    """The node, and operands around each point where its result could change."""
    steps = (np.arange(-260, 260)[:, None] + 0.5) * 2.0**shifts / multipliers
    near = np.concatenate([np.round(steps) + n for n in range(-2, 3)])
    data = np.vstack([near, *(np.full(len(shifts), end) for end in _ENDS)]).clip(*_ENDS)
    x = Value(TensorType(DType.INT32, data.shape))
    y = op(x, constant(multipliers, DType.INT32), constant(shifts, DType.INT8))
    return y, data.astype(np.int32)


def is_in_floats(y):
    return isinstance(plan_rescale(y.node, *_ENDS, -128, AVX512.intrinsics), FloatRescale)


@pytest.mark.parametrize("channels", [64, pytest.param(4000, marks=pytest.mark.slow)])
def test_two_float_operations_round_as_the_integers_do(channels):
    rng, ys, inputs = np.random.default_rng(0), [], []
    for zero_point, double_round in ((-128, True), (7, True), (127, False)):
        op = tosa.Rescale(DType.INT8, output_zp=zero_point, double_round=double_round)
        multipliers = rng.integers(1 << 30, 1 << 31, channels) | 1
        y, data = rescaled(op, multipliers, rng.integers(33, 45, channels))
        ys, inputs = [*ys, y], [*inputs, data]
    assert all(map(is_in_floats, ys))
    run_everywhere(Graph.of([y.operands[0] for y in ys], ys), inputs, [isas.runnable("avx512")])


def test_a_scale_with_negative_ties_stays_in_integers():
    op, shifts = tosa.Rescale(DType.INT8, double_round=True), np.array([38])
    multipliers = [np.array([(1 << 30) + (1 << bit)]) for bit in range(30)]
    ys, inputs = zip(*(rescaled(op, multiplier, shifts) for multiplier in multipliers))
    for y, x, multiplier in zip(ys, inputs, multipliers):
        ties = (x < 0) & ((x * multiplier + (1 << 37) - (1 << 30)) % (1 << 38) == 0)
        assert is_in_floats(y) != ties.any()
    assert {is_in_floats(y) for y in ys} == {False, True}
