"""The schedules that only some shapes get give the reference's bytes."""

import numpy as np
import pytest

from samebits import tosa
from samebits.codegen.cpu import prologues, winograd
from samebits.codegen.cpu.dense import DenseKernel, choose_tile
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import AVX2, AVX512, AVX512_VNNI
from samebits.codegen.cpu.microkernels import (
    FLOATS,
    MaskedMicrokernel,
    SlidingMicrokernel,
    choose_microkernel,
)
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.memory import WEIGHTS
from samebits.codegen.program import build_program
from samebits.ir import DType, Graph, TensorType, Value, constant
from samebits.ir.floats import portable_floats
from samebits.tools.compile.platforms import platform_named
from tests.generated.cases import case_named, joined
from tests.generated.targets import differences, missing
from tests.support import isas, schedules
from tests.support.checks import assert_same_bits, run_everywhere
from tests.support.guarded import GuardedProgram
from tests.support.marks import skip_if_missing, slow_except
from tests.support.random_values import GraphDraws
from tests.tools.compile import table
from tests.tools.compile.machines import MACHINES, usual_machines
from tests.tools.compile.samples import Sample

ALL_NAMES = [*schedules.NAMES, *schedules.FURTHER_NAMES]
CASES = [f"schedule:{name}" for name in ALL_NAMES]


@pytest.fixture(autouse=True)
def _fuse_small_producers(monkeypatch):
    monkeypatch.setattr(prologues, "_UNCACHED_BYTES", 0)


@pytest.mark.parametrize("isa", isas.NAMES)
@pytest.mark.parametrize("name", schedules.NAMES)
def test_same_bits(name, isa):
    case = schedules.Case(name)
    run_everywhere(case.graph, case.inputs, [isas.runnable(isa)], threads=(1, 3))


@pytest.mark.parametrize("isa", slow_except(["avx2"], isas.NAMES))
@pytest.mark.parametrize("name", schedules.FURTHER_NAMES)
def test_same_bits_in_further_cases(name, isa):
    test_same_bits(name, isa)


def test_top_k_copies_its_values_under_portable_floats():
    with portable_floats(True):
        test_same_bits("lines", "avx2")


@pytest.mark.slow
@pytest.mark.parametrize("contract", ["", "portable:"])
@pytest.mark.parametrize("isa", isas.X86)
def test_same_bits_between_guard_pages(isa, contract):
    sample = joined([case_named(contract + name) for name in CASES])
    program = GuardedProgram(sample.model.graph, CpuTarget(isas.runnable(isa)))
    assert program.fault(sample.inputs, sample.expected) is None


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["gcc-avx2", "gcc-avx512vnni", "gcc-arm64"])
def test_same_bits_from_gcc(machine):
    skip_if_missing(missing(machine))
    if (isa := MACHINES[machine].isa) in isas.X86 and not isas.is_native(isa):
        pytest.skip(f"the processor lacks {isa}")
    assert differences(CASES, [machine]) == []


def test_the_cases_with_producers_fuse_them():
    program = build_program(schedules.Case("fused_producers").graph, CpuTarget(AVX512_VNNI))
    assert all(launch.group.fused_producer for launch in program.launches)


def test_an_integer_products_epilogue_is_fused_through_a_reshape():
    first, _ = build_program(schedules.Case("reshaped_epilogue").graph, CpuTarget(AVX2)).launches
    assert first.group.title == "CONV2D+CAST+MUL+RESHAPE+ADD"


def test_operands_that_differ_only_by_row_do_not_make_a_kernel_transpose():
    x, *others = (Value(TensorType(DType.FLOAT32, (32, n))) for n in (32, 1, 1))
    graph = Graph.of([x, *others], [tosa.mul(tosa.sub(x, others[0]), others[1])])
    (launch,) = build_program(graph, CpuTarget(AVX2)).launches
    assert "shuffle" not in launch.code


def test_a_convolution_computes_a_light_pass_before_it():
    launches = build_program(schedules.Case("prologues").graph, CpuTarget(AVX2)).launches
    assert [x.group.title for x in launches if not x.group.anchor] == ["TRANSPOSE", "SIGMOID"]


def test_a_float_depthwise_layer_packs_nothing_unless_its_padding_counts():
    launches = build_program(schedules.Case("direct_depthwise").graph, CpuTarget(AVX2)).launches
    assert [bool(x.kernel.scratch) for x in launches] == [False] * 5 + [True] * 2


def test_the_passes_over_rows_share_a_kernel():
    assert len(build_program(schedules.Case("row_passes").graph, CpuTarget(AVX2)).launches) == 2


def check_under_emulation(names, target):
    """Each case is a model of one library."""
    machines = usual_machines(target)
    skip_if_missing(machines[0].missing)
    cases = {name: schedules.Case(name) for name in names}
    samples = [Sample.of_graph(name, case.graph, case.inputs) for name, case in cases.items()]
    for machine, sample, result, _ in table.run(machines, platform_named(target), samples):
        try:
            assert_same_bits(result.outputs, sample.expected)
        except AssertionError as error:
            error.add_note(f"in {sample.model.name} on {machine.name}")
            raise


@pytest.mark.slow
@pytest.mark.parametrize("target", ["linux-arm64", "wasm"])
def test_same_bits_on_emulated_processors(target):
    check_under_emulation(ALL_NAMES, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("name", ALL_NAMES)
def test_same_bits_on_boards_with_room_for_one_case(name, target):
    check_under_emulation([name], target)


@pytest.mark.parametrize(
    ("shape", "stride", "dilation", "padding"),
    [((4, 4, 2), 1, 20_000, 20_000), ((3, 3, 16), 10_000, 1, 10_000), ((65, 65, 256), 1, 36, 36)],
)
def test_rows_that_no_tap_meets_are_not_packed(shape, stride, dilation, padding):
    window = tosa.Window((stride,) * 2, (dilation,) * 2, ((padding, padding),) * 2)
    x, weights = Value(TensorType(DType.FLOAT32, (1, *shape))), np.ones((2, 3, 3, shape[2]), "f4")
    graph = Graph.of([x], [tosa.Conv(window)(x, constant(weights), constant([0], DType.FLOAT32))])
    assert build_program(graph, CpuTarget(AVX2)).scratch_size < 4 << 20
    data = np.random.default_rng(0).standard_normal(x.shape, "f4")
    run_everywhere(graph, [data], [isas.runnable("avx2")])


def test_the_cases_with_few_outputs_share_their_vectors(monkeypatch):
    folds, folded = [], Filter.folded
    monkeypatch.setattr(Filter, "folded", lambda self, n: folds.append(n) or folded(self, n))
    case = schedules.Case("few_outputs")
    build_program(case.graph, CpuTarget(AVX512_VNNI))
    assert len(folds) == len(case.graph.outputs)


def dense_kernels(name, monkeypatch):
    kernels, use = [], DenseKernel.use
    monkeypatch.setattr(DenseKernel, "use", lambda x, *tile: kernels.append(x) or use(x, *tile))
    build_program(schedules.Case(name).graph, CpuTarget(AVX512_VNNI))
    return kernels


def test_the_cases_with_padding_skip_it_unless_it_counts(monkeypatch):
    strided, narrow, finite, others = dense_kernels("skipped_padding", monkeypatch)
    assert strided._skips_columns and finite._skips_columns and not others.skips_padding
    assert narrow.skips_padding and isinstance(narrow.ukernel, SlidingMicrokernel)


def test_the_cases_for_shared_vectors_share_them(monkeypatch):
    kernels = dense_kernels("shared_vectors", monkeypatch)
    assert [x.groups < x.filter.groups for x in kernels] == [True] * 2 + [False] * 4
    assert [x.filter.apart > 0 for x in kernels[2:5]] == [True] * 3
    assert isinstance(kernels[5].ukernel, MaskedMicrokernel)


def takes_winograds_form(y, isa=AVX2):
    filter = Filter.of(y.node)
    microkernel = choose_microkernel(isa, DType.INT8, filter.weights, depthwise=False, reused=True)
    return winograd.suits(y.node, filter, isa, microkernel)


def test_the_cases_for_winograds_form_take_it():
    results = schedules.Case("winograd").graph.results
    assert all(map(takes_winograds_form, results))
    assert takes_winograds_form(results[-1], AVX512_VNNI)


def test_transformed_weights_stop_at_a_total(monkeypatch):
    draws = GraphDraws()
    x, bias = draws.input(draws.ordinary((1, 16, 16, 32), DType.INT8)), constant([0], DType.INT32)
    filters = draws.ordinary((4, 32, 3, 3, 32), DType.INT8)
    graph = draws.graph(tosa.Conv()(x, constant(each), bias) for each in filters)
    plain, transformed = filters[0].nbytes, 8 * filters[0].nbytes
    monkeypatch.setattr(winograd, "MOST_STORED", 2 * transformed + plain)
    program = build_program(graph, CpuTarget(AVX2, expands_weights=True))
    sizes = [max(x.size for x in y.operands if x.region == WEIGHTS) for y in program.launches]
    assert sizes == [transformed, transformed, plain, plain]


@pytest.mark.parametrize(("channels", "fits"), [(227, True), (228, False)])
def test_winograds_form_is_refused_once_a_scaled_sum_could_overflow(channels, fits):
    x = Value(TensorType(DType.INT8, (1, 10, 10, channels)))
    weights = np.full((32, 3, 3, channels), -128, np.int8)
    y = tosa.Conv()(x, constant(weights), constant([0], DType.INT32))
    assert takes_winograds_form(y) == fits
    run_everywhere(Graph.of([x], [y]), [np.full(x.shape, -128, np.int8)], [isas.runnable("avx2")])


@pytest.mark.parametrize("rows", [37, 58])
def test_weights_beyond_the_first_cache_are_not_read_again_for_every_two_rows(rows):
    assert choose_tile(AVX512, FLOATS, rows, channels=1536, depth=576).rows >= 4


@pytest.mark.parametrize(("channels", "shape"), [(2, (2,)), (4, (4,)), (4, (64, 1)), (5, (64, 1))])
def test_the_compiler_ends_on_a_few_bytes_that_repeat_through_a_vector(channels, shape):
    x = Value(TensorType(DType.UINT8, (64, channels)))
    amounts = np.resize(np.arange(7), shape)
    graph = Graph.of(
        [x], [tosa.logical_right_shift(x, amounts), tosa.logical_left_shift(x, amounts)]
    )
    data = np.random.default_rng(0).integers(0, 256, x.shape, np.uint8)
    run_everywhere(graph, [data], [isas.runnable("avx512vnni")])
