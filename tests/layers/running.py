"""Running one layer."""

from samebits import layers
from samebits.ir import DType, Graph, TensorType, Value
from samebits.ir.interpreter import interpret
from samebits.numerics.profiles import profile_named


def lowered(build, arrays, quantizations=(), numerics="onnx"):
    """The TOSA graph of `build`, a function from values like `arrays` to a value."""
    padded = [*quantizations, *[None] * len(arrays)]
    inputs = [Value(TensorType(DType.of(x.dtype), x.shape, q)) for x, q in zip(arrays, padded)]
    return layers.lower(Graph.of(inputs, [build(*inputs)]), profile_named(numerics))


def run_layer(build, *arrays, quantizations=(), numerics="onnx"):
    (result,) = interpret(lowered(build, arrays, quantizations, numerics), arrays)
    return result
