"""One small network, as a float ONNX file and as TFLite files that share no name with it."""

import numpy as np

from samebits.runners.litert import LiteRt
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, op, tensor, tflite_model

_RNG = np.random.default_rng(7)
_SHAPES = {"stem": (8, 3, 3, 3), "dw": (8, 1, 3, 3), "mix": (8, 8, 1, 1), "head": (5, 8 * 8 * 8)}


def _weights(shape):
    spread = _RNG.uniform(0.4, 1.6, shape[:1]).reshape(-1, *[1] * (len(shape) - 1))
    return (_RNG.standard_normal(shape) * spread / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


WEIGHTS = {name: _weights(shape) for name, shape in _SHAPES.items()}
BIASES = {name: _RNG.uniform(-0.8, 0.8, shape[0]).astype("f4") for name, shape in _SHAPES.items()}
IMAGE = _RNG.uniform(-1, 1, (1, 3, 8, 8)).astype(np.float32)
PIXELS = np.ascontiguousarray(IMAGE.transpose(0, 2, 3, 1))


def as_onnx():
    return onnx_model(
        """(float[1, 3, 8, 8] image) => (float[1, 5] scores) {
            stem_sum = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(image, stem_w, stem_b)
            stem = Relu(stem_sum)
            dw = Conv<group = 8, pads = [1, 1, 1, 1]>(stem, dw_w, dw_b)
            mix = Conv(dw, mix_w, mix_b)
            joined = Add(stem, mix)
            large = Resize<mode = "linear">(joined, , factors)
            flat = Flatten(large)
            head = Gemm<transB = 1>(flat, head_w, head_b)
            scores = Softmax(head)
        }""",
        factors=np.float32([1, 1, 2, 2]),
        **{f"{name}_w": weights for name, weights in WEIGHTS.items()},
        **{f"{name}_b": bias for name, bias in BIASES.items()},
    )


def as_tflite(ranges=None, float_bias=None, prefix="t_"):
    """In floats, or in int8 for the `ranges` that `calibrate` gives."""

    def activation(name, shape):
        if ranges is None:
            return tensor("float32", shape, name=prefix + name)
        low, high = ranges[{"flat": "joined", "large": "joined"}.get(name, name)]
        scale = (high - low) / 255
        return tensor("int8", shape, scale, round(-128 - low / scale), name=prefix + name)

    def parameters(name, x, weights, axis=0):
        if ranges is None:
            return [x, const(weights), const(BIASES[name])]
        scales = abs(WEIGHTS[name]).reshape(len(BIASES[name]), -1).max(axis=1) / 127
        column = [-1 if at == axis else 1 for at in range(weights.ndim)]
        stored = const(np.rint(weights / scales.reshape(column)).astype(np.int8), scales, 0, axis)
        steps = np.float32(x.scale) * scales
        bias = const(np.rint(BIASES[name] / steps).astype(np.int32), steps)
        return [x, stored, const(BIASES[name]) if name == float_bias else bias]

    x = activation("image", PIXELS.shape)
    stem, dw, mix, joined = (activation(n, (1, 4, 4, 8)) for n in ("stem", "dw", "mix", "joined"))
    large, flat = activation("large", (1, 8, 8, 8)), activation("flat", (1, 512))
    head, scores = activation("head", (1, 5)), activation("scores", (1, 5))
    ohwi = {name: WEIGHTS[name].transpose(0, 2, 3, 1) for name in ("stem", "dw", "mix")}
    columns = WEIGHTS["head"].reshape(5, 8, 8, 8).transpose(0, 2, 3, 1).reshape(5, -1)
    halving = {"strideH": 2, "strideW": 2, "fusedActivationFunction": "RELU"}
    filters = parameters("dw", stem, ohwi["dw"].transpose(3, 1, 2, 0), 3)
    operators = [
        op("CONV_2D", parameters("stem", x, ohwi["stem"]), stem, **halving),
        op("DEPTHWISE_CONV_2D", filters, dw, depthMultiplier=1),
        op("CONV_2D", parameters("mix", dw, ohwi["mix"]), mix),
        op("ADD", [stem, mix], joined),
        op("RESIZE_BILINEAR", [joined, [8, 8]], large, halfPixelCenters=True),
        op("RESHAPE", [large, [1, 512]], flat),
        op("FULLY_CONNECTED", parameters("head", flat, columns), head),
        op("SOFTMAX", [head], scores),
    ]
    if ranges is not None:
        real = tensor("float32", PIXELS.shape, name=f"{prefix}pixels")
        operators.insert(0, op("QUANTIZE", [real], x))
    return tflite_model(*operators)


def calibrate():
    names = ("stem", "dw", "mix", "joined", "head")
    runtime = LiteRt(as_tflite(prefix=""), watch=names)
    runtime.run({"image": PIXELS})
    found = {name: (min(x.min(), 0), max(x.max(), 0)) for name, x in runtime.watched().items()}
    reach = 1.5 * max(map(abs, found["head"]))  # five values say little about a range
    return found | {"head": (-reach, reach), "image": (-1, 1), "scores": (0, 255 / 256)}


def as_int8(**options):
    return as_tflite(calibrate(), **options)


def with_a_wrong_bias_scale():
    return onnx_model(
        """(float[1, 4] x) => (float[1, 2] y) {
            q = QuantizeLinear(x, tenth, zero) d = DequantizeLinear(q, tenth, zero)
            w = DequantizeLinear(wq, tenth, zero) b = DequantizeLinear(bq, bias_scale)
            s = Gemm<transB = 1>(d, w, b)
            r = QuantizeLinear(s, tenth, zero) y = DequantizeLinear(r, tenth, zero)
        }""",
        wq=np.int8([[1, 2, 0, -1], [0, 1, 1, 0]]),
        bq=np.int32([40, -70]),
        tenth=np.float32(0.1),
        bias_scale=np.float32(0.04),
        zero=np.int8(0),
    )
