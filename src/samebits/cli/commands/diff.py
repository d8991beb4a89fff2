from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.files import check_not_an_input


@dataclass(frozen=True)
class DiffInputOptions(InputOptions):
    data: Annotated[Path | None, options.DATA] = None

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
        Argument(metavar="B[@RUNNER]", help="Without it, every runner of A is compared."),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Calls of a stateful model. By default, up to 32.")
    ] = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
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
    json: options.Json = False,
) -> None:
    """Find where two models or runtimes disagree, name the cause, and prove it.

    Runners: reference, cpu, gpu, auto, onnxruntime, onnxruntime-exact, onnxruntime-plain, litert,
    litert-opt, litert-ref, micro, torch, jax, tosa-ref and dump:DIR. With --data, the worst samples
    are diagnosed.
    """
    from samebits.tools.diagnose.capture.sides import RunSpec
    from samebits.tools.diagnose.compare.signatures import for_signature

    first = RunSpec.parse(a, None, numerics, floats)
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
        constants=inputs.constants,
        dump_form=dump_form,
        timeout=timeout,
    )
    for_model, for_inputs = inputs.spelled()
    for_model += ["--signature", signature] if signature else []
    arithmetic = [f"--{name}={x}" for name, x in (("numerics", numerics), ("floats", floats)) if x]
    report = report.from_command(context.obj.arguments, for_model, for_inputs, arithmetic)
    if not json:  # first, so that a file that cannot be written does not cost the answer
        display.show(report.lines(layers))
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
