from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from samebits.cli import display
from samebits.cli.options import Json, ModelPath, Numerics, ShapeOptions, with_option_groups
from samebits.compiler import Source, to_tosa
from samebits.errors import InputError
from samebits.inputs.checking import open_inputs
from samebits.inputs.files import default_shape
from samebits.ir import format_graph


@with_option_groups
def inspect(
    model: ModelPath,
    fixed: ShapeOptions,
    numerics: Numerics = None,
    ir: Annotated[bool, Option("--ir", help="Print the layers, and the TOSA program.")] = False,
    json: Json = False,
) -> None:
    """Show a model's interface, operators, work and memory, or what in it is unsupported."""
    from samebits.inspection import costs, operator_counts

    source = Source(model, numerics)
    parsed, constants = source.model, fixed.constants(source.model)
    inputs = open_inputs(parsed, fixed.shapes, constants)
    report: dict[str, Any] = {
        "format": parsed.format,
        "numerics": source.profile.name,
        "inputs": [display.tensor_json(info) for info in inputs],
        "outputs": [display.tensor_json(info) for info in parsed.outputs],
    }
    if not json:
        display.say(f"{model}: {parsed.format}, with {source.profile.name} numerics\n")
        sides = (("input", inputs), ("output", parsed.outputs))
        display.table(["", "name", "type"], ([side, x.name, x] for side, xs in sides for x in xs))
    try:
        graph = parsed.read({info.name: default_shape(info) for info in inputs}, constants)
    except InputError as error:  # the interface is worth showing even so
        display.note(f"There is no more to say yet: {error}")
        return display.print_json(report) if json else None

    lowered = to_tosa(graph, source.profile)
    needs = costs(lowered)
    report |= {"layers": operator_counts(graph), "operators": operator_counts(lowered)}
    report |= asdict(needs) | {"notices": graph.notices}
    if ir:
        report["ir"] = {"layers": format_graph(graph), "tosa": format_graph(lowered)}
    for notice in graph.notices:
        display.note(f"warning: {notice}")
    if json:
        return display.print_json(report)
    display.say()
    for title, key in (("layers", "layers"), ("TOSA", "operators")):
        display.say(f"{title}: " + ", ".join(f"{name} {n}" for name, n in report[key].items()))
    display.say(f"work: {needs.macs:,} multiply-adds in {needs.kernels} kernels")
    memory = {"weights": needs.weights, "arena": needs.arena, "state": needs.state}
    display.say(
        "memory: " + ", ".join(f"{use} {display.size(n)}" for use, n in memory.items() if n)
    )
    for title, text in report.get("ir", {}).items():
        display.say(f"\n{title} {text}")
    return None
