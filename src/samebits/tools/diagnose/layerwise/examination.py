"""Testing the layers of two sides that have both been run. `verdict` weighs what is found."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.ir import Array, Value
from samebits.progress import activity
from samebits.tools.diagnose.capture.cutting import rerun
from samebits.tools.diagnose.capture.sides import RunTrace, Side
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.causes.search import CauseSearch, FailedReplay
from samebits.tools.diagnose.graph.dequantized import dequantize, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.pairs import LayerPair, Link
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name
from samebits.tools.diagnose.layerwise.conformance import conformance_of, observed_subgraphs
from samebits.tools.diagnose.layerwise.file_comparison import FileComparison
from samebits.tools.diagnose.layerwise.layer_errors import FROM_HERE_ON, layer_error
from samebits.tools.diagnose.layerwise.mismatch import Mismatch, findings_of
from samebits.tools.diagnose.measures import distance, error_stats, floats_agree
from samebits.tools.diagnose.report.records import Finding, LayerError
from samebits.tools.diagnose.report.text import some_of


@dataclass(frozen=True, eq=False)
class Examination:
    """What the layers showed.

    Attributes:
        rows: the error of each of `pairs`, in the run of `traces`.
        other_faults: differences that no replay of these runs shows.
        rounding: explanations of the harmless differences.
    """

    sides: tuple[Side, Side]
    traces: tuple[RunTrace, RunTrace]
    pairs: Sequence[LayerPair]
    rows: Sequence[LayerError]
    mismatches: Sequence[Mismatch]
    other_faults: Sequence[Finding]
    rounding: Sequence[Finding]
    unaligned: tuple[str, ...]
    notes: Sequence[str]

    @property
    def findings(self) -> list[Finding]:
        """All that may be faults."""
        return [*(x for each in self.mismatches for x in each.findings), *self.other_faults]

    def rows_with(
        self, confirmed: Sequence[Mismatch], faults: Sequence[Finding]
    ) -> tuple[LayerError, ...]:
        """The rows, with those marked that have a fault."""
        errors = {x.pair: x.findings[0].error for x in confirmed}
        places = {(x.a_tensor, x.b_tensor) for x in faults}
        return tuple(
            replace(row, faulty=True, alone=errors[pair])
            if pair in errors
            else replace(row, faulty=(row.a_tensor, row.b_tensor) in places)
            for pair, row in zip(self.pairs, self.rows)
        )


def examine(sides: tuple[Side, Side], aligned: list[LayerPair] | None, call: int) -> Examination:
    """`aligned` is None for two runners of one file.

    Of a stateful model's runs, the first two are tested, the last, and the one numbered `call`.
    """
    traces, last = (sides[0].traces[call], sides[1].traces[call]), len(sides[0].traces) - 1
    for side in sides:
        side.traces = [x for at, x in enumerate(side.traces) if at in (0, 1, call, last)]
    observed = [len(trace.observed) for side in sides for trace in side.traces]
    total = sum(observed) + (2 * len(aligned) if aligned else max(observed))
    with activity("judging each layer", total) as advance:
        return _LayerComparison(sides, traces, aligned, advance).examination()


def _identity(value: Value) -> Link:
    return Link(value, value, LayoutMap.same_order(value.shape, value.shape))


def _claims(failed: FailedReplay) -> list[str]:
    return [fault.claim for fault in failed.faults]


class _LayerComparison:
    """`advance` is called after each layer, to show progress."""

    def __init__(
        self,
        sides: tuple[Side, Side],
        traces: tuple[RunTrace, RunTrace],
        aligned: list[LayerPair] | None,
        advance: Callable[[int], None],
    ):
        a, b = self._sides = sides
        self._has_two_files, self._advance, self._traces = aligned is not None, advance, traces
        self._notes = [*a.notes, *b.notes]
        names = ["the device" if x.spec.dump else x.spec.runner_name for x in self._sides]
        self._who = names if names[0] != names[1] else [f"{names[0]} on {x}" for x in "AB"]
        self._conformance = [conformance_of(side.traces, advance) for side in self._sides]
        self._faulty_nodes = self._conformance[0].faulty_nodes | self._conformance[1].faulty_nodes
        if aligned is not None:
            self._pairs = aligned
        else:
            sparser = min(self._traces, key=lambda x: (x.is_replayed, len(x.observed)))
            self._pairs = list(map(self._same_layers, observed_subgraphs(sparser)))

    def _same_layers(self, subgraph: Subgraph) -> LayerPair:
        a, b = (replace(subgraph, profile=x.network.profile) for x in self._traces)
        return LayerPair(a, b, tuple(map(_identity, subgraph.inputs)), _identity(subgraph.output))

    def examination(self) -> Examination:
        mismatches = [*self._runner_mismatches(), *self._file_mismatches()]
        mismatches.sort(key=lambda x: x.pair.output.a.serial)
        rows, findings = self._layers({x.pair for x in mismatches})
        unwatched = [] if mismatches else [*self._unwatched_faults(0), *self._unwatched_faults(1)]
        return Examination(
            self._sides,
            self._traces,
            self._pairs,
            rows,
            mismatches,
            other_faults=[*unwatched, *(x for x in findings if x.fault)],
            rounding=[x for x in findings if not x.fault],
            unaligned=(*self._unaligned(0), *self._unaligned(1)),
            notes=self._notes,
        )

    def _layers(self, faulty: Container[LayerPair]) -> tuple[list[LayerError], list[Finding]]:
        rows, findings = [], list[Finding]()
        for pair in self._pairs:
            self._advance(1)
            row, finding = layer_error(pair, *self._traces, self._conformance, self._who)
            nodes = {node.original for node in pair.a.nodes}
            if finding and finding.fault and nodes & self._faulty_nodes:
                finding = None  # it is reported already, or both runners have the same fault
            rows.append(row)
            if finding and pair not in faulty:
                is_said = any(x.explanation == finding.explanation for x in findings)
                if not (is_said and finding.explanation.startswith(FROM_HERE_ON)):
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

    def _runner_mismatches(self) -> Iterator[Mismatch]:
        shared = self._shared_faults()
        for side, found in enumerate(self._conformance):
            who, runner = self._who[side], self._sides[side].spec.runner_name
            for x in found.failed:
                if x.replay.subgraph.output not in shared:
                    pair = self._pair_with(x.replay.subgraph, side)
                    yield Mismatch(x.replay, x.explanation, pair, side, found.trace, who, runner)

    def _shared_faults(self) -> set[Value]:
        """The outputs at which both runners have the same fault, and so do not disagree."""
        mine, theirs = ({f.replay.subgraph.output: f for f in x.failed} for x in self._conformance)
        shared = [x for x in mine if x in theirs and self._alike(mine[x], theirs[x])]
        for output in shared:
            claims = " and ".join(_claims(mine[output])) or "computes other than the file says"
            self._notes.append(f"At {tensor_name(output)}, each of the two runners {claims}.")
        return set(shared)

    def _alike(self, a: FailedReplay, b: FailedReplay) -> bool:
        theirs: Array | None = b.replay.target
        same = a.replay.subgraph.inputs == b.replay.subgraph.inputs
        if not same or not all(map(np.array_equal, a.replay.inputs, b.replay.inputs)):
            theirs = rerun(self._sides[1], a.replay.subgraph, a.replay.inputs)
        if theirs is None:
            return bool(a.faults) and _claims(a) == _claims(b)
        return bool(np.all(distance(a.replay.target, theirs) <= 2 * a.replay.tolerance))

    def _file_mismatches(self) -> Iterator[Mismatch]:
        # A fault in how a layer uses its state shows only once an earlier call has filled it.
        seen: set[LayerPair] = set()
        for a, b in zip(*(side.traces for side in self._sides)) if self._has_two_files else ():
            comparison = FileComparison(a, b, self._faulty_nodes, self._pairs)
            found = [x for x in comparison.mismatches(self._advance) if x.pair not in seen]
            seen.update(x.pair for x in found)
            yield from found
            if any(y.cause != "fp16" for x in found if not x.saturates for y in x.findings):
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
            if floats_agree(error_stats(trace.dequantized(value), plain, scale_of(value))):
                continue
            self._notes.append(
                f"Watching its tensors changed the result of {who}, so its undisturbed outputs "
                "were also judged, with all layers as one."
            )
            whole = trace.network.subgraph(value, ())
            inputs = [trace.dequantized(x) for x in whole.inputs]
            if failed := CauseSearch().check(Replay.against_itself(whole, inputs, plain, {})):
                pair, runner = self._pair_with(whole, position), side.spec.runner_name
                yield from findings_of(failed, pair, f"{who}, when it is not watched,", runner)

    def _unaligned(self, position: int) -> Iterator[str]:
        covered = {node for pair in self._pairs for node in (pair.a, pair.b)[position].nodes}
        nodes = self._traces[position].network.nodes.values()
        missed = [str(tensor_name(x.output)) for x in nodes if x.is_anchor and x not in covered]
        if missed and self._has_two_files:
            letter = "AB"[position]
            yield f"{len(missed)} layer(s) of {letter} have no counterpart: {some_of(missed)}"
        elif missed and self._sides[position].spec.dump:
            yield f"the dump has no tensor from or after {some_of(missed)}"
