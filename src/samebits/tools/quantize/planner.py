"""From what calibration found to a complete plan, for any choice of the layers' precision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from samebits import layers
from samebits.content import using
from samebits.ir import Array, Node, Quantization, Value
from samebits.progress import tracked
from samebits.tools.quantize.data_passes import DataPasses
from samebits.tools.quantize.equalization import channel_groups, equalized
from samebits.tools.quantize.moments import has_moments
from samebits.tools.quantize.planning import (
    QuantizationPlan,
    choose_scales,
    constant_scale,
    moved_to_outputs,
    rounded_tensors,
    uneven_concats,
)
from samebits.tools.quantize.precision import Precision
from samebits.tools.quantize.ranges import chosen_range
from samebits.tools.quantize.selection import is_table, select
from samebits.tools.quantize.settings import Settings
from samebits.tools.quantize.weights import (
    Constant,
    InputMoments,
    rounded_parameters,
    rounded_table,
    weight_scales,
)


class Planner:
    """Calibrates once. Ranges and rounded weights then serve every plan that they fit.

    `base` has every layer in integers that can be, except for those `named` by the user
    and the `untouched` ones, whose constants may not change at all. Both come with their reasons.
    """

    def __init__(
        self,
        passes: DataPasses,
        settings: Settings,
        named: Mapping[Node, str],
        untouched: Mapping[Node, str],
    ):
        named = {**untouched, **named}
        self.network = network = passes.network
        self.settings = settings
        self.stats = stats = passes.calibrate(holds_out=settings.method != "minmax")
        self._choose = cache(chosen_range)
        self._rounded: dict[Node, tuple[object, dict[int, Constant]]] = {}
        tables = [x for x in network.graph.nodes if is_table(x) and not settings.target]
        tables = [x for x in tables if np.isfinite(np.asarray(x.inputs[0].data)).all()]
        self.base = Precision(self._with_uneven_outputs(named), frozenset(tables).difference(named))

        chosen = select(network, stats, self.base.kept)[0]
        self._groups = channel_groups(
            network, stats, set(chosen), rounded_tensors(chosen), untouched
        )
        factors = {x: group.factors for group in self._groups for x in group.tensors}
        dense = list(filter(has_moments, chosen)) if settings.bias_correction else []
        self._equalized, self._moments = passes.refine(stats, factors, dense)

    def _with_uneven_outputs(self, kept: Mapping[Node, str]) -> Mapping[Node, str]:
        """Scores that share a scale with box coordinates would all round to zero.

        So such an output stays in float. With --io-type int8, the user has asked for one scale.
        """
        network, stats = self.network, self.stats
        in_outputs = set() if self.settings.io_type else moved_to_outputs(network)
        chosen = select(network, stats, kept)[0]
        if not any(len(node.inputs) > 1 and node.output in in_outputs for node in chosen):
            return kept
        plan = choose_scales(network, stats, chosen, self.settings, self._choose)
        uneven = uneven_concats(network, stats, plan)
        harmful = {y.node: f"it {fault}" for y, fault in uneven if y.node and y in in_outputs}
        return self._with_uneven_outputs({**kept, **harmful}) if harmful else kept

    def plan(self, precision: Precision) -> QuantizationPlan:
        network, at = self.network, self.network.positions
        chosen = select(network, self.stats, precision.kept)[0]
        rounded = rounded_tensors(chosen)
        groups = (group for group in self._groups if not rounded.isdisjoint(group.tensors))
        factors = {x: group.factors for group in groups for x in group.tensors}
        stats = {**self.stats, **{x: self._equalized[x] for x in factors}}
        plan = choose_scales(network, stats, chosen, self.settings, self._choose)
        integer, constants = set(chosen), {}
        for node in tracked("rounding weights", network.graph.nodes):
            if isinstance(node.op, layers.Linear) and node in integer:
                x = node.inputs[0]
                q = plan.scales[at[x]] if x in at else constant_scale(x, self.settings.dtype)
                found = self._parameters(node, factors, (q, plan.scales[at[node.output]]))
            elif node in precision.int8_weights:
                found = self._table(node) if is_table(node) else self._parameters(node, factors, ())
            else:
                found = {operand: Constant(x) for operand, x in equalized(node, factors).items()}
            if found:
                constants[at[node.output]] = found
        return replace(plan, constants=constants, factors={at[x]: f for x, f in factors.items()})

    def finish(self) -> None:
        """Frees what only further plans would need."""
        del self._moments, self._rounded

    def _table(self, node: Node) -> dict[int, Constant]:
        if node not in self._rounded:
            self._rounded[node] = None, {0: rounded_table(np.asarray(node.inputs[0].data))}
        return self._rounded[node][1]

    def _parameters(
        self, node: Node, factors: Mapping[Value, Array], ends: Sequence[Quantization]
    ) -> dict[int, Constant]:
        """`ends` are the quantisations of an integer layer's input and result."""
        x, *parameters = node.inputs
        changed = equalized(node, factors).values() or (p.data for p in parameters)
        weights, bias = (np.asarray(p, np.float32) for p in changed)
        q = weight_scales(weights, bias, (ends[0].scale, ends[1].scale) if ends else None)
        using(weights.nbytes)
        key = q, x in factors, node.output in factors
        if node not in self._rounded or self._rounded[node][0] != key:
            seen = None
            if self.settings.bias_correction and x in self.stats:
                stats, factor = self.stats[x], factors.get(x, np.float32(1))
                peaks = np.asarray(stats.peaks()) * factor
                seen = InputMoments(stats.means() * factor, peaks, self._moments.get(node))
            rounded = rounded_parameters(node, weights, bias, q, seen)
            self._rounded[node] = key, dict(enumerate(rounded, 1))
        return self._rounded[node][1]
