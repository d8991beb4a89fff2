"""Ways to get scales, zero points and clamps wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value
from samebits.layers import RELU, UNBOUNDED, Bounds
from samebits.tools.diagnose.causes.candidate import Hypothesis, Suspect
from samebits.tools.diagnose.causes.geometry import padded_by_hand
from samebits.tools.diagnose.graph.dequantized import Constant, step_of, to_real, to_stored

_USUAL_CLAMPS = (UNBOUNDED, RELU, Bounds(0.0, 6.0), Bounds(-1.0, 1.0), Bounds(0.0, 1.0))
_ACTIVATIONS = {"elu", "gelu", "gelu_tanh", "hard_sigmoid", "hard_swish", "leaky_relu"}
_ACTIVATIONS |= {"sigmoid", "tanh"}


def _offsets(s: Suspect, shifted: Callable[[int], Hypothesis], *usual: int) -> Iterator[Hypothesis]:
    """A zero point that is off by one of the usual mistakes, or by the count that fits best."""
    counts = dict.fromkeys([*(usual if s.in_runtime else ()), *_relabellings(s)])
    yield from (shifted(count) for count in counts if count)
    if (best := round(s.fit(shifted(1)) or 0)) and best not in counts:
        yield shifted(best)._replace(fitted=True)


def _relabellings(s: Suspect) -> Iterator[int]:
    """By how much either file changes the zero point of integers that it does not convert."""
    for step in (*s.segment.steps, *(s.trial.other.steps if s.trial.other else ())):
        before, after = step.node.inputs[0].quantization, step.node.outputs[0].quantization
        if isinstance(step.op, tosa.Annotate) and before and after:
            yield from (sign * (before.zero_points[0] - after.zero_points[0]) for sign in (1, -1))


def _other_sign(real: Array, value: Value) -> Array:
    """What the bytes that store `real` mean if uint8 is taken for int8, or the reverse."""
    return to_real(
        (to_stored(real, value.type).view(np.uint8) ^ 128).view(value.dtype.numpy), value.type
    )


def _mistakes(zero_point: int) -> tuple[int, ...]:
    """Ignored, with the wrong sign, or taken for uint8's."""
    return zero_point, 2 * zero_point, 128, -128


def zero_point(s: Suspect) -> Iterator[Hypothesis]:
    if s.step.is_view and not isinstance(s.step.op, tosa.Pad):
        return
    x, y = s.step.node.inputs[0], s.step.node.outputs[0]
    if s.weights_in_doubt:
        yield from _weight_zero_point(s)
    if (step := s.input_step) and 0 not in s.step.constants:
        own = x.quantization.zero_points[0] if x.quantization else 0
        claim = "takes the input's zero point to be {:+d} steps from what it is"
        yield from _offsets(
            s, lambda n: s.edit(claim.format(-n), before=lambda x: x + n * step), *_mistakes(own)
        )
        if x.quantization and x.dtype.bits == 8:
            mixed = "takes the input's bytes for int8 where they are uint8, or the reverse"
            yield s.edit(mixed, before=lambda real: _other_sign(real, x))
        if s.step.is_linear and s.bias_in_doubt:
            sums = s.weights.real.reshape(len(s.bias.real), -1).sum(axis=1) * step
            folded = "has {:+d} steps of the input's zero point folded into the bias by mistake"
            yield from _offsets(s, lambda n: s.with_bias(folded.format(n), s.bias.real + n * sums))
        yield from _unshifted_padding(s, step)
    if out := step_of(y):
        claim_out = "takes the output's zero point to be {:+d} steps from what it is"
        own = y.quantization.zero_points[0] if y.quantization else 0
        yield from _offsets(
            s, lambda n: s.edit(claim_out.format(n), after=lambda y, _: y + n * out), -own
        )
    if out and s.twin and UNBOUNDED not in (s.step.limits, s.twin.limits):
        shift = round((s.step.limits.low - s.twin.limits.low) / out)
        if shift and math.isclose(out, step_of(s.twin.node.outputs[0]), rel_tol=1e-5):
            claim = f"has the output's zero point {shift:+d} steps off, so it saturates elsewhere"
            yield s.edit(claim, limits=s.twin.limits)


def _weights_of_other_sign(s: Suspect) -> Iterator[Hypothesis]:
    def misread(weights: Constant) -> Array | None:
        origin = weights.origin
        if origin.dtype.bits != 8 or not weights.quantized or origin.shape != weights.real.shape:
            return None
        return _other_sign(weights.real, origin)

    claim = "takes the weights' bytes for int8 where they are uint8, or the reverse"
    mine, theirs = s.weights, s.their_weights
    if theirs is None:
        if (real := misread(mine)) is not None:
            yield s.with_weights(claim, real)
    elif (real := misread(theirs)) is not None:
        if np.all(abs(real - mine.real) <= mine.step + theirs.step):
            yield s.with_weights(claim, theirs.real)


def _weight_zero_point(s: Suspect) -> Iterator[Hypothesis]:
    mine, theirs = s.weights, s.their_weights
    step = mine.step if mine.quantized or theirs is None else theirs.step
    if not np.all(step):
        return
    claim = "takes the weights' zero point to be {:+d} steps from what it is"
    yield from _weights_of_other_sign(s)
    if theirs is not None:
        apart = ((mine.real - theirs.real) / step).reshape(len(mine.real), -1)
        offsets = np.rint(apart.mean(axis=1))
        if apart.shape[1] > 1 and offsets.any() and np.all(abs(apart - offsets[:, None]) < 0.6):
            yield s.with_weights(claim.format(int(max(offsets, key=abs))), theirs.real)
        return
    yield from _offsets(s, lambda n: s.with_weights(claim.format(-n), mine.real + n * step), 128)
    q = mine.origin.quantization
    if q and any(q.zero_points) and mine.origin.shape == mine.real.shape:
        ignored = mine.real + q.arrays(mine.real.ndim)[1] * step
        yield s.with_weights("ignores the weights' zero points", ignored)


def _unshifted_padding(s: Suspect, step: float) -> Iterator[Hypothesis]:
    sides = (side.node.inputs[0].quantization for side in (s.twin or s.step, s.step))
    if (q := next((q for q in sides if q), None)) is None or not q.zero_points[0]:
        return
    claim, fill = "pads with the stored value 0, not with the zero point", -q.zero_points[0] * step
    if isinstance(s.step.op, tosa.Pad) and 1 in s.step.constants:
        yield s.edit(claim, s.step.with_constant(1, np.full_like(s.step.constants[1].real, fill)))
    elif isinstance(op := s.step.op, layers.Convolution) and np.any(op.window.padding):
        yield padded_by_hand(s, claim, constant_values=fill)


def _wrong_scales(s: Suspect) -> Iterator[tuple[str, Array]]:
    """Factors by which each output channel's weights may be off."""
    mine, theirs = s.weights, s.their_weights
    usual = {}
    if (steps := s.channel_steps) is not None:
        usual = {
            "the first channel's weight scale for all": steps[0] / steps,
            "the last channel's weight scale for all": steps[-1] / steps,
            "the largest weight scale for all channels": steps.max() / steps,
            "the mean weight scale for all channels": steps.mean() / steps,
            "the weight scales in reverse order": steps[::-1] / steps,
            "the weight scale of the channel before": np.roll(steps, 1) / steps,
            "the weight scale of the channel after": np.roll(steps, -1) / steps,
        }
    if theirs is None:
        yield from usual.items()
    elif mine.quantized or theirs.quantized:
        a, b = (x.real.reshape(len(x.real), -1).astype(np.float64) for x in (mine, theirs))
        energy = np.sum(a * a, axis=1)
        factors = np.divide(np.sum(a * b, axis=1), energy, np.ones(len(a)), where=energy > 0)
        if factors.min() > 0 and np.ptp(factors) > 0.02 * factors.max():
            named = (name for name, x in usual.items() if np.allclose(x, factors, 1e-3, 0))
            yield next(named, "the right weights, with the wrong scale for each channel"), factors


def per_channel(s: Suspect) -> Iterator[Hypothesis]:
    if not s.weights_in_doubt:
        return
    mine, column = s.weights, (-1, *[1] * (s.weights.real.ndim - 1))
    for name, factors in _wrong_scales(s):
        real, step = (x * factors.reshape(column) for x in (mine.real, mine.step))
        if s.could_have_weights(real, step):
            yield (scaled := s.with_weights(f"uses {name}", real))
            yield s.with_bias(scaled.claim, s.bias.real * factors, scaled.segment)
    steps = s.channel_steps
    if mine.quantized and steps is not None and len(steps) == mine.real.shape[-1]:
        if s.could_have_weights(real := mine.counts * steps, steps):
            yield s.with_weights("applies the weight scales along the wrong axis", real)


def _clamp_claim(mine: Bounds, theirs: Bounds) -> str:
    if theirs == UNBOUNDED:
        return f"has lost the clamp to {mine}"
    if mine == UNBOUNDED:
        return f"adds a clamp to {theirs}"
    return f"clamps to {theirs}, not to {mine}"


def activation(s: Suspect) -> Iterator[Hypothesis]:
    if isinstance(op := s.step.op, layers.Unary) and op.function in _ACTIVATIONS and not s.twin:
        for bounds in _USUAL_CLAMPS[:3]:
            instead = "" if bounds == UNBOUNDED else f", and clamps to {bounds} instead"
            yield s.edit(f"has lost the {op.name}{instead}", op=layers.Clip(), activation=bounds)
    other = s.trial.other
    chain = s.segment.last_steps
    if other is not None and s.step is chain[0]:
        mine, theirs = s.segment.final_clamp(False), other.final_clamp(False)
        if mine == theirs:
            mine, theirs = s.segment.final_clamp(True), other.final_clamp(True)
        bare = s.segment.unclamped(chain)
        limits = other.final_clamp(True)
        if mine != theirs:
            yield Hypothesis(
                _clamp_claim(mine, theirs), bare.edited(chain[-1], activation=theirs, limits=limits)
            )
    elif not s.step.is_view and (s.in_runtime or s.step not in chain):
        # A runtime keeps to its file's ranges. Another file need not.
        mine = s.step.activation if s.in_runtime else s.step.clamp(saturating=False)
        limits = s.step.limits if s.in_runtime or mine == s.step.activation else UNBOUNDED
        for bounds in _USUAL_CLAMPS:
            if bounds != mine:
                yield s.edit(_clamp_claim(mine, bounds), activation=bounds, limits=limits)
