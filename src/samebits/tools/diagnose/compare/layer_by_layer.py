"""Testing the layers of two sides that have both been run. `verdict` weighs what is found."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.ir import Array, Value
from samebits.progress import activity
from samebits.tools.diagnose.capture.sides import ModelRun, Trace
from samebits.tools.diagnose.causes.replay import Replay, distance
from samebits.tools.diagnose.compare import differences, faults, repro
from samebits.tools.diagnose.compare.findings import LocatedFault, fault_findings
from samebits.tools.diagnose.compare.layer_errors import FLOAT_ORDER, layer_error
from samebits.tools.diagnose.compare.outputs import floats_agree
from samebits.tools.diagnose.graph.dequantized import dequantize, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.pairs import LayerPair, Link
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name
from samebits.tools.diagnose.report.records import Finding, LayerError
from samebits.tools.diagnose.report.text import some_of


@dataclass(frozen=True, eq=False)
class Suspect:
    """A failed test of a layer, which is a fault if it explains a difference in the outputs.

    Attributes:
        located: the replay that failed, and `trace` the run of the side that it replays.
        saturates: whether the layers compute the same, but one's range is too narrow.
        call: both sides' runs, if the test of two files passed in their first call.
    """

    findings: Sequence[Finding]
    trace: Trace
    located: LocatedFault | None = None
    saturates: bool = False
    call: tuple[Trace, Trace] | None = None


@dataclass(frozen=True, eq=False)
class Examination:
    """What the layers showed. `rows` has the error of each of `pairs`, in the run of `traces`."""

    sides: tuple[ModelRun, ModelRun]
    traces: tuple[Trace, Trace]
    pairs: Sequence[LayerPair]
    rows: Sequence[LayerError]
    suspects: Sequence[Suspect]
    rounding: Sequence[Finding]
    unaligned: tuple[str, ...]
    notes: Sequence[str]

    def rows_with(
        self, standing: Sequence[Suspect], faults: Sequence[Finding]
    ) -> tuple[LayerError, ...]:
        """The rows, with those marked that have a fault."""
        errors = {x.located.pair: x.findings[0].error for x in standing if x.located}
        places = {(x.a_tensor, x.b_tensor) for x in faults}
        return tuple(
            replace(row, faulty=True, alone=errors[pair])
            if pair in errors
            else replace(row, faulty=(row.a_tensor, row.b_tensor) in places)
            for pair, row in zip(self.pairs, self.rows)
        )


def examine(
    sides: tuple[ModelRun, ModelRun], aligned: list[LayerPair] | None, call: int
) -> Examination:
    """`aligned` is None for two runners of one file.

    Of a stateful model's runs, the first two are tested, the last, and the one numbered `call`.
    """
    traces, last = (sides[0].traces[call], sides[1].traces[call]), len(sides[0].traces) - 1
    for side in sides:
        side.traces = [x for at, x in enumerate(side.traces) if at in (0, 1, call, last)]
    observed = [len(trace.observed) for side in sides for trace in side.traces]
    total = sum(observed) + (2 * len(aligned) if aligned else max(observed))
    with activity("judging each layer", total) as advance:
        return _LayerComparison(sides, traces, aligned, lambda: advance(1)).examination()


def _identity(value: Value) -> Link:
    return Link(value, value, LayoutMap.same_order(value.shape, value.shape))


class _LayerComparison:
    """`advance` is called after each layer, to show progress."""

    def __init__(
        self,
        sides: tuple[ModelRun, ModelRun],
        traces: tuple[Trace, Trace],
        aligned: list[LayerPair] | None,
        advance: Callable[[], None],
    ):
        a, b = self._sides = sides
        self._has_two_files, self._advance, self._traces = aligned is not None, advance, traces
        self._notes = [*a.notes, *b.notes]
        names = ["the device" if x.spec.dump else x.spec.runner_name for x in self._sides]
        self._who = names if names[0] != names[1] else [f"{names[0]} on {x}" for x in "AB"]
        self._conformance = [faults.conformance(side.traces, advance) for side in self._sides]
        self._faulty_nodes = self._conformance[0].faulty_nodes | self._conformance[1].faulty_nodes
        if aligned is not None:
            self._pairs = aligned
        else:
            sparser = min(self._traces, key=lambda x: (x.is_replayed, len(x.observed)))
            self._pairs = list(map(self._same_layers, faults.observed_subgraphs(sparser)))

    def _same_layers(self, subgraph: Subgraph) -> LayerPair:
        a, b = (replace(subgraph, profile=x.network.profile) for x in self._traces)
        return LayerPair(a, b, tuple(map(_identity, subgraph.inputs)), _identity(subgraph.output))

    def examination(self) -> Examination:
        suspects = [*self._runtime_faults(), *self._file_faults()]
        suspects.sort(key=lambda x: x.located.pair.output.a.serial if x.located else 0)
        rows, findings = self._layers({x.located.pair for x in suspects if x.located})
        unlocated = [] if suspects else [*self._unwatched_faults(0), *self._unwatched_faults(1)]
        unlocated += (x for x in findings if x.fault)
        suspects += (Suspect([x], self._traces[0]) for x in unlocated)
        rounding = [x for x in findings if not x.fault]
        unaligned = (*self._unaligned(0), *self._unaligned(1))
        return Examination(
            self._sides, self._traces, self._pairs, rows, suspects, rounding, unaligned, self._notes
        )

    def _layers(self, faulty: Container[LayerPair]) -> tuple[list[LayerError], list[Finding]]:
        rows, findings = [], list[Finding]()
        for pair in self._pairs:
            self._advance()
            row, finding = layer_error(pair, *self._traces, self._conformance, self._who)
            nodes = {node.original for node in pair.a.nodes}
            if finding and finding.fault and nodes & self._faulty_nodes:
                finding = None  # it is reported already, or both runners have the same fault
            rows.append(row)
            if finding and pair not in faulty:
                if not any(x.explanation == finding.explanation == FLOAT_ORDER for x in findings):
                    findings.append(finding)
        return rows, findings

    def _pair_with(self, subgraph: Subgraph, side: int) -> LayerPair:
        """The aligned pair of layers that contains a subgraph of one side."""
        if not self._has_two_files:
            found = next((pair for pair in self._pairs if pair.a.output is subgraph.output), None)
            is_same = found and found.a.nodes == subgraph.nodes
            return found if found and is_same else self._same_layers(subgraph)
        for pair in self._pairs:
            if subgraph.main in (pair.a, pair.b)[side].nodes:
                return pair
        nowhere = Value(subgraph.output.type)
        empty = replace(subgraph, inputs=(), output=nowhere, nodes=())
        alone = LayerPair(subgraph, empty, (), Link(subgraph.output, nowhere, None))
        return alone.swapped if side else alone

    def _runtime_faults(self) -> Iterator[Suspect]:
        shared = self._shared_faults()
        for side, found in enumerate(self._conformance):
            runner = self._sides[side].spec.runner_name
            for fault in found.faults:
                if fault.replay.subgraph.output not in shared:
                    pair = self._pair_with(fault.replay.subgraph, side)
                    findings = fault_findings(fault, pair, self._who[side], runner)
                    located = LocatedFault(fault.replay, pair, side, list(findings), fault.blamed)
                    yield Suspect(located.findings, self._sides[side].traces[found.last], located)

    def _shared_faults(self) -> set[Value]:
        """The outputs at which both runners have the same fault, and so do not disagree."""
        mine, theirs = ({f.replay.subgraph.output: f for f in x.faults} for x in self._conformance)
        shared = [x for x in mine if x in theirs and self._alike(mine[x], theirs[x])]
        for output in shared:
            claims = " and ".join(mine[output].claims) or "computes other than the file says"
            self._notes.append(f"At {tensor_name(output)}, each of the two runners {claims}.")
        return set(shared)

    def _alike(self, a: faults.LayerFault, b: faults.LayerFault) -> bool:
        theirs: Array | None = b.replay.target
        same = a.replay.subgraph.inputs == b.replay.subgraph.inputs
        if not same or not all(map(np.array_equal, a.replay.inputs, b.replay.inputs)):
            theirs = repro.rerun(self._sides[1], a.replay.subgraph, a.replay.inputs)
        if theirs is None:
            return bool(a.claims) and a.claims == b.claims
        return bool(np.all(distance(a.replay.target, theirs) <= 2 * a.replay.tolerance))

    def _file_faults(self) -> Iterator[Suspect]:
        # A fault in how a layer uses its state shows only once an earlier run has filled it.
        seen: set[LayerPair] = set()
        for a, b in zip(*(side.traces for side in self._sides)) if self._has_two_files else ():
            comparison = faults.FileComparison(a, b, self._faulty_nodes, self._pairs)
            found = [x for x in comparison.faults(self._advance) if x.pair not in seen]
            seen.update(x.pair for x in found)
            is_faulty = False
            for fault in found:
                findings = list(fault_findings(fault, fault.pair, "BA"[fault.swapped], None))
                located = LocatedFault(
                    fault.replay, fault.pair, fault.swapped, findings, fault.blamed
                )
                call = (a, b) if a.previous else None
                yield Suspect(findings, b if fault.swapped else a, located, fault.saturates, call)
                is_faulty |= not fault.saturates and any(x.cause != "fp16" for x in findings)
            if is_faulty:
                return

    def _unwatched_faults(self, position: int) -> Iterator[Finding]:
        """Checks the unwatched run too: watching a tensor can turn off a faulty fusion."""
        side, who = self._sides[position], self._who[position]
        trace = side.traces[0]
        for name, stored in next(iter(side.outputs), {}).items():
            value = trace.network.graph.outputs[name]
            if value not in trace.observed or np.size(stored) != value.type.size:
                continue
            plain = dequantize(stored.reshape(value.shape), value.type)
            if floats_agree(differences.measure(trace.dequantized(value), plain, scale_of(value))):
                continue
            self._notes.append(
                f"Watching its tensors changed the result of {who}, so its undisturbed outputs "
                "were also judged, with all layers as one."
            )
            whole = trace.network.subgraph(value, ())
            inputs = [trace.dequantized(x) for x in whole.inputs]
            if fault := faults.FaultFinder()(Replay.against_itself(whole, inputs, plain)):
                pair, runner = self._pair_with(whole, position), side.spec.runner_name
                yield from fault_findings(fault, pair, f"{who}, when it is not watched,", runner)

    def _unaligned(self, position: int) -> Iterator[str]:
        covered = {node for pair in self._pairs for node in (pair.a, pair.b)[position].nodes}
        nodes = self._traces[position].network.nodes.values()
        missed = [str(tensor_name(x.output)) for x in nodes if x.is_anchor and x not in covered]
        if missed and self._has_two_files:
            letter = "AB"[position]
            yield f"{len(missed)} layer(s) of {letter} have no counterpart: {some_of(missed)}"
        elif missed and self._sides[position].spec.dump:
            yield f"the dump has no tensor from or after {some_of(missed)}"
