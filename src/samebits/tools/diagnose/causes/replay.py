"""Does one segment reproduce given values? How close is close enough is derived, never set.

The tolerance is one step of the output, plus what the roundings that the two sides do not share
can add. That part is measured, by shaking each such tensor within its step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samebits import layers, tosa
from samebits.errors import SamebitsError
from samebits.ir import Array, DType, Value
from samebits.tools.diagnose.graph.dequantized import (
    Constant,
    limits_of,
    rms,
    step_of,
    to_real,
    to_stored,
)
from samebits.tools.diagnose.graph.layouts import Layout
from samebits.tools.diagnose.graph.node_matching import equivalent_constants
from samebits.tools.diagnose.graph.subgraphs import Segment, Step

FLOAT_AGREEMENT = 1e-4
HALF_AGREEMENT = 1e-2
"""Floats agree within these shares of their range. See docs/numerics.md."""

MISFITS = (SamebitsError, ValueError, IndexError)
"""What a hypothesis raises on a layer whose shapes it does not fit."""

_FLOAT_NOISE = 1e-5  # another order of summation stays below this, and fp16 does not
_ONE_STEP = 1.02  # double rounding strays by up to one step, and float32 sums add a little
_KERNEL_STEPS = 4  # ONNX Runtime's int8 softmax is two steps short of one
_RESIZE_STEPS = 32  # TFLite rounds the distance between samples to ten bits
_SIGMAS = 6
_SHAKEN_ELEMENTS = 1 << 16  # small tensors are shaken more often, for as good an estimate


def reach(real: Array) -> float:
    """The larger of the range and the largest magnitude, over the finite values."""
    finite = real[np.isfinite(real)].astype(np.float64)
    return float(max(np.ptp(finite), abs(finite).max())) if finite.size else 0.0


def distance(found: Array, expected: Array) -> Array:
    """Elementwise. Equal infinities and two NaNs are no distance apart, and unequal ones far."""
    with np.errstate(all="ignore"):
        apart = np.abs(np.subtract(found, expected, dtype=np.result_type(found, expected, "f4")))
    if np.isfinite(apart).all():
        return np.asarray(apart)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def has_halves(*segments: Segment) -> bool:
    values = (y for x in segments for y in (*x.inputs, *(s.node.outputs[0] for s in x.steps)))
    return any(value.dtype is DType.FLOAT16 for value in values)


@dataclass(frozen=True, eq=False)
class Trial:
    """`segment`, given `inputs`, should give `target`. All are real, and laid out as the segment's.

    Where `other` made the target and has other scales, saturation is no fault: a value may lie
    anywhere between its saturated form and its unsaturated one, which for the target is `meant`.
    """

    segment: Segment
    inputs: Sequence[Array]
    target: Array
    tolerance: Array
    other: Segment | None = None
    meant: Array | None = None

    @staticmethod
    def against_itself(segment: Segment, inputs: Sequence[Array], target: Array) -> Trial:
        """Whether a runtime computed what its file says."""
        return Trial(segment, inputs, target, _tolerance(segment, inputs, target, [], segment))

    @staticmethod
    def between(
        segment: Segment,
        inputs: Sequence[Array],
        other: Segment,
        their_inputs: Sequence[Array],
        target: Array,
        layout: Layout | None,
    ) -> Trial:
        """`other` made `target` of `their_inputs`, and `layout` takes it to the segment's."""
        mine, theirs = _unshared(segment, other), _unshared(other, segment)
        # Working with the other's constants leaves their rounding out of the comparison.
        for step, at, twin in list(equivalent_constants(segment, inputs, other)):
            own, current = step.constants[at], segment.step_for(step.node)
            adopted = current.with_constant(at, twin.real.reshape(own.real.shape))
            segment = segment.edited(step, adopted)
            mine, theirs = ([c for c in x if c not in (own, twin)] for x in (mine, theirs))
        tolerance = _tolerance(other, their_inputs, target, theirs, segment)
        tolerance = tolerance + _kernel_error(other, their_inputs, target)
        meant = None
        if target.dtype.kind == "f" and _have_other_ranges(segment, other):
            cut_off = other.evaluate(their_inputs, False) - other.evaluate(their_inputs)
            meant = np.asarray(target + cut_off)
            if other.strips_scales:  # where it saturated, it does not say by how much
                low, high = limits_of(other.output.type)
                half = step_of(other.output) / 2
                meant[target < low + half], meant[target > high - half] = -np.inf, np.inf
        if layout is None:
            return Trial(segment, inputs, target, tolerance, other, meant)
        tolerance = (
            layout(np.broadcast_to(tolerance, target.shape)) if tolerance.ndim else tolerance
        )
        tolerance = tolerance + _bias_steps(segment)
        tolerance = tolerance + _shaking(segment, inputs, mine, rounds=not step_of(other.output))
        return Trial(
            segment,
            inputs,
            layout(target),
            tolerance,
            other,
            None if meant is None else layout(meant),
        )

    def gap(self, segment: Segment | None = None) -> Array | None:
        """How far each value is from the target. None if the segment does not even fit."""
        segment = segment or self.segment
        try:
            found = segment.evaluate(self.inputs)
            if found.shape != self.target.shape:
                return None
            if self.meant is None:
                return distance(found, self.target)
            free = segment.evaluate(self.inputs, saturating=False)
        except MISFITS:
            if segment is self.segment:
                raise
            return None
        low, high = np.minimum(self.target, self.meant), np.maximum(self.target, self.meant)
        nearest = np.clip(low, np.minimum(found, free), np.maximum(found, free))
        return distance(nearest, np.clip(nearest, low, high))

    def score(self, segment: Segment | None = None) -> tuple[bool, float]:
        """Whether every value is within tolerance, and the typical gap as a share of it."""
        if (gap := self.gap(segment)) is None:
            return False, math.inf
        slack = sum(step.slack for step in (segment or self.segment).steps)
        with np.errstate(all="ignore"):
            shares = np.minimum(gap / np.maximum(self.tolerance, 1e-30), 1e30)
        return bool(np.all(gap <= self.tolerance + slack)), rms(shares)

    def holds(self) -> bool:
        """Arithmetic on bare integers cannot follow another file's numbers, and need not."""
        if self.other and self.segment.strips_scales and not self.other.strips_scales:
            return True
        return self.score()[0] or self._replays()

    def _replays(self) -> bool:
        """Whether the segment's exact arithmetic gives the target, where real numbers do not."""
        segment = self.segment
        if segment.output.shape != self.target.shape or segment.is_float:
            return False
        stored = [to_stored(x, value.type) for x, value in zip(self.inputs, segment.inputs)]
        found = to_real(segment.replay(stored), segment.output.type)
        return bool(np.all(distance(found, self.target) <= self.tolerance))

    def agrees_as_floats(self) -> bool:
        """Whether the gap, though more than noise, is within what floats may differ by."""
        bound = FLOAT_AGREEMENT * reach(self.target) + 1e-6
        gap = self.gap()
        return gap is not None and bool(np.all(gap <= np.maximum(self.tolerance, bound)))

    @cached_property
    def unsaturated(self) -> Array:
        """Where the target is not stuck at either of its ends."""
        if not (finite := self.target[np.isfinite(self.target)]).size:
            return np.zeros(self.target.shape, bool)
        inside = (self.target > finite.min()) & (self.target < finite.max())
        return np.asarray(inside if self.meant is None else inside & (self.meant == self.target))


def _have_other_ranges(a: Segment, b: Segment) -> bool:
    """Whether one may saturate where the other does not, without that being a fault."""
    if not math.isclose(step_of(a.output), step_of(b.output), rel_tol=1e-5):
        return True
    results = (y for segment in (a, b) for step in segment.steps for y in step.node.outputs)
    return not step_of(a.output) and any(map(step_of, results))


def _grid(constant: Constant) -> frozenset[float]:
    q = constant.origin.quantization
    return frozenset(q.scales if q and q.dtype.bits <= 16 else ())


def _unshared(segment: Segment, other: Segment) -> list[Constant]:
    """The constants that `segment` has rounded in a way that `other` has not."""
    theirs = {_grid(c) for step in other.steps for c in step.constants.values()}
    theirs.add(frozenset())
    computing = (step for step in segment.steps if not step.is_view)
    return [c for step in computing for c in step.constants.values() if _grid(c) not in theirs]


def _kernel_error(maker: Segment, inputs: Sequence[Array], target: Array) -> Array:
    """Fixed-point kernels of functions stray from the real numbers by more than a rounding."""
    step = step_of(maker.output)
    if not step or all(anchor.is_linear for anchor in maker.anchors):
        return np.zeros(())
    coarse = any(isinstance(anchor.op, layers.ImageResize) for anchor in maker.anchors)
    most = _RESIZE_STEPS if coarse else _KERNEL_STEPS
    return np.minimum(distance(maker.evaluate(inputs), target), most * step)


def _bias_steps(segment: Segment) -> float:
    return sum(float(step.constants[2].step.max()) / 2 for step in segment.steps if step.is_linear)


def _is_hybrid(step: Step) -> bool:
    """Whether the layer quantises its float input on the fly."""
    x, *others = step.node.inputs
    return x.dtype.is_float and not step.is_view and any(w.quantization for w in others)


def _quantizes_dynamically(segment: Segment) -> bool:
    """Whether floats are rounded to plain 8-bit integers, where a last bit can flip a step."""
    nodes = [step.node for step in segment.steps]
    narrow = any(y.dtype.bits == 8 and not y.quantization for x in nodes for y in x.outputs)
    casts = (x for x in nodes if isinstance(x.op, tosa.Cast) and x.output.dtype.is_integer)
    return narrow and any(node.inputs[0].dtype.is_float for node in casts)


def _last_rounding(value: Value) -> Value:
    """The tensor whose stored values `value` only rearranges or dequantises."""
    while isinstance(value.op, layers.Dequantize | tosa.Movement | tosa.Annotate):
        value = value.operands[0]
    return value


def _tolerance(
    maker: Segment, inputs: Sequence[Array], target: Array, rounded: list[Constant], judge: Segment
) -> Array:
    """What the arithmetic of `maker`, which made the target, may add to its real numbers."""
    dynamic = _quantizes_dynamically(maker) or _quantizes_dynamically(judge)
    if target.dtype.kind != "f":  # a rounding before a comparison can turn its result
        return np.asarray(dynamic + _shaking(maker, inputs, rounded, rounds=True))
    share = HALF_AGREEMENT if dynamic or has_halves(maker, judge) else _FLOAT_NOISE
    step = max(step_of(maker.output), step_of(judge.output))
    floor = _ONE_STEP * step + share * reach(target) + 1e-7
    if maker is not judge:
        floor += _bias_steps(maker)
    return np.asarray(floor + _shaking(maker, inputs, rounded, rounds=True), np.float32)


def _shaking(
    segment: Segment, inputs: Sequence[Array], constants: list[Constant], rounds: bool
) -> Array:
    """A bound, for each channel, on what rounding `constants` adds to the output.

    With `rounds`, so does the rounding of the tensors inside the segment.
    """
    last = _last_rounding(segment.output)
    inner = {
        y
        for step in segment.steps
        for y in step.node.outputs
        if rounds and y.quantization and not step.is_view and y is not last
    }
    hybrids = [step for step in segment.steps if rounds and _is_hybrid(step)]
    if not (constants or inner or hybrids):
        return np.zeros(())
    generator = np.random.default_rng(0)

    def shaken(x: Array, step: Array | float) -> Array:
        return np.asarray(x + (generator.random(x.shape, np.float32) - 0.5) * step, x.dtype)

    def shake_result(_: Step, value: Value, y: Array) -> Array:
        return shaken(y, step_of(value)) if value in inner else y

    # A clamp at the end would hide the noise of values that lie just beyond it.
    calm = segment.unclamped(segment.following(segment.main)) if segment.main else segment
    clean = calm.evaluate(inputs)
    channels = clean.shape[-1] if clean.ndim else 1
    squares, largest = np.zeros(channels), np.zeros(channels)
    trials = min(
        max(_SHAKEN_ELEMENTS // max(clean.size, 1), 32 * channels // max(clean.size, 1), 2), 32
    )
    for _ in range(trials):
        noisy = calm
        for step in calm.steps:
            new = step
            for at, constant in step.constants.items():
                if constant in constants:
                    new = new.with_constant(at, shaken(constant.real, constant.step))
            if any(step.node is hybrid.node for hybrid in hybrids):
                new = replace(new, before=lambda x: shaken(x, float(abs(x).max()) / 127))
            noisy = noisy.edited(step, new) if new is not step else noisy
        apart = distance(noisy.evaluate(inputs, observe=shake_result), clean).reshape(-1, channels)
        squares += np.mean(np.square(apart), axis=0) / trials
        largest = np.maximum(largest, apart.max(axis=0))
    bound = np.maximum(_SIGMAS * np.sqrt(squares), 2 * largest)
    return np.asarray(bound.reshape(clean.shape[-1:]), np.float32)
