"""Building the report for two sides that have both been run, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from samebits.ir import Array, Value
from samebits.tools.diagnose.capture.sides import ModelRun
from samebits.tools.diagnose.causes.replay import Replay, distance
from samebits.tools.diagnose.compare import differences, faults, repro
from samebits.tools.diagnose.compare.findings import LocatedFault, fault_findings
from samebits.tools.diagnose.compare.layer_errors import FLOAT_ORDER, layer_error
from samebits.tools.diagnose.compare.outputs import compare_outputs, floats_agree
from samebits.tools.diagnose.graph.alignment import Alignment, LayerPair, Link
from samebits.tools.diagnose.graph.dequantized import dequantize, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding, LayerError, Verdict
from samebits.tools.diagnose.report.text import some_of

OnProgress = Callable[[float], None]


def compare(
    a: ModelRun, b: ModelRun, alignment: Alignment | None, is_random: bool, tell: OnProgress
) -> DiffReport:
    """`alignment` is None for two runners of one file. `tell` gets the share that is done."""
    if not (a.network and b.network):
        return _by_outputs(a, b)
    observed = [len(trace.observed) for side in (a, b) for trace in side.traces]
    total = sum(observed) + (2 * len(alignment.links) if alignment else max(observed))
    shares = (min(done / max(total, 1), 1) for done in count(1))
    return _LayerComparison((a, b), alignment, lambda: tell(next(shares)), is_random).report()


def _by_outputs(a: ModelRun, b: ModelRun) -> DiffReport:
    outputs, findings = compare_outputs(a, b, None)
    for output in outputs:
        if not floats_agree(output.error) and (output.error.steps or math.inf) > 1.01:
            text = "The outputs differ, and without the layers there is no telling why."
            names = output.a_tensor, output.b_tensor
            findings.append(Finding("unknown", False, text, "", True, *names, error=output.error))
    verdict: Verdict = "rounding" if any(x.error.differing for x in outputs) else "identical"
    verdict = "diverged" if findings else verdict
    why = f"every layer, since samebits cannot read the model: {a.read_error or b.read_error}"
    report = DiffReport(verdict, str(a.spec), str(b.spec), tuple(findings), tuple(outputs))
    return replace(report, unaligned=(why,), notes=(*a.notes, *b.notes))


def _identity(value: Value) -> Link:
    return Link(value, value, LayoutMap.same_order(value.shape, value.shape))


class _LayerComparison:
    """`advance` is called after each layer, to show progress."""

    def __init__(
        self,
        sides: tuple[ModelRun, ModelRun],
        alignment: Alignment | None,
        advance: Callable[[], None],
        is_random: bool,
    ):
        a, b = self._sides = sides
        self._alignment, self._advance, self._is_random = alignment, advance, is_random
        self._traces = a.traces[0], b.traces[0]
        self._notes = [*a.notes, *b.notes]
        names = ["the device" if x.spec.dump else x.spec.runner_name for x in self._sides]
        self._who = names if names[0] != names[1] else [f"{names[0]} on {x}" for x in "AB"]
        self._conformance = [faults.conformance(side.traces, advance) for side in self._sides]
        self._faulty_nodes = self._conformance[0].faulty_nodes | self._conformance[1].faulty_nodes
        if alignment:
            self._pairs = alignment.pairs()
        else:
            sparser = min(self._traces, key=lambda x: (x.is_replayed, len(x.observed)))
            self._pairs = list(map(self._same_layers, faults.observed_subgraphs(sparser)))

    def _same_layers(self, subgraph: Subgraph) -> LayerPair:
        a, b = (replace(subgraph, profile=x.network.profile) for x in self._traces)
        return LayerPair(a, b, tuple(map(_identity, subgraph.inputs)), _identity(subgraph.output))

    def report(self) -> DiffReport:
        located = [*self._runtime_faults(), *self._file_faults()]
        located.sort(key=lambda x: x.pair.output.a.serial)
        findings = [finding for x in located for finding in x.findings]
        findings = findings or [*self._unwatched_faults(0), *self._unwatched_faults(1)]
        aligned = self._alignment.outputs.items() if self._alignment else ()
        partners = {mine: (theirs, link.layout) for mine, (theirs, link) in aligned}
        outputs, unpaired = compare_outputs(*self._sides, partners if self._alignment else None)
        if all(floats_agree(output.error) for output in outputs):
            findings = [replace(x, fault=x.cause != "fp16") for x in findings]
        rows, others = self._layers(located)
        findings = sorted([*findings, *unpaired, *others], key=lambda finding: not finding.fault)

        errors = [x.error for x in outputs] or [x.accumulated for x in rows if x.accumulated]
        verdict: Verdict = "rounding" if any(error.differing for error in errors) else "identical"
        if any(finding.fault for finding in findings):
            verdict = "diverged"
        a, b = self._sides
        return DiffReport(
            verdict,
            str(a.spec),
            str(b.spec),
            findings=tuple(findings) if verdict != "identical" else (),
            outputs=tuple(outputs),
            layers=tuple(rows),
            unaligned=(*self._unaligned(0), *self._unaligned(1)),
            notes=tuple(dict.fromkeys(self._notes)),
            _repro=partial(repro.write, self._sides, located[0]) if located else None,
        )

    def _layers(self, located: Sequence[LocatedFault]) -> tuple[list[LayerError], list[Finding]]:
        faulty = {x.pair: x.findings[0].error for x in located}
        rows, findings = [], list[Finding]()
        for pair in self._pairs:
            self._advance()
            row, finding = layer_error(pair, *self._traces, self._conformance, self._who)
            nodes = {node.original for node in pair.a.nodes}
            if finding and finding.fault and nodes & self._faulty_nodes:
                finding = None  # it is reported already, or both runners have the same fault
            rows.append(replace(row, faulty=True, alone=faulty[pair]) if pair in faulty else row)
            if finding and pair not in faulty:
                if not any(x.explanation == finding.explanation == FLOAT_ORDER for x in findings):
                    findings.append(finding)
        return rows, findings

    def _pair_with(self, subgraph: Subgraph, side: int) -> LayerPair:
        """The aligned pair of layers that contains a subgraph of one side."""
        if self._alignment is None:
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

    def _runtime_faults(self) -> Iterator[LocatedFault]:
        shared = self._shared_faults()
        for side, found in enumerate(self._conformance):
            runner = self._sides[side].spec.runner_name
            for fault in found.faults:
                if fault.replay.subgraph.output not in shared:
                    pair = self._pair_with(fault.replay.subgraph, side)
                    findings = fault_findings(fault, pair, self._who[side], runner)
                    yield LocatedFault(fault.replay, pair, side, list(findings))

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

    def _file_faults(self) -> Iterator[LocatedFault]:
        if self._alignment is None:
            return
        # A fault in how a layer uses its state shows only once an earlier run has filled it.
        runs = zip(*(side.traces for side in self._sides))
        comparisons = (
            faults.FileComparison(a, b, self._faulty_nodes, self._pairs) for a, b in runs
        )
        for fault in next(filter(None, (list(x.faults(self._advance)) for x in comparisons)), ()):
            who = "A" if fault.swapped else "B"
            findings = list(fault_findings(fault, fault.pair, who, None))
            if fault.saturates and self._is_random:
                tensor = findings[0].a_tensor if fault.swapped else findings[0].b_tensor
                self._notes.append(
                    f"Random data goes far beyond the range of {tensor} in {who}. Pass a real "
                    "input, to see whether that range is too narrow."
                )
            else:
                yield LocatedFault(fault.replay, fault.pair, fault.swapped, findings)

    def _unwatched_faults(self, position: int) -> Iterator[Finding]:
        """Checks the unwatched run too: watching a tensor can turn off a faulty fusion."""
        side, trace, who = self._sides[position], self._traces[position], self._who[position]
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
        if missed and self._alignment:
            letter = "AB"[position]
            yield f"{len(missed)} layer(s) of {letter} have no counterpart: {some_of(missed)}"
        elif missed and self._sides[position].spec.dump:
            yield f"the dump has no tensor from or after {some_of(missed)}"
