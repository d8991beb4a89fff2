"""Pairing the outputs of two files, and measuring how far apart they are.

This works even if samebits cannot read a model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.ir import Array, kind_of
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.graph.dequantized import dequantize, scale_of
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.layouts import LayoutMap, interface_layouts
from samebits.tools.diagnose.graph.naming import output_namesakes
from samebits.tools.diagnose.measures import CLEARLY, FLOAT_AGREEMENT, distance, nrmse
from samebits.tools.diagnose.outputs.top1 import class_axis
from samebits.tools.diagnose.report.records import Finding

Outputs = Mapping[str, Array]


def dequantized_outputs(side: Side, stored: Outputs) -> dict[str, Array]:
    """Those of one run's outputs that are tensors of numbers, dequantised."""
    found = {}
    for info in side.spec.interface.outputs:
        y = stored.get(info.name)
        if isinstance(y, np.ndarray | np.generic) and kind_of(y.dtype) in "biuf":
            y = np.asarray(y, np.int8 if y.dtype == bool else None)
            found[info.name] = dequantize(y, tensor_type(info, y.shape)) if info.quantization else y
    return found


def _step(side: Side, name: str) -> float:
    if side.network:
        return scale_of(side.network.graph.outputs[name])
    info = next(x for x in side.spec.interface.outputs if x.name == name)
    return max(info.quantization.scales) if info.quantization else 0.0


@dataclass(frozen=True)
class OutputPair:
    """An output of A and one of B. `step` is the coarser quantisation step, or zero for floats."""

    a: str
    b: str
    layout: LayoutMap | None
    step: float
    class_axis: int | None = None
    has_one_step: bool = False

    def nrmse(self, x: Array, y: Array) -> float:
        """Two sides that share a step may round one step apart, however coarse it is."""
        if self.has_one_step and x.shape == y.shape and np.all(distance(x, y) <= 1.001 * self.step):
            return 0.0
        return nrmse(x, y, self.step)

    def of(self, mine: Outputs, theirs: Outputs) -> tuple[Array, Array]:
        """Both outputs in A's layout. Their shapes may depend on the data."""
        x, y = mine[self.a], theirs[self.b]
        if self.layout and (x.shape, y.shape) == (self.layout.a_shape, self.layout.b_shape):
            return x, self.layout.inverse(y)
        layouts = interface_layouts(x.shape, y.shape) if x.size else []
        return x, layouts[0].inverse(y) if layouts else y


class OutputPairing:
    """Pairs outputs by name, or else in order, unless their values clearly say otherwise.

    `runs` has both sides' outputs for a few inputs. `findings` has the outputs that have no
    partner, and those whose values go with another name.
    """

    def __init__(self, a: Side, b: Side, runs: Sequence[tuple[Outputs, Outputs]]):
        self._a, self._b, self._runs = a, b, runs
        mine, theirs = runs[0]
        namesakes = output_namesakes(a.spec.interface, b.spec.interface)
        self._namesakes = {x: y for x, y in namesakes.items() if x in mine and y in theirs}
        self.findings: list[Finding] = []
        if a.spec.has_file_of(b.spec) and not (a.spec.dump or b.spec.dump):
            self.pairs = [self._pair(x, x, None) for x in mine if x in theirs]
            return
        found = self._by_values(self._expected())
        self.pairs = [found[name] for name in mine if name in found]
        if not a.spec.has_file_of(b.spec):
            self.findings += self._lone()

    def _pair(self, mine: str, theirs: str, layout: LayoutMap | None) -> OutputPair:
        steps, network = (_step(self._a, mine), _step(self._b, theirs)), self._a.network
        axis = class_axis(network, mine) if network else None
        return OutputPair(
            mine, theirs, layout, max(steps), axis, math.isclose(*steps, rel_tol=1e-3)
        )

    def _apart(self, pair: OutputPair) -> float:
        return float(np.mean([nrmse(*pair.of(*run), pair.step) for run in self._runs]))

    def _fitting(self, mine: str, theirs: str) -> OutputPair | None:
        """The two as a pair if their sizes fit, in the usual layout unless another is better."""
        x, y = self._runs[0]
        layouts = interface_layouts(x[mine].shape, y[theirs].shape)
        if not (pairs := [self._pair(mine, theirs, layout) for layout in layouts])[1:]:
            return next(iter(pairs), None)
        return min(pairs, key=lambda pair: self._apart(pair) * (1 if pair is pairs[0] else 2))

    def _expected(self) -> dict[str, OutputPair]:
        mine, theirs = self._runs[0]
        found = {x: pair for x, y in self._namesakes.items() if (pair := self._fitting(x, y))}
        if not (self._a.network and self._b.network):  # the sizes may depend on the data
            found = {x: self._pair(x, y, None) for x, y in self._namesakes.items()} | found
        free = [y for y in theirs if all(y != pair.b for pair in found.values())]
        unnamed = [x for x in mine if x not in found]
        fitting = [pair for x in unnamed for y in free if (pair := self._fitting(x, y))]
        for pair in sorted(fitting, key=lambda pair: round(self._apart(pair), 2)):
            if pair.a not in found and pair.b in free:
                found[pair.a] = pair
                free.remove(pair.b)
        return found

    def _by_values(self, expected: dict[str, OutputPair]) -> dict[str, OutputPair]:
        """Lets the outputs that differ exchange partners, if each then comes clearly nearer."""
        differing = {x: pair for x, pair in expected.items() if self._apart(pair) > FLOAT_AGREEMENT}
        better = {}
        for name, pair in differing.items():
            others = (self._fitting(name, x.b) for x in differing.values() if x is not pair)
            best = min(filter(None, others), key=self._apart, default=None)
            if best and CLEARLY * self._apart(best) < self._apart(pair):
                better[name] = best
        if sorted(x.b for x in better.values()) != sorted(expected[x].b for x in better):
            return expected
        if moved := [x for x in better.values() if self._namesakes.get(x.a) == expected[x.a].b]:
            self.findings.append(io_order("output", [(x.a, x.b) for x in moved]))
        return expected | better

    def _lone(self) -> Iterator[Finding]:
        taken = {x.a for x in self.pairs}, {x.b for x in self.pairs}
        fix = "Compare the interfaces with `samebits inspect`."
        for letter, side, given, paired in zip("AB", (self._a, self._b), self._runs[0], taken):
            other = self._b if side is self._a else self._a
            for name in (x for x in given if x not in paired and not other.spec.dump):
                text = (
                    f"Output {name} of {letter} has no counterpart of its size in the other model."
                )
                a_name, b_name = (name, None) if letter == "A" else (None, name)
                yield Finding("unknown", False, text, fix, a_tensor=a_name, b_tensor=b_name)


def io_order(kind: str, matches: Sequence[tuple[str, str]]) -> Finding:
    """`matches` has the name in A and the name in B of each input or output that is misnamed."""
    listed = ", and ".join(f"A's {mine} is B's {theirs}" for mine, theirs in matches)
    text = f"The {kind}s have each other's names: {listed}."
    fix = f"Give each {kind} its own name back, in the signature too."
    return Finding("io-order", True, text, fix, True, *matches[0])
