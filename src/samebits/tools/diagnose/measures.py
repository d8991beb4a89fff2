"""The ways in which `diff` measures how two tensors differ.

`agree` says whether they differ at all, `nrmse` by how much, and `error_stats` gives the figures
that a report shows. The tolerance for one layer is derived in `causes.tolerance`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from samebits.ir import Array, kind_of
from samebits.numerics.agreement import magnitudes, value_range
from samebits.tools.diagnose.report.records import ErrorStats

FLOAT_AGREEMENT = 1e-4
HALF_AGREEMENT = 1e-2
"""Floats agree within these shares of their range. See docs/numerics.md."""

CLEARLY = 4
"""One error is clearly larger than another if it is this many times as large."""

MASKED = 1e4
"""The smallest magnitude that models use to mask a score."""

_FEW = 8  # the standard deviation of fewer values than this says little
_COARSEST_STEP = 0.1  # as a share of the signal
_LEAST_SPREAD = 0.2  # of the RMS, since rounding follows the values' size and not their spread
_LARGE = 100  # a smaller RMS cannot be due to a mask
_MAX_CHANNELS = 2048
_CHUNK = 1 << 16  # values that are widened to float64 at a time


def rms(x: Array) -> float:
    flat = np.ravel(x, "K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / x.size) if x.size else 0.0


def typical_size(values: Array) -> float:
    """The RMS, unless outliers such as a mask's make it far larger than the other values."""
    size = rms(values)
    return size if size < _LARGE else min(size, value_range(values))


def distance(found: Array, expected: Array) -> Array:
    """The elementwise absolute error. Two NaNs, or equal infinities, count as equal."""
    with np.errstate(all="ignore"):
        apart = np.abs(np.subtract(found, expected, dtype=np.result_type(found, expected, "f4")))
    if np.isfinite(apart).all():
        return np.asarray(apart)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def same_bits(a: Iterable[Array], b: Iterable[Array]) -> bool:
    return all(np.array_equal(x, y, kind_of(np.asarray(x).dtype) == "f") for x, y in zip(a, b))


def floats_agree(error: ErrorStats) -> bool:
    return error.relative <= FLOAT_AGREEMENT or error.largest <= 1e-6


def agree(x: Array, y: Array) -> bool:
    """Whether only float32 rounding can lie between them. Large values do not excuse small ones."""
    if x.shape != y.shape or "f" not in (kind_of(x.dtype), kind_of(y.dtype)):
        return np.array_equal(x, y)
    sizes = np.nan_to_num(abs(x.astype(np.float64)), posinf=0)
    usual = 3 * np.quantile(sizes, 0.25) if x.size else 0
    return bool(np.all(distance(x, y) <= FLOAT_AGREEMENT * (sizes + usual) + 1e-6))


def nrmse(x: Array, y: Array, step: float = 0.0) -> float:
    """The RMS error over the signal's spread: 0 for equal tensors, and about 1 for unrelated ones.

    One quantisation `step` of each error is forgiven, unless it is so coarse that it would hide the
    signal itself. Values that both sides mask are no signal.
    """
    if x.shape != y.shape:
        return 1.0
    with np.errstate(all="ignore"):
        x, y = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
        apart, masked = distance(x, y), (x <= -MASKED) & (y <= -MASKED)
        kept = np.isfinite(x) & np.isfinite(y) & (~masked | masked.all())
        if not np.isfinite(apart[~masked]).all():
            return 1.0
        if not apart[kept].any():
            return 0.0
        x, y = x[kept], y[kept]
        size = max(rms(x), rms(y))
        spread = max(x.std(), y.std(), _LEAST_SPREAD * size) if x.size >= _FEW else size
        error = rms(np.maximum(apart[kept] - min(1.001 * step, _COARSEST_STEP * spread), 0))
        return float(error / spread) if math.isfinite(error) and spread else 1.0


def error_stats(found: Array, expected: Array, scale: float = 0.0) -> ErrorStats:
    if found.shape != expected.shape:
        return ErrorStats(1.0, np.inf, np.inf)
    if found.dtype == bool or expected.dtype == bool:
        found, expected = found.astype(np.int8), expected.astype(np.int8)
    apart = distance(found, expected)
    largest = float(apart.max(initial=0))
    # Two scales that a converter computed separately may differ in the last bit.
    differing = float(np.mean(apart > scale / 1000)) if apart.size else 0.0
    span = next((x for x in map(magnitudes, (found, expected)) if x.any()), np.ones(()))
    relative = float((apart / span).max() if span.ndim else largest / span)
    steps = largest / scale if scale else None
    return ErrorStats(differing, largest, relative, steps, *_snr_and_cosine(found, expected))


def _snr_and_cosine(signal: Array, other: Array) -> tuple[float | None, float | None]:
    """NaNs and infinities are skipped if both have the same ones."""
    sums = np.zeros(4)
    flat = signal.ravel(), other.ravel()
    for start in range(0, signal.size, _CHUNK):
        x, y = (z[start : start + _CHUNK].astype(np.float64) for z in flat)
        if not (finite := np.isfinite(x) & np.isfinite(y)).all():
            if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
                return None, None
            x, y = x[finite], y[finite]
        with np.errstate(all="ignore"):
            sums += [np.einsum("i,i", *z) for z in ((x, x), (y, y), (x, y), (x - y, x - y))]
    if not np.isfinite(sums).all():
        return None, None
    power, other_power, product, noise = sums.tolist()
    snr = 10 * (math.log10(power) - math.log10(noise)) if power and noise else None
    norms = math.sqrt(power) * math.sqrt(other_power)
    return snr, max(-1.0, min(product / norms, 1.0)) if norms else None


def channel_errors(found: Array, expected: Array) -> tuple[float, ...]:
    if found.shape != expected.shape or not found.ndim or found.shape[-1] > _MAX_CHANNELS:
        return ()
    apart = distance(found.astype(np.float32), expected.astype(np.float32))
    return tuple(apart.reshape(-1, found.shape[-1]).max(axis=0, initial=0).tolist())


def is_permutation(a: Array, b: Array, absolute: float = 0.0, relative: float = 0.0) -> bool:
    """Whether both hold the same values, in any order, to within these tolerances."""
    return a.size == b.size and np.allclose(np.sort(a, None), np.sort(b, None), relative, absolute)


def row_gains(a: Array, b: Array) -> Array:
    """The factor that brings each row of `a` nearest to that of `b`. 1 for a row of zeros."""
    energy, products = (np.einsum("ij,ij->i", a, x, dtype=np.float64) for x in (a, b))
    return np.asarray(np.divide(products, energy, np.ones(len(a)), where=energy > 0))
