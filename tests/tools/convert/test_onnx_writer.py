"""Every TOSA operator and layer, written to ONNX and run in ONNX Runtime, against our reference."""

import numpy as np
import onnx
import pytest

from samebits import layers
from samebits.formats.onnx.writer import onnx_file
from samebits.ir import Graph, Value, constant, interpret
from samebits.numerics.profiles import MICRO
from samebits.runners.onnxruntime import OnnxRuntime
from tests.tools.convert.test_writer import CASES as SHARED
from tests.tools.convert.test_writer import assert_agree

CASES = dict(SHARED)


def written(build, *arrays):
    """The file, its inputs and our own outputs."""
    inputs = {f"x{at}": Value(constant(x).type) for at, x in enumerate(arrays)}
    results = build(*inputs.values())
    results = [results] if isinstance(results, Value) else results
    graph = Graph(inputs, {f"y{at}": y for at, y in enumerate(results)})
    expected = interpret(layers.lower(graph, MICRO), arrays)
    return onnx_file(graph, profile=MICRO), dict(zip(inputs, map(np.asarray, arrays))), expected


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_computes_what_we_do(name):
    file, inputs, expected = written(*CASES[name])
    onnx.checker.check_model(file.content, full_check=True)
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        assert_agree(OnnxRuntime(file.content, level=level).run(inputs), expected)
