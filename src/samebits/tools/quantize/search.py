"""Finding the cheapest precision at which the written file is good enough."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from samebits.errors import InputError
from samebits.ir import Array, Value
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.building import quantized_graph
from samebits.tools.quantize.data_passes import DataPasses
from samebits.tools.quantize.free_sizes import freed
from samebits.tools.quantize.judging import judged_tensors
from samebits.tools.quantize.measuring import ErrorTask
from samebits.tools.quantize.network import layer_name
from samebits.tools.quantize.planner import Planner
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.precision import SENSITIVE, Precision, Widening
from samebits.tools.quantize.selection import PRODUCTS, select
from samebits.tools.quantize.sensitivity import Sensitivity
from samebits.tools.quantize.writing import QuantizedFile, write

# In decibels above the required SQNR. Other data may fare worse than the few samples that judge.
_ENOUGH, _AIM = 2, 4
_ROUNDS = 5


@dataclass(frozen=True)
class Candidate:
    """A file, with the error at each of its `outputs` and at each tensor that it is `judged` by."""

    precision: Precision
    plan: QuantizationPlan
    file: QuantizedFile
    outputs: Sequence[Deviation]
    judged: Mapping[Value, float]

    @property
    def sqnr(self) -> float:
        return min(self.judged.values(), default=math.inf)


@dataclass
class Search:
    passes: DataPasses
    planner: Planner
    sample: Mapping[str, Array]
    integer_sqnr: float | None = None
    """What the file gave before layers were widened, if any were."""

    @cached_property
    def sensitivity(self) -> Sensitivity:
        planner = self.planner
        return self.passes.sensitivity(planner.plan(planner.base), planner.stats)

    def best(self, keep_sensitive: int) -> Candidate:
        """It may fall short of the required SQNR."""
        planner, network, settings = self.planner, self.planner.network, self.planner.settings
        base = planner.base
        if keep_sensitive:
            chosen = set(select(network, planner.stats, base.kept)[0])
            worst = [x for x in self.sensitivity.by_layer() if x in chosen][:keep_sensitive]
            base = replace(base, kept={**base.kept, **dict.fromkeys(worst, SENSITIVE)})
        self._check_any_left(base)
        found = self._measured(base)
        if not settings.may_widen or found.sqnr >= settings.required_sqnr + _ENOUGH:
            return found

        widening, step = Widening.of(network, planner.stats, self.sensitivity, base), 0
        integer_sqnr, aim = found.sqnr, _noise(settings.required_sqnr + _AIM)
        for _ in range(_ROUNDS):
            if found.sqnr >= settings.required_sqnr + _ENOUGH or step == len(widening.moves):
                break
            # The estimate is scaled to the measurement, but not down: large errors saturate.
            measured = math.fsum(map(_noise, found.judged.values()))
            excess = _noise(found.sqnr) / aim
            estimate = min(widening.noise(step), measured) if not step else widening.noise(step)
            step = widening.first_within(estimate / excess if excess < math.inf else aim, step)
            found, self.integer_sqnr = self._measured(widening.precision(step)), integer_sqnr
        return found

    def _check_any_left(self, precision: Precision) -> None:
        chosen, reasons = select(self.planner.network, self.planner.stats, precision.kept)
        if not chosen:
            node = next(node for node in reasons if isinstance(node.op, PRODUCTS))
            raise InputError(
                f"no layer is left to quantise: {layer_name(node.output)!r} stays in float because "
                f"{reasons[node]}. Check the data and the options."
            )

    def _measured(self, precision: Precision) -> Candidate:
        network, plan = self.planner.network, self.planner.plan(precision)
        graph, _ = quantized_graph(network, plan)
        file = write(graph, plan.settings, network.source.model.signatures, self.sample)
        if others := self.passes.other_shapes:  # only a file with free sizes can be measured
            file = freed(network, plan, file, self.sample, others)
        outputs, judged = list(network.graph.outputs.values()), judged_tensors(network)
        inner = [x for x in judged if x not in outputs]
        task = ErrorTask(network, plan, tuple(network.positions[x] for x in inner), file)
        errors = self.passes.measure("measuring the file", task)
        found = dict(zip([*inner, *outputs], errors, strict=True))
        ratios = {
            x: found[x].sqnr for x in judged if found[x].signal or found[x].largest == math.inf
        }
        return Candidate(precision, plan, file, errors[len(inner) :], ratios)


def _noise(sqnr: float) -> float:
    return float(10 ** (-sqnr / 10))
