"""Differences between two files that an input may leave unused: rows, weights, clamps, branches."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import chain

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, kind_of
from samebits.layers import UNBOUNDED, Bounds
from samebits.tools.diagnose.capture.generated import index_readers
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Feed, RunTrace, Side
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, scale_of
from samebits.tools.diagnose.graph.node_matching import same_values
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.layerwise.locating import located
from samebits.tools.diagnose.measures import FLOAT_AGREEMENT, MASKED, is_permutation, nrmse, rms
from samebits.tools.diagnose.outputs.side_pair import SidePair
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import first_numbers

_CHUNK = 1 << 20  # values that are compared at a time
_STANDS_OUT = 6  # times the error of a table's median row, which is what its rounding gives
_ROW_ROUNDING = 0.2  # of a row's size: more than even four bits lose
_HALF_ROUNDING = 0.01  # a relative error that storing a number in 16 bits stays below
_BRANCH_ROUNDING = 0.1, 1e-3  # NRMSEs, with and without lossy rounding


def _tables(side: Side, name: str) -> list[Array]:
    """The constant tables whose rows an input picks."""
    if side.network is None:
        return []
    nodes = (side.network.nodes[x] for x in index_readers(side.network.graph, name))
    return [node.constants[0].values[0] for node in nodes if 0 in node.constants]


def _differing_rows(x: Array, y: Array) -> Array:
    """The rows that differ by far more than most do, the worst first."""
    rows = max(_CHUNK // x.shape[1], 1)
    some = [z[:: len(z) // rows + 1].astype(np.float32) for z in (x, y)]
    # A table of bare integers is scaled after the lookup.
    is_bare = x.dtype.kind != y.dtype.kind and some[1].std() > 0
    gain = some[0].std() / some[1].std() if is_bare else 1
    shift = some[0].mean() - gain * some[1].mean() if is_bare else 0
    parts = (
        x[at : at + rows] - (np.float32(gain) * y[at : at + rows] + shift)
        for at in range(0, len(x), rows)
    )
    errors = np.concatenate([np.nan_to_num(np.linalg.norm(part, axis=1)) for part in parts])
    size = rms(some[0]) * x.shape[1] ** 0.5
    least = np.clip(_STANDS_OUT * np.median(errors), FLOAT_AGREEMENT * size, _ROW_ROUNDING * size)
    order = np.argsort(-errors, kind="stable")
    return np.asarray(order[errors[order] > least])


def table_inputs(sides: SidePair, like: TestInput) -> Iterator[TestInput]:
    """`like`, with the ids of the rows in which the two files' tables differ."""
    for match in sides.mapping or ():
        theirs = _tables(sides.b, match.b.name)
        for table in _tables(sides.a, match.a.name):
            other = next((x for x in theirs if x.shape == table.shape), None)
            theirs = [x for x in theirs if x is not other]
            if other is not None and table.size and (rows := _differing_rows(table, other)).size:
                ids = like.feed[match.a.name]
                feed: Feed = {
                    **like.feed,
                    match.a.name: np.resize(rows, ids.shape).astype(ids.dtype),
                }
                shown = first_numbers(rows)
                yield TestInput(
                    feed, f"the ids of the {len(rows)} row(s) that differ ({shown})", True
                )


def _differs_in_places(a: ConstantOperand, b: ConstantOperand) -> bool:
    """Whether most values are the same, and some are not.

    Converters reorder and rescale whole constants, which replaying the layer already covers.
    """
    x, y = a.values, b.values
    if x.shape != y.shape or not kind_of(x.dtype) == kind_of(y.dtype) == "f" or same_values(a, b):
        return False
    with np.errstate(all="ignore"):
        slack = a.scale + b.scale + _HALF_ROUNDING * (abs(x) + rms(np.clip(x, -MASKED, MASKED)))
        differing = np.mean((abs(x - y) > slack) & (np.minimum(abs(x), abs(y)) < MASKED))
    return bool(0 < differing <= 0.5) and not is_permutation(x, y)


def _constant_doubts(pair: LayerPair) -> Iterator[str]:
    mine, theirs = (
        [node for node in side.nodes if node.computes and not isinstance(node.op, layers.Clip)]
        for side in (pair.a, pair.b)
    )
    if [x.op.name for x in mine] != [x.op.name for x in theirs]:
        return
    exact = pair.a.is_float and pair.b.is_float
    if not exact and sum(x.is_linear for x in mine) > 1:
        return  # layers are compared as one if a quantiser has moved factors between them
    for x, y in zip(mine, theirs):
        # Quantisers correct and clip biases, by amounts that only a replay can judge.
        shared = [at for at in x.constants if at in y.constants and (exact or at == 1)]
        if any(_differs_in_places(x.constants[at], y.constants[at]) for at in shared):
            yield "Some of this layer's constants differ"


def _has_one_clamp(layer: Subgraph) -> bool:
    """After a bounded layer, such as a sigmoid or a pool, a converter may drop an idle clamp."""
    is_unbounded = layer.main and isinstance(layer.main.op, layers.Linear | layers.Binary)
    earlier = (x for x in layer.nodes if x not in layer.final_nodes)
    return bool(is_unbounded) and all(x.clamp(False) == UNBOUNDED for x in earlier)


def _clamp_doubts(pair: LayerPair, exam: Examination) -> Iterator[str]:
    """Clamps that differ inside both sides' integer ranges, where no value has come."""
    sides = pair.a, pair.b
    if pair.a.anchor_names != pair.b.anchor_names or not all(map(_has_one_clamp, sides)):
        return
    ranges = [node.limits for layer in sides for node in layer.final_nodes]
    clamps = [layer.final_clamp(False) for layer in sides]
    mine, theirs = (functools.reduce(Bounds.then, ranges, x) for x in clamps)
    slack = 2 * max(scale_of(y) for layer in sides for y in layer.results)
    if not np.allclose(mine, theirs, _HALF_ROUNDING, slack):
        # Values beyond the tighter one have failed a replay, or a later layer clamps them.
        low, high = clamps[0].then(clamps[1])
        seen = (trace.dequantized(layer.output) for trace, layer in zip(exam.traces, sides))
        if not any(np.any((y < low - slack) | (y > high + slack)) for y in seen):
            yield "A clamps this layer to {} and B to {}".format(*clamps)


def _branches(subgraph: Subgraph, trace: RunTrace) -> list[Array]:
    """The subgraph's result if its one branch is taken, and if it is not."""
    nodes = [node for node in subgraph.nodes if isinstance(node.op, tosa.CondIf)]
    if len(nodes) != 1:
        return []
    inputs = [trace.dequantized(x) for x in subgraph.inputs]
    forced = (subgraph.edited(nodes[0], before=f) for f in (np.ones_like, np.zeros_like))
    return [x.evaluate(inputs) for x in forced]


def _branch_doubts(pair: LayerPair, exam: Examination, lossy: bool) -> Iterator[str]:
    mine, theirs = _branches(pair.a, exam.traces[0]), _branches(pair.b, exam.traces[1])
    if mine and theirs and pair.output.layout:
        theirs = list(map(pair.output.layout.inverse, theirs))
        apart = min(max(map(nrmse, mine, order)) for order in (theirs, theirs[::-1]))
        if apart > _BRANCH_ROUNDING[not lossy]:
            yield "The branch that was not taken computes something else in each file"


def unexercised(exam: Examination, lossy: bool) -> Iterator[Finding]:
    """What differs in the pairs of layers whose replays passed."""
    failed = {x.pair for x in exam.mismatches}
    for pair, row in zip(exam.pairs, exam.rows):
        # Layers whose differences undo each other have no fault, and do not agree either.
        agrees = row.alone and (row.alone.steps or row.alone.relative <= _HALF_ROUNDING)
        if agrees and pair not in failed and pair.output.a is not pair.output.b:
            doubts = (
                _constant_doubts(pair),
                _clamp_doubts(pair, exam),
                _branch_doubts(pair, exam, lossy),
            )
            for text in chain(*doubts):
                yield located(Finding("unknown", False, f"{text}.", fault=False), pair)
