"""Small graphs for tests, and their way through a file."""

import numpy as np

from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.reader import TosaModel
from samebits.ir import DType, Graph, TensorType, Value, interpret


def noise(dtype, *shape, reach=None):
    """Integers over their whole range, or up to `reach`. Equal arguments give equal arrays."""
    rng, kind = np.random.default_rng([*shape, reach or 0]), np.dtype(dtype)
    if kind.kind in "bf":
        return (
            rng.random(shape) < 0.5 if kind.kind == "b" else rng.normal(0, reach or 3, shape)
        ).astype(kind)
    info = np.iinfo(kind)
    low, high = (max(info.min, -reach), reach) if reach else (info.min, info.max)
    return rng.integers(low, high, shape, kind, endpoint=True)


def graph_of(function, arrays):
    inputs = {f"x{n}": Value(TensorType(DType.of(x.dtype), x.shape)) for n, x in enumerate(arrays)}
    results = function(*inputs.values())
    results = [results] if isinstance(results, Value) else results
    return Graph(inputs, {f"y{n}": y for n, y in enumerate(results)})


def read_back(module):
    return TosaModel.parse(flatbuffer.encode(module)).read()


def run_as(graph, arrays, like):
    """`graph` on arrays, and with results, of the types that it stands in for."""
    results = interpret(graph, [x.astype(p.dtype.numpy) for x, p in zip(arrays, graph.parameters)])
    return [y.astype(wanted.dtype) for y, wanted in zip(results, like, strict=True)]
