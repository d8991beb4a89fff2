"""What `diff` returns, and its text form."""

from __future__ import annotations

import math
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from samebits.files import StrPath, check_not_an_input, write_file
from samebits.numerics.float_mode import ieee_mode
from samebits.tools.diagnose.report import page, records
from samebits.tools.diagnose.report.next_round import NextRound
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import note_lines, row_lines, table_lines
from samebits.tools.reports import Line, Report, Style, json_object

ReproWriter = Callable[[Path, Sequence[Path]], list[Path]]  # gets the folder, and files to protect

_MEANINGS = {
    "identical": "the outputs are equal, bit for bit",
    "rounding": "the outputs differ, and only by rounding",
    "inconclusive": "no fault was seen, but there is too little evidence that there is none",
}
_STYLES: Mapping[str, Style] = {
    "identical": "good",
    "rounding": "caution",
    "inconclusive": "unsure",
    "diverged": "bad",
}
_LISTED_FAULTS = 5
_LISTED_LAYERS = 3


@dataclass(frozen=True)
class DiffReport(Report):
    """The answer of `samebits.diff`. `str(report)` is what the command prints.

    Attributes:
        a, b: each side as `MODEL@RUNNER`.
        findings: the faults in graph order, and then the differences of rounding.
        unaligned: what could not be compared.
        runners: who agrees with whom, when one model was given.
        next_round: what to capture next, if a side showed too few tensors.
        versions: of samebits and of each outside runtime that ran, by package.
        command: the command line that made the report, or None in Python.
        lacking: why the verdict is `inconclusive`, and what to pass.
    """

    verdict: records.Verdict
    a: str
    b: str
    findings: tuple[Finding, ...] = ()
    outputs: tuple[records.OutputError, ...] = ()
    layers: tuple[records.LayerError, ...] = field(default=(), repr=False)
    unaligned: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    runners: tuple[records.RunnerOutcome, ...] = ()
    next_round: NextRound | None = None
    versions: Mapping[str, str] = field(default_factory=dict, compare=False)
    command: str | None = None
    lacking: tuple[str, ...] = ()
    _sources: tuple[Path, ...] = field(default=(), repr=False)
    _repro: ReproWriter | None = field(default=None, repr=False, compare=False)

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.fault)

    def to_json(self) -> dict[str, Any]:
        public = (f.name for f in fields(self) if f.name[0] != "_")
        members = {name: getattr(self, name) for name in public}
        return json_object(members, next_round=self.next_round and self.next_round.to_json())

    @ieee_mode()
    def write_html(self, path: StrPath) -> None:
        """Writes one self-contained page, with charts."""
        check_not_an_input(path, self._sources)
        write_file(path, page.render(self, self.layers).encode(errors="replace"))

    @ieee_mode()
    def write_repro(self, folder: StrPath) -> list[Path]:
        """Writes the first faulty layer of each file, and its input. Returns the new files."""
        return self._repro(Path(folder), self._sources) if self._repro else []

    @property
    def headline(self) -> str:
        if not (faults := self.faults):
            return _MEANINGS[self.verdict] + ", as far as they were compared" * bool(self.unaligned)
        causes = ", ".join(dict.fromkeys(finding.cause for finding in faults))
        return f"{len(faults)} fault{'s' * (len(faults) > 1)}: {causes}"

    def from_command(
        self,
        arguments: Sequence[str],
        model_options: Sequence[str],
        input_options: Sequence[str],
        arithmetic: Sequence[str] = (),
    ) -> DiffReport:
        """Records the command line, and repeats its options for A in the commands to run next."""
        if (step := self.next_round) and step.is_a:
            inputs = tuple(input_options) or step.input_options
            step = replace(step, model_options=tuple(model_options), input_options=inputs)
        step = step and replace(step, arithmetic_options=tuple(arithmetic))
        return replace(self, next_round=step, command=shlex.join(["samebits", *arguments]))

    @property
    def made_by(self) -> str:
        return ", ".join(f"{package} {version}" for package, version in self.versions.items())

    def lines(self, all_layers: bool = False) -> Iterator[Line]:
        yield f"{self.verdict.upper()}  {self.headline}", _STYLES[self.verdict]
        if self.runners:
            yield from self._agreement()
        else:
            yield f"  A  {self.a}", "aside"
            yield f"  B  {self.b}", "aside"
        for number, finding in enumerate(self.faults[:_LISTED_FAULTS], start=1):
            yield from _fault_lines(number, finding, with_b=not self.runners)
        if more := self.faults[_LISTED_FAULTS:]:
            causes = ", ".join(dict.fromkeys(finding.cause for finding in more))
            yield f"\n{len(more)} more ({causes}). --html and --json list them all.", "text"
        yield from _section("Lacking evidence", self.lacking)
        yield from _section("Rounding", self.rounding_summary())
        yield from _section("Outputs", self.outputs if self.verdict != "identical" else ())
        yield from self._layers(all_layers)
        yield from _section("Not compared", self.unaligned)
        yield from self.next_round.lines() if self.next_round else ()
        yield from note_lines(self.notes)
        if footer := [x for x in (self.made_by, self.command and f"$ {self.command}") if x]:
            yield "\n" + "\n".join(footer), "aside"

    def _layers(self, all_layers: bool) -> Iterator[Line]:
        """Each layer's error alone, and as it has built up. By default, only the worst layers'."""
        rows = [(at, row) for at, row in enumerate(self.layers, start=1) if row.alone]
        title = "Layers"
        if not all_layers:
            noisy = [x for x in rows if x[1].alone and x[1].alone.differing]
            rows = sorted(sorted(noisy, key=lambda x: _snr_alone(x[1]))[:_LISTED_LAYERS])
            title = f"Noisiest layers, of {len(self.layers)} (--layers lists all)"
        if not rows or ((self.verdict == "identical" or len(self.layers) < 2) and not all_layers):
            return
        table = [("", "operator", "SNR alone", "cosine", "SNR built up", "cosine", "tensor")]
        for at, row in rows:
            errors = (x or records.ErrorStats(1) for x in (row.alone, row.accumulated))
            one, two, three, four = (text for x in errors for text in (x.snr_text, x.cosine_text))
            table.append((str(at), row.operator, one, two, three, four, row.a_tensor or ""))
        yield f"\n{title}", "heading"
        yield from table_lines(table, "><>>>><")

    def _agreement(self) -> Iterator[Line]:
        yield f"\n{self.a}: runners on one line give the same bits", "heading"
        groups: dict[int | None, list[records.RunnerOutcome]] = {}
        for outcome in self.runners:
            groups.setdefault(outcome.group, []).append(outcome)
        failed = groups.pop(None, [])
        names = [" = ".join(x.runner for x in members) for members in groups.values()]
        for name, members in zip(names, groups.values()):
            shown = next((x for x in members if x.verdict == "diverged"), members[0])
            detail = "" if shown.verdict == "identical" else str(shown.verdict)
            detail += f" under {shown.runner}" * (shown is not members[0])
            detail += f": {shown.error.in_full}" if shown.group and shown.error else ""
            yield f"  {name:{max(map(len, names))}}  {detail}".rstrip(), "text"
        for outcome in failed:
            yield f"  {outcome.runner}: {outcome.failure}", "aside"

    def rounding_summary(self) -> list[str]:
        """Each explanation of a harmless difference once, with the operators that it is about."""
        groups: dict[str, Counter[str | None]] = {}
        for finding in self.findings:
            if not finding.fault:
                groups.setdefault(finding.explanation, Counter())[finding.operator] += 1
        return [
            ", ".join(f"{n} × {name}" if n > 1 else str(name) for name, n in operators.items())
            + f": {explanation}"
            for explanation, operators in groups.items()
        ]


def merged(reports: Sequence[DiffReport]) -> DiffReport:
    """One report with the worst verdict, and the layers of the first report that has it."""
    worst = max(reports, key=lambda report: get_args(records.Verdict).index(report.verdict))

    def joined(name: str) -> Any:
        return tuple(dict.fromkeys(x for report in reports for x in getattr(report, name)))

    return replace(
        worst if worst.layers else reports[0],
        verdict=worst.verdict,
        findings=tuple(sorted(joined("findings"), key=lambda finding: not finding.fault)),
        **{name: joined(name) for name in ("outputs", "unaligned", "notes", "lacking")},
    )


def _section(heading: str, entries: Sequence[object]) -> Iterator[Line]:
    if entries:
        yield f"\n{heading}", "heading"
    yield from ((textwrap.indent(str(entry), "  "), "text") for entry in entries)


def _snr_alone(row: records.LayerError) -> float:
    return -math.inf if row.alone is None or row.alone.snr is None else row.alone.snr


def _with_source(tensor: str | None, source: Mapping[str, str]) -> str:
    lines = [f"{node} at {line}" for node, line in source.items()]
    return f"\n{'':10}".join(lines if tensor in source or not tensor else [tensor, *lines])


def _fault_lines(number: int, finding: Finding, with_b: bool) -> Iterator[Line]:
    yield f"\n{number}. {finding.title}", "heading"
    rows = {
        "A" if with_b else "layer": _with_source(finding.a_tensor, finding.a_source),
        "B": _with_source(finding.b_tensor, finding.b_source) if with_b else None,
        "cause": finding.explanation,
        "error": f"on the same input, {finding.error.in_full}" if finding.error else None,
        "fix": finding.fix,
    }
    yield from row_lines(rows)
