"""From a tensor's histogram to the range that its integers cover."""

from __future__ import annotations

from typing import Literal

import numpy as np

from samebits.ir import Array, DType, Quantization
from samebits.layers import Bounds
from samebits.tools.quantize.statistics import Statistics

Method = Literal["mse", "minmax", "percentile"]

_SHRINKAGES = np.linspace(1, 0.02, 99)  # what the search multiplies an end by
_ROUNDS = 2
_OUTERMOST = 12
_HALVINGS = np.arange(3.0, 10.0)  # of the tail, from the 6th value. The third passes the last one
_TAIL_COUNTS = 4 / (1 << np.arange(3, 10))
_PERCENTILE = 99.99
_SMALLEST_SCALE = 2.0**-40  # so that a product of scales is still a normal float32


def covering(dtype: DType, low: float, high: float) -> Quantization:
    """A quantisation of this range with an exact zero. int16 is symmetric, as TFLite needs."""
    low, high = min(low, 0), max(high, 0)
    if low == high:
        return Quantization.of(dtype, 1)
    if dtype is DType.INT16:
        return Quantization.of(dtype, max(max(high, -low) / dtype.max, _SMALLEST_SCALE))
    scale = max((high - low) / (dtype.max - dtype.min), _SMALLEST_SCALE)
    return Quantization.of(dtype, scale, dtype.min + round(-low / scale))


def chosen_range(
    stats: Statistics, useful: Bounds, dtype: DType, method: Method, percentile: float | None
) -> tuple[float, float]:
    """Values beyond `useful` make no difference to the tensor's readers."""
    low, high = max(stats.low, useful.low), min(stats.high, useful.high)
    values, counts = stats.histogram()
    values = np.clip(values, low, high)
    if method == "mse":
        lower, upper = _tail(values, counts, low), _tail(values[::-1], counts[::-1], high)
        values = np.clip(np.concatenate([lower, values, upper]), *useful)
        counts = np.concatenate([_TAIL_COUNTS, counts, _TAIL_COUNTS])
        return _least_squares(
            values, counts, min(values.min(), low), max(values.max(), high), dtype
        )
    if method == "percentile":
        tail = counts.sum() * (1 - (percentile or _PERCENTILE) / 100)
        below, above = (
            np.searchsorted(np.cumsum(c), tail, "right") for c in (counts, counts[::-1])
        )
        inner = (values[below] if below else low), (values[-1 - above] if above else high)
        if max(-inner[0], inner[1]) > _SMALLEST_SCALE:  # else nearly all values are zero
            return float(inner[0]), float(inner[1])
    return low, high


def _tail(values: Array, counts: Array, end: float) -> Array:
    """Where the values lie that as many samples again would have beyond this `end`.

    The tail is taken to fall off exponentially, at the rate at which the outermost values do.
    """
    ranks = np.minimum([_OUTERMOST // 2, _OUTERMOST], counts.sum())  # so a lone outlier is ignored
    middle, inner = values[np.searchsorted(np.cumsum(counts), ranks)]
    if (halving := middle - inner) * end <= 0:
        return np.zeros_like(_HALVINGS)
    return np.asarray(middle + halving * _HALVINGS)


def _least_squares(
    values: Array, counts: Array, low: float, high: float, dtype: DType
) -> tuple[float, float]:
    """Shrink each end of the range in turn, to the least error of rounding and clipping."""
    squares = np.square(values)

    def errors(lows: Array, highs: Array) -> Array:
        if dtype is DType.INT16:
            highs = np.maximum(highs, -lows)
            lows = -highs
        clipping = np.square(values - np.clip(values, lows[:, None], highs[:, None]))
        step = (highs - lows)[:, None] / (dtype.max - dtype.min)
        rounding = np.minimum(step * step / 12, squares)  # a small value rounds to an exact zero
        return np.asarray((np.maximum(clipping, rounding) * counts).sum(axis=1))

    best_low, best_high = low, high
    for _ in range(_ROUNDS):
        highs, lows = high * _SHRINKAGES, low * _SHRINKAGES
        if high:
            best_high = highs[errors(np.full_like(highs, best_low), highs).argmin()]
        if low:
            best_low = lows[errors(lows, np.full_like(lows, best_high)).argmin()]
    return float(best_low), float(best_high)
