"""Models with any number of nodes, in several graph shapes, as ONNX and as TFLite.

A shape is a list of steps: an operator, and the earlier tensors that it reads. Tensor 0 is the
input, and step `n` makes tensor `n + 1`.
"""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from tests.support.tflite_models import const, op, tensor, tflite_model

SIZE = 8
SHAPE = (1, SIZE, SIZE, SIZE)
PERM = (0, 2, 3, 1)
SCALE = np.float32(0.05)


def _chain(count, *kinds):
    return [(kind, at) for at, kind in zip(range(count), itertools.cycle(kinds))]


def _fan(count):
    return [*[("Scale", 0)] * (count - 1), ("Concat", *range(1, count))]


def _tree(count):
    """Every branch is computed before the first sum, so all of them are live at once."""
    leaves = count // 2 + 1
    return [*[("Conv", 0)] * leaves, *(("Add", at, at + 1) for at in range(1, 2 * leaves - 1, 2))]


def _ladder(count):
    rungs = ([("Conv", at), ("Relu", at + 1), ("Add", at, at + 2)] for at in range(0, count, 3))
    return list(itertools.chain(*rungs))


SHAPES = {
    "elementwise": lambda count: _chain(count, "Scale", "Tanh", "Neg"),
    "merging": lambda count: _chain(count, "Relu"),
    "layers": lambda count: _chain(count, "Conv", "Relu"),
    "quantised": lambda count: _chain(count, "Conv"),
    "fan": _fan,
    "tree": _tree,
    "ladder": _ladder,
    "transposes": lambda count: _chain(count, "Transpose", "Neg", "Scale"),
}


def long_model(format, shape, nodes):
    """The bytes of an "onnx" or "tflite" model with about this many nodes."""
    quantised = shape == "quantised"
    if format == "tflite":
        return _tflite(SHAPES[shape](nodes), quantised)
    return _onnx(SHAPES[shape](nodes // 4 if quantised else nodes), quantised)


def _parameters(kind, rng, quantised):
    """Near the identity, so that values neither vanish nor overflow."""
    if kind == "Scale":
        return rng.uniform(0.99, 1.01, SIZE).astype("f4")
    weights = np.eye(SIZE) + rng.uniform(-0.02, 0.02, (SIZE, SIZE))
    return np.rint(weights * 100).astype("i1") if quantised else weights.astype("f4")


def _onnx(steps, quantised):
    rng, nodes = np.random.default_rng(0), []
    constants = {"scale": SCALE, "step": np.float32(0.01), "zero": np.int8(0)}

    def add(kind, inputs, output, **attributes):
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    for at, (kind, *operands) in enumerate(steps, 1):
        inputs, output = [f"t{x}" for x in operands], f"t{at}"
        if kind in ("Conv", "Scale"):
            constants[f"w{at}"] = _parameters(kind, rng, quantised)[..., None, None]
            inputs.append(f"w{at}")
        if quantised:
            x = add("DequantizeLinear", [inputs[0], "scale", "zero"], f"x{at}")
            weights = add("DequantizeLinear", [inputs[1], "step", "zero"], f"v{at}")
            add("QuantizeLinear", [add(kind, [x, weights], f"y{at}"), "scale", "zero"], output)
        else:
            attributes = {"Transpose": {"perm": PERM}, "Concat": {"axis": 0}}.get(kind, {})
            add("Mul" if kind == "Scale" else kind, inputs, output, **attributes)
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype("i1" if quantised else "f4"))
    graph = helper.make_graph(
        nodes,
        "long",
        [helper.make_tensor_value_info("t0", dtype, SHAPE)],
        [helper.make_tensor_value_info(f"t{len(steps)}", dtype, None)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    return model.SerializeToString()


def _tflite(steps, quantised):
    rng, operators = np.random.default_rng(0), []
    dtype, scale = ("int8", SCALE) if quantised else ("float32", None)
    tensors = [tensor(dtype, SHAPE, scale)]
    bias = const(np.zeros(SIZE, "i4"), SCALE * 0.01) if quantised else np.zeros(SIZE, "f4")
    for kind, *operands in steps:
        inputs = [tensors[x] for x in operands]
        tensors.append(tensor(dtype, (len(inputs) if kind == "Concat" else 1, *SHAPE[1:]), scale))
        if kind == "Conv":
            weights = _parameters(kind, rng, quantised)[:, None, None]
            inputs += [const(weights, 0.01 if quantised else None), bias]
        elif kind in ("Scale", "Transpose"):
            inputs.append(_parameters(kind, rng, quantised) if kind == "Scale" else PERM)
        name = {"Conv": "CONV_2D", "Scale": "MUL", "Concat": "CONCATENATION"}.get(kind, kind)
        operators.append(op(name.upper(), inputs, tensors[-1]))
    return tflite_model(*operators)
