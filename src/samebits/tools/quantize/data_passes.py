"""The passes over the data set: calibration, the sensitivity of layers, and the final errors."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from samebits import tosa
from samebits.errors import InputError
from samebits.inputs.datasets import DataSet
from samebits.inputs.samples import InputBuilder, Sample, Unreadable
from samebits.ir import Array, Node, Value
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.measuring import ErrorTask, SensitivityTask
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.statistics import CalibrationTask, Statistics, added
from samebits.tools.workers import Progress, Task, Workers

T = TypeVar("T")

_SENSITIVITY_SAMPLES = 16  # few, since the model runs on each once for every layer


def first_inputs(dataset: DataSet, builder: InputBuilder) -> dict[str, Array]:
    first: Unreadable | None = None
    for sample in dataset.samples():
        try:
            return builder(sample)
        except InputError as error:
            first = first or Unreadable.of(sample, error)
    assert first is not None
    raise first.no_sample_error()


@dataclass
class DataPasses:
    """The runs over the data. The first finds the `unreadable` samples, which the rest skip."""

    network: FloatNetwork
    dataset: DataSet
    workers: Workers
    progress: Progress | None
    unreadable: list[Unreadable] = field(default_factory=list)

    def _over(
        self, activity: str, task: Task[Sequence[Sample], tuple[int, T]], wanted: Collection[int]
    ) -> Iterator[T]:
        report, done = self.progress or (lambda *_: None), 0
        report(activity, done, len(wanted))
        chunks = self.dataset.chunks(self.workers.count, wanted)
        for count, result in self.workers.map(task, chunks):
            done += count
            report(activity, done, len(wanted))
            yield result

    def observe(self) -> dict[Value, Statistics]:
        totals, task = list[Statistics](), CalibrationTask(self.network.spec)
        for part, unreadable in self._over("calibrating", task, range(self.dataset.count)):
            totals = added(totals, part)
            self.unreadable += unreadable
        if not totals:
            raise min(self.unreadable).no_sample_error()
        return dict(zip(self.network.tensors, totals, strict=True))

    def measure(
        self, activity: str, task: ErrorTask | SensitivityTask, max_samples: int = 0
    ) -> list[Deviation]:
        """Over all readable samples, or at most `max_samples` of them, evenly spread."""
        readable = sorted(set(range(self.dataset.count)) - {x.index for x in self.unreadable})
        totals: list[Deviation] = []
        wanted = set(readable[:: math.ceil(len(readable) / max_samples) if max_samples else 1])
        for part in self._over(activity, task, wanted):
            totals = added(totals, part)
        return totals

    def sensitivities(self, plan: QuantizationPlan) -> dict[Node, float]:
        """For each layer, the worst output's SQNR when that layer alone is quantised."""
        network, outputs = self.network, len(self.network.graph.outputs)
        results = (network.tensors[at] for at in plan.layers)
        nodes = [y.node for y in results if y.node and not isinstance(y.op, tosa.Movement)]
        positions = tuple(network.positions[node.output] for node in nodes)
        task = SensitivityTask(network.spec, plan, positions)
        ratios = [x.sqnr for x in self.measure("probing layers", task, _SENSITIVITY_SAMPLES)]
        return {node: min(ratios[at * outputs :][:outputs]) for at, node in enumerate(nodes)}
