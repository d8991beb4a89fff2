"""What `diff` returns, and its text form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from samebits.files import StrPath, check_not_an_input, write_file
from samebits.numerics.float_mode import ieee_mode
from samebits.tools.diagnose.report import page, records
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import Line, note_lines, row_lines

ReproWriter = Callable[[Path, Sequence[Path]], list[Path]]  # gets the folder, and files to protect

_MEANINGS = {
    "identical": "the outputs are equal, bit for bit",
    "rounding": "no layer differs by more than rounding",
    "inconclusive": "no fault was seen, but there is too little evidence that there is none",
}
_LISTED_FAULTS = 5


@dataclass(frozen=True)
class DiffReport:
    """The answer of `samebits.diff`. `str(report)` is what the command prints.

    Attributes:
        a, b: each side as `MODEL@RUNNER`.
        findings: the faults in graph order, and then the differences of rounding.
        unaligned: what could not be compared.
        runners: who agrees with whom, when one model was given.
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
    _sources: tuple[Path, ...] = field(default=(), repr=False)
    _repro: ReproWriter | None = field(default=None, repr=False, compare=False)

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.fault)

    def to_json(self) -> dict[str, Any]:
        def plain(item: Any) -> Any:
            if isinstance(item, tuple):
                return [entry if isinstance(entry, str) else asdict(entry) for entry in item]
            return item

        return {f.name: plain(getattr(self, f.name)) for f in fields(self) if f.name[0] != "_"}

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

    def lines(self) -> Iterator[Line]:
        yield f"{self.verdict.upper()}  {self.headline}", "verdict"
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
        yield from self._rounding()
        if self.verdict != "identical" and self.outputs:
            yield "\nOutputs", "heading"
            for output in self.outputs:
                yield f"  {output.a_tensor}: {output.error}", "text"
        if self.unaligned:
            yield "\nNot compared", "heading"
            yield from ((f"  {part}", "text") for part in self.unaligned)
        yield from note_lines(self.notes)

    def _agreement(self) -> Iterator[Line]:
        yield f"\n{self.a}: runners on one line give the same bits", "heading"
        groups: dict[int | None, list[records.RunnerOutcome]] = {}
        for outcome in self.runners:
            groups.setdefault(outcome.group, []).append(outcome)
        failed = groups.pop(None, [])
        names = [" = ".join(x.runner for x in members) for members in groups.values()]
        for name, members in zip(names, groups.values()):
            first, diverged = members[0], any(x.verdict == "diverged" for x in members)
            verdict = "diverged" if diverged else first.verdict
            detail = f"{verdict}: {first.error}" if first.group or diverged else ""
            yield f"  {name:{max(map(len, names))}}  {detail}".rstrip(), "text"
        for outcome in failed:
            yield f"  {outcome.runner}: {outcome.failure}", "aside"

    def rounding_groups(self) -> dict[tuple[str | None, str], list[Finding]]:
        groups: dict[tuple[str | None, str], list[Finding]] = {}
        for finding in self.findings:
            if not finding.fault:
                groups.setdefault((finding.operator, finding.explanation), []).append(finding)
        return groups

    def _rounding(self) -> Iterator[Line]:
        if groups := self.rounding_groups():
            yield "\nRounding", "heading"
        for (operator, explanation), members in groups.items():
            count = f"{len(members)} × " * (len(members) > 1)
            yield f"  {count}{operator}: {explanation}", "text"

    def __str__(self) -> str:
        return "\n".join(line for line, _ in self.lines())


def _fault_lines(number: int, finding: Finding, with_b: bool) -> Iterator[Line]:
    place = f" in {finding.operator}" if finding.operator else ""
    yield f"\n{number}. {finding.cause}{place}{' (proved)' * finding.proved}", "heading"
    rows = {
        "A" if with_b else "layer": finding.a_tensor,
        "B": finding.b_tensor if with_b else None,
        "cause": finding.explanation,
        "error": f"on the same input, {finding.error}" if finding.error else None,
        "fix": finding.fix,
    }
    yield from row_lines(rows)
