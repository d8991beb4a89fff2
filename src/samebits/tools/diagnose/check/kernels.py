"""TFLite operators that a runtime lacks, or runs and gets wrong."""

from __future__ import annotations

from collections.abc import Iterator

from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import StoredOperator
from samebits.ir import DType
from samebits.tools.diagnose.check.hazard import TFLITE, Hazard

_CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
_NEVER_REQUANTIZE = {"AVERAGE_POOL_2D", "MAX_POOL_2D", "RESHAPE", "TRANSPOSE", "PAD"}
_NEVER_REQUANTIZE |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}


def micro_lacks(operator: StoredOperator) -> Hazard | None:
    if not (lacking := micro.lacks(operator)):
        return None
    fix = "Export the model as int8 or float32, with operators that TFLite Micro has."
    return Hazard(
        "missing-operator", operator.tensor, f"TFLite Micro lacks {lacking}.", fix, "", ("micro",)
    )


def _offset_weights(operator: StoredOperator) -> bool:
    _, weights, _ = operator.linear()
    q = weights and weights.quantization
    return bool(q and q.dtype is DType.INT8 and any(q.zero_points))


def quirks(operator: StoredOperator) -> Iterator[Hazard]:
    def hazard(cause: str, explanation: str, fix: str, runners: tuple[str, ...]) -> Hazard:
        return Hazard(cause, operator.tensor, explanation, fix, operator.kind, runners)

    if operator.kind in _CONVOLUTIONS and _offset_weights(operator):
        text = "The int8 weights have a zero point, which TFLite's convolutions refuse or ignore."
        yield hazard("zero-point", text, "Quantise the weights symmetrically.", TFLITE)
    if operator.kind in _NEVER_REQUANTIZE and operator.rescales:
        text = (
            "The output has another scale or zero point than the input, and this operator never "
            "requantises: a runtime refuses it or misreads the result."
        )
        fix = "Give both the same parameters, and follow the operator with QUANTIZE."
        yield hazard("ignored-scale", text, fix, TFLITE)
    if operator.kind == "LOCAL_RESPONSE_NORMALIZATION":
        text = "LiteRT's reference kernel leaves the window's last channel out."
        yield hazard("wrong-operator", text, "Use LiteRT's other kernels.", ("litert-ref",))
    for fault in micro.faults(operator):
        yield hazard(fault.cause, fault.explanation, fault.fix, ("micro",))
