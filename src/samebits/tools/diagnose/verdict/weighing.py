"""Deciding which of the layers' mismatches are faults: those that explain the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.layerwise.mismatch import Mismatch
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.outputs.side_pair import PairedRun, SidePair
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import some_of
from samebits.tools.diagnose.verdict import state
from samebits.tools.diagnose.verdict.blind_outputs import are_coarse
from samebits.tools.diagnose.verdict.evidence import Evidence, place_of
from samebits.tools.diagnose.verdict.propagation import Effect, effect_of
from samebits.tools.diagnose.verdict.signal_loss import (
    RECALIBRATE,
    lost_inputs,
    ranges_of,
    score_nrmse,
)

_PROPAGATION_COST = 1e10  # multiply-adds, for following layers' errors to the outputs
_FEWEST_PROPAGATED = 4
# Once an input is quantised for a wrong range, so are the later layers, which then look like these.
_FOLLOW_FROM_A_LOST_INPUT = ("activation", "calibration", "parameter", "preprocessing", "unknown")


def weigh(exam: Examination, run: PairedRun, screening: Screening) -> Evidence:
    """The evidence in `exam`, which has the layers of `run`."""
    sides, feedback = screening.sides, screening.plan.feedback
    if any(x.cause == "fp16" for x in exam.findings) or any(x.precision for x in exam.traces):
        screening.numbers = max(screening.numbers, NumberFormat.FLOAT16)
    evidence = _Weighing(exam, run, screening).evidence()
    if sides.is_stateful and _may_be_the_state(exam, evidence, sides):
        if fault := state.internal_fault(exam, run):
            return Evidence([fault])
    if fault := state.unread_state(sides, feedback, exam, run):
        return Evidence([fault])
    if fault := state.fed_back_fault(sides, feedback, screening.runs):
        evidence.faults = [fault, *(x for x in evidence.faults if x.proved)]
    lost = [] if run.test_input.generated else list(lost_inputs(sides, run))
    if lost and score_nrmse(exam, run, lossy=True) >= NumberFormat.INTEGERS.limits.outputs:
        others = (x for x in evidence.faults if x.cause not in _FOLLOW_FROM_A_LOST_INPUT)
        evidence.faults = [*lost, *others]
    return evidence


def _may_be_the_state(exam: Examination, evidence: Evidence, sides: SidePair) -> bool:
    """Whether the state may be the cause of the mismatches, and not their effect."""
    if sides.mapping is None and not exam.findings:
        return False  # a runner that mishandles its state fails the replay of a layer that reads it
    # The layers had equal states in the first call, and an LSTM is always replayed on equal ones.
    return not any(
        x.proved and (mismatch.later_call is None or x.operator == "Lstm")
        for mismatch in evidence.confirmed
        for x in mismatch.findings
    )


class _Weighing:
    def __init__(self, exam: Examination, run: PairedRun, screening: Screening):
        self._exam, self._run, self._screening = exam, run, screening
        self._sequence = screening.sequence_of(run)
        self._evidence, self._dismissed = Evidence(), dict[Effect, list[str]]()
        self._is_blind = self._outputs_cannot_tell()
        cost = max(exam.traces[0].network.cost, 1)
        self._affordable = max(_PROPAGATION_COST // cost, _FEWEST_PROPAGATED)

    def _outputs_cannot_tell(self) -> bool:
        """Whether there are no outputs to weigh a mismatch against, so that each is a fault."""
        sides, runs = self._screening.sides, self._screening.runs
        if len(self._run.outputs) < len(sides.a.spec.interface.outputs):
            return True
        if sides.has_dump and are_coarse(runs):  # there is no other input to try
            return True
        # Our bits copy a runtime's known faults, so a runner is not cleared by giving the same.
        return sides.a.shows == "nothing" and all(x.is_equal for x in runs)

    def evidence(self) -> Evidence:
        evidence = self._evidence
        for mismatch in self._exam.mismatches:
            if not (findings := self._without_float16(mismatch.findings)):
                continue
            if excuse := self._excuse(mismatch, place_of(findings[0])):
                evidence.notes.append(excuse)
            elif (effect := self._effect(mismatch)) is Effect.OUTPUTS:
                self._confirm(mismatch, findings)
            else:
                self._dismiss(findings, effect)
                if effect is Effect.REFUTED:
                    evidence.refuted.append(mismatch)
        for finding in self._without_float16(self._exam.other_faults):
            if self._is_blind or not all(x.agrees for x in self._sequence):
                evidence.faults.append(finding)
            else:
                self._dismiss([finding], Effect.HIDDEN)
        for effect, places in self._dismissed.items():
            listed = some_of(list(dict.fromkeys(places)))
            evidence.notes.append(f"A difference at {listed} is not counted: {effect.value}.")
        return evidence

    def _without_float16(self, findings: Sequence[Finding]) -> list[Finding]:
        self._evidence.harmless += (replace(x, fault=False) for x in findings if x.cause == "fp16")
        return [x for x in findings if x.cause != "fp16"]

    def _excuse(self, mismatch: Mismatch, place: str) -> str | None:
        """Why sound layers may differ so on data that is unlike anything real."""
        if mismatch.saturates and self._sequence[0].test_input.generated:
            return (
                f"Generated data goes far beyond the range of {place}. Pass a real input, to see "
                "whether that range is too narrow."
            )
        if not self._run.test_input.extreme:
            return None
        nodes = (*mismatch.pair.a.nodes, *mismatch.pair.b.nodes)
        causes, only = (
            {x.cause for x in mismatch.findings},
            f"Only extreme inputs show that {place}",
        )
        if any(isinstance(x.op, Lstm) and x.op.cell_clip for x in nodes):
            if causes <= {"activation", "parameter", "unknown"}:
                return f"{only} clips its cell state, as TensorFlow's converter has every LSTM do."
        if self._screening.numbers.is_lossy and any(x.is_recurrent or x.feeds_gates for x in nodes):
            if causes.isdisjoint({"activation", "gate-saturation"}):
                return f"{only} differs, as a recurrent layer does when it magnifies rounding."
        return None

    def _effect(self, mismatch: Mismatch) -> Effect:
        if self._is_blind:
            return Effect.OUTPUTS
        self._affordable -= 1
        if self._affordable < 0 and self._evidence.faults:
            return Effect.OUTPUTS
        # Until there is a fault the verdict is open, so a proved cause is followed at any cost.
        if self._affordable < 0 and not mismatch.faults:
            return Effect.UNTESTED
        return effect_of(self._exam, mismatch, self._sequence, self._screening.numbers)

    def _confirm(self, mismatch: Mismatch, findings: list[Finding]) -> None:
        evidence = self._evidence
        # A node that feeds several layers, and is tested with each, fails with each.
        if not (mismatch.blamed and any(x.blamed == mismatch.blamed for x in evidence.confirmed)):
            evidence.faults += _with_root_cause(mismatch, findings, evidence.faults)
        evidence.confirmed.append(mismatch)

    def _dismiss(self, findings: Sequence[Finding], effect: Effect) -> None:
        self._dismissed.setdefault(effect, []).append(place_of(findings[0]))
        if effect in (Effect.HIDDEN, Effect.STATE):
            self._evidence.hidden += findings
            self._evidence.has_state |= effect is Effect.STATE
            if effect is Effect.STATE or are_coarse(self._screening.runs):
                self._evidence.unresolved += findings


def _with_root_cause(
    mismatch: Mismatch, findings: list[Finding], earlier: Sequence[Finding]
) -> list[Finding]:
    """Puts a mismatch down to calibration or to the state, where its layer is not to blame."""
    if mismatch.saturates and all(x.cause in ("activation", "unknown") for x in findings):
        if any(x.cause == "calibration" for x in earlier):
            return []
        text = "The values lie far beyond the range of this layer's result, which clips them."
        named = replace(findings[0], cause="calibration", proved=True, fix=RECALIBRATE)
        return [replace(named, explanation=text + ranges_of(mismatch.pair))]
    if mismatch.later_call and not any(x.proved for x in findings):
        if parted := state.unexplained_state(*mismatch.later_call):
            return [] if parted in earlier else [parted]
    return findings
