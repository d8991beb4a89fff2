"""The oldest version of each built-in operator that can do a job, as LiteRT numbers them."""

from __future__ import annotations

from samebits.formats.tflite.listing import data_position
from samebits.formats.tflite.writer.builtin import Builtin
from samebits.ir import DType, Node, Value

# A feature is the type of the data operand, or one of the words that `features` gives.
_NARROW = {"int8": 2, "int16": 3}
_VERSIONS: dict[str, dict[str, int]] = {
    "ABS": {"int8": 2, "uint8": 2, "int16": 3},
    "ADD": _NARROW | {"int64": 4},
    "ARG_MAX": {"int8": 2, "bool": 3},
    "AVERAGE_POOL_2D": _NARROW,
    "BATCH_MATMUL": _NARROW | {"asymmetric": 4},
    "BROADCAST_TO": {"always": 2, "int8": 3, "int16": 3},
    "CAST": {
        "any uint32": 2,
        "any int8": 3,
        "any uint16": 4,
        "any float16": 5,
        "any float64": 5,
        "any bfloat16": 7,
    },
    "CONCATENATION": _NARROW,
    "CONV_2D": {"hybrid": 2, "int8": 3, "int16": 4, "hybrid per channel": 5, "grouped": 6},
    "DEPTHWISE_CONV_2D": {
        "dilated": 2,
        "int8": 3,
        "hybrid": 4,
        "int16": 5,
        "hybrid per channel": 6,
    },
    "DEQUANTIZE": _NARROW | {"float16": 3, "per channel": 5, "four bits": 6},
    "DYNAMIC_UPDATE_SLICE": {"float16": 3, "int16": 4},
    "EXP": {"int8": 2, "int16": 2},
    "FULLY_CONNECTED": {
        "hybrid": 3,
        "int8": 4,
        "keeps axes": 5,
        "int16": 7,
        "asymmetric": 9,
        "hybrid per channel": 12,
    },
    "GATHER": {"int8": 2, "bool": 3, "int16": 4, "batched": 5},
    "GELU": {"int8": 2, "uint8": 2},
    "L2_NORMALIZATION": {"int8": 2},
    "LEAKY_RELU": {"int16": 2},
    "LOGISTIC": _NARROW,
    "LOG_SOFTMAX": {"int8": 2},
    "MAXIMUM": {"int8": 2, "int16": 4},
    "MAX_POOL_2D": _NARROW,
    "MEAN": _NARROW,
    "MINIMUM": {"int8": 2, "int16": 4},
    "MUL": {"int8": 2, "enlarging": 3, "int16": 4, "int64": 5},
    "PAD": _NARROW | {"bool": 5},
    "PADV2": _NARROW | {"bool": 5},
    "QUANTIZE": {"any int16": 2},
    "REDUCE_MAX": _NARROW,
    "REDUCE_MIN": _NARROW,
    "RELU": _NARROW | {"uint8": 2},
    "RELU6": _NARROW,
    "RESIZE_BILINEAR": {"int8": 2, "half pixel": 3, "int16": 4},
    "RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "half pixel": 3, "aligned": 3, "int16": 4},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "RSQRT": _NARROW,
    "SELECT_V2": {"any uint32": 2},
    "SLICE": {"int8": 2, "int16": 4},
    "SOFTMAX": _NARROW,
    "SQUARED_DIFFERENCE": {"int8": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3},
    "SUB": {"int8": 2, "int64": 4, "int16": 5},
    "SUM": {"int8": 2, "int16": 2},
    "TANH": _NARROW,
    "TRANSPOSE": {"int8": 2, "bool": 3, "five axes": 4, "int16": 5},
    "TRANSPOSE_CONV": {"always": 3, "activated": 4},  # it is always given a bias
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"hybrid": 2, "asymmetric": 3, "int16": 5},
}
_OPTIONS = {
    "asymmetricQuantizeInputs": "asymmetric",
    "keepNumDims": "keeps axes",
    "batchDims": "batched",
    "halfPixelCenters": "half pixel",
    "alignCorners": "aligned",
}


def data_operand(node: Node) -> Value:
    """The operand whose type chooses the kernel."""
    return node.inputs[data_position(node.op.name)]


def features(node: Node) -> set[str]:
    assert isinstance(node.op, Builtin)
    x, y, options = data_operand(node), node.outputs[0], node.op.options
    weights = node.inputs[1] if node.inputs[1:] else x
    q, w, out = x.quantization, weights.quantization, y.quantization
    holds = {
        "hybrid": x.dtype.is_float and w,
        "hybrid per channel": x.dtype.is_float and w and w.axis is not None,
        "per channel": q and q.axis is not None,
        "grouped": node.op.code == "CONV_2D" and x.shape[-1] != weights.shape[-1],
        "dilated": any(options.get(f"dilation{axis}Factor", 1) > 1 for axis in "HW"),
        "activated": options.get("fusedActivationFunction", "NONE") != "NONE",
        "enlarging": q and w and out and q.scales[0] * w.scales[0] >= out.scales[0],
        "four bits": x.dtype is DType.INT4,
        "five axes": x.rank > 4,
    } | {feature: options.get(option) for option, feature in _OPTIONS.items()}
    types = {str(x.dtype.storage), *(f"any {value.dtype.storage}" for value in (x, y))}
    return {"always", *types, *(feature for feature, true in holds.items() if true)}


def version(node: Node) -> int:
    if (table := _VERSIONS.get(node.op.name)) is None:
        return 1
    return max(table.get(feature, 1) for feature in features(node))
