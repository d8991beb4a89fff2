"""`inspect` from start to end: the interface, and then as much more as the shapes allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.operators.plain import multiply_adds
from samebits.codegen.program import build_program
from samebits.errors import InputError, UnsupportedError
from samebits.formats.model import Model, name_of
from samebits.formats.refusals import NeedsSessionError
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.reader import TosaModel
from samebits.formats.tosa.validator import Requirements, validate
from samebits.inputs.checking import checked_constants, sharing_sizes, unfrozen_inputs
from samebits.inputs.files import default_shape
from samebits.inputs.state import state_pairs
from samebits.ir import Graph, format_graph
from samebits.ir.regions import all_nodes
from samebits.loader import ModelSource, Source
from samebits.progress import Progress, activity
from samebits.session.first_state import first_shapes_for
from samebits.tools.inspect.output_sizes import output_sizes
from samebits.tools.inspect.report import GpuPlacement, InspectionReport, ProgramFacts
from samebits.tools.public import public_function


@public_function("inspecting")
def inspect(
    model: ModelSource | Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    signature: str | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    backend: str = "cpu",
    ir: bool = False,
    progress: Progress | None = None,
) -> InspectionReport:
    """Describe a model. One that samebits cannot run is described too, with every reason.

    Args:
        model: a path, or whatever else `Session` takes.
        shapes, constants, state, signature, numerics, floats: as for `Session`.
        backend: with "gpu" or "auto", the report says which kernels the device would run.
        ir: include the text of the layers, and of the TOSA program.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    backend_named(backend)  # refuses a wrong name
    source = Source.of(model, numerics, floats).for_signature(signature)
    file, shapes = source.model, shapes or {}
    frozen = checked_constants(file, constants or {})
    unfrozen = unfrozen_inputs(file, shapes, frozen)
    pairs = state_pairs(file, state or {}, frozen)
    held = {x.name: y.name for x, y in pairs}
    report = InspectionReport(
        name_of(source.path),
        file.format,
        source.profile.name,
        source.floats,
        inputs=tuple(x for x in unfrozen if x.name not in held),
        outputs=tuple(y for y in file.outputs if y.name not in held.values()),
        state=tuple(pairs),
        output_sizes=output_sizes(file, unfrozen, shapes, frozen),
        can_resize=file.can_resize,
        source_operators=_by_frequency(file.operator_names()),
    )
    try:
        sizes = {info.name: default_shape(info) for info in sharing_sizes(file, report.inputs)}
        sizes |= first_shapes_for(source, pairs, report.inputs, shapes, frozen)
        graph = file.read(sizes, frozen)
        lowered = source.to_tosa(graph)
    except InputError as error:
        return replace(report, unknown=str(error))
    except NeedsSessionError:
        return replace(report, unknown="the data decides some sizes.")
    except UnsupportedError as error:
        return replace(report, unsupported=str(error))

    program, placement = build_program(lowered, CpuTarget(GENERIC)), None
    if backend in ("gpu", "auto"):
        placement = _placement(Recipe(source.recipe(sizes, frozen).key, lambda: lowered))
    facts = ProgramFacts(
        layers=operator_counts(graph),
        operators=operator_counts(lowered),
        tosa=_tosa_requirements(file, lowered),
        macs=sum(map(multiply_adds, all_nodes(lowered))),
        kernels=len(program.launches),
        weights=program.weights.size,
        arena=program.arena_size,
        state=program.state.size,
        notices=graph.notices,
        gpu=placement,
        ir={"layers": format_graph(graph), "tosa": format_graph(lowered)} if ir else None,
    )
    return replace(report, program=facts)


def _by_frequency(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def operator_counts(graph: Graph) -> dict[str, int]:
    return _by_frequency(node.op.name for node in all_nodes(graph))


def _tosa_requirements(model: Model, lowered: Graph) -> Requirements | str:
    """What a TOSA file needs, or what the model's export would need, or why it has none."""
    if isinstance(model, TosaModel):
        return model.requirements
    try:
        return validate(export_module(lowered))
    except UnsupportedError as error:
        return str(error)


@activity("probing the device")
def _placement(recipe: Recipe) -> GpuPlacement:
    from samebits.backends.gpu import Placement

    placed = Placement(recipe)
    device = placed.device
    return GpuPlacement(device.name, device.driver, device.is_gpu, device.lacks, placed.partitions)
