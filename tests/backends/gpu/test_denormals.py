"""A kernel may stay on a device that flushes only if no denormal can arise in it."""

import numpy as np
import pytest

from samebits import tosa
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.ir import DType, Graph
from tests.backends.gpu.devices import run_on_gpu, square, tensor
from tests.support.random_graphs import RandomGraph


def real(x):
    return tosa.cast(x, DType.FLOAT32)


def scaled(x, *factors):
    return tosa.mul(scaled(x, *factors[1:]), factors[0]) if factors else real(x)


CASES = {
    "requantising": (DType.INT32, False, lambda x: tosa.cast(scaled(x, 1e-5), DType.INT8)),
    "dividing integers": (DType.INT8, False, lambda x: tosa.divide(real(x), 3.0)),
    "float16 products": (DType.FLOAT16, False, square),
    "a sum of integers": (DType.INT8, False, lambda x: tosa.Reduce("SUM", 2)(scaled(x, 0.1))),
    "one kernel later": (DType.INT8, False, lambda x: square(scaled(x, 0.1))),
    "three kernels later": (DType.INT8, True, lambda x: square(square(square(scaled(x, 0.1))))),
    "a float32 operand": (DType.FLOAT32, True, lambda x: tosa.greater(x, 0.0)),
    "a denormal constant": (DType.INT8, True, lambda x: tosa.add(real(x), 1e-40)),
    "two small factors": (DType.INT8, True, lambda x: scaled(x, 1e-20, 1e-20)),
    "cancelling": (DType.INT8, True, lambda x: tosa.sub(scaled(x, 1e-35), 1.0001e-35)),
    "a large divisor": (DType.INT8, True, lambda x: tosa.divide(real(x), 3e38)),
    "a long product": (DType.INT8, True, lambda x: tosa.Reduce("PRODUCT", 2)(scaled(x, 0.1))),
    "exp": (DType.INT8, True, lambda x: tosa.exp(real(x))),
}


@pytest.mark.parametrize("name", CASES)
def test_what_needs_denormals(name):
    dtype, needed, function = CASES[name]
    x = tensor(dtype, 1, 64, 64)
    assert (
        DeviceProgram(Graph.of([x], [function(x)]), ~Capability.DENORMALS).leaves_device == needed
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_same_bits_on_a_device_that_flushes(flushing, seed):
    case = RandomGraph(seed, [DType.FLOAT16, DType.INT8][seed % 2])
    tiny = [x * np.float16(1e-4) if x.dtype.kind == "f" else x for x in case.inputs]
    run_on_gpu(case.graph, case.inputs, tiny)
