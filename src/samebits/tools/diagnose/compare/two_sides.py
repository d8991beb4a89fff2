"""`diff` of A and B: read both, and match their inputs."""

from __future__ import annotations

from samebits.inputs.checking import listed
from samebits.progress import activity
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import ModelRun, RunSpec
from samebits.tools.diagnose.compare import matching
from samebits.tools.diagnose.compare.investigation import Investigation
from samebits.tools.diagnose.compare.planning import Plan
from samebits.tools.diagnose.compare.screening import Screen
from samebits.tools.diagnose.graph.input_mapping import input_mappings
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding


def compare_two_sides(
    first: RunSpec, second: RunSpec, test_input: TestInput, timeout: float
) -> DiffReport:
    feed, frozen = test_input.feed, test_input.frozen
    a = ModelRun(first, feed, frozen)
    if first.source.content == second.source.content:
        screen = Screen(a, ModelRun(second, feed, frozen, like=a), None, timeout)
        return Investigation(screen, test_input).report()
    if not (mappings := input_mappings(first.interface, second.interface, feed, frozen)):
        return _unmatched_inputs(first, second)
    b = matching.read_with(second, mappings[0], feed, frozen)
    matching.reset_between_sequences(a, b)
    screen = Screen(a, b, mappings[0], timeout)
    probes = Plan(screen, test_input, feed).probes()
    for side in (a, b):
        matching.without_pair_saturation(side, screen.feeds(side, probes[:1])[0], timeout)
    with activity("matching the inputs"):
        matched, findings = matching.best_match(screen, mappings, probes)
    matched.pairing = None
    investigation = Investigation(matched, test_input, findings)
    return investigation.report(probes if matched is screen else None)


def _unmatched_inputs(a: RunSpec, b: RunSpec) -> DiffReport:
    mine, theirs = (listed(spec.source.model.inputs) for spec in (a, b))
    text = f"The inputs cannot be matched: A takes {mine}, and B takes {theirs}."
    fix = "Check that these are the same model. --shape and --const can make A's inputs fit."
    findings = (Finding("unknown", False, text, fix),)
    return DiffReport("diverged", str(a), str(b), findings, unaligned=("every layer",))
