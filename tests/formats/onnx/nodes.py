"""Models of one node, and their comparison with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from samebits import Session
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_floats_agree, assert_same_bits

generator = np.random.default_rng(6)


def floats(*shape):
    return generator.standard_normal(shape).astype(np.float32)


def integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    bounds = limits.min if low is None else low, limits.max if high is None else high
    return generator.integers(*bounds, shape, dtype, endpoint=True)


@dataclass
class Fixed:
    """An operand that is an initialiser, and not an input."""

    array: np.ndarray


def fixed(values, dtype=None):
    return Fixed(np.asarray(values, dtype))


@dataclass
class Case:
    name: str
    model: bytes
    inputs: dict


def node(operator, *operands, opset=21, outputs=1, **attributes):
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    inputs = {n: np.asarray(x) for n, x in zip(names, operands) if n and not isinstance(x, Fixed)}
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [
            numpy_helper.from_array(x.array, n)
            for n, x in zip(names, operands)
            if isinstance(x, Fixed)
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    described = "-".join(map(str, [name, opset, *attributes.values()]))
    return Case(described.replace(" ", ""), model.SerializeToString(), inputs)


def assert_agrees(model, inputs, backend="reference", factor=1e-4):
    """Integers equal ONNX Runtime's, and floats are within the usual bound. Returns our outputs."""
    expected = OnnxRuntime(model, level="ORT_DISABLE_ALL").run(inputs)
    found = list(Session(model, backend=backend, threads=1).run(inputs).values())
    for a, b in zip(found, expected, strict=True):
        if b.dtype.kind == "f":
            assert_floats_agree([a], [b], 1e-2 if b.dtype == np.float16 else factor)
        else:
            assert_same_bits([a], [b])
    return found
