"""An int8 QDQ model with its activations as uint8, which is the form ONNX Runtime runs fastest."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper


def with_unsigned_activations(content: bytes) -> bytes | None:
    """The same real numbers, or None if the model has no int8 activations that can be changed."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    activations = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    users = [node for node in graph.node if not activations.isdisjoint([*node.input, *node.output])]
    if not users or any(y.name in activations for y in graph.output):
        return None
    for node in users:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.input) < 3:
            return None
        if (zero := stored.get(node.input[2])) is None or zero.data_type != onnx.TensorProto.INT8:
            return None
    for name in dict.fromkeys(node.input[2] for node in users):
        raised = (numpy_helper.to_array(stored[name]).astype(np.int16) + 128).astype(np.uint8)
        graph.initializer.append(numpy_helper.from_array(np.asarray(raised), f"{name}/unsigned"))
    for node in users:
        node.input[2] += "/unsigned"
    del graph.value_info[:]
    return bytes(model.SerializeToString())
