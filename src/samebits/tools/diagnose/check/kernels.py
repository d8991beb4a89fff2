"""TFLite operators that a runtime lacks, or runs and gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import StoredOperator
from samebits.ir import DType
from samebits.tools.diagnose.check.hazard import TFLITE, Hazard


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


@dataclass(frozen=True)
class Quirk:
    cause: str
    kinds: str
    applies: Callable[[StoredOperator], bool]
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
        lambda operator: operator.rescales,
        TFLITE,
        "The output has another scale or zero point than the input, and this operator never "
        "requantises: a runtime refuses it or misreads the result.",
        "Give both the same parameters, and follow the operator with QUANTIZE.",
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


def quirks(operator: StoredOperator) -> Iterator[Hazard]:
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
    for fault in micro.faults(operator):
        yield Hazard(
            fault.cause, operator.tensor, fault.explanation, fault.fix, operator.kind, ("micro",)
        )
