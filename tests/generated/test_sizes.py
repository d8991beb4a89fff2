"""A quick, seeded slice of `make generated-sizes` and `make generated-sizes-elsewhere`."""

import numpy as np
import pytest

from samebits.backends.native import chosen_isa, host_isas
from samebits.codegen.cpu.target import CpuTarget
from samebits.loader import Source
from samebits.session.specialization import Specialization
from tests.generated.sizes import check_model
from tests.generated.sizes_elsewhere import check_on
from tests.generated.targets import missing
from tests.support.guarded import GuardedProgram
from tests.support.marks import skip_if_missing, slow_case
from tests.support.onnx_models import onnx_model


@pytest.mark.parametrize("seed", [3, 10, *map(slow_case, range(20, 30))])
def test_a_few_programs_give_the_same_bytes_at_many_sizes(seed):
    isas = host_isas()
    tally = check_model(seed, isas[seed % len(isas)], count=12)
    assert seed >= 20 or tally["sizes"] >= 3 * tally["programs"] > 0


ELSEWHERE = (
    pytest.param(target, seed, marks=() if (target, seed) == ("gpu", 0) else pytest.mark.slow)
    for target in ("cortex-a53", "wasm", "gpu")
    for seed in (0, 3)  # the second is quantised
)


@pytest.mark.parametrize(("target", "seed"), list(ELSEWHERE))
def test_so_do_libraries_and_the_gpu(target, seed):
    skip_if_missing(missing(target))
    assert check_on(target, seed, count=8)["sizes"] >= 4


def test_a_transpose_of_a_length_that_guards_keep_short():
    graph = """(float[1,t,96] x) => (y, z) { y = Transpose<perm=[0,2,1]>(x)
        n = Shape<start=1, end=2>(x)  rest = Sub(four, n)  z = ConstantOfShape(rest) }"""
    source, x = Source(onnx_model(graph, four=[4])), np.arange(288, dtype="f4").reshape(1, 3, 96)
    recipe = Specialization(source.interface.inputs, {"x": x.shape}, {}, True).recipe(source, {})
    program = GuardedProgram(recipe.lower(), CpuTarget(chosen_isa(), True), recipe.symbols)
    assert program.bind([3])
    assert program.fault([x], [x.transpose(0, 2, 1), np.zeros(1, "f4")]) is None
