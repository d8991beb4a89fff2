"""What TFLite Micro runs, and what it runs wrongly, in the release that docs/numerics.md names.

The tables decide a file's default numerics, so they never consult what is installed.
tests/formats/tflite/test_micro.py compares them with the real runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from samebits.formats.tflite.listing import StoredOperator
from samebits.formats.tflite.schema import ACTIVATIONS
from samebits.ir import DType, Quantization

_KERNELS = {
    "float32": "CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE",
    "float32 int8": (
        "ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE ELU EMBEDDING_LOOKUP GATHER "
        "GATHER_ND HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD REDUCE_MAX REDUCE_MIN "
        "RESIZE_BILINEAR SPACE_TO_BATCH_ND SPACE_TO_DEPTH SVDF"
    ),
    "float32 int8 int16": (
        "ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED "
        "LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN PRELU RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT "
        "SELECT_V2 SOFTMAX SUM TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM"
    ),
    "float32 int8 int32": "DIV FILL",
    "float32 int8 int16 int32": (
        "ADD DYNAMIC_UPDATE_SLICE MUL PAD PADV2 SPLIT SPLIT_V SQUARED_DIFFERENCE SUB UNPACK"
    ),
    "float32 int8 int16 int32 bool": "SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 uint32 bool": "CAST",
    "float32 int8 int16 int32 int64": "GREATER MAXIMUM MINIMUM PACK",
    "float32 int8 int16 int32 int64 bool": "CONCATENATION",
    "float32 int8 int16 int32 int64 uint8 bool": "REVERSE_V2",
    "float32 int8 int32 int64": "GREATER_EQUAL LESS LESS_EQUAL ZEROS_LIKE",
    "float32 int8 int32 int64 bool": "EQUAL NOT_EQUAL",
    "float32 int8 int16 int32 uint8": "QUANTIZE",
    "int8 int16 uint8": "DEQUANTIZE",
    "int32 int64": "BROADCAST_ARGS",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL",
}
"""Micro's operators, keyed by the types that their data operand may have."""
_TYPES = {kind: types.split() for types, kinds in _KERNELS.items() for kind in kinds.split()}
_ANY_TYPE = (
    *("BROADCAST_TO", "RESHAPE", "SHAPE", "SQUEEZE"),
    *("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "READ_VARIABLE", "VAR_HANDLE", "WHILE"),
)
_DETECTION = "custom operator TFLite_Detection_PostProcess"
_CUSTOM = ("ethos-u", "CIRCULAR_BUFFER", "Signal", "TFLM_")
_QUANTIZES_TO = {
    "float32": "int8 int16",
    "int8": "int8 int16 int32 uint8",
    "int16": "int8 int16 int32",
    "int32": "int8 int16",
    "uint8": "int8",
}
_CONSTANT_OPERANDS = {
    "FILL": (0,),
    "SPLIT": (0,),
    "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3),
    **dict.fromkeys(("BROADCAST_TO", "EXPAND_DIMS", "PAD", "PADV2", "TRANSPOSE"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
}
"""Micro plans its memory before it runs, so these operands must be stored in the file."""
_INT32_OPERANDS = "ARG_MAX ARG_MIN GATHER GATHER_ND PAD PADV2 MEAN SUM STRIDED_SLICE"
"""Operators whose second operand cannot be int64."""
_RANKS = {
    4: "L2_NORMALIZATION PRELU STRIDED_SLICE",
    5: "BATCH_MATMUL BROADCAST_TO PAD PADV2 SLICE TRANSPOSE",
    6: "CONCATENATION DYNAMIC_UPDATE_SLICE REVERSE_V2",
}
_MAX_RANK = {kind: rank for rank, kinds in _RANKS.items() for kind in kinds.split()}
MAX_CONCATENATED = 10
_LSTM_EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)  # peepholes, a projection and normalisation


def lacks(operator: StoredOperator) -> str | None:
    """What Micro lacks to run this operator, as words for a message. None if it lacks nothing."""
    kind, x = operator.kind, operator.data
    if kind.removeprefix("custom operator ").startswith(_CUSTOM):
        return None
    if kind == _DETECTION:
        integers = [x for x in operator.inputs if x and not x.dtype.is_float]
        return f"{kind} of {integers[0].dtype}" if integers else None
    if kind not in _TYPES and kind not in _ANY_TYPE:
        return kind
    if kind in _TYPES and not (x and str(x.dtype.storage) in _TYPES[kind]):
        return f"{kind} of {x.dtype.storage if x else 'this type'}"
    form = _missing_form(operator)
    return form and f"{kind} {form}"


def _missing_form(operator: StoredOperator) -> str | None:
    kind, x, y, second = operator.kind, operator.data, operator.output, operator.operand(1)
    if any(operator.constant(at) is None for at in _CONSTANT_OPERANDS.get(kind, ())):
        return "with a computed shape or axis"
    if x is None or y is None:
        return None
    if (rank := _MAX_RANK.get(kind)) and max(x.rank, y.rank) > rank:
        return f"with more than {rank} axes"
    if kind in _INT32_OPERANDS.split() and second and second.dtype is DType.INT64:
        return "with int64 indices"
    source, target = str(x.dtype.storage), str(y.dtype.storage)
    weights = operator.weights
    if weights and x.dtype.is_float and not weights.dtype.is_float:
        return "with float input and quantised weights"
    if weights and x.dtype is DType.INT16 and weights.dtype is not DType.INT8:
        if kind != "BATCH_MATMUL":
            return f"with {weights.dtype} weights"
    match kind:
        case "CAST" if target not in _TYPES[kind]:
            return f"from {source} to {target}"
        case "QUANTIZE" if target not in _QUANTIZES_TO[source].split():
            return f"from {source} to {target}"
        case "ARG_MAX" | "ARG_MIN" | "SHAPE" if y.dtype is not DType.INT32:
            return f"to {target}"
        case "BATCH_MATMUL" if second and not x.dtype == second.dtype == y.dtype:
            return "of mixed types"
        case "FULLY_CONNECTED" if x.dtype != y.dtype:
            return f"from {source} to {target}"
        case "STRIDED_SLICE" if second and (second.size < x.rank or operator.options.get("offset")):
            return "without a start and an end for each axis"
        case "STRIDED_SLICE" if not y.size:
            return "to an empty tensor"
        case "PRELU" if second and second.dtype is DType.INT16:
            return "with int16 slopes"
        case "QUANTIZE" if _is_per_channel(y.quantization):
            return "with a scale for each channel"
        case "EMBEDDING_LOOKUP" if y.dtype.is_float and _is_per_channel(x.quantization):
            return "with a scale for each row"
        case "CONCATENATION" if len(operator.inputs) > MAX_CONCATENATED:
            return f"of more than {MAX_CONCATENATED} tensors"
        case "ADD" | "SUB" | "DIV" if x.dtype is DType.INT32 and x.quantization:
            return "of int32 with a scale"
        case "SOFTMAX" if y.dtype is DType.INT8 and y.quantization:
            return None if y.quantization.scale == 1 / 256 else "to a scale other than 1/256"
        case "REVERSE_V2" if (axes := operator.constant(1)) is not None:
            has_gap = any(np.diff(np.sort(axes.ravel() % x.rank)) > 1)
            return "of axes that are not neighbours" if has_gap else None
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            extras = len(operator.inputs) != 24 or any(map(operator.operand, _LSTM_EXTRAS))
            return "with other than the four plain gates" if extras or not second else None
    return None


def _has_zero_point(q: Quantization | None) -> bool:
    return bool(q and any(q.zero_points))


def _is_per_channel(q: Quantization | None) -> bool:
    return bool(q and len(set(q.scales)) > 1)


def _input(operator: StoredOperator) -> Quantization | None:
    return operator.data.quantization if operator.data else None


def _pads_with_an_offset(operator: StoredOperator) -> bool:
    padding = operator.constant(2)
    return _has_zero_point(_input(operator)) and (padding is None or bool(padding.any()))


def _has_narrow_bias(operator: StoredOperator) -> bool:
    x, _, bias = operator.linear()
    return bool(x and bias and (x.dtype, bias.dtype) == (DType.INT16, DType.INT32))


def _has_another_tanh_scale(operator: StoredOperator) -> bool:
    q = operator.output and operator.output.quantization
    return bool(q and q.dtype is DType.INT8 and (q.scale, q.zero_point) != (1 / 128, 0))


def _activates_int32(operator: StoredOperator) -> bool:
    x = operator.data
    return bool(x and x.dtype is DType.INT32 and operator.options.get("fusedActivationFunction"))


def _is_not_tanh(operator: StoredOperator) -> bool:
    return ACTIVATIONS.get(operator.options.get("fusedActivationFunction", 0)) != "TANH"


class MicroFault(NamedTuple):
    """A form that Micro accepts and gets wrong. `cause` is the hazard's name in `check`."""

    cause: str
    kinds: str
    form: str
    applies: Callable[[StoredOperator], bool]
    explanation: str
    fix: str
    litert_runs: bool = True


_FAULTS = (
    MicroFault(
        "per-channel",
        "DEQUANTIZE",
        "with a scale for each channel",
        lambda operator: _is_per_channel(_input(operator)),
        "TFLite Micro's DEQUANTIZE applies the first scale to every channel.",
        "Store the tensor as float32, or with one scale.",
    ),
    MicroFault(
        "zero-point",
        "SPACE_TO_BATCH_ND",
        "with padding and a zero point",
        _pads_with_an_offset,
        "TFLite Micro's SPACE_TO_BATCH_ND pads with the stored value 0, not with the zero point.",
        "Pad with PAD first, or use a dilated convolution.",
    ),
    MicroFault(
        "zero-point",
        "CUMSUM ADD_N",
        "with a zero point",
        lambda operator: _has_zero_point(_input(operator)),
        "TFLite Micro's int8 CUMSUM and ADD_N start their sum from minus the zero point.",
        "Give the input the zero point 0, or use ADD.",
        litert_runs=False,
    ),
    MicroFault(
        "bias-type",
        "TRANSPOSE_CONV",
        "of int16 with an int32 bias",
        _has_narrow_bias,
        "TFLite Micro gives a constant for an int16 TRANSPOSE_CONV with an int32 bias.",
        "Convert with an int64 bias.",
    ),
    MicroFault(
        "ignored-scale",
        "RELU6",
        "to another scale",
        lambda operator: operator.rescales,
        "TFLite Micro's RELU6 ignores the scale and the zero point of its output.",
        "Give both the same parameters, and follow the operator with QUANTIZE.",
    ),
    MicroFault(
        "ignored-scale",
        "TANH",
        "to a scale other than 1/128",
        _has_another_tanh_scale,
        "TFLite Micro's int8 TANH ignores the scale and the zero point of its output.",
        "Give the output the scale 1/128 and the zero point 0.",
    ),
    MicroFault(
        "wrong-operator",
        "GREATER",
        "of int16",
        lambda operator: bool(operator.data and operator.data.dtype is DType.INT16),
        "TFLite Micro's int16 GREATER uses scales that it never sets.",
        "Compare int8 or float32 values.",
    ),
    MicroFault(
        "wrong-operator",
        "ADD",
        "of int32 with an activation",
        _activates_int32,
        "TFLite Micro's int32 ADD ignores its activation.",
        "Follow the operator with MAXIMUM and MINIMUM.",
    ),
    MicroFault(
        "wrong-operator",
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "with an activation other than tanh",
        _is_not_tanh,
        "TFLite Micro's LSTM computes no activation but tanh.",
        "Train the layer with tanh.",
    ),
    MicroFault(
        "wrong-operator",
        "STRIDED_SLICE",
        "with an ellipsis or a new axis",
        lambda operator: any(map(operator.options.get, ("ellipsisMask", "newAxisMask"))),
        "TFLite Micro's STRIDED_SLICE ignores an ellipsis and new axes.",
        "Give every axis a range, and add axes with RESHAPE.",
    ),
    MicroFault(
        "wrong-operator",
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        "with sparse weights",
        lambda operator: operator.sparse,
        "TFLite Micro reads sparse weights as if they were dense.",
        "Convert without sparsity.",
    ),
)


def faults(operator: StoredOperator) -> list[MicroFault]:
    return [f for f in _FAULTS if operator.kind in f.kinds.split() and f.applies(operator)]


def is_home_of(operators: Iterable[StoredOperator]) -> bool:
    """Whether Micro runs them all, with no fault that LiteRT would avoid."""
    return not any(lacks(op) or any(f.litert_runs for f in faults(op)) for op in operators)
