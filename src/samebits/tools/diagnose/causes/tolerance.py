"""How far rounding alone may move the result of a layer.

That is one quantisation step of the output, or a small share of a float's range, plus the effect of
any rounding that the replay does not repeat. Such an effect is measured: the layer is evaluated a
few times with noise as large as the rounding, and `_noise_bound` bounds how far the result moves.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Shape, Value, kind_of
from samebits.numerics.agreement import coarseness, magnitudes, outliers
from samebits.tools.diagnose.capture.dumps.forms import EXACT, HALF, DumpPrecision
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, scale_of
from samebits.tools.diagnose.graph.nodes import EditableNode, summed_terms
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.graph.views import behind
from samebits.tools.diagnose.measures import HALF_AGREEMENT, distance, rms

_FLOAT_NOISE = 1e-5  # of the range: reordering a float32 sum stays below this, and fp16 does not
_HALF_CONSTANTS = 3e-3  # of the range: what constants that were folded in float16 may move
_ONE_STEP = 1.02  # double rounding is off by up to one quantisation step, float32 a bit more
_KERNEL_STEPS = 4  # ONNX Runtime's int8 softmax ends two quantisation steps below 1.0
_RESIZE_STEPS = 32  # TFLite rounds the distance between samples to ten bits
_SMALLEST_NORMAL_HALF = 2.0**-14  # GPUs flush anything smaller to zero
_SIGMAS = 6
_NOISE_WORK = 0.1  # at most about this much `Subgraph.work` goes into one measurement
_NOISE_SAMPLES = 1 << 16  # a small tensor is perturbed more often, to get about this many values


def _noise_bound(errors: Iterable[Array], shape: Shape) -> Array:
    """For each channel of a result of this shape, a bound on errors like those that were seen."""
    squares, largest = [], []
    for error in errors:
        rows = error.reshape(-1, shape[-1] if shape else 1)
        squares.append(np.mean(np.square(rows, dtype=np.float64), axis=0))
        largest.append(rows.max(axis=0))
    bound = np.maximum(_SIGMAS * np.sqrt(np.mean(squares, axis=0)), 2 * np.max(largest, axis=0))
    return np.asarray(bound.reshape(shape[-1:]), np.float32)


def _with_noise(x: Array, width: Array | float, generator: np.random.Generator) -> Array:
    """Uniform noise of this width is what rounding to steps of that width adds."""
    with np.errstate(invalid="ignore"):  # an infinity has an infinite width
        return np.asarray(x + (generator.random(x.shape, np.float32) - 0.5) * width, x.dtype)


def float_coarseness(subgraph: Subgraph) -> int:
    values = (*subgraph.inputs, *(node.output for node in subgraph.nodes))
    return coarseness(value.dtype for value in values)


def _scales(constant: ConstantOperand) -> frozenset[float]:
    q = constant.origin.quantization
    return frozenset(q.scales if q and q.dtype.bits <= 16 else ())


def differently_rounded(subgraph: Subgraph, other: Subgraph) -> list[ConstantOperand]:
    """The constants of `subgraph` that are float16, or whose scales no constant of `other` has."""
    theirs = {_scales(c) for node in other.all_nodes for c in node.constants.values()}
    theirs.add(frozenset())
    constants = (c for x in subgraph.all_nodes if not x.is_view for c in x.constants.values())
    return [c for c in constants if c.error or _scales(c) not in theirs]


def kernel_error(source: Subgraph, inputs: Sequence[Array], target: Array) -> Array:
    """The measured error of a fixed-point kernel such as softmax, up to a few steps."""
    scale = scale_of(source.output)
    if not scale or all(anchor.is_linear for anchor in source.anchors):
        return np.zeros(())
    coarse = any(isinstance(anchor.op, layers.ImageResize) for anchor in source.anchors)
    most = _RESIZE_STEPS if coarse else _KERNEL_STEPS
    return np.minimum(distance(source.evaluate(inputs), target), most * scale)


def bias_rounding(subgraph: Subgraph) -> float:
    """Rounding a bias to int32 moves the result by up to half the bias's scale."""
    return sum(float(node.bias.scale.max()) / 2 for node in subgraph.nodes if node.is_linear)


def rounding_tolerance(
    source: Subgraph,
    inputs: Sequence[Array],
    target: Array,
    replayed: Subgraph,
    constants: Sequence[ConstantOperand] = (),
) -> Array:
    """How far rounding may have moved `target`, which `source` produced from `inputs`.

    `replayed` is to reproduce it. It does not share the rounding of these `constants` of `source`.
    """
    is_own = source is replayed
    dynamic = source.quantizes_dynamically or replayed.quantizes_dynamically
    noise = rounding_noise(source, inputs, constants, tensors=True, hybrid_inputs=is_own)
    if kind_of(target.dtype) != "f":  # a rounding before a comparison can flip its result
        return np.asarray(dynamic + noise)
    share = HALF_AGREEMENT if dynamic else _FLOAT_NOISE
    coarse = max(float_coarseness(source), float_coarseness(replayed))
    share = max(share, coarse * (HALF_AGREEMENT if is_own else _HALF_CONSTANTS))
    scale = max(scale_of(source.output), scale_of(replayed.output))
    floor = _ONE_STEP * scale + share * magnitudes(target) + 1e-7
    if not is_own:
        floor += bias_rounding(source)
    return np.asarray(floor + noise, np.float32)


def rounding_noise(
    subgraph: Subgraph,
    inputs: Sequence[Array],
    constants: Sequence[ConstantOperand],
    tensors: bool,
    hybrid_inputs: bool = False,
) -> Array:
    """A bound, for each output channel, on the error from rounding `constants`.

    It may include the error from rounding the `tensors` inside the subgraph, and that from
    quantising the inputs of hybrid layers.
    """
    last = behind(subgraph.output, layers.Dequantize | tosa.Movement | tosa.Annotate)
    rounding = (x for x in subgraph.nodes if tensors and not (x.is_view or x.is_lookup))
    inner = {y for x in rounding for y in x.original.outputs if y.quantization and y is not last}
    hybrids = [node for node in subgraph.all_nodes if hybrid_inputs and node.is_hybrid]
    if not (constants or inner or hybrids):
        return np.zeros(())
    generator = np.random.default_rng(0)

    def noisy_constant(_: EditableNode, c: ConstantOperand) -> Array | None:
        if c not in constants:
            return None
        if not c.error:
            return _with_noise(c.values, c.scale, generator)
        errors = generator.choice([-c.error, c.error], c.values.shape)
        return np.asarray(c.values * (1 + errors / 2))

    def noisy_input(x: Array) -> Array:
        return _with_noise(x, float(abs(x).max()) / 127, generator)

    def noisy_result(value: Value, y: Array) -> Array:
        return _with_noise(y, scale_of(value), generator) if value in inner else y

    # A clamp at the end would hide the noise of values that lie just beyond it.
    noisy = subgraph.unclamped()
    clean = noisy.evaluate(inputs)
    far = outliers(clean)
    for node in hybrids:
        noisy = noisy.edited(node, before=noisy_input)

    def error() -> Array:
        result = noisy.with_constants(noisy_constant).evaluate(inputs, observe=noisy_result)
        return np.where(False if far is None else far, 0, distance(result, clean))

    channels = clean.shape[-1] if clean.ndim else 1
    wanted = min(max(_NOISE_SAMPLES, 32 * channels) // max(clean.size, 1), 32)
    repeats = max(min(wanted, int(_NOISE_WORK / subgraph.work)), 2)
    bound = _noise_bound((error() for _ in range(repeats)), clean.shape)
    if any(node not in subgraph.nodes for node in hybrids):
        # A recurrent layer amplifies an error now and then, in any channel.
        bound = np.full_like(bound, bound.max())
    return bound if far is None else np.where(far, abs(clean) * np.float32(HALF_AGREEMENT), bound)


def dump_tolerance(
    subgraph: Subgraph,
    inputs: Sequence[Array],
    target: Array,
    precision: Mapping[Value, DumpPrecision],
) -> Array:
    """What a dump adds by keeping fewer digits than the model: float16, or printed numbers.

    A device that writes float16 mostly computes in it too, so that error is included.
    """
    *of_inputs, of_output = (precision.get(x, EXACT) for x in (*subgraph.inputs, subgraph.output))
    if {*of_inputs, of_output} == {EXACT}:
        return np.zeros((), np.float32)
    is_half = subgraph.is_float and any(x.half for x in (*of_inputs, of_output))
    of_inputs = [x + HALF if is_half and not x.half else x for x in of_inputs]
    error = _dump_noise(subgraph.unclamped(), inputs, of_inputs, is_half)
    if kind_of(target.dtype) == "f":
        error = error + 2 * of_output.bound(target) + _SMALLEST_NORMAL_HALF * is_half
    return np.asarray(error, np.float32)


def _dump_noise(
    subgraph: Subgraph, inputs: Sequence[Array], precisions: Sequence[DumpPrecision], is_half: bool
) -> Array:
    generator = np.random.default_rng(0)
    computing = (node.original for node in subgraph.nodes if is_half and not node.is_view)
    terms = {y: summed_terms(node) for node in computing for y in node.outputs}

    def noisy_constant(node: EditableNode, c: ConstantOperand) -> Array | None:
        is_rounded = node.output in terms and kind_of(c.values.dtype) == "f"
        return _with_noise(c.values, 2 * HALF.bound(c.values), generator) if is_rounded else None

    def noisy_input(value: Value, x: Array, precision: DumpPrecision) -> Array:
        if kind_of(x.dtype) != "f":
            return x
        # An error below half a quantisation step was undone when the dump was read.
        width, step = 2 * precision.bound(x), scale_of(value) if value.quantization else 0
        return _with_noise(x, width, generator) if width.max(initial=0) > step else x

    def noisy_result(value: Value, y: Array) -> Array:
        if value not in terms:
            return y
        # Each partial sum is rounded too, and those errors add up like a random walk.
        typical = rms(np.nan_to_num(y, posinf=0, neginf=0)) if terms[value] > 1 else 0
        bound = HALF.bound(y) + math.sqrt(terms[value] / 2) * HALF.relative * typical
        return _with_noise(y, 2 * bound, generator)

    clean, noisy = subgraph.evaluate(inputs), subgraph.with_constants(noisy_constant)

    def error() -> Array:
        given = list(map(noisy_input, subgraph.inputs, inputs, precisions))
        return np.nan_to_num(distance(noisy.evaluate(given, observe=noisy_result), clean), posinf=0)

    repeats = min(max(_NOISE_SAMPLES // 4 // max(clean.size, 1), 2), 12)
    return _noise_bound((error() for _ in range(repeats)), clean.shape)
