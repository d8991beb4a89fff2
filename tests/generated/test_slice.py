"""A quick, seeded slice of `make generated`."""

import inspect

import pytest

from samebits import tosa
from samebits.ir import Op
from samebits.ir.regions import all_nodes
from tests.generated import pinned
from tests.generated.cases import chain, layers
from tests.generated.targets import differences, missing
from tests.support.marks import skip_if_missing, slow_case
from tests.support.random_chains import FUNCTIONS
from tests.support.random_values import ELEMENT_TYPES

QUICK = ["cortex-a53", "cortex-m55", "wasm", "gpu", "clang", "avx2"]
OTHERS = ["i8mm", "cortex-m4", "riscv64", "hexagon", "gcc", "gcc-avx2", "clang-avx2", "avx512vnni"]
OTHERS += ["gpu-candidates"]


@pytest.mark.parametrize("target", [*QUICK, *map(slow_case, OTHERS)])
def test_same_bytes(target):
    skip_if_missing(missing(target))
    first = 100 * [*QUICK, *OTHERS].index(target)  # other seeds on each, to cover more in all
    names = [f"pinned:{name}" for name in pinned.CASES]
    names += [f"chain:{first + n}" for n in range(24)] + [f"layers:{first + n}" for n in range(2)]
    assert differences([*names, f"attention:{first}"], [target]) == []


_SLOWLY = ["avx2", "cortex-a53", "wasm", "cortex-m4", "gcc", "avx512vnni"]


@pytest.mark.parametrize("target", ["cortex-m55", "gpu", *map(slow_case, _SLOWLY)])
def test_same_bytes_under_portable_floats(target, request):
    skip_if_missing(missing(target))
    if target == "gpu":
        request.getfixturevalue("like_a_phone")
    first = 100 * [*QUICK, *OTHERS].index(target)
    names = [*(f"chain:{first + n}" for n in range(8)), "layers:1", f"attention:{first}"]
    names += ["pinned:comparisons_with_nan", "pinned:signalling_nan_against_a_constant"]
    assert differences([f"portable:{name}" for name in names], [target]) == []


def test_every_operator_and_element_type_is_generated():
    cases = [*map(chain, range(2000)), *map(layers, range(60))]
    nodes = [node for case in cases for node in all_nodes(case.graph)]
    classes = {x for x in vars(tosa).values() if inspect.isclass(x) and issubclass(x, Op)}
    lowered_away = {tosa.Annotate, tosa.Sizes, tosa.Iota}  # `test_sizes` has the last two
    missed = {x for x in classes - lowered_away if not any(isinstance(n.op, x) for n in nodes)}
    assert missed == set()
    assert set(FUNCTIONS) - {node.op for node in nodes if type(node.op) is tosa.Function} == set()
    assert {x.dtype for case in cases for x in case.graph.parameters} == set(ELEMENT_TYPES)
