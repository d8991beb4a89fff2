"""The attention kernel gives the bytes of the plain operators, and stores no scores."""

import pytest

from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.operators.attention import AttentionGroup
from samebits.codegen.program import build_program
from samebits.ir import interpret
from samebits.passes.attention import hide_masked_keys
from tests.support import isas
from tests.support.checks import assert_same_bits, run_everywhere
from tests.support.guarded import GuardedProgram
from tests.support.random_attention import RandomAttention

SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12)]


@pytest.mark.parametrize("isa", isas.NAMES)
@pytest.mark.parametrize("seed", [0, *SLOW])
def test_same_bits(seed, isa):
    case = RandomAttention([seed, isas.NAMES.index(isa)], 2, hostile=True)
    run_everywhere(hide_masked_keys(case.graph), case.inputs, [isas.runnable(isa)], (1, 3))


@pytest.mark.parametrize("seed", [0, *SLOW])
def test_it_stays_inside_its_tensors(seed):
    case = RandomAttention(seed, 2, hostile=True)
    graph = hide_masked_keys(case.graph)
    program = GuardedProgram(graph, CpuTarget(isas.runnable("avx2")))
    assert program.fault(case.inputs, interpret(graph, case.inputs)) is None


@pytest.mark.parametrize("seed", [0, *SLOW])
def test_blocks_of_rows_share_their_panels(seed):
    case = RandomAttention(seed, 2, hostile=True, sizes=(110, 150, 16, 12))
    run_everywhere(hide_masked_keys(case.graph), case.inputs, [isas.runnable("avx512")], (1, 3))


def test_every_spelling_is_one_kernel():
    graph = hide_masked_keys(RandomAttention(0, 40, hostile=False).graph)
    groups = [launch.group for launch in build_program(graph, CpuTarget(GENERIC)).launches]
    assert sum(isinstance(group, AttentionGroup) for group in groups) == 40
    others = "+".join(x.title for x in groups if not isinstance(x, AttentionGroup))
    assert not {"MATMUL", "EXP", "TILE", "TRANSPOSE"} & set(others.split("+"))


def test_hiding_keys_changes_no_result_of_finite_inputs():
    case = RandomAttention(1, 30, hostile=False)
    hidden = hide_masked_keys(case.graph)
    assert_same_bits(interpret(hidden, case.inputs), interpret(case.graph, case.inputs))
