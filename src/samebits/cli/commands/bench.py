from __future__ import annotations

from typing import Annotated

from typer import Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.cli.parsing import parse_state
from samebits.loader import Source


@with_option_groups
def bench(
    model: options.Model,
    inputs: InputOptions,
    vs: Annotated[bool, Option("--vs", help="Time the installed peers too, interleaved.")] = False,
    state: options.State = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    backend: options.Backend = "cpu",
    threads: options.Threads = 1,
    seconds: Annotated[float, Option(help="How long to measure for.")] = 2,
    json: options.Json = False,
) -> None:
    """Measure latency, and the time in each layer."""
    source, fed_back = Source(model, numerics, floats).for_signature(signature), parse_state(state)
    report = samebits.bench(
        source,
        inputs=inputs.arrays(source.interface, fed_back),
        shapes=inputs.shapes,
        constants=inputs.constants,
        state=fed_back,
        backend=backend,
        threads=1 if threads is None else threads,
        vs=vs,
        seconds=seconds,
    )
    display.result(report, json)
