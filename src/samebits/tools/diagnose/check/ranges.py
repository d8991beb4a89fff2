"""Hazards of overflow and lost precision. Each function in `RULES` looks at one node."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Value
from samebits.layers.lstm import Lstm
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.ranges import dot_product_ranges
from samebits.tools.diagnose.causes.arithmetic import pairable_weights, risky_pairs
from samebits.tools.diagnose.causes.table import FIXES
from samebits.tools.diagnose.check.hazard import Hazard
from samebits.tools.diagnose.graph.dequantized import limits_of, scale_of
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import tensor_name

_FEW_LEVELS = 16  # of an activation's 256
_FEW_WEIGHT_LEVELS = 4  # on each side of zero
_GATE_LIMIT = 8.0  # the largest value of a gate's format, Q3.12 in int16
_UNIT_FUNCTIONS = ("sigmoid", "hard_sigmoid")


def _name(node: EditableNode) -> str | None:
    return tensor_name(node.output)


def accumulator_overflow(node: EditableNode) -> Iterator[Hazard]:
    if not node.is_linear or not node.weights.quantized:
        return
    x, _, bias = node.inputs
    if (q := x.quantization) is None or bias.dtype is not DType.INT32:
        return
    ends = (q.dtype.min - q.zero_point, q.dtype.max - q.zero_point)
    offsets = node.bias.integers if bias.data is None else bias.data
    low, high = (end + offsets for end in dot_product_ranges(node.weights.integers, *ends))
    if count := int(np.sum((low < DType.INT32.min) | (high > DType.INT32.max))):
        yield Hazard(
            "accumulator-overflow",
            _name(node),
            "Some inputs overflow the int32 accumulator. Integer kernels then wrap, and float "
            "ones do not.",
            "Quantise again with a floor on the weight scales, so that no bias comes near 2^31.",
            f"{count} of {len(low)} channels",
        )


def pair_saturation(node: EditableNode) -> Iterator[Hazard]:
    if (weights := pairable_weights(node)) is not None and (count := risky_pairs(weights).sum()):
        yield Hazard(
            "pair-saturation",
            _name(node),
            "On x86 without VNNI, ONNX Runtime clips each pair of uint8 × int8 products to int16, "
            "and these weights are large enough for that.",
            FIXES["pair-saturation"],
            f"{count} pairs",
            ("onnxruntime",),
        )


def _natural_span(x: Value) -> float | None:
    """The width of an operand's range before it was requantised to the shared scale."""
    keeps_values = QuantizationChange | tosa.Movement
    while isinstance(x.op, keeps_values) and not isinstance(x.op, tosa.Concat):
        x = x.operands[0]
    if isinstance(x.op, layers.Softmax) or getattr(x.op, "function", None) in _UNIT_FUNCTIONS:
        return 1.0
    low, high = limits_of(x.type)
    return high - low if x.quantization else None


def shared_scale(node: EditableNode) -> Iterator[Hazard]:
    joined = node.inputs[0] if isinstance(node.op, layers.Quantize) else node.output
    if isinstance(joined.op, tosa.Concat) and (size := scale_of(node.output)):
        spans = [span for x in joined.operands if (span := _natural_span(x)) is not None]
        if spans and min(spans) / size < _FEW_LEVELS:
            yield Hazard(
                "shared-scale",
                _name(node),
                "Tensors with unlike ranges are joined under one scale, as boxes and scores often "
                "are, which leaves the smallest almost no levels.",
                "Keep them as separate outputs, or bring them to like ranges before joining them.",
                f"{int(min(spans) / size) + 1} level(s)",
            )
    if node.is_linear and (q := node.weights.origin.quantization) and q.axis is None:
        integers = node.weights.integers
        largest = abs(integers).reshape(len(integers), -1).max(axis=1)
        starved = np.sum(largest < _FEW_WEIGHT_LEVELS)
        if 2 * starved >= len(largest) and largest.max() > 100 and q.dtype.bits >= 8:
            yield Hazard(
                "shared-scale",
                _name(node),
                "One scale serves weight channels of unlike ranges, which leaves most of them "
                "almost no levels.",
                "Quantise the weights with one scale for each output channel.",
                f"{starved} of {len(largest)} channels",
            )


def gate_saturation(node: EditableNode) -> Iterator[Hazard]:
    if not isinstance(op := node.op, Lstm) or op.output is None:
        return
    hidden = limits_of(node.inputs[1].type)
    recurrent = [
        node.constants[at].values
        for at, name in enumerate(op.names, start=3)
        if name.startswith("recurrent") and at in node.constants
    ]
    largest = max((np.abs(dot_product_ranges(w, *hidden)).max() for w in recurrent), default=0)
    if largest > _GATE_LIMIT:
        yield Hazard(
            "gate-saturation",
            _name(node),
            f"TFLite Micro clips an LSTM's recurrent product to ±{_GATE_LIMIT:g} before it adds it "
            "to the gate, and LiteRT does not.",
            FIXES["gate-saturation"],
            f"it can reach {largest:.3g}",
            ("micro",),
        )


RULES = (accumulator_overflow, pair_saturation, shared_scale, gate_saturation)
