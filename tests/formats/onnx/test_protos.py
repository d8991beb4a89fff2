"""The reader does without the `onnx` package, and gets what the package would give."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

from samebits.formats.onnx.tensors import Tensors
from samebits.ir import DType


def test_the_package_has_the_same_classes_if_it_is_imported_later():
    script = """
import sys
from samebits.formats.onnx import protos
assert "onnx" not in sys.modules
import onnx
assert all(getattr(protos, name) is getattr(onnx, name) for name in protos.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", [x.numpy for x in DType if x.storage is x], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_tensor_is_read_as_the_package_reads_it(dtype, shape):
    numbers = np.resize([-128, -1, 0, 1, 127, 255], shape).astype(dtype)
    listed = helper.make_tensor("x", helper.np_dtype_to_tensor_dtype(dtype), shape, numbers)
    for tensor in (listed, numpy_helper.from_array(numbers)):
        np.testing.assert_array_equal(Tensors().array(tensor), numbers, strict=True)
