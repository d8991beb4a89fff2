"""What the readers make of a float model, written back, means the same in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from samebits.formats.onnx.writer import write_onnx
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.convert.report import TensorDifference
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import normal

CONSTANTS = {
    "w": normal(4, 2, 3, 2),
    "b": normal(4),
    "slopes": normal(4, 1, 1),
    "matrix": normal(7, 3),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 0.6]),
    "pads": [0, 0, 1, 2, 0, 1, 0, 3],
    "half": np.float32(0.5),
    **{name: [n] for name, n in {"two": 2, "three": 3, "last": -1, "before": -9}.items()},
}
CASES = {
    "convolution": """y = Conv<
        group = 2, pads = [0, 1, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w, b)""",
    "transposed": "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1]>(x, w)",
    "transposed groups": """y = ConvTranspose<
        group = 2, strides = [2, 2], output_padding = [1, 1]>(x, w, b)""",
    "max pool": "y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "average pool": "y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(x)",
    "nearest": 'y = Resize(x, "", twice)',
    "nearest, odd": 'y = Resize<coordinate_transformation_mode = "asymmetric">(x, "", odd)',
    "bilinear": 'y = Resize<mode = "linear">(x, "", twice)',
    "corners": """y = Resize<
        mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", twice)""",
    "product": "a = MatMul(x, matrix) y = Relu(a)",
    "padding": "y = Pad(x, pads, half)",
    "reflection": 'y = Pad<mode = "reflect">(x, pads)',
    "reversal": "y = Slice(x, last, before, two, last)",
    "activations": "a = PRelu(x, slopes) c = Elu(a) d = Softplus(c) e = Mish(d) y = HardSwish(e)",
    "normalisation": "a = InstanceNormalization(x, b, b) y = LogSoftmax<axis = 1>(a)",
    "selection": "a, i = TopK(x, three) y = GatherElements<axis = 3>(x, i)",
    "logic": "a = Less(x, half) c = Not(a) d = Where(c, x, slopes) y = CumSum(d, two)",
    "integers": "a = ArgMax<axis = 2>(x) c = Cast<to = 7>(x) d = Mul(a, c) y = Cast<to = 1>(d)",
    "the input itself": "y = Identity(x)",
}


def rewritten(source):
    return write_onnx(Source(source).model.read())


@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_a_model_survives_being_written(body):
    source = onnx_model(f"(float[2, 4, 5, 7] x) => (float[?, ?, ?, ?] y) {{ {body} }}", **CONSTANTS)
    written, feed = rewritten(source), {"x": normal(2, 4, 5, 7, spread=2)}
    onnx.checker.check_model(written, full_check=True)
    (found,), (expected,) = (OnnxRuntime(x).run(feed) for x in (written, source))
    assert (comparison := TensorDifference.of("y", "onnxruntime", found, expected)).agrees, (
        comparison
    )
