"""Reading the data set, once for each question that is put to it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from samebits import tosa
from samebits.errors import InputError
from samebits.inputs.datasets import DataSet
from samebits.inputs.samples import Feeder, Sample, Unreadable
from samebits.ir import Array, Node, Value
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.measuring import Measuring, Probing, added
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.statistics import Observations, Observing, Statistics
from samebits.tools.workers import Progress, Task, Workers

T = TypeVar("T")

_PROBES = 16  # samples for the search for sensitive layers, which runs each once for each layer


def first_inputs(dataset: DataSet, feeder: Feeder) -> dict[str, Array]:
    first: Unreadable | None = None
    for sample in dataset.samples():
        try:
            return feeder(sample)
        except InputError as error:
            first = first or Unreadable.of(sample, error)
    assert first is not None
    raise first.as_only_outcome()


@dataclass
class Passes:
    """The runs over the data. The first finds the `unreadable` samples, which the rest skip."""

    network: FloatNetwork
    dataset: DataSet
    workers: Workers
    progress: Progress | None
    unreadable: Sequence[Unreadable] = ()

    def _over(
        self, activity: str, task: Task[Sequence[Sample], tuple[int, T]], wanted: Collection[int]
    ) -> Iterator[T]:
        report, done = self.progress or (lambda *_: None), 0
        report(activity, done, len(wanted))
        for count, result in self.workers.map(
            task, self.dataset.chunks(self.workers.count, wanted)
        ):
            done += count
            report(activity, done, len(wanted))
            yield result

    def _readable(self) -> list[int]:
        return sorted(set(range(self.dataset.count)) - {x.index for x in self.unreadable})

    def observe(self) -> dict[Value, Statistics]:
        found, task = Observations(), Observing(self.network.blueprint)
        for part in self._over("calibrating", task, range(self.dataset.count)):
            found.merge(part)
        if not found.tensors:
            raise min(found.unreadable).as_only_outcome()
        self.unreadable = found.unreadable
        return dict(zip(self.network.tensors, found.tensors, strict=True))

    def measure(self, activity: str, task: Measuring | Probing, most: int = 0) -> list[Deviation]:
        """Over all readable samples, or at `most` so many, evenly spread."""
        readable, totals = self._readable(), list[Deviation]()
        wanted = set(readable[:: math.ceil(len(readable) / most) if most else 1])
        for part in self._over(activity, task, wanted):
            totals = added(totals, part)
        return totals

    def probe(self, plan: QuantizationPlan) -> dict[Node, float]:
        """For each layer, the worst output's SQNR when that layer alone is quantised."""
        network, outputs = self.network, len(self.network.graph.outputs)
        results = (network.tensors[at] for at in plan.layers)
        nodes = [y.node for y in results if y.node and not isinstance(y.op, tosa.Movement)]
        task = Probing(network.blueprint, plan, tuple(network.positions[x.output] for x in nodes))
        ratios = [x.sqnr for x in self.measure("probing layers", task, _PROBES)]
        return {node: min(ratios[at * outputs :][:outputs]) for at, node in enumerate(nodes)}
