from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import samebits
from samebits.backends.toolchain import cache
from samebits.cli import display, options
from samebits.cli.groups import DataOptions, with_option_groups
from samebits.cli.parsing import parse_state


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
    display.result(report, json)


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
