"""What a finished report still lacks: where each fault lies, what to do next, and what made it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from samebits.__about__ import __version__
from samebits.runners import Runner
from samebits.tools.diagnose.capture.sides import ModelRun
from samebits.tools.diagnose.compare.next_round import next_round
from samebits.tools.diagnose.compare.surroundings import with_surroundings
from samebits.tools.diagnose.report.diff_report import DiffReport


def with_context(report: DiffReport, a: ModelRun, b: ModelRun) -> DiffReport:
    return replace(
        report,
        findings=with_surroundings(report.findings, a, b),
        next_round=next_round(report, a, b),
        versions=versions(side.spec.runner for side in (a, b)),
    )


def versions(runners: Iterable[Runner | None]) -> dict[str, str]:
    """The runtimes ran in other processes, so they are not imported for this."""
    found = {"samebits": __version__}
    for package in dict.fromkeys(x.package for x in runners if x and x.package):
        with suppress(metadata.PackageNotFoundError):
            found[package.replace("_", "-")] = metadata.version(package)
    return found
