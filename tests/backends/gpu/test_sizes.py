"""One compilation for many sizes, on the gpu back end."""

import logging

import numpy as np
import pytest

from samebits import InputError, SamebitsWarning, Session
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

RANDOM = np.random.default_rng(0)
# On a device that flushes denormals, the integers stay there and the floats go to the CPU.
MIXED = onnx_model(
    """(int64[n] ids) => (float[n, n] y) {
        rows = Gather(table, ids)  sums = MatMulInteger(rows, w)  h = Cast<to = 1>(sums)
        small = Mul(h, tiny)  k = Transpose(h)  y = MatMul(small, k)
    }""",
    table=RANDOM.integers(-128, 128, (50, 8), np.int8),
    w=RANDOM.integers(-128, 128, (8, 12), np.int8),
    tiny=np.float32(1e-44),
)


def assert_serves_every_length(caplog):
    caplog.set_level(logging.INFO, "samebits")
    gpu, reference = Session(MIXED, backend="gpu"), Session(MIXED, backend="reference")
    for length in (5, 2, 131, 3, 4, 9, 200, 8):
        inputs = {"ids": RANDOM.integers(50, size=length)}
        assert_same_bits(gpu.run(inputs).values(), reference.run(inputs).values())
    with pytest.raises(InputError, match="77"):
        gpu.run({"ids": np.array([1, 2, 3, 4, 5, 77])})
    assert sum(record.msg.startswith("compiling") for record in caplog.records) == 1


def test_one_program_serves_every_length(device, caplog):
    assert_serves_every_length(caplog)


def test_so_does_one_that_is_partly_on_the_cpu(flushing, caplog):
    with pytest.warns(SamebitsWarning, match="kernels run on the CPU"):
        assert_serves_every_length(caplog)
