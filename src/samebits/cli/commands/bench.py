from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from samebits.cli import display
from samebits.cli.options import (
    Backend,
    Floats,
    InputOptions,
    Json,
    ModelPath,
    Numerics,
    Signature,
    StatePairs,
    with_option_groups,
)
from samebits.cli.placement import show_times
from samebits.inputs.state import parse_state
from samebits.loader import Source
from samebits.progress import activity

if TYPE_CHECKING:
    from samebits.tools.bench.measure import Measurement

_NAME_WIDTH = 40


@with_option_groups
def bench(
    model: ModelPath,
    inputs: InputOptions,
    vs: Annotated[bool, Option("--vs", help="Time the installed peers too, interleaved.")] = False,
    backend: Backend = "cpu",
    numerics: Numerics = None,
    floats: Floats = None,
    signature: Signature = None,
    state: StatePairs = None,
    threads: Annotated[int, Option(help="Threads, for samebits and for each peer.")] = 1,
    seconds: Annotated[float, Option(min=0, help="How long to measure for.")] = 2,
    json: Json = False,
) -> None:
    """Measure latency, and the time in each layer."""
    from samebits.tools.bench.measure import measure

    source = Source(model, numerics, floats).for_signature(signature)
    arrays, constants = inputs.arrays(source.model, state), inputs.constants(source.model)
    with activity("benchmarking"):
        found = measure(
            source,
            arrays,
            constants,
            backend=backend,
            threads=threads,
            versus=vs,
            seconds=seconds,
            is_random=not inputs.input,
            state=parse_state(state or ()),
        )
    if json:
        display.print_json({"backend": backend} | asdict(found))
    else:
        _show(found, backend)


def _show(found: Measurement, backend: str) -> None:
    if found.kernels:
        detail = "candidate" if found.gpu else ">of limit"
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
                for kernel in found.kernels
            ),
        )
        display.say()
    if found.gpu:
        show_times(found.gpu)
    rows = [[f"samebits ({found.isa or backend})", display.duration(found.seconds), "", ""]]
    for peer in found.peers:
        timed = [display.duration(peer.seconds), f"{peer.ratio:.2f}×"] if peer.seconds else ["", ""]
        rows.append([peer.name, *timed, peer.failure or f"outputs within {peer.error:.2%}"])
    display.table([f"{found.threads} thread(s)", ">median", ">ratio" * bool(found.peers), ""], rows)
