"""What TFLite Micro can run, among the operators that the writer uses."""

from __future__ import annotations

from collections.abc import Iterable

from samebits.formats.model import Refusals
from samebits.formats.tflite.writer.builtin import Builtin
from samebits.formats.tflite.writer.versions import data_operand, features
from samebits.ir import DType, Node

_KERNELS = {
    "float32": "CEIL COS EXP FLOOR FLOOR_MOD LOG NEG ROUND SIN SQRT",
    "float32 int8": (
        "ARG_MAX CUMSUM ELU GATHER HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX REDUCE_MAX REDUCE_MIN "
        "RESIZE_BILINEAR"
    ),
    "float32 int8 int16": (
        "ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU "
        "LOGISTIC MAX_POOL_2D MEAN PRELU RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 "
        "SOFTMAX SUM TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM"
    ),
    "float32 int8 int32": "DIV",
    "float32 int8 int16 int32": "ADD SUB MUL PAD PADV2 SQUARED_DIFFERENCE",
    "float32 int8 int16 int32 bool": "SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 uint32 bool": "CAST",
    "float32 int8 int16 int32 int64": "MAXIMUM MINIMUM DYNAMIC_UPDATE_SLICE",
    "float32 int8 int16 int32 int64 bool": "CONCATENATION",
    "float32 int8 int16 int32 int64 uint8 bool": "REVERSE_V2",
    "float32 int8 int32 int64": "GREATER GREATER_EQUAL",
    "float32 int8 int32 int64 bool": "EQUAL NOT_EQUAL",
    "float32 int8 int16 uint8": "QUANTIZE",
    "int8 int16 uint8": "DEQUANTIZE",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL",
}
_TYPES = {code: types.split() for types, codes in _KERNELS.items() for code in codes.split()}
_ANY_TYPE = ("BROADCAST_TO", "RESHAPE")
_CASTS_TO = (DType.FLOAT32, DType.INT8, DType.INT16, DType.INT32, DType.UINT32, DType.BOOL)
_MISSING_CONVERSIONS = {
    ("QUANTIZE", DType.FLOAT32, DType.UINT8),
    ("QUANTIZE", DType.UINT8, DType.UINT8),
    ("QUANTIZE", DType.UINT8, DType.INT16),
    ("QUANTIZE", DType.INT16, DType.UINT8),
}


def micro_lacks(node: Node) -> str | None:
    """What TFLite Micro would need to run this operator correctly."""
    op = node.op
    if not isinstance(op, Builtin) or op.code in _ANY_TYPE:
        return None
    x, y, found = data_operand(node).dtype.storage, node.outputs[0].dtype.storage, features(node)
    if op.code not in _TYPES:
        return op.code
    if str(x) not in _TYPES[op.code]:
        return f"{op.code} of {x}"
    if (op.code == "CAST" and y not in _CASTS_TO) or (op.code, x, y) in _MISSING_CONVERSIONS:
        return f"{op.code} from {x} to {y}"
    if "hybrid" in found:
        return f"{op.code} with float input and quantised weights"
    if op.code == "DEQUANTIZE" and "per channel" in found:
        return "DEQUANTIZE with a scale for each channel"
    if op.code == "TRANSPOSE_CONV" and x is DType.INT16 and node.inputs[3].dtype is DType.INT32:
        return "TRANSPOSE_CONV of int16 with an int32 bias"
    return None


def check_for_micro(nodes: Iterable[Node]) -> None:
    refusals = Refusals()
    for node in nodes:
        if lacking := micro_lacks(node):
            for source in node.sources or ("the model's interface",):
                refusals.add(f"{lacking}, which TFLite Micro lacks", source)
    refusals.check()
