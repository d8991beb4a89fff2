"""Values that can pass 65,504, the largest float16.

Bounds start at clamps, squashing functions and integers. They stop at each layer with weights,
whose worst case is so far from any real one that every deep model would seem to overflow.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Value
from samebits.layers.quantize import QuantizationChange
from samebits.layers.sums import Sum
from samebits.numerics.ranges import Range, dot_product_ranges
from samebits.tools.diagnose.check.hazard import Hazard
from samebits.tools.diagnose.graph.dequantized import limits_of
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.nodes import EditableNode, summed_terms
from samebits.tools.diagnose.graph.subgraphs import tensor_name
from samebits.tools.diagnose.graph.views import behind

_LARGEST = float(np.finfo(np.float16).max)
_ORDINARY = 8.0  # any activation may be this large, on average
_ANY: Range[float] = Range(-math.inf, math.inf)
_WITH_DELEGATES = ("litert", "onnxruntime")
_UNIT = Range(0.0, 1.0)
_SQUASHING = {"sigmoid": _UNIT, "hard_sigmoid": _UNIT}
_SQUASHING |= dict.fromkeys(("tanh", "sin", "cos", "erf", "sign"), Range(-1.0, 1.0))
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * b if a and b else 0.0,
    "maximum": max,
    "minimum": min,
    "neg": operator.neg,
    "exp": lambda x: math.exp(min(x, 700)) if x < math.inf else x,
}
_TEXTS = {
    "sum": (
        "A sum can pass 65,504, and is then infinite",
        "Scale the values before summing them, or keep this layer in float32.",
    ),
    "square": (
        "Unbounded values are squared and added up, as in a normalisation. A large one makes that "
        "infinite, and its row zero or NaN",
        "Cast to float32 first, or export the normalisation as one operator.",
    ),
    "result": (
        "A result can pass 65,504, and is then infinite",
        "Scale its operands down, or keep this layer in float32.",
    ),
    "constant": (
        "A constant beyond 65,504 is infinite, and gives NaN where it meets a zero",
        "Use a smaller one. -10,000 is enough for a mask.",
    ),
}


def _terms(node: EditableNode) -> int:
    """How many values a sum, a mean or an average pool adds up. Zero for other nodes."""
    adds_up = _is_sum(node) or isinstance(node.op, layers.Mean | layers.AveragePooling)
    return summed_terms(node.original) if adds_up else 0


def _is_sum(node: EditableNode) -> bool:
    return isinstance(node.op, Sum) or getattr(node.op, "kind", None) == "SUM"


def _is_square(value: Value) -> bool:
    function = getattr(value.op, "function", None)
    if function in ("mul", "pow"):
        x, y = value.operands
        return x is y if function == "mul" else y.data is not None and bool(np.all(y.data == 2))
    return function in ("square", "squared_difference")


def _corners(function: Callable[..., float], *operands: Range[float]) -> Range[float]:
    ends = np.array(np.meshgrid(*(x.ends for x in operands))).reshape(len(operands), -1)
    results = [function(*corner) for corner in ends.T.tolist()]
    return Range.around(x for x in results if not math.isnan(x))


class _Analysis:
    """With `everywhere`, float32 layers are to run in float16 too."""

    def __init__(self, network: EditableNetwork, everywhere: bool):
        self._network, self._everywhere = network, everywhere
        self._ranges: dict[Value, Range[float]] = {}

    def _range(self, value: Value) -> Range[float]:
        if value.quantization:
            return Range(*limits_of(value.type))
        if not value.dtype.is_float:
            return Range.of(value.dtype) if value.dtype.bits <= 8 else _ANY
        return self._ranges.get(value, _ANY)

    def _operands(self, node: EditableNode) -> list[Range[float]]:
        found = list(map(self._range, node.inputs))
        for at, constant in node.constants.items():
            if (finite := constant.values[np.isfinite(constant.values)]).size:
                found[at] = Range(float(finite.min()), float(finite.max()))
        return found

    def _result(self, node: EditableNode) -> Range[float]:
        """The range before any clamp."""
        op, function = node.op, getattr(node.op, "function", None)
        if node.is_linear:
            if math.isinf((x := self._range(node.inputs[0])).magnitude):
                return _ANY
            low, high = dot_product_ranges(node.weights.values, min(x.low, 0), max(x.high, 0))
            return Range(float(low.min(initial=0)), float(high.max(initial=0)))
        x, *_ = operands = self._operands(node)
        if _is_square(node.output):
            x = _corners(operator.sub, *operands) if function == "squared_difference" else x
            return Range(0.0, x.magnitude * x.magnitude)
        if function in _MONOTONIC:
            return _corners(_MONOTONIC[function], *operands)
        if function == "div" and (operands[1].low > 0 or operands[1].high < 0):
            return _corners(operator.truediv, *operands)
        if function == "abs":
            return Range(0.0, x.magnitude)
        if _is_sum(node):
            return Range.around(end * max(_terms(node), 1) for end in x.ends)
        if isinstance(op, tosa.Concat | tosa.Pad):
            return Range.union(*operands)
        keeps = tosa.Movement | tosa.Annotate | tosa.Cast | QuantizationChange | layers.Clip
        if isinstance(op, keeps | layers.Pooling | layers.Mean | layers.ImageResize):
            return x
        return _UNIT if isinstance(op, layers.Softmax) else _SQUASHING.get(function or "", _ANY)

    def _is_half(self, value: Value) -> bool:
        """Whether the file declares it, or the tensor that it is only cast to, as float16."""
        readers = self._network.readers[value]
        if len(readers) == 1 and (readers[0].is_view or isinstance(readers[0].op, tosa.Cast)):
            return value.dtype is DType.FLOAT16 or self._is_half(readers[0].output)
        return value.dtype is DType.FLOAT16

    def _narrows(self, value: Value) -> bool:
        return self._is_half(value) or (self._everywhere and value.label is not None)

    def _overflow(self, node: EditableNode, result: Range[float]) -> tuple[str, str] | None:
        """The kind of overflow that starts at this node, and its detail."""
        x, terms = self._range(node.inputs[0]), _terms(node)
        if terms and _LARGEST < terms * x.magnitude < math.inf:
            return "sum", f"{terms:,} values of up to {x.magnitude:.4g}"
        if terms and math.isinf(x.magnitude):
            square = behind(node.inputs[0])
            is_stored = _is_sum(node) and self._narrows(node.output)
            if _is_square(square) and (is_stored or self._narrows(square)):
                return "square", f"from ±{math.sqrt(_LARGEST / (terms if is_stored else 1)):.3g}"
            if is_stored and x.low >= 0 and terms * _ORDINARY > _LARGEST:
                return "sum", f"{terms:,} values whose mean is above {_LARGEST / terms:.2g}"
        factors = node.is_linear or getattr(node.op, "function", None) == "mul"
        if factors and self._narrows(node.output):
            largest = max(
                (abs(c.values).max(initial=0) for c in node.constants.values()), default=0
            )
            if largest > _LARGEST:
                return "constant", f"{largest:.3g}"
        if _LARGEST < result.magnitude < math.inf and not isinstance(node.op, QuantizationChange):
            if node.is_linear or all(x.magnitude <= _LARGEST for x in self._operands(node)):
                return "result", f"up to {result.magnitude:.3g}"
        return None

    def hazards(self) -> Iterator[Hazard]:
        nodes = self._network.nodes.values()
        # A model that has float16 layers keeps the others in float32 on purpose.
        is_mixed = not self._everywhere and any(x.output.dtype is DType.FLOAT16 for x in nodes)
        for node in nodes:
            y = node.output
            if y.dtype not in (DType.FLOAT16, DType.FLOAT32) or len(node.original.outputs) > 1:
                continue
            result = self._result(node)
            found = self._overflow(node, _clamped(result, node))
            kept = _ANY if found or node.is_linear else result
            self._ranges[y] = _clamped(kept, node)
            is_half = self._is_half(y)
            if found and (is_half or not is_mixed):
                explanation, fix = _TEXTS[found[0]]
                where = "in float16." if is_half else "where a GPU or an NPU computes in float16."
                runners = () if is_half or self._everywhere else _WITH_DELEGATES
                name = tensor_name(y)
                yield Hazard(
                    "float16-overflow", name, f"{explanation}, {where}", fix, found[1], runners
                )


def _clamped(result: Range[float], node: EditableNode) -> Range[float]:
    low, high = node.activation
    return Range.around(min(max(end, low), high) for end in result.ends)


def float16_hazards(network: EditableNetwork, everywhere: bool) -> Iterator[Hazard]:
    """In float32 layers, unless `everywhere`, only the overflows that bounds show are reported."""
    return _Analysis(network, everywhere).hazards()
