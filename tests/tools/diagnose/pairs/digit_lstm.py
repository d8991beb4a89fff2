"""The weights of the corpus's LSTM that reads digits, so that other frameworks can rebuild it."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def weights(path):
    """Matrices are [outputs, inputs], with the gates in the order input, forget, cell, output."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    lstm, _, dense, _ = (op["inputs"] for op in interpreter._get_ops_details()[:4])
    operands = {
        "input": lstm[1:5],
        "recurrent": lstm[5:9],
        "bias": lstm[12:16],
        "dense": dense[1:2],
        "dense_bias": dense[2:3],
    }
    return {
        name: np.concatenate([interpreter.get_tensor(index) for index in indices])
        for name, indices in operands.items()
    }
