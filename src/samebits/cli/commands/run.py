from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.cli.parsing import parse_state
from samebits.files import check_not_an_input
from samebits.loader import Source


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
    display.result(report, json)
