"""Ways to get a bias wrong."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from samebits.ir import Array
from samebits.layers import UNBOUNDED
from samebits.tools.diagnose.causes.candidate import Hypothesis, Suspect
from samebits.tools.diagnose.graph.dequantized import Constant, step_of
from samebits.tools.diagnose.graph.node_matching import same_numbers


def _could_be(s: Suspect, real: Array) -> bool:
    """Whether the other file, if there is one, has this bias, give or take its rounding."""
    theirs = s.their_bias
    return theirs is None or np.allclose(real, theirs.real, 0.02, 0.02 * abs(theirs.real).max())


def missing(s: Suspect) -> Iterator[Hypothesis]:
    if s.bias_in_doubt and (s.their_bias is None or not s.their_bias.real.any()):
        yield s.with_bias("adds no bias", np.zeros_like(s.bias.real))


def wrong_type(s: Suspect) -> Iterator[Hypothesis]:
    if not (s.step.is_linear and s.bias_in_doubt):
        return
    claim = "reads the bits of a float32 bias as int32"
    stored = s.step.node.inputs[2].operands
    floats = stored[0].data if stored and stored[0].dtype.is_float else None
    bits = np.asarray(s.bias.real if floats is None else floats, np.float32).ravel().view(np.int32)
    if (theirs := s.their_bias) is None:
        if s.bias.step.all():
            yield s.with_bias(claim, bits * s.bias.step)
    elif theirs.step.all() and (held := theirs.origin.data) is not None and held.dtype == np.int32:
        slack = s.bias.step + theirs.step + 1e-3 * abs(s.bias.real)
        with np.errstate(invalid="ignore"):
            if np.all(abs(held.view(np.float32) - s.bias.real) <= slack):
                yield s.with_bias(claim, theirs.real)


def is_shuffle(mine: Constant, theirs: Constant) -> bool:
    """Whether the real numbers, or else the stored ones, are the same in another order."""

    def moved(a: Array, b: Array, slack: float) -> bool:
        same_set = np.all(abs(np.sort(a, None) - np.sort(b, None)) <= slack)
        return bool(same_set and np.any(abs(a.ravel() - b.ravel()) > slack))

    slack = mine.step.max() + theirs.step.max() + 1e-6 * abs(mine.real).max()
    if moved(mine.real, theirs.real, slack):
        return True
    if not theirs.step.all():
        return False
    counts = mine.real.ravel() / (mine.step if mine.step.all() else theirs.step).ravel()
    return moved(counts, theirs.counts, 1 + 1e-6 * abs(counts).max())


def _dealt(values: Array, low: Array, high: Array) -> Array | None:
    """`values` in an order that puts each between its bounds, if there is one."""
    left, dealt = sorted(values.tolist()), np.empty_like(values)
    for channel in np.argsort(high):
        if (at := bisect_left(left, low[channel])) == len(left) or left[at] > high[channel]:
            return None
        dealt[channel] = left.pop(at)
    return dealt


def permuted(s: Suspect) -> Iterator[Hypothesis]:
    if not s.bias_in_doubt:
        return
    claim, mine, theirs = "has the right bias values on the wrong channels", s.bias, s.their_bias
    if theirs is not None:
        if is_shuffle(mine, theirs):
            yield s.with_bias(claim, theirs.real)
        return
    bounds = s.bias_bounds()
    # A converter may have moved the real numbers, or the integers under unmoved scales.
    for unit in (1, mine.step) if mine.step.all() and np.ptp(mine.step) else (1,):
        own = mine.real / unit
        for moved in (np.roll(own, 1), np.roll(own, -1), own[::-1]):
            yield s.with_bias(claim, moved * unit)
        if bounds and (dealt := _dealt(own, bounds[0] / unit, bounds[1] / unit)) is not None:
            yield s.with_bias(claim, dealt * unit)._replace(fitted=True)


def after_requantize(s: Suspect) -> Iterator[Hypothesis]:
    if not s.step.is_linear or not s.bias.real.any():
        return
    bias, output_step = s.bias, step_of(s.step.node.output)
    if s.bias_in_doubt and output_step and bias.step.all():
        if _could_be(s, coarse := bias.counts * output_step):
            yield s.with_bias("adds the bias's integers after requantising, not before", coarse)
    if s.twin is not None and s.twin.constants[2].real.any():
        return
    early = (s.twin or s.step).clamp(saturating=True)
    claim = f"clamps the sum to {early} and adds the bias only afterwards"
    bare = s.with_bias(claim, np.zeros_like(bias.real)).segment
    late = bare.edited(s.step, after=lambda y, _: np.clip(y, *early) + bias.real, slack=output_step)
    if early != UNBOUNDED:
        yield Hypothesis(claim, late)
        yield Hypothesis(claim, late.edited(s.step, activation=UNBOUNDED))


def wrong_scale(s: Suspect) -> Iterator[Hypothesis]:
    if not s.bias_in_doubt or not s.bias.real.any():
        return
    mine, theirs = s.bias, s.their_bias
    if theirs is not None and theirs.quantized:
        declared = Constant.of(theirs.origin, s.segment.profile)
        if declared.real.shape == mine.real.shape and same_numbers(mine, declared):
            claim = (
                f"gives the bias {np.median(declared.step / theirs.step):.3g} times the scale that "
                "integer kernels use whatever it declares: input scale × weight scale"
            )
            yield s.with_bias(claim, theirs.real)
        elif mine.step.all() and np.array_equal(mine.counts, theirs.counts):
            yield s.with_bias(
                "has the bias's integers, but counts them in other steps", theirs.real
            )
    if mine.quantized and s.in_runtime:
        own = Constant.of(mine.origin, s.segment.profile).real
        if own.shape == mine.real.shape and not np.allclose(own, mine.real, 1e-3, 0):
            yield s.with_bias("honours the scale that the bias declares", own)

    shapes = {"": mine.real}
    if (steps := s.channel_steps) is not None:
        shapes[" and by each channel's weight scale"] = mine.real * steps / steps[0]
        shapes[" and divided by each channel's weight scale"] = mine.real / steps * steps[0]
    for detail, shape in shapes.items():
        if theirs is not None:
            wide = shape.astype(np.float64)
            factor = float(wide @ theirs.real / (wide @ wide))
        else:
            zeroed = s.supposing(s.with_bias("", 0 * shape))
            factor = zeroed.fit(zeroed.with_bias("", shape)) or 0.0
        if factor and _could_be(s, factor * shape):
            claim = f"has the bias multiplied by {factor:.3g}{detail}"
            yield s.with_bias(claim, factor * shape)._replace(fitted=theirs is None)
