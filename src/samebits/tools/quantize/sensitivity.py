"""How much each rounding harms the outputs, from one backward pass for each sample.

The gradient of a random projection of the outputs gives, to first order, the noise that any small
error causes there. Noise is a share of the outputs' power, summed over the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.content import using
from samebits.inputs.samples import Sample
from samebits.ir import Array, Node, Value
from samebits.layers.layer import data_of
from samebits.tools.quantize.equalization import equalized
from samebits.tools.quantize.gradients import backpropagate, pull_back, signs, widened
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan

Terms = dict[tuple[int | None, int | None], tuple[float, float]]
"""For the positions of a reader's result and of an operand, two estimates of the noise: if the
elements' errors are independent, and as they were. No reader is an output, no operand the weights.
"""


@dataclass(frozen=True)
class Sensitivity:
    """The noise from rounding a tensor for one reader (None for an output), and from weights."""

    activations: Mapping[tuple[Value, Node | None], float]
    weights: Mapping[Node, float]

    @staticmethod
    def of(network: FloatNetwork, samples: Sequence[Terms]) -> Sensitivity:
        activations, weights = {}, {}
        for key in sorted({key for terms in samples for key in terms}, key=str):
            # Errors add up where many values clip, or round to zero. But that estimate is noisy.
            found = (terms[key] for terms in samples if key in terms)
            noise = max(map(math.fsum, zip(*found))) / len(samples)
            y, x = (None if at is None else network.tensors[at] for at in key)
            if x:
                activations[x, y.node if y else None] = noise
            elif y and y.node:
                weights[y.node] = noise
        return Sensitivity(activations, weights)

    def by_layer(self) -> dict[Node, float]:
        """The SQNR of the outputs if a layer alone is quantised, from the worst layer on."""
        totals = dict(self.weights)
        for (x, reader), noise in self.activations.items():
            for node in touched(x, reader):
                totals[node] = totals.get(node, 0) + noise
        ranked = sorted(totals.items(), key=lambda item: -item[1])
        return {node: -10 * math.log10(noise) if noise else math.inf for node, noise in ranked}


def touched(x: Value, reader: Node | None) -> list[Node]:
    """The layers that must all be float ones for `reader` to get `x` unrounded."""
    found, moved = [reader] if reader else [], [x]
    for y in moved:
        if isinstance(y.op, tosa.Movement):
            moved += [x for x in y.operands if x.dtype.is_float and x not in moved]
        elif y.node and y.node not in found:
            found.append(y.node)
    return found


@dataclass(frozen=True)
class SensitivityTask:
    """`power` is the mean square of each tensor that the model is judged by."""

    network: FloatNetwork
    plan: QuantizationPlan
    power: Mapping[int, float]

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, list[Terms]]]:
        return lambda chunk: (len(chunk), list(map(self._terms, chunk)))

    @np.errstate(all="ignore")
    def _terms(self, sample: Sample) -> Terms:
        feed = self.network.feed_again(sample)
        network = self.network.resized(self.network.shapes_of(feed))
        arrays, at = self.network.observe(feed, widened, network.tensors), network.positions
        seeds = {}
        for position, power in self.power.items():
            judged = network.tensors[position]
            norm = np.float32(math.sqrt(power * judged.type.size))
            seeds[judged] = signs(judged.shape, [sample.index, position]) / norm
        terms: Terms = {
            (None, at[y]): self._rounding(at[y], arrays[y], g)
            for y, g in seeds.items()
            if at[y] in self.plan.scales
        }
        for node, g, parts in backpropagate(network.graph, arrays, seeds):
            if (y := at.get(node.outputs[0])) is None:
                continue
            if noise := self._weights(node, at, arrays, g):
                terms[y, None] = noise, noise
            if not isinstance(node.op, tosa.Movement):  # whose readers see the same error
                rounded = (x for x in parts if at[x] in self.plan.scales)
                terms |= {(y, at[x]): self._rounding(at[x], arrays[x], parts[x]) for x in rounded}
        return {key: pair for key, pair in terms.items() if math.isfinite(sum(pair))}

    def _rounding(self, position: int, x: Array, g: Array) -> tuple[float, float]:
        q = self.plan.scales[position]
        step = np.float32(q.scale) / self.plan.factors.get(position, np.float32(1))
        steps = np.atleast_1d(x / step)
        error = np.rint(steps).clip(q.dtype.min - q.zero_point, q.dtype.max - q.zero_point)
        error -= steps
        error *= g
        error *= step
        return float(np.vdot(error, error)), float(error.sum()) ** 2

    def _weights(
        self, node: Node, at: Mapping[Value, int], arrays: Mapping[Value, Array], g: Array
    ) -> float:
        y = node.outputs[0]
        stored = self.plan.constants.get(at[y], {})
        if not (q := next((x.quantization for x in stored.values() if x.quantization), None)):
            return 0
        if not isinstance(node.op, layers.Linear):  # a table, with errors of up to half a step
            return float(np.vdot(g, g) * np.square(q.scales).mean() / 12)
        x, *parameters = node.inputs
        factors = {v: self.plan.factors[at[v]] for v in (x, y) if at.get(v) in self.plan.factors}
        weights, bias = equalized(node, factors).values() or map(data_of, parameters)
        errors = stored[1].data * q.arrays(weights.ndim)[0]
        errors -= widened(weights)
        using(weights.nbytes)
        seen, g = (
            (arrays[x] if x in arrays else data_of(x)) * factors.get(x, 1),
            g / factors.get(y, 1),
        )
        pulled = np.asarray(pull_back(node.op, 0, g, arrays[y], seen, errors, bias))
        return float((pulled * seen).sum() + (g * (stored[2].data - widened(bias))).sum()) ** 2
