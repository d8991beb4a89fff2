from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import samebits
from samebits.cli import BAD_INPUT, display, options
from samebits.cli.groups import ModelOptions, with_option_groups
from samebits.cli.parsing import parse_state
from samebits.ir.floats import PORTABLE

if TYPE_CHECKING:
    from samebits.tools.inspect.report import GpuPlacement, InspectionReport, ProgramFacts

_MAX_OPERATORS, _NAME_WIDTH = 4, 32


@with_option_groups
def inspect(
    model: options.Model,
    fixed: ModelOptions,
    state: options.State = None,
    signature: options.Signature = None,
    numerics: options.Numerics = None,
    floats: options.Floats = None,
    backend: options.Backend = "cpu",
    ir: Annotated[bool, Option("--ir", help="Print the layers, and the TOSA program.")] = False,
    json: options.Json = False,
) -> None:
    """Show a model's interface, operators, work, memory and TOSA needs, or what is unsupported."""
    report = samebits.inspect(
        model,
        shapes=fixed.shapes,
        constants=fixed.constants,
        state=parse_state(state),
        signature=signature,
        numerics=numerics,
        floats=floats,
        backend=backend,
        ir=ir,
    )
    if json:
        display.print_json(report.to_json())
    else:
        contract = " and portable floats" * (report.floats == PORTABLE)
        display.say(f"{model}: {report.format}, with {report.numerics} numerics{contract}\n")
        _show_interface(report)
        if report.program:
            _show_program(report.program)
    if report.program:
        display.remarks(warnings=report.program.notices)
    elif report.unknown:
        display.remarks([f"the work and the memory are not known, since {report.unknown}"])
    else:
        display.note(f"error: {report.unsupported}")
        raise Exit(BAD_INPUT)


def _counts(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in operators.items()) or "none"


def _show_interface(report: InspectionReport) -> None:
    outputs, sizes = list(report.outputs), report.output_sizes
    if sizes and not report.can_resize:
        outputs = [replace(y, shape=sizes.shapes[y.name]) for y in outputs]
    display.interface(report.inputs, outputs)
    if report.state:
        display.say()
        display.table(["state", "from", "type"], ([x.name, y.name, x] for x, y in report.state))
    for name, shape in sizes.shapes.items() if sizes and report.can_resize else ():
        display.say(f"\nafter a resize, {name!r} is [{','.join(map(str, shape))}]")
    if sizes and sizes.conditions:
        display.say(f"\nthe outputs have these sizes where {' and '.join(sizes.conditions)}")
    display.say(f"\noperators: {_counts(report.source_operators)}")


def _show_program(program: ProgramFacts) -> None:
    display.say(f"layers: {_counts(program.layers)}")
    display.say(f"TOSA: {_counts(program.operators)}")
    verdict = "not possible:" if isinstance(program.tosa, str) else "needs"
    display.say(f"as a TOSA 1.0 file: {verdict} {program.tosa}")
    display.say(f"work: {program.macs:,} multiply-adds in {program.kernels} kernels")
    memory = {"weights": program.weights, "arena": program.arena, "state": program.state}
    used = (f"{use} {display.size(size)}" for use, size in memory.items() if size)
    display.say(f"memory: {', '.join(used) or 'none'}")
    if program.gpu:
        _show_placement(program.gpu)
    for title, text in (program.ir or {}).items():
        display.say(f"\n{title} {text}")


def _show_placement(placement: GpuPlacement) -> None:
    kind = "" if placement.is_gpu else ", which is not a GPU"
    display.say(f"\ndevice: {placement.device} (driver {placement.driver}){kind}")
    if placement.lacks:
        display.say(f"lacks: {', '.join(placement.lacks)}")
    display.table(
        ["on", ">kernels", ">to gpu", ">from gpu", "first layer", "operators", "why"],
        (
            [
                part.where,
                part.kernels,
                display.size(part.bytes_to_device),
                display.size(part.bytes_from_device),
                "".join(part.layers[:1])[:_NAME_WIDTH],
                " ".join(part.operators[:_MAX_OPERATORS])
                + " ..." * (len(part.operators) > _MAX_OPERATORS),
                part.reason,
            ]
            for part in placement.parts
        ),
    )
