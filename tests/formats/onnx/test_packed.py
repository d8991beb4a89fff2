"""Products with packed weights against ONNX Runtime, and against those with float weights."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from samebits import InvalidModelError, Session
from samebits.backends.native import host_isas
from samebits.codegen.cpu.isa import AVX2, AVX512
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from tests.formats.onnx.nodes import assert_agrees, fixed, floats, integers, node
from tests.support.checks import assert_same_bits

OUTPUTS = 21


def product(x, bits, size, zero_points=None, level=0):
    """The model, and its weights as floats."""
    depth, per_byte = x.shape[-1], 8 // bits
    grid = OUTPUTS, -(-depth // size)
    stored = integers(np.uint8, *grid, size, high=(1 << bits) - 1)
    scales, zeros, given = floats(*grid).astype(x.dtype), np.full(grid, 1 << bits - 1), None

    def packed(values):
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % per_byte)])
        fields = values.reshape(*values.shape[:-1], -1, per_byte) << np.arange(0, 8, bits)
        return fixed(fields.sum(axis=-1), np.uint8)

    if zero_points == "packed":
        given = packed(zeros := integers(np.uint8, *grid, high=(1 << bits) - 1))
    elif zero_points == "float":
        given = fixed(zeros := (floats(*grid) + zeros).astype(x.dtype))
    sizes = {"K": depth, "N": OUTPUTS, "bits": bits, "block_size": size, "accuracy_level": level}
    case = node("com.microsoft.MatMulNBits", x, packed(stored), fixed(scales), given, **sizes)
    real = (stored - zeros[..., None].astype(np.float32)) * scales[..., None]
    return case, real.reshape(OUTPUTS, -1)[:, :depth].T.astype(x.dtype)


def run(case):
    return list(Session(case.model, backend="reference").run(case.inputs).values())


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("size", "depth"), [(16, 40), (32, 96), (128, 300), (256, 256)])
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None), (2, "packed")],
)
def test_agrees_with_onnx_runtime(bits, zero_points, size, depth, level):
    """The usual bound for floats is far below the error of quantising the activations."""
    if level and (isa := AVX512 if bits == 2 else AVX2) not in host_isas():
        pytest.skip(f"without {isa.name}, ONNX Runtime may quantise in another way, or not at all")
    x = floats(2, 3, depth)
    x[0, 1, :size] = 0
    case, _ = product(x, bits, size, zero_points, level)
    assert_agrees(case.model, case.inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_float_rule_gives_the_bits_of_float_weights(bits, zero_points, dtype):
    x = floats(3, 75).astype(dtype)
    case, weights = product(x, bits, 32, zero_points)
    assert_same_bits(run(case), run(node("MatMul", x, fixed(weights))))


def test_one_vector_whose_length_is_free():
    x = floats(40)
    case, _ = product(x, 4, 32, level=4)
    model = onnx.load_from_string(case.model)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "depth"
    assert_same_bits(list(Session(model, backend="cpu").run(case.inputs).values()), run(case))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_a_table_of_four_bits_stays_packed(dtype):
    table, scales = fixed(integers(np.int8, 100, 64, low=0, high=7), dtype), fixed(floats(100, 2))
    case = node("com.microsoft.GatherBlockQuantized", table, [3, 7], scales, block_size=32)
    graph = Source(case.model).recipe({"x1": (2,)}, {}).lower()
    assert max(x.type.nbytes for node in graph.nodes for x in node.inputs) == 100 * 64 // 2


def test_a_block_that_cannot_be_quantised():
    x = np.tile(floats(1, 64), (5, 1))
    x[0, :32], x[1, :32], x[2, :32], x[3, 5], x[4, 40] = 0, 1e-37, 1e-45, np.inf, np.nan
    (y,) = run(product(x, 4, 32, level=4)[0])
    assert np.isfinite(y[0]).all() and (y[:3] == y[0]).all() and np.isnan(y[3:]).all()


@pytest.mark.parametrize("wrong", [{"K": 48}, {"N": 4}, {"block_size": 0}, {"block_size": 32}])
def test_sizes_that_do_not_fit(wrong):
    operands = floats(2, 32), fixed(integers(np.uint8, 5, 2, 8)), fixed(floats(5, 2))
    sizes = {"K": 32, "N": 5, "block_size": 16} | wrong
    with pytest.raises(InvalidModelError, match="MatMulNBits"):
        run(node("com.microsoft.MatMulNBits", *operands, **sizes))


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights_are_those_of_onnx_runtime(quant_type):
    """A product with the identity shows each weight. The last block and byte are not full."""
    x, codes = np.eye(27, dtype=np.float32), integers(np.uint8, 122)
    sizes = {"K": 27, "N": 9, "block_size": 16, "quant_type": quant_type}
    case = node("com.microsoft.MatMulBnb4", x, fixed(codes), fixed(floats(16)), **sizes)
    assert np.array_equal(run(case), OnnxRuntime(case.model).run(case.inputs))
