"""Timing several things fairly on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

_SLICE = 0.02  # seconds; long enough to warm the caches, short enough to share any drift
_MIN_ROUNDS = 5


def interleaved_medians(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median time of each call. They alternate until about `seconds` have passed."""
    samples: list[list[float]] = [[] for _ in calls]
    rounds, end = 0, time.perf_counter() + seconds
    while rounds < _MIN_ROUNDS or time.perf_counter() < end:
        rounds += 1
        for call, times in zip(calls, samples):
            call()  # untimed, to refill the caches after the other calls
            slice_ends = (now := time.perf_counter()) + _SLICE
            while now < slice_ends:
                start = time.perf_counter()
                call()
                times.append((now := time.perf_counter()) - start)
    return [statistics.median(times) for times in samples]
