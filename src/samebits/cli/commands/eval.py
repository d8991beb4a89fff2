from __future__ import annotations

import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import samebits
from samebits.backends.toolchain import cache
from samebits.cli import display
from samebits.cli.datasets import DataOptions, DataPath, sample_count, show_notices
from samebits.cli.options import Floats, Json, with_option_groups
from samebits.inputs.labels import label_lines, read_labels
from samebits.ir import TensorInfo
from samebits.loader import Source

if TYPE_CHECKING:
    from samebits.tools.evaluate.report import EvaluationReport, ModelResult, WorstSample


@with_option_groups
def eval(
    models: Annotated[
        list[str], Argument(metavar="MODEL[@RUNNER]...", help="Each is compared with the first.")
    ],
    data: DataPath,
    options: DataOptions,
    labels: Annotated[
        Path | None, Option(help="Class names, one a line, which number named classes.")
    ] = None,
    save_worst: Annotated[
        Path | None, Option(metavar="DIR", help="For the worst samples. By default, the cache.")
    ] = None,
    floats: Floats = None,
    json: Json = False,
) -> None:
    """Measure accuracy on a data set, and how often models or runners disagree."""
    from samebits.runners import split_runner

    first = Source(split_runner(models[0])[0]).model
    report = samebits.evaluate(
        models,
        data,
        preprocessing=options.preprocessing,
        labels=_labels(labels, first.outputs[0]) if labels else (),
        shapes=options.shapes,
        constants=options.constants(first),
        save_worst=save_worst or (_cached_samples() if models[1:] else None),
        floats=floats,
        jobs=options.jobs,
        scheduler=options.scheduler,
    )
    show_notices(report.unreadable, report.notices)
    repeated = [  # in the command that diagnoses a sample
        *(f"--const={x}" for x in options.const or ()),
        *(f"--plugin={x}" for x in options.plugin or ()),
        *([f"--floats={floats}"] if floats else ()),
    ]
    if json:
        display.print_json(_document(report, repeated))
    else:
        _show(report, repeated)


def _cached_samples() -> Path | None:
    folder = cache.directory().with_name("samples")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # it may have been there already
    except OSError as error:
        display.note(
            f"warning: cannot keep the worst samples in {folder}: {error.strerror}. "
            "Pass --save-worst DIR."
        )
        return None
    return folder


def _labels(path: Path, scores: TensorInfo) -> list[str]:
    """Checked against the number of classes, where the model declares that."""
    classes = math.prod(size for size in scores.shape or () if isinstance(size, int))
    return read_labels(path, [classes]) if classes > 1 else label_lines(path)


def _name(result: ModelResult) -> str:
    return f"{result.model}@{result.runner}"


def _diff(
    report: EvaluationReport, result: ModelResult, sample: WorstSample, options: list[str]
) -> str | None:
    if sample.input is None:
        return None
    arguments = _name(report.results[0]), _name(result), "--input", str(sample.input)
    return shlex.join(["samebits", "diff", *arguments, *options])


def _document(report: EvaluationReport, options: list[str]) -> dict[str, Any]:
    def agreement(result: ModelResult) -> dict[str, Any] | None:
        if result.agreement is None:
            return None
        worst = [
            asdict(x)
            | {"input": x.input and str(x.input), "diff": _diff(report, result, x, options)}
            for x in result.agreement.worst
        ]
        return asdict(result.agreement) | {"worst": worst}

    return {
        "samples": report.samples,
        "results": [
            asdict(x) | {"accuracy": x.accuracy, "agreement": agreement(x)} for x in report.results
        ],
        "classes": report.classes,
        "unreadable": list(map(asdict, report.unreadable)),
        "notices": report.notices,
    }


def _share(count: int | None, total: int) -> str:
    return "" if count is None else f"{count} ({count / total:.1%})"


def _show(report: EvaluationReport, options: list[str]) -> None:
    def row(x: ModelResult) -> dict[str, str]:
        cells = {"model": x.model, "runner": x.runner, ">correct": _share(x.correct, x.labelled)}
        cells[">with NaN"] = _share(x.with_nan or None, report.samples)
        if agreement := x.agreement:
            cells[">identical"] = _share(agreement.identical, report.samples)
            cells[">different"] = str(agreement.different)
            cells[">top-1 flips"] = _share(agreement.flips, report.samples)
            cells[">largest difference"] = f"{agreement.largest_difference:.3g}"
            cells[">least SQNR"] = f"{min(agreement.sqnr.values()):.1f} dB"
        return cells

    display.say(f"{sample_count(report.samples, report.unreadable)}.")
    if 0 < (labelled := max(x.labelled for x in report.results)) < report.samples:
        display.say(f"{labelled} of them have a label.")
    rows = list(map(row, report.results))
    headings = [key for key in rows[-1] if any(cells.get(key) for cells in rows)]
    display.table(headings, ([cells.get(key, "") for key in headings] for cells in rows))
    if len(rows) == 1 and not labelled:
        display.say("There is no class to check. Add labels, or a second model to compare with.")
    for result in report.results:
        if result.agreement and result.agreement.worst:
            display.say()
            display.say(f"The worst samples for {_name(result)}:", "bold")
            for x in result.agreement.worst:
                flipped = ", and another class" if x.flipped else ""
                display.say(f"  {x.name}: {x.largest_difference:.3g} apart{flipped}")
                if command := _diff(report, result, x, options):
                    display.say(f"    {command}", "dim")
