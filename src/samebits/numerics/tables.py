"""Functions for filling tables at compile time, with the same result on every host.

The platform's maths library differs between hosts in the last bit, so these use `decimal`.
"""

from collections.abc import Callable
from decimal import Context, Decimal
from functools import cache
from typing import Any

import numpy as np

from samebits.ir import Array
from samebits.numerics.rounding import round_away

_PRECISE = Context(prec=40, traps=[])


def exp(x: float) -> float:
    return float(_PRECISE.exp(Decimal.from_float(x)))


def log(x: float) -> float:
    return float(_PRECISE.ln(Decimal.from_float(x)))


# For each entry of TFLite's table, how far it lies above the exact value rounded down.
_SIGMOID_EXCESS = (
    "0110101011111111111111111111221112121111111211111111111111111111"
    "1011101011111111111110111100011001111101000110111011101100010011"
    "0101001100011010111110111100110010000001010001000110101001110000"
    "0111001101101010101001011011001100110001100001110000011111000001"
)


@cache
def sigmoid_knots() -> Array:
    """TFLite's 256 samples of `65536 * sigmoid(i / 24)`.

    They were tuned to suit linear interpolation, so no formula gives their last bits.
    """
    exact = [65536 / (1 + exp(-i / 24)) for i in range(256)]
    return np.array([int(y) + int(excess) for y, excess in zip(exact, _SIGMOID_EXCESS)], np.int32)


def interpolated(
    function: Callable[[Array], Array],
    source: tuple[float, int],
    scale: float,
    precision: type[np.floating[Any]] = np.float32,
) -> Array:
    """TFLite's int16 table of `function`: 513 entries for linear interpolation.

    `source` is the input's scale and zero point, and `scale` is the output's scale. Each entry is
    biased to halve the interpolation error at the middle of its interval.
    """
    low, high = (precision(source[0]) * precision(end - source[1]) for end in (-32768, 32767))
    spacing = (high - low) / 512
    inverse = 65536 / (precision(scale) * 32767 - precision(scale) * -32768)
    knots = low + np.arange(513, dtype=precision) * spacing

    def quantized(x: Array) -> Array:
        with np.errstate(all="ignore"):
            y = np.nan_to_num(function(x).astype(precision) * inverse)
        return np.asarray(np.clip(y, -(2.0**40), 2.0**40))

    values = quantized(knots)
    samples, middles = round_away(values[:-1]), round_away(quantized(knots[:-1] + spacing / 2))
    error = round_away((values[1:] + samples.astype(precision)) / 2) - middles
    entries = np.append(samples - round_away(error / 2), round_away(quantized(np.array([high]))))
    return np.asarray(np.clip(entries, -32768, 32767), np.int16)
