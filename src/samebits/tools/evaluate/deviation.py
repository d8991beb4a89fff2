"""The error of tensors against expected values, as exact sums that add up in any order."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from samebits.ir import Array

_HUGE = np.float64(1e100)  # below this, squares can be summed without overflow


@dataclass(frozen=True)
class Deviation:
    """The sums of squares of the expected values and of the errors, and the largest error."""

    signal: Fraction = Fraction()
    noise: Fraction = Fraction()
    largest: float = 0.0

    @staticmethod
    def of(found: Array, expected: Array) -> Deviation:
        """A NaN or an infinity on one side only is an infinite error."""
        a, b = found.ravel(), expected.ravel()
        with np.errstate(all="ignore"):
            error = np.subtract(a, b, dtype=np.float64)
            largest = abs(float(max(error.max(initial=0), -error.min(initial=0))))
            signal, noise = np.square(b, dtype=np.float64).sum(), np.square(error, out=error).sum()
        if math.isfinite(signal) and math.isfinite(noise):
            return Deviation(Fraction(signal), Fraction(noise), largest)
        usual = (abs(a) < _HUGE) & (abs(b) < _HUGE)
        matched = np.array_equal(a[~usual], b[~usual], equal_nan=True)
        return Deviation.of(a[usual], b[usual]) + Deviation(largest=0 if matched else math.inf)

    def __add__(self, other: Deviation) -> Deviation:
        largest = max(self.largest, other.largest)
        return Deviation(self.signal + other.signal, self.noise + other.noise, largest)

    @property
    def sqnr(self) -> float:
        """The ratio of signal to noise in decibels. Each 6 dB is worth one bit."""
        if self.largest == math.inf or (self.noise and not self.signal):
            return -math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise)) if self.noise else math.inf
