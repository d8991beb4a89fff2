"""Measuring what quantising costs: at layers, and at the outputs of the written file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.content import release_heap, row_slices
from samebits.inputs.samples import Sample
from samebits.ir import Array, Graph
from samebits.loader import Source
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.evaluate.sample_runner import SampleRunner
from samebits.tools.quantize.building import quantized_graph
from samebits.tools.quantize.network import FloatNetwork, numbered
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.stages import LazyTensors
from samebits.tools.quantize.statistics import added
from samebits.tools.quantize.writing import QuantizedFile

Feed = Mapping[str, Array]


@dataclass(frozen=True)
class ErrorTask:
    """Gives the error at each `watched` tensor, and then at each output of `file`, if any."""

    network: FloatNetwork
    plan: QuantizationPlan
    watched: tuple[int, ...]
    file: QuantizedFile | None

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, list[Deviation]]]:
        inner, outer = self._inner(), self._outer()

        def work(chunk: Sequence[Sample]) -> tuple[int, list[Deviation]]:
            feeds, totals = list(map(self.network.feed_again, chunk)), list[Deviation]()
            for feed, from_file in zip(feeds, outer(feeds)):
                trace = self.network.observe(feed)
                parts = list(inner(feed, trace))
                parts += map(Deviation.of, from_file, self.network.outputs_in(trace))
                totals = added(totals, parts)
                del trace
            return len(chunk), totals

        return work

    def _inner(self) -> Callable[[Feed, LazyTensors], Iterator[Deviation]]:
        if not self.watched:
            return lambda *_: iter(())
        network, plan = self.network, self.plan

        def exposing(resized: FloatNetwork) -> Graph:
            graph, values = quantized_graph(resized, plan, self.watched)
            return replace(graph, outputs=numbered(values))

        program = network.program(exposing, (_digest(plan), self.watched), plan.settings.profile)
        integer = set(plan.layers)

        def deviations(feed: Feed, trace: LazyTensors) -> Iterator[Deviation]:
            for x, at in zip(program.run(feed, network.shapes_of(feed)), self.watched):
                expected = trace[network.tensors[at]]
                expected = expected * plan.factors[at] if at in plan.factors else expected
                found, expected = x.ravel(), expected.ravel()
                total, q = Deviation(), plan.scales[at] if at in integer else None
                for part in row_slices(found):  # since errors are taken in float64
                    exact = expected[part]
                    exact = np.clip(exact, *plan.useful[at]) if at in plan.useful else exact
                    total += Deviation.of(q.real(found[part]) if q else found[part], exact)
                yield total

        return deviations

    def _outer(self) -> Callable[[Sequence[Feed]], list[list[Array]]]:
        if self.file is None:
            return lambda feeds: [[] for _ in feeds]
        interface = self.file.interface
        engine = SampleRunner(Source(self.file.content), self.file.runner, {})

        def outputs(feeds: Sequence[Feed]) -> list[list[Array]]:
            release_heap()  # the runtime's process needs the room
            found = engine.run([interface.feeds(feed)[1] for feed in feeds])
            return list(map(interface.source_outputs, found))

        return outputs


def _digest(plan: QuantizationPlan) -> str:
    digest = hashlib.sha256(repr(replace(plan, constants={}, factors={})).encode())
    for position, operands in plan.constants.items():
        for at, (data, q) in operands.items():
            digest.update(repr((position, at, q, data.shape)).encode())
            digest.update(np.ascontiguousarray(data).data)
    return digest.hexdigest()
