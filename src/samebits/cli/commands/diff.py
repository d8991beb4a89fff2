from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import samebits
from samebits.cli import display
from samebits.cli.options import Floats, InputOptions, Json, with_option_groups
from samebits.files import check_not_an_input

_COLOURS = {
    "identical": "bold green",
    "rounding": "bold yellow",
    "inconclusive": "bold magenta",
    "diverged": "bold red",
}


@dataclass(frozen=True)
class DiffInputOptions(InputOptions):
    data: Annotated[
        Path | None,
        Option("--data", metavar="DATA", help="A data set, as for eval. The worst samples count."),
    ] = None

    @property
    def has_source(self) -> bool:
        return bool(self.input or self.data)


@with_option_groups
def diff(
    context: Context,
    a: Annotated[str, Argument(metavar="A[@RUNNER]", help="A model, and what runs it.")],
    inputs: DiffInputOptions,
    b: Annotated[
        str | None,
        Argument(metavar="[B[@RUNNER]]", help="Without it, every runner of A is compared."),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Calls of a stateful model. By default, up to 32.")
    ] = None,
    signature: Annotated[
        str | None, Option(metavar="KEY", help="Compare only this signature.")
    ] = None,
    floats: Floats = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page.")] = None,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="Write the first faulty layer alone.")
    ] = None,
    dump_form: Annotated[
        str | None, Option(metavar="FORM", help="Such as channels-first, if a dump is in doubt.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="List every layer's error.")] = False,
    exact: Annotated[bool, Option("--exact", help="Fail on rounding too.")] = False,
    timeout: Annotated[float, Option(help="Seconds after which a runtime has hung.")] = 120,
    json: Json = False,
) -> None:
    """Find where two models or runtimes disagree, name the cause, and prove it.

    Runners: reference, cpu, gpu, onnxruntime, litert, litert-opt, litert-ref, micro, torch, jax
    and dump:DIR.
    """
    from samebits.tools.diagnose.capture.sides import RunSpec
    from samebits.tools.diagnose.compare.signatures import for_signature

    first = RunSpec.parse(a, floats=floats)
    model = (for_signature(first, signature) if signature else first).source.model
    for target in filter(None, (html, repro and repro / "input.npz")):
        check_not_an_input(target, inputs.files)
    arrays = inputs.arrays(model) if inputs.input else None
    report = samebits.diff(
        first,
        b,
        inputs=arrays,
        data=inputs.data,
        preprocessing=inputs.preprocessing if inputs.data else None,
        steps=steps,
        signature=signature,
        shapes=inputs.shapes,
        constants=inputs.constants(model),
        dump_form=dump_form,
        timeout=timeout,
    )
    report = report.from_command(context.obj.arguments, *inputs.spelled())
    if not json:  # first, so that a file that cannot be written does not cost the answer
        display.report(report.lines(layers), _COLOURS[report.verdict])
    if html:
        report.write_html(html)
        display.note(f"wrote {html}")
    if repro:
        written = ", ".join(map(str, report.write_repro(repro)))
        display.note(f"wrote {written}" if written else "there is no faulty layer to write")
    if json:
        display.print_json(report.to_json())
    if report.verdict in ("diverged", "inconclusive") or (exact and report.verdict == "rounding"):
        raise Exit(1)
