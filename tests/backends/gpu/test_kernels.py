"""The device gives the reference's bytes, with its own instructions and with the fallbacks."""

import re

import numpy as np
import pytest

from samebits import tosa
from samebits.backends.toolchain.opencl_host import DIRECTORY
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.ir import DType, Graph, State, constant
from tests.backends.gpu.devices import faulty_driver, run_on_gpu, sides, tensor
from tests.support.marks import slow_except
from tests.support.random_graphs import RandomGraph
from tests.tosa.test_control_flow import collatz_steps

DTYPES = [DType.INT8, DType.FLOAT32, DType.UINT8, DType.FLOAT16, DType.BFLOAT16]
SEEDS = slow_except([0, 1], range(40))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(device, seed):
    case = RandomGraph(seed, DTYPES[seed % len(DTYPES)])
    run_on_gpu(case.graph, case.inputs)


def pairs(edges, dtype, count=20_000):
    """Every pair of edge cases, then random bits, then those with their high bits cleared."""
    rng, edges = np.random.default_rng(0), np.array(edges, dtype)
    bits = np.dtype(f"u{edges.itemsize}")
    noise = rng.integers(0, np.iinfo(bits).max, (2, count), bits, endpoint=True)
    small = noise >> rng.integers(0, 8 * edges.itemsize, noise.shape).astype(bits)
    grid = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return list(np.hstack([grid, noise.view(dtype), small.view(dtype)]))


@pytest.fixture
def simple_instructions(pocl, monkeypatch):
    monkeypatch.setenv("SAMEBITS_GPU_WITHOUT", "divide,sqrt,int64")


def test_divide_and_square_root_in_integers(simple_instructions):
    tiny, huge = np.finfo("f4").smallest_subnormal, np.finfo("f4").max
    sizes = [0, tiny, 3 * tiny, 2.0**-126, 2.0**-126 - tiny, 0.5, 1, 2, 3, 4, huge, np.inf, np.nan]
    inputs = pairs([*sizes, *np.negative(sizes)], "f4")
    a, b = (tensor(DType.FLOAT32, *x.shape) for x in inputs)
    graph = Graph.of([a, b], [tosa.divide(a, b), tosa.sqrt(a)])
    assert sides(run_on_gpu(graph, inputs)) == ["gpu"]


@pytest.mark.parametrize("emulated", [False, True])
def test_64_bit_integers(device, emulated, request):
    if emulated:
        request.getfixturevalue("simple_instructions")
    inputs = pairs(
        [0, 1, -1, 31, 32, 33, 63, 2**31, 2**32 - 1, -(2**32), 2**63 - 1, -(2**63)], "i8"
    )
    a, b = (tensor(DType.INT64, 1, *x.shape) for x in inputs)
    narrow = [tosa.cast(x, DType.INT32) for x in (a, b)]
    multiplier, shift = tosa.bitwise_and(narrow[1], 2**31 - 1), tosa.bitwise_and(narrow[1], 31)
    rescale = tosa.Rescale(DType.INT32, double_round=True)
    results = [
        *(f(a, b) for f in (tosa.add, tosa.sub, tosa.mul, tosa.intdiv, tosa.maximum, tosa.minimum)),
        *(f(a, b) for f in (tosa.logical_left_shift, tosa.logical_right_shift, tosa.bitwise_xor)),
        *(tosa.ArithmeticRightShift(round=True)(a, b), tosa.absolute(a), tosa.clz(a)),
        *(tosa.cast(f(a, b), DType.INT64) for f in (tosa.greater_equal, tosa.equal)),
        tosa.cast(
            rescale(narrow[0], multiplier, tosa.cast(tosa.add(shift, 20), DType.INT8)), a.dtype
        ),
    ]
    graph = Graph.of([a, b], [tosa.concat(results, 0)])
    assert sides(run_on_gpu(graph, [x[None] for x in inputs])) == ["gpu"]


def test_every_float16_converts_both_ways(device):
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    with np.errstate(invalid="ignore"):
        midpoints = (halves.astype("f4") + np.roll(halves, 1).astype("f4")) / 2
    a, b = tensor(DType.FLOAT16, halves.size), tensor(DType.FLOAT32, halves.size)
    graph = Graph.of([a, b], [tosa.cast(a, DType.FLOAT32), tosa.cast(b, DType.FLOAT16)])
    run_on_gpu(graph, [halves, midpoints])


_PRODUCTS = "(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)"
_DOT_PRODUCTS = {
    "cl_arm_integer_dot_product_int8": (
        f"#define cl_arm_integer_dot_product_int8 1\n#define arm_dot(a, b) {_PRODUCTS}\n"
    ),
    "cl_qcom_dot_product8": (
        "#define cl_qcom_dot_product8 1\n"
        f"int products(char4 a, uchar4 b) {{ return {_PRODUCTS}; }}\n"
        "#define qcom_dot8_acc(a, b, sum) add_sat(products(as_char4(a), as_uchar4(b)), sum)\n"
    ),
    "cl_khr_integer_dot_product": (
        "#define __opencl_c_integer_dot_product_input_4x8bit_packed 1\n"
        f"int products(char4 a, char4 b) {{ return {_PRODUCTS}; }}\n"
        "#define dot_4x8packed_ss_int(a, b) products(as_char4(a), as_char4(b))\n"
    ),
}


@pytest.mark.parametrize(
    "extension",
    [
        "cl_arm_integer_dot_product_int8",
        pytest.param("cl_khr_integer_dot_product", marks=pytest.mark.slow),
        pytest.param("cl_qcom_dot_product8", marks=pytest.mark.slow),
    ],
)
def test_dot_product_extensions(pocl, extension, tmp_path, monkeypatch):
    """PoCL has none, so the driver adds each as a macro."""
    driver = faulty_driver(tmp_path, prelude=_DOT_PRODUCTS[extension], extension=extension)
    monkeypatch.setenv("SAMEBITS_OPENCL", str(driver))
    rng, x = np.random.default_rng(0), tensor(DType.INT8, 1, 5, 5, 8)
    weights = constant(rng.integers(-128, 128, (11, 3, 3, 8)), DType.INT8)
    convolve = tosa.Conv(tosa.Window(padding=((1, 1), (1, 1))), input_zp=-7)
    graph = Graph.of([x], [convolve(x, weights, constant(np.arange(11), DType.INT32))])
    executable = run_on_gpu(graph, [rng.integers(-128, 128, x.shape, "i1")])
    assert "dot_product" not in executable.placement.device.lacks
    assert "sb_dot8" in DeviceProgram(graph, Capability.NONE).opencl


def test_loops_branches_and_state(device):
    start, total = tensor(DType.INT32), tensor(DType.INT32)
    steps = collatz_steps(start, total)
    state = State("total", np.array(1000, "i4"), total, steps)
    graph = Graph({"start": start}, {"total": steps}, (state,))
    executable = run_on_gpu(graph, *([np.array(n, "i4")] for n in (27, 1, 6)))
    executable.reset()
    assert executable.run([np.array(27, "i4")]) == [1111]


def test_python_and_c_number_the_capabilities_alike():
    defined = re.findall(r"#define SB_(\w+) (0x\w+)", (DIRECTORY / "capabilities.h").read_text())
    assert {name: int(bits, 16) for name, bits in defined} == {c.name: c for c in Capability}


@pytest.mark.parametrize("offset", [-(2**33), pytest.param(2**33, marks=pytest.mark.slow)])
def test_sums_that_leave_32_bits_at_either_end(device, offset):
    x, ones = tensor(DType.INT16, 1, 1, 1, 4), np.ones((4, 1, 1, 4), np.int8)
    bias = constant([offset, 0, 1, -1], DType.INT48)
    outputs = [tosa.Conv()(x, constant(ones), bias)]
    outputs.append(tosa.DepthwiseConv()(x, constant(ones[0, ..., None]), bias))
    run_on_gpu(Graph.of([x], outputs), [np.full(x.shape, -300, np.int16)])
