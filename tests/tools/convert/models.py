"""Small quantised ONNX models: float operators between dequantises and a quantise."""

import numpy as np

from tests.support.onnx_models import onnx_model


def random(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min + 1, limits.max, shape).astype(dtype)


def quantised(body, shape, output=(0.04, 3), dtype="int8", opset=21, **constants):
    """`body` computes `r` from `a` and `b`, which are the input `x` at two scales.

    A constant given as (stored, scale, zero point, axis) is dequantised.
    """
    lines, arrays = [], {}

    def parameters(name, scale, zero_point, kind):
        arrays[f"{name}_s"] = np.float32(scale)
        arrays[f"{name}_z"] = np.broadcast_to(zero_point, np.shape(scale)).astype(kind)
        return f"{name}_s, {name}_z"

    def round_trip(source, name, scale, zero_point):
        raised = 0 if np.iinfo(dtype).min else np.iinfo(dtype).max // 2 + 1
        both = parameters(name, scale, zero_point + raised, dtype)
        lines.append(f"{name}_q = QuantizeLinear({source}, {both})")
        lines.append(f"{name} = DequantizeLinear({name}_q, {both})")

    round_trip("x", "a", 0.03, -7)
    round_trip("x", "b", 0.011, 20)
    for name, value in constants.items():
        if not isinstance(value, tuple):
            arrays[name] = value
            continue
        arrays[f"{name}_q"], scale, zero_point, axis = value
        both = parameters(name, scale, zero_point, value[0].dtype)
        lines.append(f"{name} = DequantizeLinear<axis = {axis}>({name}_q, {both})")
    lines.append(body)
    round_trip("r", "y", *output)
    graph = f"(float{list(shape)} x) => (y) {{ {' '.join(lines)} }}"
    return onnx_model(graph, opset, **arrays)


IMAGE = (1, 4, 7, 6)
SCALES = np.linspace(0.001, 0.003, 4, dtype=np.float32)
WEIGHTS = random("int8", 4, 4, 3, 3), SCALES, 0, 0
BIAS = random("int16", 4).astype(np.int32) // 8, SCALES * np.float32(0.03), 0, 0
CONV = "r = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(a, w, c)"


def conv(w=WEIGHTS, c=BIAS, **options):
    return quantised(CONV, IMAGE, w=w, c=c, **options)


def float_network():
    generator = np.random.default_rng(1)
    graph = """(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] map, float[N, 3] scores) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        r = Relu(c)
        s = Add(r, offset)
        map = Conv<pads = [1, 1, 1, 1]>(s, w)
        f = Flatten(map)
        l = MatMul(f, m)
        scores = Softmax(l)
    }"""
    shapes = {"w": (4, 4, 3, 3), "offset": (4, 1, 1), "m": (64, 3)}
    return onnx_model(graph, **{n: generator.standard_normal(s, "f4") for n, s in shapes.items()})
