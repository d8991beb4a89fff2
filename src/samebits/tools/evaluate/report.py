"""What an evaluation found."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.inputs.samples import Unreadable
from samebits.tools.reports import Block, Report, TextTable, json_object, sample_count


@dataclass(frozen=True)
class WorstSample:
    """`input` is a file with the first model's inputs, if they were saved."""

    index: int
    name: str
    flipped: bool
    largest_difference: float
    input: Path | None


@dataclass(frozen=True)
class Agreement:
    """How closely a model agrees with the first one, measured on dequantised values.

    Attributes:
        identical: the samples on which every output is the same. On the others it is `different`.
        flips: those on which the best class differs, or None if the model is no classifier.
        sqnr: for each output of the first model, the ratio of signal to difference in decibels.
        worst: flips first, and then by the largest difference.
    """

    identical: int
    different: int
    flips: int | None
    largest_difference: float
    sqnr: Mapping[str, float]
    worst: tuple[WorstSample, ...]


@dataclass(frozen=True)
class ModelResult:
    """`correct` of the `labelled` samples were right.

    `correct` is None where there are none, or where the labels cannot be the model's classes.
    `with_nan` counts the samples for which an output holds NaN. Such scores predict no class.
    """

    model: str
    runner: str
    correct: int | None
    labelled: int
    agreement: Agreement | None
    with_nan: int = 0

    @property
    def name(self) -> str:
        return f"{self.model}@{self.runner}"

    @property
    def accuracy(self) -> float | None:
        return None if self.correct is None else self.correct / self.labelled


@dataclass(frozen=True)
class EvaluationReport(Report):
    """The result of `samebits.evaluate`. `samples` does not count the `unreadable` ones.

    `classes` lists the subfolders by number, where nothing but their sorted order numbered them.
    `diff_options` are those that `diff` needs to run the models as they were run here.
    """

    samples: int
    results: tuple[ModelResult, ...]
    unreadable: tuple[Unreadable, ...]
    notices: tuple[str, ...]
    classes: tuple[str, ...] = ()
    diff_options: tuple[str, ...] = ()

    def diff_command(self, result: ModelResult, sample: WorstSample) -> str | None:
        """The command that diagnoses one of a model's worst samples, if that was saved."""
        if sample.input is None:
            return None
        arguments = self.results[0].name, result.name, "--input", str(sample.input)
        return shlex.join(["samebits", "diff", *arguments, *self.diff_options])

    def to_json(self) -> dict[str, Any]:
        def agreement(result: ModelResult) -> dict[str, Any] | None:
            if not (found := result.agreement):
                return None
            worst = [json_object(x, diff=self.diff_command(result, x)) for x in found.worst]
            return json_object(found, worst=worst)

        return json_object(
            samples=self.samples,
            results=[
                json_object(x, accuracy=x.accuracy, agreement=agreement(x)) for x in self.results
            ],
            classes=self.classes,
            unreadable=self.unreadable,
            notices=self.notices,
        )

    def lines(self) -> Iterator[Block]:
        def row(x: ModelResult) -> dict[str, str]:
            cells = {
                "model": x.model,
                "runner": x.runner,
                ">correct": _share(x.correct, x.labelled),
            }
            cells[">with NaN"] = _share(x.with_nan or None, self.samples)
            if agreement := x.agreement:
                cells[">identical"] = _share(agreement.identical, self.samples)
                cells[">different"] = str(agreement.different)
                cells[">top-1 flips"] = _share(agreement.flips, self.samples)
                cells[">largest difference"] = f"{agreement.largest_difference:.3g}"
                cells[">least SQNR"] = f"{min(agreement.sqnr.values()):.1f} dB"
            return cells

        yield f"{sample_count(self.samples, self.unreadable)}."
        if 0 < (labelled := max(x.labelled for x in self.results)) < self.samples:
            yield f"{labelled} of them have a label."
        rows = list(map(row, self.results))
        headings = [key for key in rows[-1] if any(cells.get(key) for cells in rows)]
        yield TextTable(headings, ([cells.get(key, "") for key in headings] for cells in rows))
        if len(rows) == 1 and not labelled:
            yield "There is no class to check. Add labels, or a second model to compare with."
        for result in self.results:
            if result.agreement and result.agreement.worst:
                yield ""
                yield f"The worst samples for {result.name}:", "heading"
                for x in result.agreement.worst:
                    flipped = ", and another class" if x.flipped else ""
                    yield f"  {x.name}: {x.largest_difference:.3g} apart{flipped}"
                    if command := self.diff_command(result, x):
                        yield f"    {command}", "aside"


def _share(count: int | None, total: int) -> str:
    return "" if count is None else f"{count} ({count / total:.1%})"
