from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.cli.parsing import parse_state
from samebits.files import check_not_an_input
from samebits.loader import Source

if TYPE_CHECKING:
    from samebits.tools.run import RunReport


@with_option_groups
def run(
    model: options.Model,
    inputs: InputOptions,
    state: options.State = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    backend: options.Backend = "cpu",
    threads: options.Threads = None,
    fallback: Annotated[
        bool, Option("--fallback", help="Run unsupported nodes in ONNX Runtime or LiteRT.")
    ] = False,
    seed: options.Seed = None,
    labels: options.Labels = None,
    output: Annotated[Path | None, options.output("An .npz file for the outputs.")] = None,
    json: options.Json = False,
) -> None:
    """Run a model, and print a summary and a hash of each output.

    With --labels, it also shows the top five classes.
    """
    source, fed_back = Source(model, numerics, floats).for_signature(signature), parse_state(state)
    if output:
        check_not_an_input(output, inputs.files)
    report = samebits.run(
        source,
        output,
        inputs=inputs.arrays(source.interface, fed_back),
        shapes=inputs.shapes,
        constants=inputs.constants,
        state=fed_back,
        backend=backend,
        threads=threads,
        fallback=fallback,
        seed=seed or 0,
        labels=labels or (),
    )
    display.remarks(warnings=report.warnings)
    if json:
        display.print_json(report.to_json())
    else:
        _show(report)


def _show(report: RunReport) -> None:
    display.table(
        ["output", "type", ">min", ">max", ">mean", "hash"],
        (
            [
                y.info.name,
                f"{y.info.dtype.name}{list(y.info.shape or ())}",
                *(f"{figure:.6g}" for figure in (y.min, y.max, y.mean)),
                y.hash,
            ]
            for y in report.outputs
        ),
    )
    for top in (y.top for y in report.outputs if y.top):
        display.say()
        rows = ([x.index, f"{x.score:.4g}", x.label] for x in top)
        display.table([">class", ">score", "label"], rows)
