"""Faults in what a model carries from one call to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from samebits.ir import Array, State
from samebits.runners.runtime import Feedback
from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize, scale_of
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.subgraphs import tensor_name
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.measures import CLEARLY, nrmse
from samebits.tools.diagnose.outputs.side_pair import PairedRun, SidePair
from samebits.tools.diagnose.report.records import Finding

_FIX = "Give the state the same initial value on both sides, and store its new value in every call."
_DRIFT = 0.1  # the NRMSE that rounding may build up between two states
_MAX_HYPOTHESES = 12


def _calls(last: RunTrace) -> list[RunTrace]:
    traces = [last]
    while traces[-1].previous:
        traces.append(traces[-1].previous)
    return traces[::-1]


def _parted_states(mine: RunTrace, theirs: RunTrace) -> list[State]:
    """The states with which a call began, and whose values no state of the other side had."""
    others = [np.sort(theirs.dequantized(x.value), None) for x in theirs.network.graph.states]

    def nearest(state: State) -> float:
        values = np.sort(mine.dequantized(state.value), None)
        return min((nrmse(values, x, scale_of(state.value)) for x in others), default=1)

    return [state for state in mine.network.graph.states if nearest(state) > _DRIFT]


def _rerun(last: RunTrace, held: Sequence[State], initial: Mapping[State, Array]) -> RunTrace:
    """The last call again, after a run in which the `held` states never change."""
    network, trace = last.network, None
    for call in _calls(last):
        given = {x: call.observed[x] for x in network.graph.inputs.values()}
        given |= {state.value: state.initial for state in held}
        given |= {} if trace else {state.value: x for state, x in initial.items()}
        trace = RunTrace(network, given, last.rules, trace)
        trace.settle()
    assert trace is not None
    return trace


def _hypotheses(mine: RunTrace, theirs: RunTrace) -> Iterator[tuple[State, str, RunTrace]]:
    """What the other side may do to a state of this one, and this side's last call if it did."""
    states, parted = mine.network.graph.states, _parted_states(mine, theirs)
    for state in sorted(states, key=lambda x: x not in parted)[:_MAX_HYPOTHESES]:
        text = f"never updates the state {state.name}, which keeps its initial value"
        yield state, text, _rerun(mine, [state], {})
    if states[1:]:
        yield states[0], "keeps no state from one call to the next", _rerun(mine, states, {})
    for state, other in zip(states, theirs.network.graph.states):
        if state.value.type == other.value.type and (state.initial != other.initial).any():
            text = f"starts the state {state.name} from other values"
            yield state, text, _rerun(mine, [], {state: other.initial})


def _gives_other_outputs(edited: RunTrace, side: int, run: PairedRun) -> bool:
    """Whether an `edited` run of one side has come close to the other side's outputs."""
    outputs, left = edited.network.graph.outputs, 0.0
    for pair, both in run.outputs.items():
        y = edited.dequantized(outputs[pair.b if side else pair.a])
        y = pair.of({pair.a: both[0]}, {pair.b: y})[1] if side else y.reshape(both[0].shape)
        left = max(left, nrmse(y, both[1 - side], pair.step))
    return CLEARLY**2 * left < run.nrmse


def internal_fault(exam: Examination, run: PairedRun) -> Finding | None:
    """A fault of state that turns one side's outputs into the other's, if there is one."""
    if run.agrees or not run.nrmse:
        return None
    for side, (mine, theirs) in enumerate((exam.traces, exam.traces[::-1])):
        for state, claim, edited in _hypotheses(mine, theirs):
            if _gives_other_outputs(edited, side, run):
                call = len(run.history)
                text = f"{'BA'[side]} {claim}. That explains the outputs of call {call}."
                return _about(state, side, mine, theirs, Finding("state", True, text, _FIX))
    return None


def unread_state(
    sides: SidePair, feedback: Sequence[Feedback], exam: Examination, run: PairedRun
) -> Finding | None:
    """A fault if one side has zeros where the other reads a state, as tracing a model can leave."""
    fed_back = {x.input for x in feedback if not run.agrees}
    for names in ((x.a.name, x.b.name) for x in sides.mapping or () if x.a.name in fed_back):
        values = [trace.network.graph.inputs.get(x) for trace, x in zip(exam.traces, names)]
        for side, (mine, theirs) in enumerate((exam.traces, exam.traces[::-1])):
            own, other = values[side], values[1 - side]
            if own is None or (other is not None and theirs.network.readers[other]):
                continue
            given = {x: mine.observed[x] for x in mine.network.graph.inputs.values()}
            given[own] = quantize(np.zeros(own.shape, np.float32), own.type)
            if _gives_other_outputs(RunTrace(mine.network, given, mine.rules), side, run):
                text = f"{'BA'[side]} never reads the state {names[1 - side]}, and uses zeros."
                return Finding("state", True, text, _FIX, True, *names)
    return None


def unexplained_state(mine: RunTrace, theirs: RunTrace) -> Finding | None:
    """A finding for the first state that differs when a call begins, if one does."""
    for side, traces in enumerate(((mine, theirs), (theirs, mine))):
        for state in _parted_states(*traces):
            call = len(_calls(mine))
            text = f"The sides begin call {call} with other values in the state {state.name}."
            return _about(state, side, traces[0], traces[1], Finding("state", False, text, _FIX))
    return None


def _about(state: State, side: int, own: RunTrace, other: RunTrace, finding: Finding) -> Finding:
    """Names the state in its own file, and in the other if it is there too."""
    alike = [x.name for x in other.network.graph.states if x.value.type == state.value.type]
    opposite = state.name if state.name in alike or len(alike) != 1 else alike[0]
    if opposite in (x.name for x in own.network.graph.states):  # that is another state
        opposite = state.name
    names = [state.name, opposite][:: -1 if side else 1]
    layers = [tensor_name(state.update), None][:: -1 if side else 1]
    return replace(
        finding, a_tensor=names[0], b_tensor=names[1], a_layer=layers[0], b_layer=layers[1]
    )


def fed_back_fault(
    sides: SidePair, feedback: Sequence[Feedback], runs: Sequence[PairedRun]
) -> Finding | None:
    """A fault if one side returns, as its new state, the old one or zeros."""
    infos = {x.name: x for x in sides.a.spec.interface.inputs}
    for x in feedback:
        if (pair := next((pair for pair in runs[0].outputs if pair.a == x.output), None)) is None:
            continue
        given = [run.test_input.feed[x.input] for run in runs]
        given = [dequantize(state, tensor_type(infos[x.input], state.shape)) for state in given]
        for side in (1, 0):
            for claim, wrong in (("the old one", given), ("zeros", [0 * y for y in given])):
                own, other = (
                    max(nrmse(t.outputs[pair][at], y, pair.step) for t, y in zip(runs, wrong))
                    for at in (side, 1 - side)
                )
                if own < _DRIFT / 100 and other > _DRIFT / 10:
                    text = (
                        f"For the new value of the state {x.input}, {'AB'[side]} returns {claim}."
                    )
                    return Finding("state", True, text, _FIX, True, pair.a, pair.b)
    return None
