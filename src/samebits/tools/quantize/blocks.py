"""Rounding a matrix to a few bits with no data: each block gets the scale that errs least."""

from __future__ import annotations

import numpy as np

from samebits.content import using
from samebits.formats.rounded_weights import BLOCK, Grid, Rounded
from samebits.ir import Array
from samebits.tools.evaluate.deviation import Deviation

_CHUNK = 1 << 16  # weights, which stay in the cache during the search
# Factors for the scale that just covers a block. With 8 bits, none would gain anything.
_STRETCHES = {4: (0.88, 0.92, 0.96, 1.0, 1.04, 1.08), 8: (1.0,)}
_SCALE_BITS = 8  # significant ones, since XNNPACK keeps a block's scale as bfloat16
_HALF = np.finfo(np.float16)
_FINEST = np.finfo(np.float32).smallest_normal
_COARSEST_HALF = 2.0**-19  # below this, float16 keeps fewer than six bits of a scale


def round_rows(rows: Array, grid: Grid) -> tuple[Rounded, Deviation] | None:
    """With the error. None if a weight is not finite."""
    count, depth = rows.shape
    length = BLOCK if grid.has_blocks else depth
    step, blocks = max(_CHUNK // depth, 1), -(-depth // length)
    chunks = [slice(at, at + step) for at in range(0, count, step)]

    def floats(chunk: slice) -> Array:
        using(rows[chunk].nbytes)
        padded = np.pad(rows[chunk].astype(np.float32), ((0, 0), (0, -depth % length)))
        return padded.reshape(-1, blocks, length)

    peaks = np.concatenate([abs(floats(chunk)).max((1, 2)) for chunk in chunks])
    if not np.all(peaks < 2.0**60):  # their squares must not overflow either
        return None
    steps = peaks[peaks > 0] / (1 << grid.bits - 1)
    fits_half = np.all((steps >= _COARSEST_HALF) & (steps < _HALF.max / 2))
    kind = np.float16 if fits_half or rows.dtype == np.float16 else np.float32
    shapes = ((count, blocks, length), np.int8), ((count, blocks), kind), ((count, blocks), np.int8)
    found, error = Rounded(*(np.empty(*x) for x in shapes)), Deviation()
    for chunk in chunks:
        scales, zeros = _best_scales(x := floats(chunk), grid)
        scales = _storable(scales, kind)
        whole = _steps(x, scales, zeros, grid)
        found.stored[chunk] = whole + zeros
        found.scales[chunk], found.zero_points[chunk] = scales[..., 0], zeros[..., 0]
        error += Deviation.of(whole * scales, x)
    return found, error


def _limits(grid: Grid) -> tuple[int, int]:
    """TFLite's int8 weights leave out -128."""
    highest = (1 << grid.bits - 1) - 1
    return -highest - (grid.bits < 8), highest


def _steps(x: Array, scales: Array, zeros: Array, grid: Grid) -> Array:
    lowest, highest = _limits(grid)
    return np.asarray(np.clip(np.rint(x / scales), lowest - zeros, highest - zeros))


def _best_scales(x: Array, grid: Grid) -> tuple[Array, Array]:
    """For each candidate, the weights are rounded, and the scale is fitted to those integers."""
    lowest, highest = _limits(grid)
    low, high = x.min(2, keepdims=True, initial=0), x.max(2, keepdims=True, initial=0)
    spanning, symmetric = (
        (high - low) / (highest - lowest),
        np.maximum(high / highest, low / lowest),
    )
    covering = np.maximum(spanning if grid.has_zero_points else symmetric, _FINEST)
    best_gain, best_scales, best_zeros = np.zeros_like(low), covering, np.zeros_like(low)
    for stretch in _STRETCHES[grid.bits]:
        scales, zeros = covering * np.float32(stretch), np.zeros_like(low)
        if grid.has_zero_points:  # which centre the block's range
            zeros = np.rint((highest + lowest - (high + low) / scales) / 2).clip(lowest, highest)
        whole = _steps(x, scales, zeros, grid)
        along, squares = ((whole * y).sum(2, keepdims=True) for y in (x, whole))
        fitted = along / np.maximum(squares, 1)
        better = (gain := fitted * along) > best_gain  # by which the squared error falls
        best_gain, best_zeros = (
            np.where(better, gain, best_gain),
            np.where(better, zeros, best_zeros),
        )
        best_scales = np.where(better, fitted, best_scales)
    return best_scales, best_zeros


def _storable(scales: Array, kind: type[np.floating]) -> Array:
    fraction, exponent = np.frexp(scales)
    short = np.ldexp(np.rint(fraction * (1 << _SCALE_BITS)), exponent - _SCALE_BITS)
    least = _HALF.smallest_subnormal if kind is np.float16 else _FINEST
    return np.asarray(np.maximum(short.astype(kind), least), np.float32)
