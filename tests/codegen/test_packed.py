"""Every kernel for packed weights gives the reference's bytes."""

import itertools

import numpy as np
import pytest

from samebits import Session, tosa
from samebits.codegen.cpu.isa import AVX2, ISAS
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.ir import DType, TensorType, Value, constant
from samebits.ir.floats import portable_floats
from samebits.loader import Source
from samebits.session.specialization import Specialization
from samebits.tools.compile.platforms import platform_named
from tests.backends.gpu.devices import run_on_gpu, sides
from tests.support import isas
from tests.support.checks import assert_same_bits, run_everywhere
from tests.support.guarded import GuardedProgram
from tests.support.marks import skip_if_missing
from tests.support.onnx_models import onnx_model
from tests.support.packed_products import PackedProducts
from tests.tools.compile import table
from tests.tools.compile.machines import usual_machines
from tests.tools.compile.samples import Sample


def every_microkernel(draws):
    """Each width of weights under both rules, with rows for every height of tile."""
    for bits, integer in itertools.product((2, 4, 8), (False, True)):
        x = draws.activations(draws.pick([19, 23]), 75, DType.FLOAT32)
        yield draws.product(x, 70, bits, 32, integer, draws.pick([None, "each"]))


@pytest.mark.parametrize("isa", isas.NAMES)
def test_same_bits(isa):
    draws = PackedProducts(isas.NAMES.index(isa))
    x = draws.activations(10, 64, DType.FLOAT32)
    usual = (draws.product(x, 40, bits, 32, integer=True) for bits in (4, 8))
    graph = draws.graph([*usual, draws.random_product(), draws.random_product()])
    run_everywhere(graph, draws.inputs, [isas.runnable(isa)], threads=(1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("isa", isas.NAMES)
def test_same_bits_in_every_form(isa):
    draws = PackedProducts(100 + isas.NAMES.index(isa))
    graph = draws.graph([*every_microkernel(draws), *(draws.random_product() for _ in range(16))])
    run_everywhere(graph, draws.inputs, [isas.runnable(isa)], threads=(1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx2", "gpu"])
def test_same_bits_under_portable_floats(target, request):
    draws = PackedProducts(200)
    with portable_floats():
        graph = draws.graph(
            [*every_microkernel(draws), *(draws.random_product() for _ in range(6))]
        )
    inputs = list(map(draws.made_small, draws.inputs))
    if target == "gpu":
        request.getfixturevalue("like_a_phone")
        assert sides(run_on_gpu(graph, inputs)) == ["gpu"]
    else:
        run_everywhere(graph, inputs, [isas.runnable(target)])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["linux-arm64", "riscv64", "wasm", "cortex-m4"])
def test_same_bits_on_emulated_processors(target):
    machines, draws = usual_machines(target), PackedProducts()
    skip_if_missing(machines[0].missing)
    graph = draws.graph([*every_microkernel(draws), *(draws.random_product() for _ in range(4))])
    sample = Sample.of_graph("packed", graph, draws.inputs)
    for _, _, result, _ in table.run(machines, platform_named(target), [sample]):
        assert_same_bits(result.outputs, sample.expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_fit(bits):
    """Weights of all ones meet activations of 127 and of -127, where 16-bit sums would clip."""
    draws = PackedProducts()
    y = draws.product(draws.activations(2, 256, DType.FLOAT32), 8, bits, 256, integer=True)
    inputs = [np.repeat(np.float32([[1], [-1]]), 256, axis=1)]
    run_everywhere(draws.graph([y]), inputs, [isas.runnable("avx2")])


def test_every_instruction_set_reads_the_same_weights():
    draws = PackedProducts()
    x = draws.activations(1, 64, DType.FLOAT32)
    graph = draws.graph(draws.product(x, 70, 4, 32, integer) for integer in (False, True))
    blobs = (build_program(graph, CpuTarget(isa)).weights for isa in ISAS.values())
    assert len({b"".join(blob.pieces()) for blob in blobs}) == 1


def test_layers_that_share_a_schedule_keep_their_own_parameters():
    draws = PackedProducts()
    x, types = draws.activations(1, 64, DType.FLOAT32), ["bfloat16", "float16", "float32"] * 2
    graph = draws.graph(draws.product(x, 64, 4, 32, True, "each", scales) for scales in types)
    assert len({x.kernel for x in build_program(graph, CpuTarget(AVX2)).launches}) == 3
    run_everywhere(graph, draws.inputs, [isas.runnable("avx2")])


@pytest.mark.parametrize(
    ("integer", "size", "zero_points", "scales"),
    [(True, 32, None, "bfloat16"), (False, 16, "each", "float32"), (True, 70, "each", "float16")],
)
def test_a_tied_table_is_stored_once(integer, size, zero_points, scales):
    draws = PackedProducts()
    x = draws.activations(1, 70, DType.FLOAT32)
    y = draws.product(x, 500, 4, size, integer, zero_points, scales)
    alone = build_program(draws.graph([y]), CpuTarget(AVX2)).weights.size
    draws.values.append(indices := Value(TensorType(DType.INT32, (1, 6))))
    draws.inputs.append(np.int32([[0, 499, 17, 255, -3, 2**31 - 1]]))
    tables = [constant(x.literal.reshape(1, 500, -1)) for x in y.operands[1:3]]
    graph = draws.graph([y, *(tosa.Gather()(table, indices) for table in tables)])
    assert build_program(graph, CpuTarget(AVX2)).weights.size < alone + tables[1].type.nbytes
    run_everywhere(graph, draws.inputs, [isas.runnable("avx2")])


@pytest.mark.parametrize("level", [0, 4])
def test_one_program_serves_any_count_of_rows(level):
    rng, isa = np.random.default_rng(0), isas.runnable("avx2")
    product = f"com.microsoft.MatMulNBits<K=40, N=20, block_size=32, accuracy_level={level}>"
    model = onnx_model(
        f"(float[rows,40] x) => (y) {{ p = {product}(x, weights, scales) y = Relu(p) }}",
        weights=rng.integers(256, size=(20, 2, 16), dtype=np.uint8),
        scales=rng.standard_normal((20, 2), np.float32),
    )
    source, reference = Source(model), Session(model, backend="reference")
    recipe = Specialization(source.interface.inputs, {"x": (9, 40)}, {}, free=True).recipe(
        source, {}
    )
    program = GuardedProgram(recipe.lower(), CpuTarget(isa, True), recipe.symbols)
    for rows in (*range(1, 14), 44, 45, 66, 67, 133):
        x = rng.standard_normal((rows, 40), np.float32)
        assert program.bind([rows])
        assert program.fault([x], list(reference.run({"x": x}).values())) is None, rows
