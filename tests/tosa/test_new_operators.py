"""An operator needs only its definition: each writer then handles it, or refuses it by name."""

from dataclasses import dataclass

import pytest

from samebits import formats, tosa
from samebits.errors import UnsupportedError
from samebits.formats.onnx.writer import onnx_file
from samebits.formats.tflite.writer import write_tflite
from samebits.formats.tosa.export import export_module
from samebits.ir import DType, Op, TensorType, interpret
from samebits.layers import lower
from samebits.numerics.profiles import MICRO
from tests.formats.tosa.graphs import graph_of, noise
from tests.support.checks import assert_same_bits, run_everywhere

X = noise("f4", 3, 19)
softsign = tosa.Function("softsign", tosa.FLOATS, lambda x: x / (1 + abs(x)))


@dataclass(frozen=True)
class ArgMin(Op):
    def infer(self, x):
        return TensorType(DType.INT64, x.shape[:-1])


@pytest.mark.parametrize("write", [write_tflite, onnx_file])
def test_a_new_function_runs_and_is_written(write):
    graph, expected = graph_of(softsign, [X]), [X / (1 + abs(X))]
    assert_same_bits(run_everywhere(graph, [X]), expected)
    written = formats.parse(write(graph).content).read()
    assert_same_bits(interpret(lower(written, MICRO), [X]), expected)


@pytest.mark.parametrize(
    ("op", "write"),
    [
        (softsign, export_module),
        *((ArgMin(), write) for write in (onnx_file, export_module, write_tflite)),
    ],
)
def test_a_writer_without_a_rule_refuses_by_name(op, write):
    with pytest.raises(UnsupportedError, match=op.name):
        write(graph_of(op, [X]))
