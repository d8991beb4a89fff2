"""Following a layer's error to the outputs, to see whether it explains what they show."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from samebits.ir import Array, Value
from samebits.tools.diagnose.capture.sides import Trace
from samebits.tools.diagnose.compare.layer_by_layer import Suspect
from samebits.tools.diagnose.compare.outputs import CLEARLY, agree, departure
from samebits.tools.diagnose.compare.screening import Trial
from samebits.tools.diagnose.graph.dequantized import scale_of
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_MARGINAL = 3  # tolerances. They are estimates, which rounding may pass by a little
_NOISE = 0.01  # a departure that evaluating a quantised network without its roundings may add


class Reach(enum.Enum):
    OUTPUTS = "it explains a difference in the outputs"
    HIDDEN = "it does not show in the outputs on this input"
    STATE = "it changes the state, and has not shown in the outputs"
    REFUTED = "the outputs would be much further apart, so the layers were matched wrongly"
    ROUNDING = "it barely exceeds the tolerance, and other rounding outweighs it in the outputs"


def downstream(trace: Trace, value: Value, array: Array) -> dict[Value, Array]:
    """The outputs and the new state that depend on `value`, given that it is `array`."""
    network, changed, nodes = trace.network, {value}, []
    for node in network.nodes.values():
        if not changed.isdisjoint(node.inputs):
            nodes.append(node)
            changed.update(node.original.outputs)
    ends = changed.intersection(network.graph.results)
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


def reach_of(suspect: Suspect, trials: Sequence[Trial], is_lossy: bool) -> Reach:
    """Adds the suspect's error to its own side's tensor, and computes the rest of that side.

    `trials` are the runs in which the error may show.
    """
    shown = Reach.HIDDEN if all(x.agrees for x in trials) else Reach.OUTPUTS
    if suspect.located is None or (gap := (replay := suspect.located.replay).gap()) is None:
        return shown
    trace, value = suspect.trace, replay.subgraph.output
    own, spoiled = trace.dequantized(value), replay.target
    if not np.isfinite(gap).all():
        return shown
    if own.dtype.kind == "f":
        found = replay.subgraph.evaluate(replay.inputs)
        spoiled = own + np.where(spoiled > found, gap, -gap)
    before, after = (downstream(trace, value, np.asarray(x, own.dtype)) for x in (own, spoiled))
    moved = [y for y in before if not agree(before[y], after[y])]
    outputs = [y for y in moved if y in trace.network.graph.outputs.values()]
    predicted = max((departure(before[y], after[y], scale_of(y)) for y in outputs), default=0)
    observed = max(x.departure for x in trials)
    if predicted > CLEARLY * observed + (_NOISE if is_lossy else 0):
        return Reach.REFUTED
    if moved and not outputs:
        return Reach.STATE if shown is Reach.HIDDEN else shown
    if not moved:
        # A quantised output may magnify what the unrounded network barely feels.
        is_felt = is_lossy and any(not np.array_equal(before[y], after[y]) for y in before)
        return shown if is_felt and any(x.proved for x in suspect.findings) else Reach.HIDDEN
    is_marginal = is_lossy and bool(np.all(gap <= _MARGINAL * replay.tolerance))
    if is_marginal and predicted <= observed / 2 and not any(x.proved for x in suspect.findings):
        return Reach.ROUNDING
    return shown
