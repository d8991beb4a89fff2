"""What `check` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samebits.tools.diagnose.report.text import note_lines, row_lines, some_of
from samebits.tools.reports import Line, Report, Style, json_object

TFLITE = ("litert", "litert-opt", "litert-ref", "micro")


@dataclass(frozen=True)
class Hazard:
    """A reason why a model may not give the same answer everywhere.

    Attributes:
        tensor: the output of the layer at risk, or None for the whole model.
        explanation: the text that all hazards of this kind share. `detail` is this one's own.
        runners: those that it affects. Empty means all.
        repairable: whether `--fix` removes it.
    """

    cause: str
    tensor: str | None
    explanation: str
    fix: str
    detail: str = ""
    runners: tuple[str, ...] = ()
    repairable: bool = False


@dataclass(frozen=True)
class CheckReport(Report):
    """`hazards` are those of the model as it was given. `repaired` were removed in the copy."""

    model: str
    runner: str | None
    hazards: tuple[Hazard, ...]
    repaired: tuple[Hazard, ...] = ()
    written: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def remaining(self) -> tuple[Hazard, ...]:
        return tuple(hazard for hazard in self.hazards if hazard not in self.repaired)

    def to_json(self) -> dict[str, Any]:
        return json_object(self)

    def lines(self) -> Iterator[Line]:
        count, target = len(self.hazards), f" for {self.runner}" if self.runner else ""
        style: Style = "bad" if self.remaining else "good"
        yield f"{count or 'No'} hazard{'s' * (count != 1)}{target} in {self.model}", style
        groups: dict[tuple[str, str], list[Hazard]] = {}
        for hazard in self.hazards:
            groups.setdefault((hazard.cause, hazard.explanation), []).append(hazard)
        for (cause, explanation), members in groups.items():
            first = members[0]
            places = [f"{x.tensor}{f' ({x.detail})' * bool(x.detail)}" for x in members if x.tensor]
            yield f"\n{cause}{' (repaired)' * (first in self.repaired)}", "heading"
            fix = "" if first in self.repaired else first.fix
            yield from row_lines({"at": some_of(places), "cause": explanation, "fix": fix})
        if self.written:
            yield f"\nWrote {self.written}, with {len(self.repaired)} repaired.", "text"
        yield from note_lines(self.notes)
