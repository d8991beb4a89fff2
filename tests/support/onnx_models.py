"""Small ONNX models, written in ONNX's text format."""

import numpy as np
import onnx

# On x86, ONNX Runtime otherwise leaves many int8 layers in float.
FUSE_INT8 = {"session.qdqisint8allowed": "1"}


def onnx_model(graph, opset=19, **initializers):
    """The bytes of a model. `graph` is like `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test {graph}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()
