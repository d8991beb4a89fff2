"""Comparing two sides that have both been run, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from samebits.ir import Array, Value
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.causes.replay import Trial, distance
from samebits.tools.diagnose.compare import differences as evidence
from samebits.tools.diagnose.compare import repro
from samebits.tools.diagnose.compare.faults import (
    Fault,
    FileJudge,
    Judge,
    conformance,
    observed_segments,
)
from samebits.tools.diagnose.compare.findings import fault_findings
from samebits.tools.diagnose.compare.layer_errors import FLOAT_ORDER, layer_error
from samebits.tools.diagnose.compare.outputs import compare_outputs, floats_agree
from samebits.tools.diagnose.graph.alignment import Alignment, Link, Pair
from samebits.tools.diagnose.graph.dequantized import step_of, to_real
from samebits.tools.diagnose.graph.layouts import Layout
from samebits.tools.diagnose.graph.subgraphs import Segment, tensor_name
from samebits.tools.diagnose.report.diff_report import Finding, LayerError, Report, Verdict, some_of


@dataclass(frozen=True, eq=False)
class _Placed:
    """A fault, the layers that it lies in, and which side's segment its trial has."""

    fault: Fault
    pair: Pair
    side: int
    findings: list[Finding]


def compare(
    a: Side,
    b: Side,
    alignment: Alignment | None,
    is_random: bool,
    progress: Callable[[float], None],
) -> Report:
    """`alignment` is None for two runners on one file. `progress` gets the share that is done."""
    if not (a.network and b.network):
        return _by_outputs(a, b)
    observed = [len(trace.observed) for side in (a, b) for trace in side.traces]
    total, done = (
        sum(observed) + (2 * len(alignment.links) if alignment else max(observed)),
        count(1),
    )

    def advance() -> None:
        progress(min(next(done) / max(total, 1), 1))

    return _Comparison(a, b, alignment, advance, is_random).report()


def _by_outputs(a: Side, b: Side) -> Report:
    outputs, findings = compare_outputs(a, b, None)
    for output in outputs:
        if not floats_agree(output.error) and (output.error.steps or math.inf) > 1.01:
            text = "The outputs differ, and without the layers there is no telling why."
            names = output.a_tensor, output.b_tensor
            findings.append(Finding("unknown", False, text, "", True, *names, error=output.error))
    verdict: Verdict = "rounding" if any(x.error.differing for x in outputs) else "identical"
    return Report(
        "diverged" if findings else verdict,
        str(a.subject),
        str(b.subject),
        tuple(findings),
        tuple(outputs),
        unaligned=(f"every layer, since samebits cannot read the model: {a.unread or b.unread}",),
        notes=(*a.notes, *b.notes),
    )


def _identity(value: Value) -> Link:
    return Link(value, value, Layout.same_order(value.shape, value.shape))


class _Comparison:
    """`advance` is called for each layer."""

    def __init__(
        self,
        a: Side,
        b: Side,
        alignment: Alignment | None,
        advance: Callable[[], None],
        is_random: bool,
    ):
        self._is_random = is_random
        self._sides, self._alignment, self._advance = (a, b), alignment, advance
        self._traces = a.traces[0], b.traces[0]
        self._notes = [*a.notes, *b.notes]
        names = ["the device" if x.subject.dump else x.subject.runner_name for x in self._sides]
        self._who = names if names[0] != names[1] else [f"{names[0]} on {x}" for x in "AB"]
        self._checked = [conformance(side.traces, advance) for side in self._sides]
        self._strayed = self._checked[0].strayed | self._checked[1].strayed
        if alignment:
            self._pairs = alignment.pairs()
        else:
            sparser = min(self._traces, key=lambda x: (x.is_replayed, len(x.observed)))
            self._pairs = list(map(self._same_layers, observed_segments(sparser)))

    def _same_layers(self, segment: Segment) -> Pair:
        mine, theirs = (replace(segment, profile=x.network.profile) for x in self._traces)
        return Pair(mine, theirs, tuple(map(_identity, segment.inputs)), _identity(segment.output))

    def report(self) -> Report:
        faults = [*self._runtime_faults(), *self._file_faults()]
        faults.sort(key=lambda placed: placed.pair.output.a.serial)
        findings = [finding for placed in faults for finding in placed.findings]
        findings = findings or [*self._disturbance(0), *self._disturbance(1)]
        aligned = self._alignment.outputs.items() if self._alignment else ()
        partners = {mine: (theirs, link.layout) for mine, (theirs, link) in aligned}
        outputs, unpaired = compare_outputs(*self._sides, partners if self._alignment else None)
        if all(floats_agree(output.error) for output in outputs):
            findings = [replace(x, fault=x.cause != "fp16") for x in findings]
        rows, others = self._layers(faults)
        findings = sorted([*findings, *unpaired, *others], key=lambda finding: not finding.fault)

        errors = [x.error for x in outputs] or [x.accumulated for x in rows if x.accumulated]
        verdict: Verdict = "rounding" if any(error.differing for error in errors) else "identical"
        if any(finding.fault for finding in findings):
            verdict = "diverged"
        a, b = self._sides
        cut = [partial(repro.files, a, b, x.pair, x.side, x.fault.trial) for x in faults]
        return Report(
            verdict,
            str(a.subject),
            str(b.subject),
            findings=tuple(findings) if verdict != "identical" else (),
            outputs=tuple(outputs),
            layers=tuple(rows),
            unaligned=(*self._unaligned(0), *self._unaligned(1)),
            notes=tuple(dict.fromkeys(self._notes)),
            _repro=next(iter(cut), None),
        )

    def _layers(self, faults: Sequence[_Placed]) -> tuple[list[LayerError], list[Finding]]:
        faulty = {placed.pair: placed.findings[0].error for placed in faults}
        rows, findings = [], list[Finding]()
        for pair in self._pairs:
            self._advance()
            row, finding = layer_error(pair, *self._traces, self._checked, self._who)
            if (
                finding
                and finding.fault
                and self._strayed.intersection(x.node for x in pair.a.steps)
            ):
                finding = None  # it was reported, or both runners stray alike
            rows.append(replace(row, faulty=True, alone=faulty[pair]) if pair in faulty else row)
            if finding and pair not in faulty:
                if not any(x.explanation == finding.explanation == FLOAT_ORDER for x in findings):
                    findings.append(finding)
        return rows, findings

    def _pair_with(self, segment: Segment, side: int) -> Pair:
        """The aligned layers that a segment of one side lies in."""
        if self._alignment is None:
            alike = (pair for pair in self._pairs if pair.a.output is segment.output)
            found = next(alike, None)
            return found if found and found.a.steps == segment.steps else self._same_layers(segment)
        for pair in self._pairs:
            if segment.main in (pair.a, pair.b)[side].steps:
                return pair
        nowhere = Value(segment.output.type)
        empty = replace(segment, inputs=(), output=nowhere, steps=())
        alone = Pair(segment, empty, (), Link(segment.output, nowhere, None))
        return alone.swapped if side else alone

    def _runtime_faults(self) -> Iterator[_Placed]:
        shared = self._shared_faults()
        for side, found in enumerate(self._checked):
            runner = self._sides[side].subject.runner_name
            for fault in found.faults:
                if fault.trial.segment.output not in shared:
                    pair = self._pair_with(fault.trial.segment, side)
                    findings = fault_findings(fault, pair, self._who[side], runner)
                    yield _Placed(fault, pair, side, list(findings))

    def _shared_faults(self) -> set[Value]:
        """Where both runners stray from one file in the same way, they do not disagree."""
        mine, theirs = ({f.trial.segment.output: f for f in x.faults} for x in self._checked)
        shared = [x for x in mine if x in theirs and self._alike(mine[x], theirs[x])]
        for output in shared:
            claims = " and ".join(mine[output].claims) or "computes other than the file says"
            self._notes.append(f"At {tensor_name(output)}, each of the two runners {claims}.")
        return set(shared)

    def _alike(self, a: Fault, b: Fault) -> bool:
        theirs: Array | None = b.trial.target
        same = a.trial.segment.inputs == b.trial.segment.inputs
        if not same or not all(map(np.array_equal, a.trial.inputs, b.trial.inputs)):
            theirs = repro.rerun(self._sides[1], a.trial.segment, a.trial.inputs)
        if theirs is None:
            return bool(a.claims) and a.claims == b.claims
        return bool(np.all(distance(a.trial.target, theirs) <= 2 * a.trial.tolerance))

    def _file_faults(self) -> Iterator[_Placed]:
        if self._alignment is None:
            return
        # A fault in how a layer uses its state shows only once an earlier run has filled it.
        runs = zip(*(side.traces for side in self._sides))
        judges = (FileJudge(a, b, self._strayed, self._pairs) for a, b in runs)
        for fault in next(filter(None, (list(x.faults(self._advance)) for x in judges)), ()):
            who = "A" if fault.swapped else "B"
            findings = list(fault_findings(fault, fault.pair, who, None))
            if fault.saturates and self._is_random:
                tensor = findings[0].a_tensor if fault.swapped else findings[0].b_tensor
                self._notes.append(
                    f"Random data goes far beyond the range of {tensor} in {who}. Pass a real "
                    "input, to see whether that range is too narrow."
                )
            else:
                yield _Placed(fault, fault.pair, fault.swapped, findings)

    def _disturbance(self, position: int) -> Iterator[Finding]:
        """The layers were judged in a watched run. The undisturbed one must follow from them."""
        side, trace, who = self._sides[position], self._traces[position], self._who[position]
        for name, stored in next(iter(side.outputs), {}).items():
            value = trace.network.graph.outputs[name]
            if value not in trace.observed or np.size(stored) != value.type.size:
                continue
            plain = to_real(stored.reshape(value.shape), value.type)
            if floats_agree(evidence.measure(trace.real(value), plain, step_of(value))):
                continue
            self._notes.append(
                f"Watching its tensors changed the result of {who}, so its undisturbed outputs "
                "were also judged, with all layers as one."
            )
            whole = trace.network.segment(value, ())
            inputs = [trace.real(x) for x in whole.inputs]
            if fault := Judge()(Trial.against_itself(whole, inputs, plain)):
                pair, runner = self._pair_with(whole, position), side.subject.runner_name
                yield from fault_findings(fault, pair, f"{who}, when it is not watched,", runner)

    def _unaligned(self, position: int) -> Iterator[str]:
        covered = {step for pair in self._pairs for step in (pair.a, pair.b)[position].steps}
        missed = [
            str(tensor_name(step.node.outputs[0]))
            for step in self._traces[position].network.steps.values()
            if step.is_anchor and step not in covered
        ]
        if missed and self._alignment:
            letter = "AB"[position]
            yield f"{len(missed)} layer(s) of {letter} have no counterpart: {some_of(missed)}"
        elif missed and self._sides[position].subject.dump:
            yield f"the dump has no tensor from or after {some_of(missed)}"
