"""Ways to get a bias wrong."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from samebits.ir import Array
from samebits.layers import UNBOUNDED
from samebits.numerics.agreement import outliers
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, scale_of
from samebits.tools.diagnose.graph.node_matching import same_values
from samebits.tools.diagnose.measures import is_permutation, row_gains


def _could_be(c: CandidateNode, values: Array) -> bool:
    """Whether the other file, if there is one, has this bias to within rounding."""
    if (theirs := c.other_bias) is None:
        return True
    return np.allclose(values, theirs.values, 0.02, 0.02 * abs(theirs.values).max())


def missing(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.bias_may_differ:
        return
    # A mask may have been folded into the bias, and stays.
    mask = outliers(c.bias.values)
    bare = np.where(False if mask is None else mask, c.bias.values, 0)
    if c.other_bias is None or np.allclose(c.other_bias.values, bare, 1e-6, 0):
        yield c.with_bias("adds no bias", bare)


def wrong_type(c: CandidateNode) -> Iterator[Hypothesis]:
    if not (c.node.is_linear and c.bias_may_differ):
        return
    claim = "reads the bits of a float32 bias as int32"
    stored = c.node.inputs[2].operands
    floats = stored[0].data if stored and stored[0].dtype.is_float else None
    bits = np.asarray(c.bias.values if floats is None else floats, "f4").ravel().view(np.int32)
    if (theirs := c.other_bias) is None:
        if c.bias.scale.all():
            yield c.with_bias(claim, bits * c.bias.scale)
    elif theirs.scale.all() and (held := theirs.origin.data) is not None and held.dtype == np.int32:
        slack = c.bias.scale + theirs.scale + 1e-3 * abs(c.bias.values)
        with np.errstate(invalid="ignore"):
            if np.all(abs(held.view(np.float32) - c.bias.values) <= slack):
                yield c.with_bias(claim, theirs.values)


def is_shuffle(mine: ConstantOperand, theirs: ConstantOperand) -> bool:
    """Whether the dequantised values, or else the stored integers, are a permutation."""

    def moved(a: Array, b: Array, slack: float) -> bool:
        return is_permutation(a, b, slack) and bool(np.any(abs(a.ravel() - b.ravel()) > slack))

    slack = mine.scale.max() + theirs.scale.max() + 1e-6 * abs(mine.values).max()
    if moved(mine.values, theirs.values, slack):
        return True
    if not theirs.scale.all():
        return False
    integers = mine.values.ravel() / (mine.scale if mine.scale.all() else theirs.scale).ravel()
    return moved(integers, theirs.integers, 1 + 1e-6 * abs(integers).max())


def _assigned(values: Array, low: Array, high: Array) -> Array | None:
    """An order of `values` that puts each within its channel's bounds, if there is one."""
    left, assigned = sorted(values.tolist()), np.empty_like(values)
    for channel in np.argsort(high):
        if (at := bisect_left(left, low[channel])) == len(left) or left[at] > high[channel]:
            return None
        assigned[channel] = left.pop(at)
    return assigned


def permuted(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.bias_may_differ:
        return
    claim, mine, theirs = "has the right bias values on the wrong channels", c.bias, c.other_bias
    if theirs is not None:
        if is_shuffle(mine, theirs):
            yield c.with_bias(claim, theirs.values)
        return
    bounds = c.bias_bounds()
    # A converter may have permuted the values, or only the integers and not their scales.
    for unit in (1, mine.scale) if mine.scale.all() and np.ptp(mine.scale) else (1,):
        own = mine.values / unit
        for moved in (np.roll(own, 1), np.roll(own, -1), own[::-1]):
            yield c.with_bias(claim, moved * unit)
        if bounds and (assigned := _assigned(own, bounds[0] / unit, bounds[1] / unit)) is not None:
            yield c.with_bias(claim, assigned * unit)._replace(fitted=True)


def after_requantize(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.node.is_linear or not c.bias.values.any():
        return
    bias, y_scale = c.bias, scale_of(c.node.output)
    if c.bias_may_differ and y_scale and bias.scale.all():
        if _could_be(c, coarse := bias.integers * y_scale):
            yield c.with_bias("adds the bias's integers after requantising, not before", coarse)
    if c.match is not None and c.match.bias.values.any():
        return
    early = (c.match or c.node).clamp(saturating=True)
    claim = f"clamps the sum to {early} and adds the bias only afterwards"
    bare = c.with_bias(claim, np.zeros_like(bias.values)).subgraph
    late = bare.edited(c.node, after=lambda y, _: np.clip(y, *early) + bias.values, slack=y_scale)
    if early != UNBOUNDED:
        yield Hypothesis(claim, late)
        yield Hypothesis(claim, late.edited(c.node, activation=UNBOUNDED))


def wrong_scale(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.bias_may_differ or not c.bias.values.any():
        return
    mine, theirs = c.bias, c.other_bias
    if theirs is not None and theirs.quantized:
        declared = ConstantOperand.of(theirs.origin, c.subgraph.profile)
        if declared.values.shape == mine.values.shape and same_values(mine, declared):
            ratio = np.median(declared.scale / theirs.scale)
            claim = (
                f"gives the bias {ratio:.3g} times the scale that integer kernels use whatever it "
                "declares: input scale × weight scale"
            )
            yield c.with_bias(claim, theirs.values)
        elif mine.scale.all() and np.array_equal(mine.integers, theirs.integers):
            claim = "has the bias's integers, but counts them in other steps"
            yield c.with_bias(claim, theirs.values)
    if mine.quantized and c.same_file:
        own = ConstantOperand.of(mine.origin, c.subgraph.profile).values
        if own.shape == mine.values.shape and not np.allclose(own, mine.values, 1e-3, 0):
            yield c.with_bias("honours the scale that the bias declares", own)

    shapes = {"": mine.values}
    if (scales := c.channel_scales) is not None:
        shapes[" and by each channel's weight scale"] = mine.values * scales / scales[0]
        shapes[" and divided by each channel's weight scale"] = mine.values / scales * scales[0]
    for detail, shape in shapes.items():
        if theirs is not None:
            factor = float(row_gains(shape[None], theirs.values[None])[0])
        else:
            zeroed = c.assuming(c.with_bias("", 0 * shape))
            factor = zeroed.fit(zeroed.with_bias("", shape)) or 0.0
        if factor and _could_be(c, factor * shape):
            claim = f"has the bias multiplied by {factor:.3g}{detail}"
            yield c.with_bias(claim, factor * shape)._replace(fitted=theirs is None)
