"""Numbers that may not fit where a layer puts them. Each rule looks at one step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Value
from samebits.layers.lstm import Lstm
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.ranges import dot_product_ranges
from samebits.tools.diagnose.causes import FIXES
from samebits.tools.diagnose.causes.arithmetic import pairable_weights, risky_pairs
from samebits.tools.diagnose.check.hazard import Hazard
from samebits.tools.diagnose.graph.dequantized import limits_of, step_of
from samebits.tools.diagnose.graph.subgraphs import Step, tensor_name

_FEW_LEVELS = 16  # of an activation's 256
_FEW_WEIGHT_LEVELS = 4  # either side of zero
_GATE_LIMIT = 8.0  # what int16 holds in a gate's Q3.12
_UNIT_FUNCTIONS = ("sigmoid", "hard_sigmoid")


def _name(step: Step) -> str | None:
    return tensor_name(step.node.outputs[0])


def accumulator_overflow(step: Step) -> Iterator[Hazard]:
    if not step.is_linear or not step.constants[1].quantized:
        return
    x, _, bias = step.node.inputs
    if (q := x.quantization) is None or bias.dtype is not DType.INT32:
        return
    ends = (q.dtype.min - q.zero_point, q.dtype.max - q.zero_point)
    offsets = step.constants[2].counts if bias.data is None else bias.data
    low, high = (end + offsets for end in dot_product_ranges(step.constants[1].counts, *ends))
    if count := int(np.sum((low < DType.INT32.min) | (high > DType.INT32.max))):
        yield Hazard(
            "accumulator-overflow",
            _name(step),
            "Some inputs overflow the int32 accumulator. Integer kernels then wrap, and float "
            "ones do not.",
            "Quantise again with a floor on the weight scales, so that no bias comes near 2^31.",
            f"{count} of {len(low)} channels",
        )


def pair_saturation(step: Step) -> Iterator[Hazard]:
    if (weights := pairable_weights(step)) is not None and (count := risky_pairs(weights).sum()):
        yield Hazard(
            "pair-saturation",
            _name(step),
            "On x86 without VNNI, ONNX Runtime clips each pair of uint8 × int8 products to int16, "
            "and these weights are large enough for that.",
            FIXES["pair-saturation"],
            f"{count} pairs",
            ("onnxruntime",),
        )


def _natural_span(x: Value) -> float | None:
    """How far apart the values of an operand can be, before it took on the shared scale."""
    while isinstance(x.op, QuantizationChange | tosa.Movement) and not isinstance(
        x.op, tosa.Concat
    ):
        x = x.operands[0]
    if isinstance(x.op, layers.Softmax) or getattr(x.op, "function", None) in _UNIT_FUNCTIONS:
        return 1.0
    low, high = limits_of(x.type)
    return high - low if x.quantization else None


def shared_scale(step: Step) -> Iterator[Hazard]:
    joined = step.node.inputs[0] if isinstance(step.op, layers.Quantize) else step.node.outputs[0]
    if isinstance(joined.op, tosa.Concat) and (size := step_of(step.node.outputs[0])):
        spans = [span for x in joined.operands if (span := _natural_span(x)) is not None]
        if spans and min(spans) / size < _FEW_LEVELS:
            yield Hazard(
                "shared-scale",
                _name(step),
                "Tensors with unlike ranges are joined under one scale, as boxes and scores often "
                "are, which leaves the smallest almost no levels.",
                "Keep them as separate outputs, or bring them to like ranges before joining them.",
                f"{int(min(spans) / size) + 1} level(s)",
            )
    if step.is_linear and (q := step.constants[1].origin.quantization) and q.axis is None:
        counts = step.constants[1].counts
        largest = abs(counts).reshape(len(counts), -1).max(axis=1)
        starved = np.sum(largest < _FEW_WEIGHT_LEVELS)
        if 2 * starved >= len(largest) and largest.max() > 100 and q.dtype.bits >= 8:
            yield Hazard(
                "shared-scale",
                _name(step),
                "One scale serves weight channels of unlike ranges, which leaves most of them "
                "almost no levels.",
                "Quantise the weights with one scale for each output channel.",
                f"{starved} of {len(largest)} channels",
            )


def gate_saturation(step: Step) -> Iterator[Hazard]:
    if not isinstance(op := step.op, Lstm) or op.output is None:
        return
    hidden = limits_of(step.node.inputs[1].type)
    recurrent = [
        step.constants[at].real
        for at, name in enumerate(op.names, start=3)
        if name.startswith("recurrent") and at in step.constants
    ]
    reach = max((np.abs(dot_product_ranges(w, *hidden)).max() for w in recurrent), default=0)
    if reach > _GATE_LIMIT:
        yield Hazard(
            "gate-saturation",
            _name(step),
            f"TFLite Micro clips an LSTM's recurrent product to ±{_GATE_LIMIT:g} before it adds it "
            "to the gate, and LiteRT does not.",
            FIXES["gate-saturation"],
            f"it can reach {reach:.3g}",
            ("micro",),
        )


RULES = (accumulator_overflow, pair_saturation, shared_scale, gate_saturation)
