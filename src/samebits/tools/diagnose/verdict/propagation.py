"""Following a layer's error to the outputs, to see whether it explains what they show."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

import numpy as np

from samebits import layers
from samebits.ir import Array, Value, kind_of
from samebits.layers.lstm import Lstm
from samebits.numerics.agreement import value_range
from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.graph.dequantized import scale_of
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.layerwise.mismatch import Mismatch
from samebits.tools.diagnose.measures import CLEARLY, FLOAT_AGREEMENT, agree, nrmse
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.side_pair import PairedRun
from samebits.tosa.control import ControlFlow

_MARGINAL = 3  # times the tolerance, which is an estimate that rounding may pass by a little
_NOISE = 0.01  # an NRMSE that evaluating a quantised network without its roundings may add
_CLIPPED = 0.002  # a share of values at the top of a range that calibration does not leave there
_CHECKPOINTS, _CHECKPOINT_SIZE = 8, 32  # the later tensors at which a prediction is tested


class Effect(enum.Enum):
    """What a mismatch does. Each value is the reason that a report gives."""

    OUTPUTS = "it explains a difference in the outputs"
    HIDDEN = "it does not show in the outputs on this input"
    STATE = "it changes the state, and has not shown in the outputs"
    REFUTED = "later tensors would be much further apart, so the layers were matched wrongly"
    UNTESTED = "no cause explains it, and the model is too large to follow every such difference"
    ROUNDING = "it is no larger than rounding in such a layer can be"
    SATURATED = "generated data goes beyond the ranges inside it, which a real input may keep to"


def _downstream(
    trace: RunTrace, value: Value, array: Array, wanted: Iterable[Value]
) -> dict[Value, Array]:
    """Those of the `wanted` tensors that depend on `value`, given that it is `array`."""
    network, changed, nodes = trace.network, {value}, []
    for node in network.nodes.values():
        if not changed.isdisjoint(node.inputs):
            nodes.append(node)
            changed.update(node.original.outputs)
    ends = changed.intersection(wanted)
    found = {value: array} if value in ends else {}

    def keep(result: Value, y: Array) -> Array:
        return found.setdefault(result, y) if result in ends else y

    if nodes:
        read = (x for node in nodes for x in node.inputs if x in network.readers)
        others = list(dict.fromkeys(x for x in read if x not in changed))
        rest = Subgraph(
            (value, *others), nodes[-1].original.outputs[0], tuple(nodes), network.profile
        )
        rest.evaluate([array, *map(trace.dequantized, others)], observe=keep)
    return found


def _visible(x: Array, y: Array, step: float) -> float:
    """The NRMSE of unrounded values, without what rounding them to `step` might hide."""
    return nrmse(x, np.clip(x, y - step, y + step) if step else y)


def _traces(exam: Examination, mismatch: Mismatch) -> tuple[RunTrace, RunTrace]:
    return mismatch.later_call or (exam.sides[0].traces[0], exam.sides[1].traces[0])


def _saturates_inside(pair: LayerPair, traces: tuple[RunTrace, RunTrace]) -> bool:
    """Whether one side clips a tensor that the other side has no counterpart of."""
    for subgraph, trace in zip((pair.a, pair.b), traces):
        for y in subgraph.results[:-1]:
            if isinstance(y.op, layers.Quantize) and y.quantization:
                if np.mean(trace.stored(y) == y.dtype.max) > _CLIPPED:
                    return True
    return False


def _checkpoints(exam: Examination, mismatch: Mismatch) -> dict[Value, float]:
    """The mismatch's result and the next aligned tensors, with the NRMSE that each has."""
    if mismatch.replay.other is None:  # a runner against its own file needs no alignment
        return {}
    side, start = mismatch.side, mismatch.replay.subgraph.output
    mine, theirs = _traces(exam, mismatch)
    mine, theirs = (theirs, mine) if side else (mine, theirs)
    links = [pair.output.swapped if side else pair.output for pair in exam.pairs]
    later = [x for x in links if x.a.serial >= start.serial and x.a.type.size >= _CHECKPOINT_SIZE]
    return {
        x.a: nrmse(mine.dequantized(x.a), x.layout.inverse(theirs.dequantized(x.b)))
        for x in sorted(later, key=lambda x: x.a.serial)[:_CHECKPOINTS]
        if x.layout
    }


def _is_modelled(replay: Replay) -> bool:
    """Whether the tolerance knows of every rounding in the layers.

    It does not inside a recurrent layer, nor where the files spell a layer in different ways.
    """
    mine, theirs = replay.subgraph, replay.other or replay.subgraph
    loops = any(isinstance(node.op, ControlFlow | Lstm) for node in (*mine.nodes, *theirs.nodes))
    return mine.anchor_names == theirs.anchor_names and not loops


def _may_be_rounding(
    exam: Examination, replay: Replay, gap: Array, numbers: NumberFormat, is_outweighed: bool
) -> bool:
    """For an error that no cause explains. In the outputs, others may outweigh it."""
    if not numbers.is_lossy:
        return False
    limit, target = numbers.limits.layer, replay.target
    error, is_runners = nrmse(target, target + gap), replay.other is None
    # A runtime may round more than its file says. Against another file, that is one more rounding.
    is_between_files = len({x.spec.source.content for x in exam.sides if not x.spec.dump}) > 1
    if is_runners and is_between_files and error < limit / CLEARLY:
        return True
    if is_outweighed and np.all(gap <= _MARGINAL * replay.tolerance):
        return True
    if _is_modelled(replay) and not (is_outweighed and is_runners):
        return False
    is_evenly_spread = gap.max() <= 2 * limit * value_range(target)
    return bool(is_evenly_spread and error <= limit)


def effect_of(
    exam: Examination, mismatch: Mismatch, runs: Sequence[PairedRun], numbers: NumberFormat
) -> Effect:
    """Adds the mismatch's error to its own side's tensor, and computes the rest of that side.

    `runs` are the runs in which the error may show.
    """
    shown = Effect.HIDDEN if all(x.agrees for x in runs) else Effect.OUTPUTS
    replay = mismatch.replay
    if (gap := replay.gap()) is None or not np.isfinite(gap).all():
        return shown
    trace, value = mismatch.trace, replay.subgraph.output
    own, spoiled, graph = trace.dequantized(value), replay.target, trace.network.graph
    if kind_of(own.dtype) == "f":
        found = replay.subgraph.evaluate(replay.inputs)
        spoiled = own + np.where(spoiled > found, gap, -gap)
    observed = max(x.nrmse for x in runs)
    # Quantised outputs that are equal may just be saturated, and refute nothing.
    refuting = (y for y in graph.outputs.values() if shown is Effect.OUTPUTS or not scale_of(y))
    seen = _checkpoints(exam, mismatch) | dict.fromkeys(refuting, observed)
    before, after = (
        _downstream(trace, value, np.asarray(x, own.dtype), [*seen, *graph.results])
        for x in (own, spoiled)
    )
    moved = {
        y: _visible(before[y], after[y], scale_of(y))
        for y in before
        if not agree(before[y], after[y])
    }
    noise = _NOISE if numbers.is_lossy else FLOAT_AGREEMENT
    if any(moved[y] > CLEARLY * seen[y] + noise for y in moved.keys() & seen.keys()):
        return Effect.REFUTED
    predicted = [moved[y] for y in graph.outputs.values() if y in moved]
    is_proved = bool(mismatch.faults)
    is_outweighed = max(predicted, default=0) <= observed / 2
    if not is_proved and _may_be_rounding(exam, replay, gap, numbers, is_outweighed):
        return Effect.ROUNDING
    if runs[0].test_input.generated and not (is_proved or _is_modelled(replay)):
        if _saturates_inside(mismatch.pair, _traces(exam, mismatch)):
            return Effect.SATURATED
    if predicted:
        return shown
    if any(state.update in moved for state in graph.states):
        return Effect.STATE if shown is Effect.HIDDEN else shown
    # A quantised output may magnify what the unrounded network barely feels.
    is_felt = any(not np.array_equal(before[y], after[y]) for y in graph.results if y in before)
    return shown if numbers.is_lossy and is_proved and is_felt else Effect.HIDDEN
