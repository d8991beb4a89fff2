"""What calibration learns about each tensor, in one pass, and in a form that merges exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from samebits import layers
from samebits.errors import InputError
from samebits.inputs.samples import Sample, Unreadable
from samebits.ir import Array, Value
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec

_DROPPED_BITS = 16  # of a float32, which leaves 128 bins for each power of two
_FRACTION_BITS = 64  # of a channel's total


@dataclass(frozen=True)
class Statistics:
    """A histogram whose bins are the upper bits of a float32, so no range need be known first.

    Attributes:
        low, high: the extremes, with zero among the values. NaN if any value was.
        bins, counts: the bins that are not empty, in order of their bits.
        totals: for each channel, the sum of the values in fixed point, as Python integers.
    """

    low: float
    high: float
    bins: Array
    counts: Array
    totals: Array | None

    @staticmethod
    def of(tensor: Array, by_channel: bool) -> Statistics:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(tensor, np.float32)
        low, high = float(x.min(initial=0)) + 0, float(x.max(initial=0)) + 0  # never -0
        counts = np.bincount((x.view(np.uint32) >> _DROPPED_BITS).ravel())
        bins, totals = np.flatnonzero(counts != 0), None
        if by_channel and np.isfinite(high - low):
            sums = x.reshape(-1, x.shape[-1]).sum(axis=0, dtype=np.float64)
            totals = np.array(list(map(int, np.ldexp(sums, _FRACTION_BITS).tolist())), object)
        return Statistics(low, high, bins.astype(np.uint16), counts[bins], totals)

    def __add__(self, other: Statistics) -> Statistics:
        counts = np.zeros(int(max(self.bins[-1], other.bins[-1])) + 1, np.int64)
        counts[self.bins] = self.counts
        counts[other.bins] += other.counts
        bins = np.flatnonzero(counts != 0)
        return Statistics(
            float(np.minimum(self.low, other.low)),
            float(np.maximum(self.high, other.high)),
            bins.astype(np.uint16),
            counts[bins],
            None if self.totals is None or other.totals is None else self.totals + other.totals,
        )

    def histogram(self) -> tuple[Array, Array]:
        """The middle of each bin in ascending order, and its count."""
        middles = self.bins.astype(np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1
        values = np.clip(middles.view(np.float32).astype(np.float64), self.low, self.high)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order]

    def means(self) -> tuple[float, ...]:
        assert self.totals is not None
        divisor = int(self.counts.sum()) // len(self.totals) << _FRACTION_BITS
        return tuple(total / divisor for total in self.totals)


TensorStats = Mapping[Value, Statistics]
Sum = TypeVar("Sum", Statistics, Deviation)
Calibration = tuple[list[Statistics], list[Unreadable]]


def added(totals: Sequence[Sum], parts: Sequence[Sum]) -> list[Sum]:
    """The sums of two lists, element by element. An empty list stands for no samples."""
    if totals and parts:
        return [a + b for a, b in zip(totals, parts, strict=True)]
    return list(totals or parts)


@dataclass(frozen=True)
class CalibrationTask:
    """Gives the statistics of every float tensor over a chunk, and its unreadable samples."""

    spec: NetworkSpec

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, Calibration]]:
        network = FloatNetwork(self.spec)
        observe = network.observer()
        by_channel = [
            any(isinstance(node.op, layers.Linear) for node in network.readers[x])
            for x in network.tensors
        ]

        def work(chunk: Sequence[Sample]) -> tuple[int, Calibration]:
            totals, unreadable = list[Statistics](), []
            for sample in chunk:
                try:
                    observed, _ = observe(network.feed(sample))
                except InputError as error:
                    unreadable.append(Unreadable.of(sample, error))
                else:
                    totals = added(totals, list(map(Statistics.of, observed, by_channel)))
            return len(chunk), (totals, unreadable)

        return work
