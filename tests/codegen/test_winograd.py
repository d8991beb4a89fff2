"""Winograd's form gives the plain sums, right up to the limits at which it is refused."""

import numpy as np
import pytest

from samebits import tosa
from samebits.codegen.cpu import winograd
from samebits.codegen.cpu.dots import choose_dot
from samebits.codegen.cpu.tiling import Filter
from samebits.ir import DType, Graph, TensorType, Value, constant
from tests.support import isas
from tests.support.checks import run_everywhere

SAME = tosa.Window(padding=((1, 1), (1, 1)))


def convolution(shape, weights, **attributes):
    x, bias = Value(TensorType(DType.INT8, shape)), np.arange(len(weights), dtype="i4") * 999
    return x, tosa.Conv(**attributes)(x, constant(weights.astype("i1")), constant(bias))


def is_chosen(y, isa):
    filter = Filter.of(y.node)
    return winograd.suits(y.node, filter, isa, choose_dot(isa, DType.INT8, filter.weights))


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_ragged_edges_channels_and_bands(isa):
    rng, isa = np.random.default_rng(0), isas.runnable(isa)
    uneven = tosa.Window(padding=((0, 2), (2, 0)))
    cases = [
        ((2, 19, 22, 17), 21, {"window": SAME, "input_zp": -128}),
        ((1, 45, 41, 32), 40, {"input_zp": 5, "weight_zp": -128}),
        ((3, 31, 3, 64), 48, {"window": uneven, "input_zp": 127}),
    ]
    inputs, outputs = zip(
        *(
            convolution(shape, rng.integers(-128, 128, (count, 3, 3, shape[3])), **attributes)
            for shape, count, attributes in cases
        )
    )
    assert all(is_chosen(y, isa) for y in outputs)
    data = [rng.choice([-128, 127, -1, 60], x.shape).astype("i1") for x in inputs]
    run_everywhere(Graph.of(inputs, outputs), data, [isa], threads=(1, 3))


@pytest.mark.parametrize(("channels", "exact"), [(227, True), (228, False)])
def test_the_largest_sums_that_leave_room_for_the_scale(channels, exact):
    isa = isas.runnable("avx2")
    x, y = convolution((1, 8, 8, channels), np.full((32, 3, 3, channels), -128), window=SAME)
    assert is_chosen(y, isa) == exact
    run_everywhere(Graph.of([x], [y]), [np.full(x.shape, -128, "i1")], [isa])
