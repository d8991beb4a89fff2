from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import samebits
from samebits.backends.toolchain import cache
from samebits.cli import display, options
from samebits.cli.groups import DataOptions, with_option_groups
from samebits.cli.parsing import parse_state

if TYPE_CHECKING:
    from samebits.tools.evaluate.report import EvaluationReport, ModelResult


@with_option_groups
def eval(
    models: Annotated[
        list[str], Argument(metavar="MODEL[@RUNNER]", help="Each is compared with the first.")
    ],
    data: Annotated[Path, options.DATA],
    given: DataOptions,
    labels: options.Labels = None,
    save_worst: Annotated[
        Path | None, Option(metavar="DIR", help="For the worst samples. By default, the cache.")
    ] = None,
    state: options.State = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    json: options.Json = False,
) -> None:
    """Measure accuracy on a data set, and how often models or runners disagree."""
    report = samebits.evaluate(
        models,
        data,
        preprocessing=given.preprocessing,
        labels=labels or (),
        shapes=given.shapes,
        constants=given.constants,
        save_worst=save_worst or (_cached_samples() if models[1:] else None),
        state=parse_state(state),
        signature=signature,
        numerics=numerics,
        floats=floats,
        jobs=given.jobs,
        scheduler=given.scheduler,
    )
    display.remarks(report.notices)
    display.left_out(report.unreadable)
    plugins = (f"--plugin={path}" for path in given.plugin or ())
    report = replace(report, diff_options=(*report.diff_options, *plugins))
    if json:
        display.print_json(report.to_json())
    else:
        _show(report)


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


def _share(count: int | None, total: int) -> str:
    return "" if count is None else f"{count} ({count / total:.1%})"


def _show(report: EvaluationReport) -> None:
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

    display.say(f"{display.sample_count(report.samples, report.unreadable)}.")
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
            display.say(f"The worst samples for {result.name}:", "bold")
            for x in result.agreement.worst:
                flipped = ", and another class" if x.flipped else ""
                display.say(f"  {x.name}: {x.largest_difference:.3g} apart{flipped}")
                if command := report.diff_command(result, x):
                    display.say(f"    {command}", "dim")
