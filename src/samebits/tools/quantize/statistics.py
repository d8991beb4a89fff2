"""What calibration learns about each tensor, in one pass, and in a form that merges exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from samebits import layers
from samebits.errors import InputError
from samebits.inputs.samples import Sample, Unreadable
from samebits.ir import Array, Value
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.moments import Moments
from samebits.tools.quantize.network import FloatNetwork, OneSizeError, OtherSizesError
from samebits.tools.quantize.programs import Shapes

_DROPPED_BITS = 16  # of a float32, which leaves 128 bins for each power of two
_FRACTION_BITS = 64  # of a channel's total
_AT_ONCE = 1 << 20  # values to count, of which NumPy makes a copy in int64


@dataclass(frozen=True, eq=False)
class Statistics:
    """A histogram whose bins are the upper bits of a float32, so no range need be known first.

    Attributes:
        lows, highs: the extremes of each channel, with zero among the values. NaN if any was.
            If the number of channels differs between samples, they all count as one.
        bins, counts: the bins that are not empty, in order of their bits.
        totals: for each channel, the sum of the values in fixed point, as Python integers.
    """

    lows: Array
    highs: Array
    bins: Array
    counts: Array
    totals: Array | None

    @staticmethod
    def of(tensor: Array, with_totals: bool) -> Statistics:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(tensor, np.float32)
        rows = x.reshape(-1, x.shape[-1])
        lows, highs = rows.min(0, initial=0) + 0, rows.max(0, initial=0) + 0  # never -0
        bits, counts = x.view(np.uint32).ravel(), np.zeros(1 << 32 - _DROPPED_BITS, np.int64)
        for at in range(0, bits.size, _AT_ONCE):
            found = np.bincount(bits[at : at + _AT_ONCE] >> _DROPPED_BITS)
            counts[: len(found)] += found
        bins, totals = np.flatnonzero(counts != 0), None
        if with_totals and np.isfinite([lows, highs]).all():
            sums = rows.sum(axis=0, dtype=np.float64)
            totals = np.array(list(map(int, np.ldexp(sums, _FRACTION_BITS).tolist())), object)
        return Statistics(lows, highs, bins.astype(np.uint16), counts[bins], totals)

    def __add__(self, other: Statistics) -> Statistics:
        counts = np.zeros(int(max(self.bins[-1], other.bins[-1])) + 1, np.int64)
        counts[self.bins] = self.counts
        counts[other.bins] += other.counts
        bins = np.flatnonzero(counts != 0)
        totals = None
        if self.totals is not None and other.totals is not None:
            totals = self.totals + other.totals  # a layer's input has a fixed number of channels
        joined = Statistics(self.lows, self.highs, bins.astype(np.uint16), counts[bins], totals)
        return joined.with_extremes(other.lows, other.highs)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def is_zero(self) -> bool:
        return self.low == self.high

    def peaks(self) -> Array | None:
        """The largest magnitude in each channel, if all are finite."""
        return np.maximum(self.highs, -self.lows) if math.isfinite(self.high - self.low) else None

    def with_extremes(self, lows: Array, highs: Array) -> Statistics:
        if len(lows) != len(self.lows):
            lowest, highest = np.append(self.lows, lows).min(), np.append(self.highs, highs).max()
            return replace(self, lows=lowest[None], highs=highest[None])
        return replace(self, lows=np.minimum(self.lows, lows), highs=np.maximum(self.highs, highs))

    def power(self) -> float:
        """The mean square of the finite values."""
        values, counts = self.histogram()
        return float((np.square(values) * counts)[np.isfinite(values)].sum() / counts.sum())

    @np.errstate(invalid="ignore")  # the middle of an infinity's bin is a signalling NaN
    def histogram(self) -> tuple[Array, Array]:
        """The middle of each bin in ascending order, and its count."""
        middles = self.bins.astype(np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1
        values = np.clip(middles.view(np.float32).astype(np.float64), self.low, self.high)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order]

    def means(self) -> Array:
        assert self.totals is not None
        divisor = int(self.counts.sum()) // len(self.totals) << _FRACTION_BITS
        return np.array([total / divisor for total in self.totals])


TensorStats = Mapping[Value, Statistics]
Sum = TypeVar("Sum", Statistics, Moments, Deviation)


class Calibration(NamedTuple):
    """What a chunk showed. `shapes` has those of each sample that is not of the nominal ones."""

    statistics: list[Statistics]
    unreadable: list[Unreadable]
    shapes: list[Shapes]


def added(totals: Sequence[Sum], parts: Sequence[Sum]) -> list[Sum]:
    """The sums of two lists, element by element. An empty list stands for no samples."""
    if totals and parts:
        return [a + b for a, b in zip(totals, parts, strict=True)]
    return list(totals or parts)


@dataclass(frozen=True)
class CalibrationTask:
    """Gives the statistics of every float tensor over a chunk."""

    network: FloatNetwork

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, Calibration]]:
        network = self.network
        with_totals = [
            any(isinstance(node.op, layers.Linear) for node in network.readers[x])
            for x in network.tensors
        ]

        def work(chunk: Sequence[Sample]) -> tuple[int, Calibration]:
            totals, unreadable, others = list[Statistics](), [], []
            for sample in chunk:
                try:
                    trace = network.observe(feed := network.feed(sample))
                    parts = list(map(Statistics.of, trace.values(), with_totals))
                    network.outputs_in(trace)  # a check may follow the last float tensor
                except InputError as error:
                    if isinstance(error, OtherSizesError) and sample.is_image:
                        raise OneSizeError("the model does not take every image's") from None
                    unreadable.append(Unreadable.of(sample, error))
                else:
                    totals = added(totals, parts)
                    if (shapes := network.shapes_of(feed)) != network.shapes:
                        others.append(shapes)
            return len(chunk), Calibration(totals, unreadable, others)

        return work


Refinement = tuple[list[Statistics], list[Moments]]


@dataclass(frozen=True)
class RefinementTask:
    """Gives the statistics of tensors times their `factors`, and the moments of layers' inputs.

    `peaks` has those of each such layer's input, under the position of its result.
    """

    network: FloatNetwork
    factors: Mapping[int, Array]
    peaks: Mapping[int, Array]
    width: int

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, Refinement]]:
        return self._work

    def _work(self, chunk: Sequence[Sample]) -> tuple[int, Refinement]:
        network, stats, moments = self.network, dict[int, Statistics](), dict[int, Moments]()
        for sample in chunk:
            trace = network.observe(network.feed_again(sample))
            for at, y in enumerate(network.tensors):
                if y.node and at in self.peaks:
                    x = trace[y.node.inputs[0]]
                    part = Moments.of(y.node, x, self.peaks[at], self.width, sample.index)
                    moments[at] = moments[at] + part if at in moments else part
                if at in self.factors:
                    scaled = Statistics.of(trace[y] * self.factors[at], False)
                    stats[at] = stats[at] + scaled if at in stats else scaled
        return len(chunk), ([stats[at] for at in self.factors], [moments[at] for at in self.peaks])
