from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import samebits
from samebits.cli import display, options
from samebits.cli.groups import InputOptions, with_option_groups
from samebits.files import check_not_an_input
from samebits.loader import Source

if TYPE_CHECKING:
    from samebits.tools.convert import ConversionReport

_LISTED = 8  # of a long list, the terminal shows this many and --json all


@with_option_groups
def convert(
    model: options.Model,
    output: Annotated[Path, options.output("A .tflite, .onnx, .tosa or .mlir file.")],
    inputs: InputOptions,
    io_layout: options.IoLayout = None,
    io_type: options.IoType = None,
    target: Annotated[str | None, options.target("micro. What it cannot run is refused")] = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    signature: options.Signature = None,
    keep_failed: Annotated[
        bool, Option("--keep-failed", help="Write the file even if verification fails.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Convert a model, and verify the result in a real runtime."""
    source = Source(model, numerics, floats)
    check_not_an_input(output, inputs.files)
    arrays = inputs.arrays(source.for_signature(signature).interface)
    try:
        report = samebits.convert(
            source,
            output,
            inputs=arrays,
            shapes=inputs.shapes,
            constants=inputs.constants,
            io_layout=io_layout,
            io_type=io_type,
            target=target,
            numerics=numerics,
            signature=signature,
            keep_failed=keep_failed,
        )
    except samebits.VerificationError as failure:
        report = failure.report
    display.remarks(report.notices)
    if json:
        display.print_json(report.to_json())
    else:
        _show(report, had_inputs=arrays is not None)
    if not report.verification.passed:
        raise Exit(1)


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _LISTED} more"] if items[_LISTED:] else []
    return separator.join(items[:_LISTED] + more)


def _show(report: ConversionReport, had_inputs: bool) -> None:
    display.interface(report.inputs, report.outputs)
    display.say()
    display.say("Operators: " + ", ".join(f"{n} {name}" for name, n in report.operators.items()))
    if report.float_parts:
        display.say("Left in float: " + _some(list(map(repr, report.float_parts)), ", "))
    lines = [
        (f"at {a.sources[0]!r}: " if a.sources else "")
        + a.description
        + (f" (up to {display.counted(a.steps, 'step')})" if a.steps else "")
        for a in report.approximations
    ]
    if lines:
        display.say("Not exact:\n  " + _some(lines, "\n  "))
    display.say()
    checked = report.verification
    if checked.passed:
        display.say(f"Verified: {checked.method}.", "green")
        display.say(f"  {_largest_differences(report)}")
        for c in [c for c in checked.comparisons if c.source_error is not None][:_LISTED]:
            display.say(
                f"  {c.tensor!r} is {c.error:.2g} from a float64 evaluation in the file, "
                f"and {c.source_error:.2g} in the source."
            )
    else:
        display.say(f"Verification failed: {checked.failure}.", "bold red")
        if checked.problem and not had_inputs:
            display.say("If the model refuses random data, pass real inputs with --input.")
    if report.written:
        display.say(f"Wrote {report.path} ({display.size(report.size)}).")
    else:
        display.say("Nothing was written. --keep-failed keeps the file, for `samebits diff`.")


def _largest_differences(report: ConversionReport) -> str:
    comparisons = report.verification.comparisons
    steps, floats = (
        max((c.error for c in comparisons if c.unit == unit), default=0)
        for unit in ("steps", "absolute")
    )
    parts = [display.counted(steps, "step")] * bool(steps) + [f"{floats:.2g}"] * bool(floats)
    tensors = display.counted(len({c.tensor for c in comparisons}), "tensor")
    return f"Largest difference in {tensors}: {', and in floats '.join(parts) or 'none'}."
