"""TFLite operators that a runtime lacks, or runs and gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samebits.diagnose.hazards.hazard import TFLITE, Hazard
from samebits.formats.tflite.listing import Operator
from samebits.ir import DType, Quantization

_MICRO = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
    BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTH_TO_SPACE
    DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS
    FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH
    IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL
    PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK
    VAR_HANDLE WHILE ZEROS_LIKE
""".split()  # noqa: SIM905
_MICRO_CUSTOM = ("TFLite_Detection_PostProcess", "ethos-u", "CIRCULAR_BUFFER", "Signal", "TFLM_")


def micro_lacks(operator: Operator) -> Hazard | None:
    x, weights, _ = operator.linear()
    first = operator.inputs[0] if operator.inputs else None
    if operator.kind not in _MICRO:
        if operator.kind.removeprefix("custom operator ").startswith(_MICRO_CUSTOM):
            return None
        lacking = operator.kind
    elif x and weights and x.dtype.is_float and weights.quantization:
        lacking = f"{operator.kind} with float input and quantised weights"
    elif x and x.dtype is DType.UINT8:
        lacking = f"{operator.kind} of uint8"
    elif operator.kind == "DEQUANTIZE" and first and first.dtype.is_float:
        lacking = "DEQUANTIZE of float16"
    else:
        return None
    fix = "Export the model as int8 or float32, with operators that TFLite Micro has."
    return Hazard(
        "missing-operator", operator.tensor, f"TFLite Micro lacks {lacking}.", fix, "", ("micro",)
    )


def _input(operator: Operator) -> Quantization | None:
    return operator.inputs[0].quantization if operator.inputs and operator.inputs[0] else None


def _offset_input(operator: Operator) -> bool:
    return bool((q := _input(operator)) and any(q.zero_points))


def _rescales(operator: Operator) -> bool:
    before, after = _input(operator), operator.output.quantization if operator.output else None
    if before is None or after is None:
        return False
    ratio = before.scales[0] / after.scales[0]
    return abs(ratio - 1) > 1e-3 or before.zero_points != after.zero_points


def _offset_weights(operator: Operator) -> bool:
    _, weights, _ = operator.linear()
    q = weights and weights.quantization
    return bool(q and q.dtype is DType.INT8 and any(q.zero_points))


def _narrow_bias(operator: Operator) -> bool:
    x, _, bias = operator.linear()
    return bool(x and bias and (x.dtype, bias.dtype) == (DType.INT16, DType.INT32))


@dataclass(frozen=True)
class Quirk:
    cause: str
    kinds: str
    applies: Callable[[Operator], bool]
    runners: tuple[str, ...]
    explanation: str
    fix: str


QUIRKS = (
    Quirk(
        "zero-point",
        "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV",
        _offset_weights,
        TFLITE,
        "The int8 weights have a zero point, which TFLite's convolutions refuse or ignore.",
        "Quantise the weights symmetrically.",
    ),
    Quirk(
        "ignored-scale",
        "AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RESHAPE TRANSPOSE PAD",
        _rescales,
        TFLITE,
        "The output has another scale or zero point than the input, and this operator never "
        "requantises: a runtime refuses it or misreads the result.",
        "Give both the same parameters, and follow the operator with QUANTIZE.",
    ),
    Quirk(
        "per-channel",
        "DEQUANTIZE",
        lambda operator: bool((q := _input(operator)) and len(set(q.scales)) > 1),
        ("micro",),
        "TFLite Micro's DEQUANTIZE applies the first scale to every channel.",
        "Store the tensor as float32, or with one scale.",
    ),
    Quirk(
        "zero-point",
        "SPACE_TO_BATCH_ND",
        _offset_input,
        ("micro",),
        "TFLite Micro's SPACE_TO_BATCH_ND pads with the stored value 0, not with the zero point.",
        "Pad with PAD first, or use a dilated convolution.",
    ),
    Quirk(
        "zero-point",
        "CUMSUM ADD_N",
        _offset_input,
        ("micro",),
        "TFLite Micro's int8 CUMSUM and ADD_N start their sum from minus the zero point.",
        "Give the input the zero point 0, or use ADD.",
    ),
    Quirk(
        "bias-type",
        "TRANSPOSE_CONV",
        _narrow_bias,
        ("micro",),
        "TFLite Micro gives a constant for an int16 TRANSPOSE_CONV with an int32 bias.",
        "Convert with an int64 bias.",
    ),
    Quirk(
        "wrong-operator",
        "LOCAL_RESPONSE_NORMALIZATION",
        lambda _: True,
        ("litert-ref",),
        "LiteRT's reference kernel leaves the window's last channel out.",
        "Use LiteRT's other kernels.",
    ),
)


def quirks(operator: Operator) -> Iterator[Hazard]:
    for quirk in QUIRKS:
        if operator.kind in quirk.kinds.split() and quirk.applies(operator):
            yield Hazard(
                quirk.cause,
                operator.tensor,
                quirk.explanation,
                quirk.fix,
                operator.kind,
                quirk.runners,
            )
