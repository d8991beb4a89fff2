"""The later passes over the data: what quantising costs at each layer, and in the written file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.errors import InputError
from samebits.inputs.samples import Sample
from samebits.ir import Array
from samebits.layers.layer import quantization_of
from samebits.runners import Job
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.evaluate.sample_runner import PortableModel, SampleRunner
from samebits.tools.quantize.building import SWITCHES, quantized_graph, switched_graph
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.statistics import added
from samebits.tools.quantize.writing import QuantizedFile, profile_for

Work = Callable[[Sequence[Sample]], tuple[int, list[Deviation]]]


def _feeds(network: FloatNetwork, chunk: Sequence[Sample]) -> list[dict[str, Array]]:
    try:
        return list(map(network.feed, chunk))
    except InputError as error:
        raise InputError(f"the data changed while it was in use: {error} Run again.") from None


@dataclass(frozen=True)
class ErrorTask:
    """Gives the error at each of the plan's layers, and then at each output of the file."""

    spec: NetworkSpec
    plan: QuantizationPlan
    file: QuantizedFile

    def start(self) -> Work:
        network, interface = FloatNetwork(self.spec), self.file.interface
        graph, watched = quantized_graph(network, self.plan)
        observe = network.observer()
        run = network.compile(graph, watched, self.plan, profile_for(self.plan.settings))
        engine = SampleRunner(PortableModel(Job(self.file.content)), self.file.runner, {})

        def work(chunk: Sequence[Sample]) -> tuple[int, list[Deviation]]:
            feeds, totals = _feeds(network, chunk), list[Deviation]()
            file_outputs = engine.run([interface.feeds(feed)[1] for feed in feeds])
            for feed, from_file in zip(feeds, file_outputs):
                tensors, outputs = observe(feed)
                for at, bounds in self.plan.useful.items():
                    tensors[at] = np.clip(tensors[at], *bounds)
                inner = (
                    Deviation.of(quantization_of(value).real(x), tensors[at])
                    for x, value, at in zip(run(feed), watched, self.plan.layers)
                )
                outer = map(Deviation.of, interface.source_outputs(from_file), outputs)
                totals = added(totals, [*inner, *outer])
            return len(chunk), totals

        return work


@dataclass(frozen=True)
class SensitivityTask:
    """Gives, for each candidate in turn, the error at each output when it alone is quantised."""

    spec: NetworkSpec
    plan: QuantizationPlan
    candidates: tuple[int, ...]

    def start(self) -> Work:
        network = FloatNetwork(self.spec)
        graph = switched_graph(network, self.plan, self.candidates)
        outputs, identity = list(graph.outputs.values()), (self.plan, self.candidates)
        run = network.compile(graph, outputs, identity, profile_for(self.plan.settings))
        singles = np.eye(len(self.candidates), dtype=bool)

        def work(chunk: Sequence[Sample]) -> tuple[int, list[Deviation]]:
            totals: list[Deviation] = []
            for feed in _feeds(network, chunk):
                expected = run(feed | {SWITCHES: np.zeros(len(singles), bool)})
                runs = (run(feed | {SWITCHES: switches}) for switches in singles)
                parts = [x for found in runs for x in map(Deviation.of, found, expected)]
                totals = added(totals, parts)
            return len(chunk), totals

        return work
