"""What `diff` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from samebits.files import StrPath, check_not_an_input, write_file, write_into
from samebits.numerics.float_mode import ieee_mode

Verdict = Literal["identical", "rounding", "diverged"]
Line = tuple[str, Literal["verdict", "heading", "text", "aside"]]

_MEANINGS = {
    "identical": "the outputs are equal, bit for bit",
    "rounding": "no layer differs by more than rounding",
}
_LISTED_FAULTS = 5
_LISTED_NAMES = 6


@dataclass(frozen=True)
class Error:
    """How far apart two tensors are.

    Attributes:
        differing: the share of values that differ at all.
        largest: the largest difference, in real numbers.
        relative: `largest` as a share of the tensor's range.
        steps: `largest` in quantisation steps, or None for floats.
    """

    differing: float = 0.0
    largest: float = 0.0
    relative: float = 0.0
    steps: float | None = None

    def __str__(self) -> str:
        if not self.differing:
            return "no value differs"
        size = f"{self.largest:.3g}"
        if self.steps is not None:
            steps = round(self.steps) if self.steps > 0.95 else round(self.steps, 2)
            size = f"{steps} step{'s' * (steps != 1)}"
        return f"{percent(self.differing)} of the values differ, by up to {size}"


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.095 else f"{100 * share:.2g}%"


@dataclass(frozen=True)
class Finding:
    """One difference, in one layer.

    Attributes:
        cause: a name from docs/diagnosing.md.
        proved: whether one side reproduced the other's values once it was given this cause.
        fault: False for harmless rounding.
        a_tensor, b_tensor: the layer's output, by its name in each file.
        a_layer, b_layer: the names of the nodes that compute it.
        runner: the runner that strays from its own file, or None where the files differ.
        error: between the two sides, when both are given the same input.
        channel_errors: the largest error for each index of the last axis.
        parameters: rows of a name and its value on each side.
    """

    cause: str
    proved: bool
    explanation: str
    fix: str = ""
    fault: bool = True
    a_tensor: str | None = None
    b_tensor: str | None = None
    a_layer: str | None = None
    b_layer: str | None = None
    operator: str | None = None
    runner: str | None = None
    error: Error | None = None
    channel_errors: tuple[float, ...] = field(default=(), repr=False)
    parameters: tuple[tuple[str, str, str], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class LayerError:
    """`alone` is for equal inputs, and `accumulated` is what the two runs really hold."""

    operator: str
    a_tensor: str | None
    b_tensor: str | None
    alone: Error | None
    accumulated: Error | None
    faulty: bool = False


@dataclass(frozen=True)
class OutputError:
    a_tensor: str
    b_tensor: str
    error: Error


@dataclass(frozen=True)
class RunnerOutcome:
    """Runners of one `group` gave the same bits. One that gave none has a `failure` instead."""

    runner: str
    group: int | None = None
    verdict: Verdict | None = None
    error: Error | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Report:
    """The answer of `samebits.diff`. `str(report)` is what the command prints.

    Attributes:
        a, b: each side as `MODEL@RUNNER`.
        findings: the faults in graph order, and then the differences of rounding.
        unaligned: what could not be compared.
        runners: who agrees with whom, when one model was given.
    """

    verdict: Verdict
    a: str
    b: str
    findings: tuple[Finding, ...] = ()
    outputs: tuple[OutputError, ...] = ()
    layers: tuple[LayerError, ...] = field(default=(), repr=False)
    unaligned: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    runners: tuple[RunnerOutcome, ...] = ()
    _sources: tuple[Path, ...] = field(default=(), repr=False)
    _repro: Callable[[], dict[str, bytes]] | None = field(default=None, repr=False, compare=False)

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
        """One self-contained page, with charts."""
        from samebits.tools.diagnose.report.page import render

        check_not_an_input(path, self._sources)
        write_file(path, render(self).encode(errors="replace"))

    @ieee_mode()
    def write_repro(self, folder: StrPath) -> list[Path]:
        """The first faulty layer alone, from each file, and its input. Returns what was written."""
        from samebits.tools.diagnose.compare.repro import earlier_files

        if self._repro is None:
            return []
        files = self._repro()
        paths = [Path(folder, name) for name in files]
        for path in paths:
            check_not_an_input(path, self._sources)
        write_into(folder, files, earlier_files(Path(folder)))
        return paths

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
        groups: dict[int | None, list[RunnerOutcome]] = {}
        for outcome in self.runners:
            groups.setdefault(outcome.group, []).append(outcome)
        failed = groups.pop(None, [])
        names = [" = ".join(x.runner for x in members) for members in groups.values()]
        for name, members in zip(names, groups.values()):
            verdict = (
                "diverged" if any(x.verdict == "diverged" for x in members) else members[0].verdict
            )
            detail = (
                f"{verdict}: {members[0].error}"
                if members[0].group or verdict == "diverged"
                else ""
            )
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


def row_lines(rows: Mapping[str, str | None]) -> Iterator[Line]:
    return ((f"   {name:6} {text}", "text") for name, text in rows.items() if text)


def note_lines(notes: Sequence[str]) -> Iterator[Line]:
    for position, note in enumerate(notes):
        yield "\n" * (position == 0) + f"note: {note}", "aside"


def some_of(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")
