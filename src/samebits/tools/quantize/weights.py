"""Rounding a layer's weights to int8, so that its result changes as little as possible."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from samebits import layers
from samebits.ir import Array, DType, Node, Quantization
from samebits.layers.arranging import along
from samebits.passes.legalize.symmetric_weights import WEIGHT_LIMIT
from samebits.tools.quantize.moments import LEVELS, Moments, from_blocks, in_blocks

_BIAS_LIMIT = 2**30  # leaves half of the int32 range for the sum of products
_SMALLEST_RATIO = 2.0**-30  # of an accumulator's scale to a result's. XNNPACK refuses 2^-32
_SMALLEST_SCALE = 2.0**-60
_DAMPING = 0.01
_GRID = 2.0**12  # errors and their shares lie on it, so that their products add up exactly
_AT_ONCE = 1 << 18  # weights


class Constant(NamedTuple):
    data: Array
    quantization: Quantization | None = None


class InputMoments(NamedTuple):
    """The mean and the largest magnitude of each channel that a layer reads, and their moments."""

    means: Array
    peaks: Array
    second: Moments | None


def weight_scales(weights: Array, bias: Array, scales: tuple[float, float] | None) -> Quantization:
    """One for each channel. `scales` are those of an integer layer's input and result."""
    least: Array | float = _SMALLEST_SCALE
    if scales:  # a channel with tiny weights gets a larger scale, so that its bias fits
        offsets = abs(bias.astype(np.float64))
        least = np.maximum(offsets / _BIAS_LIMIT, scales[1] * _SMALLEST_RATIO) / scales[0]
    return Quantization.of(DType.INT8, np.maximum(_peaks(weights) / WEIGHT_LIMIT, least), axis=0)


def _peaks(x: Array) -> Array:
    axes = tuple(range(1, x.ndim))
    return np.asarray(np.maximum(x.max(axes), -x.min(axes)), np.float64)


def rounded_table(table: Array) -> Constant:
    """`table[1, rows, width]` with a scale for each row."""
    scales = np.maximum(_peaks(table[0]) / WEIGHT_LIMIT, _SMALLEST_SCALE)
    q = Quantization.of(DType.INT8, scales, axis=1)
    steps = table / q.arrays(3)[0]
    return Constant(np.rint(steps, out=steps).astype(np.int8), q)


def rounded_parameters(
    node: Node, weights: Array, bias: Array, q: Quantization, seen: InputMoments | None
) -> tuple[Constant, Constant]:
    """The weights under `q`, and the float bias that cancels their average error."""
    scales = q.arrays(weights.ndim)[0]
    exact = weights / scales
    if seen and seen.second:
        steps = _with_feedback(exact, seen.second, seen.peaks)
    else:
        steps = np.rint(exact).astype(np.int8)
    if seen:
        errors = np.subtract(steps, exact, out=exact)
        bias = bias - _mean_response(node, errors, seen.means) * scales.ravel()
    return Constant(steps, q), Constant(bias)


def _with_feedback(exact: Array, moments: Moments, peaks: Array) -> Array:
    """Round the weights of each row in turn, and let those still to come make up for the error.

    This is GPTQ's sweep, in the form that needs one factorisation and no inverse (LDLQ). A weight
    only goes to one of its two neighbours, so `diff` still recognises it.
    """
    channels, width = exact.shape[-1], moments.blocks.shape[1]
    groups = len(peaks) // channels
    grouped = exact.reshape(groups, len(exact) // groups, -1, channels)
    units = np.broadcast_to(peaks.reshape(groups, 1, 1, -1) / LEVELS, grouped[:, :1].shape)
    order, shares = _feedback(moments, in_blocks(units.astype(np.float64), width))
    steps, at_once = np.empty(grouped.shape, np.int8), max(_AT_ONCE // exact[0].size // groups, 64)
    blocks = np.arange(len(order))[:, None]
    for first in range(0, grouped.shape[1], at_once):
        rows = grouped[:, first : first + at_once]
        columns = in_blocks(rows, width)
        wanted = columns[blocks, order]
        inside, errors = wanted.clip(-WEIGHT_LIMIT, WEIGHT_LIMIT), np.zeros(wanted.shape)
        below, above = np.floor(inside), np.ceil(inside)
        for at in range(width):
            owed = (shares[:, at, None, :at] @ errors[:, :at])[:, 0]
            whole = np.rint(wanted[:, at] - owed).clip(below[:, at], above[:, at])
            errors[:, at] = np.rint((whole - wanted[:, at]) * _GRID) / _GRID
            wanted[:, at] = whole
        columns[blocks, order] = wanted
        steps[:, first : first + at_once] = from_blocks(columns, rows.shape)
    return steps.reshape(exact.shape)


def _feedback(moments: Moments, units: Array) -> tuple[Array, Array]:
    """The order in which to round each block, and what each weight takes on of earlier errors.

    LAPACK would give other bits on other processors.
    """
    second = moments.blocks * units * units.swapaxes(1, 2)
    count, width, _ = second.shape
    powers = np.einsum("bii->bi", second)
    # The fewer the rows, the more of what looks like correlation is chance.
    powers += powers * (width / moments.rows) + _DAMPING * powers.mean(axis=1, keepdims=True)
    powers[powers == 0] = 1
    order = np.argsort(-powers, axis=1, kind="stable")
    second = second[np.arange(count)[:, None, None], order[:, :, None], order[:, None]]
    for at in reversed(range(1, width)):
        row = second[:, at, :at]
        share = row / second[:, at, at, None]
        second[:, :at, :at] -= share[:, :, None] * row[:, None]
        row[...] = share
    return order, np.rint(second * _GRID) / _GRID


def _mean_response(node: Node, weights: Array, means: Array) -> Array:
    """What `weights` add to each channel of the layer's result, on average. It overwrites them."""
    op, x, kernel = node.op, node.inputs[0], weights.shape[1:-1]
    if isinstance(op, layers.Convolution):  # a tap counts only where it is not on the padding
        window = op.window
        for axis, size in enumerate(node.output.shape[1:-1]):
            starts = np.arange(size) * window.stride[axis] - window.padding[axis][0]
            taps = starts[:, None] + np.arange(kernel[axis]) * window.dilation[axis]
            inside = ((taps >= 0) & (taps < x.shape[axis + 1])).mean(axis=0)
            weights *= along(axis + 1, weights.ndim, inside)
    elif isinstance(op, layers.TransposeConvolution):
        weights /= math.prod(op.stride)
    each = weights.shape[-1]
    groups = len(means) // each
    grouped = weights.reshape(groups, len(weights) // groups, -1, each)
    grouped *= means.reshape(groups, 1, 1, each)
    return np.asarray(grouped.sum(axis=(2, 3), dtype=np.float64).ravel())
