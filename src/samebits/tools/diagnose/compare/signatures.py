"""The entry points to compare, for files that have several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.tools.diagnose.capture.sides import RunSpec
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding


def _keys(spec: RunSpec) -> list[str]:
    model = spec.source.model
    return [*(x.key for x in model.signatures), *model.other_signatures]


def for_signature(spec: RunSpec, key: str) -> RunSpec:
    """The side that runs this signature, or else the file's first graph."""
    model = spec.source.model
    if key not in model.other_signatures:
        return spec
    return replace(spec, source=spec.source.with_signature_first(key))


def check_signature(specs: Sequence[RunSpec], key: str) -> None:
    """A file with a single graph may stand for any signature of the other."""
    several = [spec for spec in specs if spec.source.model.other_signatures] or specs[:1]
    for spec in several:
        if key not in (keys := _keys(spec)):
            listed = ", ".join(map(repr, keys)) or "none"
            raise InputError(f"{spec.file} has no signature {key!r}. Its signatures are: {listed}.")


def signatures_to_compare(specs: Sequence[RunSpec]) -> tuple[list[str], list[DiffReport]]:
    """The keys that all sides have, A's first one first, and a report on each other one.

    Both are empty if each file has a single graph.
    """
    if any(x.dump for x in specs) or not any(x.source.model.other_signatures for x in specs):
        return [], []
    keys = list(map(_keys, specs))
    shared = [key for key in keys[0] if all(key in each for each in keys)]
    reports = []
    for letter, spec, own in zip("AB", specs, keys):
        for key in own if shared else spec.source.model.other_signatures:
            if key in shared:
                continue
            text = f"Only {letter} has the signature {key!r}"
            if shared:
                finding = Finding("unknown", False, f"{text}.", "Convert every signature.")
                reports.append(DiffReport("diverged", "", "", (finding,)))
            else:
                step = advice("name the one that the other file is with --signature KEY")
                lacking = f"{text}, so it was not compared. {step}"
                reports.append(DiffReport("inconclusive", "", "", lacking=(lacking,)))
    return shared, reports


def labelled(report: DiffReport, key: str) -> DiffReport:
    """The report, with all that it says marked as being about one signature."""

    def marked(text: str) -> str:
        return f"In the signature {key!r}: {text}"

    return replace(
        report,
        findings=tuple(replace(x, explanation=marked(x.explanation)) for x in report.findings),
        unaligned=tuple(map(marked, report.unaligned)),
        lacking=tuple(map(marked, report.lacking)),
    )
