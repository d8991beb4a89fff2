from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.cli.parsing import parse_state
from samebits.loader import Source

if TYPE_CHECKING:
    from samebits.tools.bench.report import BenchmarkReport

_NAME_WIDTH = 40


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
    if json:
        display.print_json(report.to_json())
    else:
        _show(report)


def _show(report: BenchmarkReport) -> None:
    if report.kernels:
        detail = "candidate" if report.gpu else ">of limit"
        display.table(
            [">time", ">share", detail, "operators", "result", "source"],
            (
                [
                    display.duration(kernel.seconds),
                    f"{kernel.share:.1%}",
                    (kernel.candidate or "")
                    if kernel.of_limit is None
                    else f"{kernel.of_limit:.0%}",
                    kernel.operators[:_NAME_WIDTH],
                    kernel.result,
                    "".join(kernel.sources[:1])[:_NAME_WIDTH],
                ]
                for kernel in report.kernels
            ),
        )
        display.say()
    if report.gpu:
        times = (x for x in asdict(report.gpu).items() if x[1] or x[0] != "cpu")
        display.say(", ".join(f"{name} {display.duration(seconds)}" for name, seconds in times))
    rows = [
        [f"samebits ({report.isa or report.backend})", display.duration(report.seconds), "", ""]
    ]
    for peer in report.peers:
        timed = [display.duration(peer.seconds), f"{peer.ratio:.2f}×"] if peer.seconds else ["", ""]
        rows.append([peer.name, *timed, peer.failure or f"outputs within {peer.error:.2%}"])
    display.table(
        [display.counted(report.threads, "thread"), ">median", ">ratio" * bool(report.peers), ""],
        rows,
    )
