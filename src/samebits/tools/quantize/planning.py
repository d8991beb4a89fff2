"""Choosing the scale and the zero point of each tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from samebits import layers, tosa
from samebits.ir import Array, DType, Node, Quantization, Value
from samebits.layers import Bounds
from samebits.tools.quantize.network import FloatNetwork, layer_name
from samebits.tools.quantize.ranges import covering
from samebits.tools.quantize.selection import data_operands, value_range
from samebits.tools.quantize.settings import Settings
from samebits.tools.quantize.statistics import Statistics, TensorStats
from samebits.tools.quantize.weights import Constant

_FEW_STEPS = 32  # an operand that spans no more quantisation steps has lost three of eight bits
_SATURATING = ("sigmoid", "tanh")
_LOG_2 = 0.6931471805599453
_SWISH_KNEE = -3.0


@dataclass(frozen=True)
class QuantizationPlan:
    """Plain data, in which tensors are their positions in the network.

    Attributes:
        layers: the results of the layers to quantise.
        scales: for those, and for the floats that they read.
        useful: the range outside which a tensor's values make no difference to its only reader.
        constants: for a layer's result, the operands that replace its own, by their position.
        factors: by which equalisation multiplies a tensor's channels.
    """

    settings: Settings
    layers: tuple[int, ...]
    scales: Mapping[int, Quantization]
    useful: Mapping[int, Bounds]
    constants: Mapping[int, Mapping[int, Constant]] = field(default_factory=dict)
    factors: Mapping[int, Array] = field(default_factory=dict)


def keeps_scale(node: Node) -> bool:
    """Whether the layer's kernels work on stored values, and so cannot change their scale."""
    return isinstance(node.op, tosa.Movement | layers.Pooling | layers.ImageResize)


def _only_selects(node: Node) -> bool:
    """Whether the layer gives the same if its operands are clipped to the range of its result."""
    is_nearest = isinstance(node.op, layers.ImageResize) and node.op.mode == "nearest"
    return is_nearest or isinstance(node.op, tosa.Movement | layers.MaxPooling | layers.Clip)


def rounded_tensors(chosen: Iterable[Node]) -> set[Value]:
    return {x for node in chosen for x in (*data_operands(node), node.output) if x.data is None}


def constant_scale(x: Value, dtype: DType) -> Quantization:
    return covering(dtype, *value_range(x, {}))


def final_tensors(network: FloatNetwork) -> set[Value]:
    """Those whose largest values decide the answer, and so are never clipped."""
    final = set(network.graph.results)
    for node in reversed(network.graph.nodes):
        if _passes_extremes(node) and node.outputs[0] in final:
            final.update(node.inputs)
    return final


def choose_scales(
    network: FloatNetwork,
    stats: TensorStats,
    chosen: Sequence[Node],
    settings: Settings,
    chosen_range: Callable[..., tuple[float, float]],
) -> QuantizationPlan:
    """A plan that still lacks its constants."""
    quantized, results = set(chosen), set(network.graph.results)
    wanted, final = rounded_tensors(chosen), final_tensors(network)
    scales: dict[Value, Quantization] = {}
    useful: dict[Value, Bounds] = {}
    for x in reversed(network.tensors):
        readers = network.readers[x]
        if x not in wanted:
            continue
        only = readers[0] if len(readers) == 1 and x not in results else None
        if x.node in quantized and (fixed := _fixed_output(x, settings)):
            scales[x] = fixed
        elif only and only in quantized and _only_selects(only):
            q = scales[x] = scales[only.output]  # one scale, so it is rounded only once
            useful[x] = Bounds(*((n - q.zero_point) * q.scale for n in (q.dtype.min, q.dtype.max)))
        else:
            useful[x] = Bounds()
            if only and only in quantized:
                useful[x] = _useful_range(only, stats[x], scales[only.output])
            clamp = x.op.activation if isinstance(x.op, layers.Activated) else layers.UNBOUNDED
            bounds = useful[x].then(Bounds(min(clamp.low, 0), max(clamp.high, 0)))
            methods = {settings.method, "minmax"} if x in final else {settings.method}
            ends = [
                end
                for method in methods
                for end in chosen_range(
                    stats[x], bounds, settings.dtype, method, settings.percentile
                )
            ]
            scales[x] = covering(settings.dtype, min(ends), max(ends))
    for node in filter(keeps_scale, chosen):
        first, *others = data_operands(node)
        if first.data is None and not any(x.data is None or x.data.any() for x in others):
            scales[node.output] = scales[first]

    at = network.positions
    return QuantizationPlan(
        settings,
        tuple(at[node.output] for node in chosen),
        {at[x]: q for x, q in scales.items()},
        {at[x]: bounds for x, bounds in useful.items() if bounds != Bounds()},
    )


def _passes_extremes(node: Node) -> bool:
    is_sigmoid = isinstance(node.op, layers.Unary) and node.op.function == "sigmoid"
    return is_sigmoid or isinstance(
        node.op, tosa.Movement | layers.Softmax | tosa.ArgMax | tosa.Cast
    )


def _fixed_output(y: Value, settings: Settings) -> Quantization | None:
    """The scale that TFLite's softmax, sigmoid and tanh kernels require. ONNX allows any."""
    function = y.op.function if isinstance(y.op, layers.Unary) else None
    if not (isinstance(y.op, layers.Softmax) or function in _SATURATING):
        return None
    if settings.dtype is DType.INT16:
        return Quantization.of(DType.INT16, 2.0**-15)
    if not settings.format.has_tflite_kernels:
        return None if function else covering(DType.INT8, 0, 1)
    return Quantization.of(DType.INT8, *((1 / 128, 0) if function == "tanh" else (1 / 256, -128)))


def _useful_range(reader: Node, stats: Statistics, result: Quantization) -> Bounds:
    """The range outside which `reader` is constant, so that no scale need cover more."""
    function = reader.op.function if isinstance(reader.op, layers.Unary) else None
    if function == "hard_swish":  # with a step to spare, as the zero point is rounded
        return Bounds(_SWISH_KNEE - (stats.high - _SWISH_KNEE) / 254, math.inf)
    if function not in _SATURATING:
        return Bounds()
    # A sigmoid is within exp(-|x|) of its limit, so from here on within a quarter of a step.
    limit = (3 - math.frexp(result.scale)[1]) * _LOG_2
    return Bounds(-limit, limit) if function == "sigmoid" else Bounds(-limit / 2, limit / 2)


def uneven_concats(
    network: FloatNetwork, stats: TensorStats, plan: QuantizationPlan
) -> Iterator[tuple[Value, str]]:
    """Each concatenation whose shared scale leaves an operand too few steps, with a message."""
    for position in plan.layers:
        y = network.tensors[position]
        if not isinstance(y.op, tosa.Concat):
            continue
        ranges = {x: ends for x in y.operands if any(ends := value_range(x, stats))}
        narrow, *_, wide = sorted([*ranges] * 2, key=lambda x: ranges[x][1] - ranges[x][0])
        steps = math.ceil((ranges[narrow][1] - ranges[narrow][0]) / plan.scales[position].scale)
        if steps <= _FEW_STEPS and narrow is not wide:
            first, second = (
                f"{x.label.name if x.label else layer_name(x)!r} "
                f"({ranges[x][0]:.3g} to {ranges[x][1]:.3g})"
                for x in (narrow, wide)
            )
            left = f"{steps} step{'s' * (steps != 1)}"
            yield y, f"joins {first} with {second}, and one scale leaves the first {left}"


def moved_to_outputs(network: FloatNetwork) -> set[Value]:
    """The outputs, and the tensors that reach an output through data movement alone."""
    found = set(network.graph.outputs.values())
    for node in reversed(network.graph.nodes):
        if isinstance(node.op, tosa.Movement) and node.output in found:
            found.update(node.inputs)
    return found
