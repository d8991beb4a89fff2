"""Telling rounding error from a fault, where a float tensor of a file and of its source differ.

samebits evaluates the source in float64, which stands for the exact result. The file must be about
as close to that as the source's own runtime is.

But that runtime would also be far from it if we had misread the source. So samebits evaluates the
source in its own types too. The distance of that from the exact result is what rounding alone can
do, whatever the reading, and the runtime must not be much further.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from samebits import tosa
from samebits.ir import Array, Graph, Label, Node, Value, interpret
from samebits.ir.rewrite import rebuild
from samebits.loader import Source
from samebits.passes.approximations import recording
from samebits.progress import activity
from samebits.runners.own import read_for
from samebits.tools.convert.report import TensorDifference
from samebits.tools.convert.verification.precise import Arithmetic, with_arithmetic

Tensors = Mapping[str, Array]
_ABOUT_AS_CLOSE = 4  # the ratio by which two draws of rounding error seldom differ


class FloatJudge:
    """Compares tensors. It evaluates nothing unless a float is beyond the usual bound.

    Args:
        graphs: gives TOSA graphs of the source, each with the inputs of its consecutive runs.
        factor: the usual bound, as a share of a tensor's range.
        second_reading: gives each run's results in another implementation of the source's format.
            It vouches for our reading where the source's runtime is the one that is inexact.
        in_file: how accurately the file's runtime can be expected to add.
    """

    def __init__(
        self,
        graphs: Callable[[], Iterator[tuple[Graph, Sequence[Tensors]]]],
        factor: float,
        second_reading: Callable[[], Sequence[Tensors]] = tuple,
        in_file: Arithmetic = Arithmetic.PAIRWISE,
    ):
        self._graphs, self._factor, self._in_file = graphs, factor, in_file
        self._second_reading, self._evaluated = cache(second_reading), cache(self._evaluate)
        # Distances are multiples of the usual bound. However inexact the source is, a file may
        # lose at most half of the digits that the bound asks for.
        self._furthest = 1 / math.sqrt(factor)

    @staticmethod
    def of_source(
        source: Source,
        runs: Sequence[Tensors],
        factor: float,
        cuts: Sequence[Tensors] = (),
        second_reading: Callable[[], Sequence[Tensors]] = tuple,
    ) -> FloatJudge:
        """In each run, later layers read the flat tensors in `cuts` in place of the source's."""

        def graphs() -> Iterator[tuple[Graph, Sequence[Tensors]]]:
            pairs = itertools.zip_longest(runs, cuts, fillvalue=dict[str, Array]())
            for _, group in itertools.groupby(pairs, lambda x: [y.shape for y in x[0].values()]):
                (first, names), *_ = alike = list(group)
                with recording():
                    graph = source.to_tosa(_cut_by_name(read_for(source.model, first), names))
                yield graph, [{**run, **cut} for run, cut in alike]

        return FloatJudge(graphs, factor, second_reading)

    def difference(
        self, run: int, name: str, runner: str, found: Array, expected: Array, steps: int = 0
    ) -> TensorDifference:
        """`found` is the file's tensor in `runner`, and `expected` the source's."""
        plain = TensorDifference.of(name, runner, found, expected, steps, self._factor)
        if plain.agrees or plain.unit == "steps" or not plain.share <= 2 * self._furthest:
            return plain
        exact = self._evaluated(Arithmetic.FLOAT64)[run].get(name)
        if exact is None or exact.size != found.size:
            return plain

        def distance(x: Array, exact: Array = exact) -> TensorDifference:
            a, b = (np.asarray(each, np.float64).ravel() for each in (x, exact))
            return TensorDifference.of(name, runner, a, b, factor=self._factor)

        def about(share: float) -> float:
            """The largest distance that still counts as about `share`."""
            return min(max(_ABOUT_AS_CLOSE * share, 1), self._furthest)

        def rounding(arithmetic: Arithmetic) -> float:
            """How far rounding alone takes this tensor from the exact result, in any run."""
            pairs = zip(self._evaluated(arithmetic), self._evaluated(Arithmetic.FLOAT64))
            return max(distance(x[name], y[name]).share for x, y in pairs if name in x)

        def is_explained(error: TensorDifference) -> bool:
            return error.share <= 1 or error.share <= about(rounding(Arithmetic.SEQUENTIAL))

        file, source = distance(found), distance(expected)
        limit = about(source.share if is_explained(source) else 0)
        if file.share > limit:  # the source may have been lucky, most of all in a small tensor
            limit = about(rounding(self._in_file))
        if file.share > limit or source.share > self._furthest:
            return plain
        if not is_explained(source):
            again = self._second_reading()
            if not (again and is_explained(distance(again[run][name]))):
                return plain
        return replace(file, allowed=file.allowed * limit, source_error=source.error)

    @activity("measuring the source's rounding error")
    def _evaluate(self, arithmetic: Arithmetic) -> list[Tensors]:
        return [
            results
            for graph, runs in self._graphs()
            for results in _results(with_arithmetic(graph, arithmetic), runs)
        ]


def _results(graph: Graph, runs: Sequence[Tensors]) -> Iterator[Tensors]:
    state = [each.initial for each in graph.states]
    for run in runs:
        results = interpret(graph, [*(run[name] for name in graph.inputs), *state])
        state = results[len(graph.outputs) :]
        yield dict(zip(graph.outputs, results))


def _cut_by_name(graph: Graph, names: Collection[str]) -> Graph:
    """`cut_at` the first value that holds each of these tensors of the source."""
    values = (y for node in reversed(graph.nodes) for y in reversed(node.outputs))
    first = {y.label.name: (y, y.label) for y in values if y.label and y.label.name in names}
    return cut_at(graph, dict(pair for name, pair in first.items() if name not in graph.inputs))


def cut_at(graph: Graph, cuts: Mapping[Value, Label]) -> Graph:
    """Make these values further outputs, with the name and the layout that their labels give.

    The readers of each take a new, flat input of that name instead.
    """
    given, computed = dict[str, Value](), dict[str, Value]()

    def cut(old: Value, new: Value) -> Value:
        if old not in cuts:
            return new
        name, perm = cuts[old].name, cuts[old].perm or tuple(range(new.rank))
        computed[name] = tosa.transpose(new, perm)
        given[name] = Value(new.type.plain.with_shape((new.type.size,)))
        fed = tosa.transpose(tosa.reshape(given[name], computed[name].shape), tosa.inverse(perm))
        return tosa.annotate(fed, new.quantization)

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        return list(map(cut, node.outputs, node.op.apply(*inputs)))

    graph = rebuild(graph, translate)
    return replace(graph, inputs={**graph.inputs, **given}, outputs={**graph.outputs, **computed})
