"""Does a subgraph reproduce the values that the other side produced, to within rounding?

The tolerance is one quantisation step of the output, plus the error from any rounding that only one
side has. That error is measured, by adding uniform noise one step wide to each such tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from samebits import layers, tosa
from samebits.errors import SamebitsError
from samebits.ir import Array, Value, kind_of
from samebits.numerics.agreement import coarseness, magnitudes, outliers
from samebits.tools.diagnose.graph.dequantized import Constant, limits_of, rms, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.node_matching import equivalent_constants
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.packed_products import PackedDense
from samebits.tools.diagnose.graph.subgraphs import Subgraph

FLOAT_AGREEMENT = 1e-4
HALF_AGREEMENT = 1e-2
"""Floats agree within these shares of their range. See docs/numerics.md."""

SHAPE_ERRORS = (SamebitsError, ValueError, IndexError)
"""What an edit raises on a node whose shapes it does not fit. It is then skipped."""

_FLOAT_NOISE = 1e-5  # of the range: reordering a float32 sum stays below this, and fp16 does not
_HALF_CONSTANTS = 3e-3  # of the range: what constants that were folded in float16 may move
_ONE_STEP = 1.02  # double rounding is off by up to one quantisation step, float32 a bit more
_KERNEL_STEPS = 4  # ONNX Runtime's int8 softmax ends two quantisation steps below 1.0
_RESIZE_STEPS = 32  # TFLite rounds the distance between samples to ten bits
_SIGMAS = 6
_SCORING = 8e-9  # the work for each value
_NOISE_WORK = 0.1  # at most about this much `Subgraph.work` goes into measuring it
_NOISE_SAMPLES = 1 << 16  # a small tensor is perturbed more often, to get about this many values


def distance(found: Array, expected: Array) -> Array:
    """The elementwise absolute error. Two NaNs, or equal infinities, count as equal."""
    with np.errstate(all="ignore"):
        apart = np.abs(np.subtract(found, expected, dtype=np.result_type(found, expected, "f4")))
    if np.isfinite(apart).all():
        return np.asarray(apart)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def _rounds_unseen(subgraph: Subgraph) -> bool:
    """Whether it rounds in places that no tensor's scale shows.

    Two files are then compared without that rounding, which is far more exact than to allow for it.
    Whether the runner computes what the file says is tested apart.
    """
    return _coarseness(subgraph) > 0 or any(x.is_hybrid or x.body for x in subgraph.all_nodes)


def _accuracy_levels(subgraph: Subgraph) -> set[int]:
    return {x.op.accuracy_level for x in subgraph.nodes if isinstance(x.op, PackedDense)}


def _showing_rounding(subgraph: Subgraph) -> Subgraph:
    for node in subgraph.nodes:
        if isinstance(node.op, PackedDense):
            subgraph = subgraph.edited(node, op=replace(node.op, shows_rounding=True))
    return subgraph


def _coarseness(subgraph: Subgraph) -> int:
    values = (*subgraph.inputs, *(node.output for node in subgraph.nodes))
    return coarseness(value.dtype for value in values)


@dataclass(frozen=True, eq=False)
class Replay:
    """A test that `subgraph`, given `inputs`, gives `target`. The arrays are dequantised.

    `other` is the other file's subgraph that produced the target, or None if a runner of this file
    did. Where their ranges differ, saturation is no fault: `unclipped` is then the target before it
    saturated, and any value between the two is accepted. `weighted` has all the layers with weights
    in the file of `subgraph`.
    """

    subgraph: Subgraph
    inputs: Sequence[Array]
    target: Array
    tolerance: Array
    other: Subgraph | None = None
    unclipped: Array | None = None
    other_inputs: Sequence[Array] = ()
    weighted: Sequence[EditableNode] = ()
    _evaluations: list[None] = field(default_factory=list)

    @staticmethod
    def against_itself(subgraph: Subgraph, inputs: Sequence[Array], target: Array) -> Replay:
        """Tests whether a runtime computed what its file says."""
        subgraph = subgraph.expanded() if subgraph.is_float else subgraph
        return Replay(subgraph, inputs, target, _tolerance(subgraph, inputs, target, [], subgraph))

    @staticmethod
    def between(
        subgraph: Subgraph,
        inputs: Sequence[Array],
        other: Subgraph,
        other_inputs: Sequence[Array],
        target: Array,
        layout: LayoutMap | None,
    ) -> Replay:
        """Tests whether two files compute the same.

        `other` produced `target` from `other_inputs`, which are `inputs` in its own layout.
        `layout` converts its result to the layout of `subgraph`, and is None if their sizes differ.
        """
        subgraph, other = subgraph.expanded(), other.expanded()
        levels = [_accuracy_levels(x) for x in (subgraph, other)]
        if has_other_levels := all(levels) and levels[0] != levels[1]:
            subgraph, other = map(_showing_rounding, (subgraph, other))
        if has_other_levels or _rounds_unseen(other):
            target = other.evaluate(other_inputs)
        mine, theirs = _differently_rounded(subgraph, other), _differently_rounded(other, subgraph)
        # Use the other file's constants where only rounding differs, to leave that error out.
        for node, at, match in list(equivalent_constants(subgraph, inputs, other)):
            own, current = node.constants[at], subgraph.node_for(node.original)
            adopted = current.with_constant(at, match.values.reshape(own.values.shape))
            subgraph = subgraph.edited(node, adopted)
            settled = own.origin, match.origin
            mine, theirs = ([c for c in x if c.origin not in settled] for x in (mine, theirs))
        tolerance = _tolerance(other, other_inputs, target, theirs, subgraph)
        tolerance = tolerance + _kernel_error(other, other_inputs, target)
        unclipped = None
        if kind_of(target.dtype) == "f" and _have_other_ranges(subgraph, other):
            free, clipped = other.evaluate(other_inputs, False), other.evaluate(other_inputs)
            with np.errstate(invalid="ignore"):  # a mask puts the same infinities in both
                unclipped = np.where(free == clipped, target, target + (free - clipped))
            if other.uses_raw_integers:  # the amount that it clipped off is unknown
                low, high = limits_of(other.output.type)
                half = scale_of(other.output) / 2
                unclipped[target < low + half], unclipped[target > high - half] = -np.inf, np.inf
        if layout is None:
            return Replay(subgraph, inputs, target, tolerance, other, unclipped, other_inputs)
        if tolerance.ndim:
            tolerance = layout(np.broadcast_to(tolerance, target.shape))
        noise = _rounding_noise(subgraph, inputs, mine, not scale_of(other.output), False)
        tolerance = tolerance + _bias_rounding(subgraph) + noise
        if unclipped is not None:
            if (unknown := _saturated_inside(other, other_inputs)) is not None:
                tolerance = np.where(layout(unknown), np.inf, tolerance)
            if (unknown := _saturated_inside(subgraph, inputs)) is not None:
                tolerance = np.where(unknown, np.inf, tolerance)
        unclipped = None if unclipped is None else layout(unclipped)
        return Replay(subgraph, inputs, layout(target), tolerance, other, unclipped, other_inputs)

    def evaluate(self, subgraph: Subgraph, saturating: bool = True) -> Array:
        """The result of an edited `subgraph` on the inputs."""
        self._evaluations.append(None)
        return subgraph.evaluate(self.inputs, saturating)

    @property
    def work(self) -> float:
        """What has gone into evaluating edits and scoring them, in units of `Subgraph.work`."""
        return len(self._evaluations) * (self.subgraph.work + _SCORING * self.target.size)

    def gap(self, subgraph: Subgraph | None = None) -> Array | None:
        """Each value's error, for an edited `subgraph` if given. None if the shapes differ."""
        subgraph = subgraph or self.subgraph
        try:
            found = self.evaluate(subgraph)
            if found.shape != self.target.shape:
                return None
            if self.unclipped is None:
                return distance(found, self.target)
            free = self.evaluate(subgraph, saturating=False)
        except SHAPE_ERRORS:
            if subgraph is self.subgraph:
                raise
            return None
        low, high = np.minimum(self.target, self.unclipped), np.maximum(self.target, self.unclipped)
        nearest = np.clip(low, np.minimum(found, free), np.maximum(found, free))
        return distance(nearest, np.clip(nearest, low, high))

    def score(self, subgraph: Subgraph | None = None) -> tuple[bool, float]:
        """Whether every value is within tolerance, and the RMS of gap / tolerance."""
        if (gap := self.gap(subgraph)) is None:
            return False, math.inf
        slack = sum(node.slack for node in (subgraph or self.subgraph).all_nodes)
        with np.errstate(all="ignore"):
            shares = np.minimum(gap / np.maximum(self.tolerance, 1e-30), 1e30)
        return bool(np.all(gap <= self.tolerance + slack)), rms(shares)

    def passes(self) -> bool:
        """Whether the unedited subgraph gives the target.

        One that works on raw integers cannot run on another file's values. It passes here, and is
        tested by the replay in the other direction.
        """
        if self.other and self.subgraph.uses_raw_integers and not self.other.uses_raw_integers:
            return True
        return self.score()[0] or self._passes_exactly()

    def _passes_exactly(self) -> bool:
        """Whether the file's exact integer arithmetic gives the target."""
        subgraph = self.subgraph
        if subgraph.output.shape != self.target.shape or subgraph.is_float:
            return False
        found = subgraph.evaluate_exactly(self.inputs)
        return bool(np.all(distance(found, self.target) <= self.tolerance))

    def agrees_as_floats(self) -> bool:
        """Whether the gap is within the wider tolerance at which two float results agree."""
        bound = FLOAT_AGREEMENT * magnitudes(self.target) + 1e-6
        gap = self.gap()
        return gap is not None and bool(np.all(gap <= np.maximum(self.tolerance, bound)))

    @cached_property
    def inside_range(self) -> Array:
        """A mask of the target's values that are not saturated or at either extreme."""
        if not (finite := self.target[np.isfinite(self.target)]).size:
            return np.zeros(self.target.shape, bool)
        inside = (self.target > finite.min()) & (self.target < finite.max())
        return np.asarray(inside & (self.unclipped is None or self.unclipped == self.target))


def _saturated_inside(subgraph: Subgraph, inputs: Sequence[Array]) -> Array | None:
    """The results that saturation between two layers with weights has changed, if it can.

    Equalised layers are compared as one, and their range hides the clamp that lies between them.
    """
    linear = [node for node in subgraph.nodes if node.is_linear]
    inner = [node for node in linear[:-1] if node.limits.low == 0]
    if not inner:
        return None
    free = functools.reduce(lambda x, node: x.edited(node, limits=layers.RELU), inner, subgraph)
    return np.asarray(free.evaluate(inputs) != subgraph.evaluate(inputs))


def _have_other_ranges(a: Subgraph, b: Subgraph) -> bool:
    """Whether one may saturate where the other does not, without that being a fault."""
    if not math.isclose(scale_of(a.output), scale_of(b.output), rel_tol=1e-5):
        return True
    return not scale_of(a.output) and any(map(scale_of, a.results + b.results))


def _scales(constant: Constant) -> frozenset[float]:
    q = constant.origin.quantization
    return frozenset(q.scales if q and q.dtype.bits <= 16 else ())


def _differently_rounded(subgraph: Subgraph, other: Subgraph) -> list[Constant]:
    """The constants of `subgraph` that are float16, or whose scales no constant of `other` has."""
    theirs = {_scales(c) for node in other.all_nodes for c in node.constants.values()}
    theirs.add(frozenset())
    constants = (c for x in subgraph.all_nodes if not x.is_view for c in x.constants.values())
    return [c for c in constants if c.error or _scales(c) not in theirs]


def _kernel_error(source: Subgraph, inputs: Sequence[Array], target: Array) -> Array:
    """The measured error of a fixed-point kernel such as softmax, up to a few steps."""
    scale = scale_of(source.output)
    if not scale or all(anchor.is_linear for anchor in source.anchors):
        return np.zeros(())
    coarse = any(isinstance(anchor.op, layers.ImageResize) for anchor in source.anchors)
    most = _RESIZE_STEPS if coarse else _KERNEL_STEPS
    return np.minimum(distance(source.evaluate(inputs), target), most * scale)


def _bias_rounding(subgraph: Subgraph) -> float:
    """Rounding a bias to int32 moves the result by up to half the bias's scale."""
    return sum(float(node.bias.scale.max()) / 2 for node in subgraph.nodes if node.is_linear)


def _last_rounding(value: Value) -> Value:
    """The tensor whose stored values `value` only rearranges or dequantises."""
    while isinstance(value.op, layers.Dequantize | tosa.Movement | tosa.Annotate):
        value = value.operands[0]
    return value


def _tolerance(
    source: Subgraph, inputs: Sequence[Array], target: Array, noisy: list[Constant], own: Subgraph
) -> Array:
    """How far rounding may have moved `target`, which `source` produced and `own` replays.

    `noisy` lists the constants of `source` whose rounding counts towards that.
    """
    dynamic = source.quantizes_dynamically or own.quantizes_dynamically
    noise = _rounding_noise(source, inputs, noisy, True, source is own)
    if kind_of(target.dtype) != "f":  # a rounding before a comparison can flip its result
        return np.asarray(dynamic + noise)
    share = HALF_AGREEMENT if dynamic else _FLOAT_NOISE
    coarse = max(_coarseness(source), _coarseness(own))
    share = max(share, coarse * (HALF_AGREEMENT if source is own else _HALF_CONSTANTS))
    scale = max(scale_of(source.output), scale_of(own.output))
    floor = _ONE_STEP * scale + share * magnitudes(target) + 1e-7
    if source is not own:
        floor += _bias_rounding(source)
    return np.asarray(floor + noise, np.float32)


def _rounding_noise(
    subgraph: Subgraph,
    inputs: Sequence[Array],
    constants: list[Constant],
    rounds: bool,
    hybrid: bool,
) -> Array:
    """A bound, for each output channel, on the error from rounding `constants`.

    With `rounds`, it includes the error from rounding the tensors inside the subgraph, and with
    `hybrid` that from quantising inputs on the fly.
    """
    last = _last_rounding(subgraph.output)
    computed = (
        y
        for node in subgraph.nodes
        if not (node.is_view or node.is_lookup)
        for y in node.original.outputs
    )
    inner = {y for y in computed if rounds and y.quantization and y is not last}
    hybrids = {node.original for node in subgraph.all_nodes if hybrid and node.is_hybrid}
    if not (constants or inner or hybrids):
        return np.zeros(())
    generator = np.random.default_rng(0)

    def perturbed(x: Array, scale: Array | float) -> Array:
        return np.asarray(x + (generator.random(x.shape, np.float32) - 0.5) * scale, x.dtype)

    def perturbed_constant(c: Constant) -> Array:
        if not c.error:
            return perturbed(c.values, c.scale)
        return np.asarray(
            c.values * (1 + generator.choice([-c.error, c.error], c.values.shape) / 2)
        )

    def perturb_result(value: Value, y: Array) -> Array:
        return perturbed(y, scale_of(value)) if value in inner else y

    # A clamp at the end would hide the noise of values that lie just beyond it.
    unclamped = subgraph.unclamped()
    clean = unclamped.evaluate(inputs)
    channels, far = clean.shape[-1] if clean.ndim else 1, outliers(clean)
    squares, largest = np.zeros(channels), np.zeros(channels)
    wanted = min(max(_NOISE_SAMPLES, 32 * channels) // max(clean.size, 1), 32)
    repeats = max(min(wanted, int(_NOISE_WORK / subgraph.work)), 2)
    for _ in range(repeats):
        noisy = unclamped
        for node in unclamped.all_nodes:
            new = node
            for at, constant in node.constants.items():
                if constant in constants:
                    new = new.with_constant(at, perturbed_constant(constant))
            if node.original in hybrids:
                new = replace(new, before=lambda x: perturbed(x, float(abs(x).max()) / 127))
            noisy = noisy.edited(node, new) if new is not node else noisy
        result = noisy.evaluate(inputs, observe=perturb_result)
        apart = distance(result, clean)
        apart = (apart if far is None else np.where(far, 0, apart)).reshape(-1, channels)
        squares += np.mean(np.square(apart, dtype=np.float64), axis=0) / repeats
        largest = np.maximum(largest, apart.max(axis=0))
    bound = np.maximum(_SIGMAS * np.sqrt(squares), 2 * largest)
    if hybrids - {node.original for node in subgraph.nodes}:
        bound[:] = bound.max()  # a recurrent layer amplifies an error now and then, in any channel
    bound = np.asarray(bound.reshape(clean.shape[-1:]), np.float32)
    return bound if far is None else np.where(far, abs(clean) * np.float32(HALF_AGREEMENT), bound)
