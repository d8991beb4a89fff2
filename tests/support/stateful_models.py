"""TFLite models whose state meets inputs of any length."""

import numpy as np

from tests.support.tflite_models import const, op, subgraph, tensor, tflite_model


def any_length(dtype, name=None):
    return tensor(dtype, [2], name=name, shapeSignature=[-1])


def running_total(reader="ADD"):
    """A resource variable sums every `x` so far. `reader` gets `x` and the total before it."""
    handle, x = tensor("resource", []), any_length("int32", "x")
    old, part, new = (tensor("int32", [1]) for _ in range(3))
    start = subgraph(
        op("VAR_HANDLE", [], first := tensor("resource", []), sharedName="total", container=""),
        op("ASSIGN_VARIABLE", [first, [0]], []),
    )
    return tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=1),
        op("VAR_HANDLE", [], handle, sharedName="total", container=""),
        op("READ_VARIABLE", [handle], old),
        op(reader, [x, old], any_length("int32", "y")),
        op("SUM", [x, [0]], part, keepDims=True),
        op("ADD", [old, part], new),
        op("ASSIGN_VARIABLE", [handle, new], []),
        subgraphs=[start],
    )


def last_input():
    """The variable takes the shape of `x`, and `y` is twice `x`."""
    handle, x, kept = tensor("resource", []), any_length("int32", "x"), any_length("int32")
    return tflite_model(
        op("VAR_HANDLE", [], handle, sharedName="last", container=""),
        op("ASSIGN_VARIABLE", [handle, x], []),
        op("READ_VARIABLE", [handle], kept),
        op("ADD", [x, kept], any_length("int32", "y")),
    )


def sequence(name=None):
    return tensor("float32", [1, 2, 1], name=name, shapeSignature=[1, -1, 1])


def summing_rnn(x, y, state=None):
    """Its variable tensor sums every `x` so far, and `y` is each partial sum."""
    one, state = np.ones((1, 1), "f4"), state or tensor("float32", [1, 1], isVariable=True)
    return op("UNIDIRECTIONAL_SEQUENCE_RNN", [x, const(one), const(one), [0.0], state], y)
