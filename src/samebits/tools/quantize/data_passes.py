"""The passes over the data set: calibration, the sensitivity of layers, and the final errors."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from samebits.content import release_heap, release_pages
from samebits.inputs.datasets import DataSet
from samebits.inputs.samples import Sample, Unreadable
from samebits.ir import Array, Node, Shape, Value
from samebits.progress import activity
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.judging import judged_tensors
from samebits.tools.quantize.measuring import ErrorTask
from samebits.tools.quantize.moments import MAX_SAMPLES, Moments, block_width
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan, final_tensors
from samebits.tools.quantize.sensitivity import Sensitivity, SensitivityTask
from samebits.tools.quantize.statistics import (
    CalibrationTask,
    RefinementTask,
    Statistics,
    TensorStats,
    added,
)
from samebits.tools.workers import Task, Workers

T = TypeVar("T")

_ENOUGH = 8  # samples, to do without a quarter of them
_JUDGING_SAMPLES = 128
_SENSITIVITY_SAMPLES = 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def _spread(indices: Collection[int], count: int) -> set[int]:
    """At most `count` of them, evenly spread but with no period, as the data's classes may have."""
    return set(sorted(indices, key=lambda index: (index + 1) * _GOLDEN_RATIO % 1)[:count])


@dataclass
class DataPasses:
    """The runs over the data. The first finds the `unreadable` samples, which the rest skip.

    Calibration fits to the samples in `fitted`. Those in `judging` are others, if there are enough.
    """

    network: FloatNetwork
    dataset: DataSet
    workers: Workers
    unreadable: list[Unreadable] = field(default_factory=list)
    fitted: set[int] = field(default_factory=set)
    judging: set[int] = field(default_factory=set)
    _other_shapes: set[tuple[tuple[str, Shape], ...]] = field(default_factory=set)

    @property
    def other_shapes(self) -> list[dict[str, Shape]]:
        """Those of the samples that differ from the first in their sizes."""
        return list(map(dict, self._other_shapes))

    def _over(
        self, doing: str, task: Task[Sequence[Sample], tuple[int, T]], wanted: Collection[int]
    ) -> Iterator[T]:
        release_pages()  # those of the source's weights. A pass runs their packed copy
        chunks = self.dataset.chunks(self.workers.count, wanted)
        with activity(doing, len(wanted)) as advance:
            for count, result in self.workers.map(task, chunks):
                advance(count)
                yield result
        release_heap()

    def _observe(self, doing: str, wanted: set[int]) -> list[Statistics]:
        """Unreadable samples are taken out of `wanted`."""
        totals, task = list[Statistics](), CalibrationTask(self.network)
        for part, unreadable, shapes in self._over(doing, task, wanted) if wanted else ():
            totals = added(totals, part)
            self.unreadable += unreadable
            self._other_shapes |= {tuple(x.items()) for x in shapes}
        wanted.difference_update(x.index for x in self.unreadable)
        return totals

    def calibrate(self, holds_out: bool) -> dict[Value, Statistics]:
        everything, tensors = range(self.dataset.count), self.network.tensors
        if holds_out and len(everything) >= _ENOUGH:
            self.judging = _spread(everything, min(len(everything) // 4, _JUDGING_SAMPLES))
        self.fitted = set(everything) - self.judging
        totals = self._observe("calibrating", self.fitted)
        others = self._observe("reading the held-out samples", self.judging)
        if not (totals or others):
            raise min(self.unreadable).no_sample_error()
        if others and not (totals and self._are_alike(totals, others)):
            totals, others = added(totals, others), []
            self.fitted, self.judging = self.fitted | self.judging, set()
        self.judging = self.judging or _spread(self.fitted, _JUDGING_SAMPLES)
        stats, final = dict(zip(tensors, totals)), final_tensors(self.network)
        for x, other in zip(tensors, others):
            if x in final:
                stats[x] = stats[x].with_extremes(other.lows, other.highs)
        return stats

    def _are_alike(self, first: Sequence[Statistics], second: Sequence[Statistics]) -> bool:
        """Samples that give only zeros, as silence may, can neither calibrate nor judge others."""
        positions = map(self.network.positions.__getitem__, judged_tensors(self.network))
        return all(first[at].is_zero == second[at].is_zero for at in positions)

    def refine(
        self, stats: TensorStats, factors: Mapping[Value, Array], nodes: Sequence[Node]
    ) -> tuple[dict[Value, Statistics], dict[Node, Moments]]:
        """The statistics of tensors times their `factors`, and the moments of what `nodes` read."""
        if not (factors or nodes):
            return {}, {}
        at, totals, moments = self.network.positions, list[Statistics](), list[Moments]()
        peaks = {at[node.output]: np.asarray(stats[node.inputs[0]].peaks()) for node in nodes}
        by_position = {at[x]: f for x, f in factors.items()}
        task = RefinementTask(self.network, by_position, peaks, block_width(nodes))
        for part, more in self._over("equalising", task, _spread(self.fitted, MAX_SAMPLES)):
            totals, moments = added(totals, part), added(moments, more)
        equalized = {
            x: total.with_extremes(stats[x].lows * f, stats[x].highs * f)
            for (x, f), total in zip(factors.items(), totals)
        }
        return equalized, dict(zip(nodes, moments))

    def measure(self, doing: str, task: ErrorTask) -> list[Deviation]:
        totals: list[Deviation] = []
        for part in self._over(doing, task, self.judging):
            totals = added(totals, part)
        return totals

    def sensitivity(self, plan: QuantizationPlan, stats: TensorStats) -> Sensitivity:
        network = self.network
        power = {x: stats[x].power() for x in judged_tensors(network)}
        task = SensitivityTask(
            network, plan, {network.positions[x]: p for x, p in power.items() if p}
        )
        # Samples that were not fitted to also show what clipping costs.
        wanted = _spread(self.judging, _SENSITIVITY_SAMPLES // 2)
        wanted |= _spread(self.fitted - wanted, _SENSITIVITY_SAMPLES - len(wanted))
        parts = self._over("probing layers", task, wanted)
        return Sensitivity.of(network, [terms for part in parts for terms in part])
