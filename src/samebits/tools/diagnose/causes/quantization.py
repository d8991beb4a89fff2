"""Ways to get scales and zero points wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value
from samebits.layers import UNBOUNDED
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.causes.geometry import explicitly_padded
from samebits.tools.diagnose.graph.dequantized import (
    ConstantOperand,
    dequantize,
    quantize,
    scale_of,
)
from samebits.tools.diagnose.measures import row_gains

Shifted = Callable[[int], Hypothesis]


def _offsets(c: CandidateNode, shifted: Shifted, *usual: int) -> Iterator[Hypothesis]:
    """Proposes `shifted(n)` for each `usual` error n in a zero point, and for the best fit."""
    offsets = dict.fromkeys([*(usual if c.same_file else ()), *_zero_point_changes(c)])
    yield from (shifted(n) for n in offsets if n)
    if (best := round(c.fit(shifted(1)) or 0)) and best not in offsets:
        yield shifted(best)._replace(fitted=True)


def _zero_point_changes(c: CandidateNode) -> Iterator[int]:
    """By how much either file changes a zero point while leaving the integers as they are."""
    for subgraph in filter(None, (c.subgraph, c.replay.other)):
        for written, read in subgraph.relabellings:
            yield from (sign * (written.zero_points[0] - read.zero_points[0]) for sign in (1, -1))


def _relabelled(c: CandidateNode) -> Iterator[Hypothesis]:
    """Integers that the other file writes with one zero point, and reads with another."""
    if (other := c.replay.other) is None or not c.node.computes:
        return
    for written, read in other.relabellings:
        if (old := written.zero_points[0]) != (new := read.zero_points[0]):
            shift = np.float32((old - new) * read.scales[0])
            claim = f"reads with the zero point {new} integers that have the zero point {old}"
            yield from c.with_each_operand(claim, partial(np.add, shift))
            # The shifted values may then saturate, which is no second fault.
            for limits in dict.fromkeys([c.node.limits, other.final_clamp(saturating=True)]):
                yield c.edit(claim, after=lambda y, _, shift=shift: y + shift, limits=limits)


def _other_sign(values: Array, value: Value) -> Array:
    """What the bytes that store `values` mean if uint8 is taken for int8, or the reverse."""
    flipped = quantize(values, value.type).view(np.uint8) ^ 128
    return dequantize(flipped.view(value.dtype.numpy), value.type)


def _mistakes(zero_point: int) -> tuple[int, ...]:
    """The error if a zero point is ignored, has the wrong sign, or is uint8's for int8's."""
    return zero_point, 2 * zero_point, 128, -128


def zero_point(c: CandidateNode) -> Iterator[Hypothesis]:
    if c.node.is_view and not isinstance(c.node.op, tosa.Pad):
        return
    x, y = c.node.inputs[0], c.node.output
    yield from _relabelled(c)
    if c.weights_may_differ:
        yield from _weight_zero_point(c)
    if (scale := c.input_scale) and 0 not in c.node.constants:
        own = x.quantization.zero_points[0] if x.quantization else 0
        claim = "takes the input's zero point to be {:+d} steps from what it is"
        yield from _offsets(
            c, lambda n: c.edit(claim.format(-n), before=lambda x: x + n * scale), *_mistakes(own)
        )
        if x.quantization and x.dtype.bits == 8:
            mixed = "takes the input's bytes for int8 where they are uint8, or the reverse"
            yield c.edit(mixed, before=lambda values: _other_sign(values, x))
        if c.node.is_linear and c.bias_may_differ:
            bias = c.bias.values
            sums = c.weights.values.reshape(len(bias), -1).sum(axis=1) * scale
            folded = "has {:+d} steps of the input's zero point folded into the bias by mistake"
            yield from _offsets(c, lambda n: c.with_bias(folded.format(n), bias + n * sums))
        yield from _unshifted_padding(c, scale)
    if out := scale_of(y):
        claim_out = "takes the output's zero point to be {:+d} steps from what it is"
        own = y.quantization.zero_points[0] if y.quantization else 0
        yield from _offsets(
            c, lambda n: c.edit(claim_out.format(n), after=lambda y, _: y + n * out), -own
        )
    if out and c.match and UNBOUNDED not in (c.node.limits, c.match.limits):
        shift = round((c.node.limits.low - c.match.limits.low) / out)
        if shift and math.isclose(out, scale_of(c.match.output), rel_tol=1e-5):
            claim = f"has the output's zero point {shift:+d} steps off, so it saturates elsewhere"
            yield c.edit(claim, limits=c.match.limits)


def _weights_of_other_sign(c: CandidateNode) -> Iterator[Hypothesis]:
    def misread(weights: ConstantOperand) -> Array | None:
        origin = weights.origin
        if origin.dtype.bits != 8 or not weights.quantized or origin.shape != weights.values.shape:
            return None
        return _other_sign(weights.values, origin)

    claim = "takes the weights' bytes for int8 where they are uint8, or the reverse"
    mine, theirs = c.weights, c.other_weights
    if theirs is None:
        if (values := misread(mine)) is not None:
            yield c.with_weights(claim, values)
    elif (values := misread(theirs)) is not None:
        if np.all(abs(values - mine.values) <= mine.scale + theirs.scale):
            yield c.with_weights(claim, theirs.values)


def _weight_zero_point(c: CandidateNode) -> Iterator[Hypothesis]:
    mine, theirs = c.weights, c.other_weights
    scale = mine.scale if mine.quantized or theirs is None else theirs.scale
    if not np.all(scale):
        return
    claim = "takes the weights' zero point to be {:+d} steps from what it is"
    yield from _weights_of_other_sign(c)
    if theirs is not None:
        apart = ((mine.values - theirs.values) / scale).reshape(len(mine.values), -1)
        offsets = np.rint(apart.mean(axis=1))
        if apart.shape[1] > 1 and offsets.any() and np.all(abs(apart - offsets[:, None]) < 0.6):
            yield c.with_weights(claim.format(int(max(offsets, key=abs))), theirs.values)
        return
    yield from _offsets(c, lambda n: c.with_weights(claim.format(-n), mine.values + n * scale), 128)
    q = mine.origin.quantization
    if q and any(q.zero_points) and mine.origin.shape == mine.values.shape:
        ignored = mine.values + q.arrays(mine.values.ndim)[1] * scale
        yield c.with_weights("ignores the weights' zero points", ignored)


def _unshifted_padding(c: CandidateNode, scale: float) -> Iterator[Hypothesis]:
    sides = (side.inputs[0].quantization for side in (c.match or c.node, c.node))
    if (q := next((q for q in sides if q), None)) is None or not q.zero_points[0]:
        return
    claim, fill = "pads with the stored value 0, not with the zero point", -q.zero_points[0] * scale
    if isinstance(c.node.op, tosa.Pad) and 1 in c.node.constants:
        yield c.edit(claim, c.node.with_constant(1, np.full_like(c.node.constants[1].values, fill)))
    elif isinstance(op := c.node.op, layers.Convolution) and np.any(op.window.padding):
        yield explicitly_padded(c, claim, constant_values=fill)


def _usual_scale_errors(scales: Array) -> dict[str, Array]:
    """Factors by which each output channel's weights are off, if they should have `scales`."""
    return {
        "the first channel's weight scale for all": scales[0] / scales,
        "the last channel's weight scale for all": scales[-1] / scales,
        "the largest weight scale for all channels": scales.max() / scales,
        "the mean weight scale for all channels": scales.mean() / scales,
        "the weight scales in reverse order": scales[::-1] / scales,
        "the weight scale of the channel before": np.roll(scales, 1) / scales,
        "the weight scale of the channel after": np.roll(scales, -1) / scales,
    }


def _wrong_scales(c: CandidateNode) -> Iterator[tuple[str, Array, Array]]:
    """A description, the factor by which each output channel is off, and the weights then."""
    mine, theirs = c.weights, c.other_weights
    column = (-1, *[1] * (mine.values.ndim - 1))
    if theirs is None:
        usual = {} if c.channel_scales is None else _usual_scale_errors(c.channel_scales)
        yield from ((name, x, mine.values * x.reshape(column)) for name, x in usual.items())
    elif mine.quantized or theirs.quantized:
        factors = row_gains(*(x.values.reshape(len(x.values), -1) for x in (mine, theirs)))
        if factors.min() <= 0 or np.ptp(factors) <= 0.02 * factors.max():
            return
        values, scale = (x * factors.reshape(column) for x in (mine.values, mine.scale))
        if not c.could_have_weights(values, scale):
            return
        right = mine.scale if mine.quantized else theirs.scale / factors.reshape(column)
        scales = np.broadcast_to(right, values.shape).flat[:: values[0].size]
        usual = _usual_scale_errors(scales)
        named = (name for name, x in usual.items() if np.allclose(x, factors, 0.01, 0))
        if name := next(named, None):
            yield name, factors, theirs.values  # with their rounding, as `parameter` would have
        else:
            yield "the right weights, with the wrong scale for each channel", factors, values


def per_channel(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.weights_may_differ:
        return
    mine = c.weights
    for name, factors, values in _wrong_scales(c):
        yield (scaled := c.with_weights(f"uses {name}", values))
        yield c.with_bias(scaled.claim, c.bias.values * factors, scaled.subgraph)
    scales = c.channel_scales
    if mine.quantized and scales is not None and len(scales) == mine.values.shape[-1]:
        if c.could_have_weights(values := mine.integers * scales, scales):
            yield c.with_weights("applies the weight scales along the wrong axis", values)
