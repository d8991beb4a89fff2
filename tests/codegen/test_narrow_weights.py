"""Large constants are stored once, in the fewest bits that hold them, and give the same results."""

import numpy as np
import pytest

from samebits.codegen.constants.narrow import LARGE, narrowest
from samebits.codegen.cpu.isa import AVX2, AVX512, GENERIC, NEON
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.ir import DType
from tests.support import isas
from tests.support.checks import run_everywhere
from tests.support.marks import slow_except
from tests.support.narrow_weights import NarrowWeights

F32, F16, BF16 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16
FORMS = [(F32, F32), (F16, F32), (BF16, F32), (F16, F16), (BF16, BF16), (DType.INT4, DType.INT8)]
SHAPE = 133, 131  # neither fills a panel, and an odd count of lanes leaves half a byte of int4


@pytest.mark.parametrize(("stored", "dtype"), FORMS[:5], ids=str)
@pytest.mark.parametrize("isa", [GENERIC, AVX2, AVX512, NEON], ids=lambda isa: isa.name)
def test_a_tied_table_is_stored_once(isa, stored, dtype):
    case = NarrowWeights()
    matrix = case.weights((256, 128), stored, dtype)
    graph = case.graph([case.gather(matrix.copy()), case.fully_connected(1, matrix)])
    assert build_program(graph, CpuTarget(isa)).weights.size < 1.05 * matrix.size * stored.size


@pytest.mark.parametrize("stored", [F16, DType.INT4], ids=str)
def test_a_convolution_keeps_its_weights_narrow(stored):
    case = NarrowWeights()
    weights = case.weights((64, 2, 2, 64), stored, F32 if stored.is_float else DType.INT8)
    graph = case.graph([case.convolution((1, 14, 14, 64), weights)])
    size = build_program(graph, CpuTarget(AVX2)).weights.size
    assert size < 1.05 * weights.size * stored.bits / 8


def test_a_library_has_one_layout_for_a_matrix():
    case = NarrowWeights()
    graph = case.graph([case.matmul(3, case.weights(SHAPE, BF16, F32))])
    targets = (CpuTarget(isa, is_fallback=True) for isa in (GENERIC, AVX2, AVX512))
    assert len({tuple(build_program(graph, x).weights.by_content) for x in targets}) == 1


def test_one_number_that_does_not_fit_keeps_all_wide():
    weights = np.ones((40, LARGE), np.float32)
    for last, expected in (1, BF16), (1 + 2**-10, F16), (1 + 2**-11, F32), (65792, F32):
        weights[-1, -1] = last
        assert narrowest(weights) is expected


@pytest.mark.parametrize("isa", slow_except(["avx2"], isas.NAMES))
def test_same_bits(isa):
    case, outputs = NarrowWeights(), []
    for number, (stored, dtype) in enumerate(FORMS):
        matrix = case.weights(SHAPE, stored, dtype)
        outputs += [case.fully_connected((1, 7, 101)[number % 3], matrix), case.gather(matrix)]
    for stored in F16, BF16, F32, F16:  # equal groups share a kernel only if they are stored alike
        outputs.append(case.matmul(2, case.weights(SHAPE, stored, F32)))
    outputs.append(case.gather(case.weights(SHAPE, F16, F32)))
    for (stored, dtype), side in zip([FORMS[1], FORMS[5]] * 2, (4, 4, 13, 13)):
        weights = case.weights((70, 3, 3, 27), stored, dtype)
        outputs.append(case.convolution((1, side, side, 27), weights))
    run_everywhere(case.graph(outputs), case.inputs, [isas.runnable(isa)], threads=(1, 3))
