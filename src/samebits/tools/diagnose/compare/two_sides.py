"""`diff` of A and B: read both, and match their inputs."""

from __future__ import annotations

from samebits.errors.advice import advice
from samebits.inputs.checking import listed
from samebits.progress import activity
from samebits.tools.diagnose.capture.inputs import InputSource
from samebits.tools.diagnose.capture.sides import RunSpec, Side
from samebits.tools.diagnose.compare import matching
from samebits.tools.diagnose.compare.investigation import Investigation
from samebits.tools.diagnose.compare.other_sizes import with_other_sizes
from samebits.tools.diagnose.graph.input_mapping import input_mappings, shapes_of
from samebits.tools.diagnose.outputs.planning import InputPlan
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.outputs.side_pair import SidePair, read_with
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding


def compare_two_sides(
    first: RunSpec, second: RunSpec, source: InputSource, timeout: float
) -> DiffReport:
    feed, frozen = source.feed, source.frozen
    a = Side(first, feed, frozen)
    if first.has_file_of(second):
        sides = SidePair(a, Side(second, feed, frozen, like=a), None, timeout)
        return Investigation(Screening(sides, source)).report()
    if not (mappings := input_mappings(first.interface, second.interface, shapes_of(feed), frozen)):
        return _unmatched_inputs(first, second)
    b = read_with(second, mappings[0], feed, frozen)
    matching.reset_between_sequences(a, b)
    sides = SidePair(a, b, mappings[0], timeout)
    test_inputs = InputPlan(sides, source, feed).test_inputs()
    for side in (a, b):
        matching.without_pair_saturation(side, sides.feeds(side, test_inputs[:1])[0], timeout)
    with activity("matching the inputs"):
        matched, findings = matching.best_match(sides, mappings, test_inputs)
    matched.pairing = None
    screening = Screening(matched, source, test_inputs if matched is sides else ())
    return with_other_sizes(Investigation(screening, findings).report(), screening)


def _unmatched_inputs(a: RunSpec, b: RunSpec) -> DiffReport:
    mine, theirs = (listed(spec.source.model.inputs) for spec in (a, b))
    text = f"The inputs cannot be matched: A takes {mine}, and B takes {theirs}."
    step = advice("set the sizes of A's inputs with --shape", "freeze an extra one with --const")
    fix = f"Check that these are the same model. {step}"
    findings = (Finding("unknown", False, text, fix),)
    return DiffReport("diverged", str(a), str(b), findings, unaligned=("every layer",))
