"""The `check` function, which collects the hazards that apply to a model and a runner."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from numpy.typing import ArrayLike

from samebits.content import Content
from samebits.errors import InputError, UnsupportedError
from samebits.files import StrPath, check_not_an_input, write_file
from samebits.formats import write_model
from samebits.ir import Graph
from samebits.loader import ModelSource, Source
from samebits.progress import Progress
from samebits.runners import RUNNERS, Job, RunFailure, Runner, execute, runner_named
from samebits.tools.diagnose.capture.sizes import SizedModel, guess_note
from samebits.tools.diagnose.check import ranges
from samebits.tools.diagnose.check.batches import batch_hazards
from samebits.tools.diagnose.check.biases import BiasHazard, bias_hazards, repaired
from samebits.tools.diagnose.check.float16 import float16_hazards
from samebits.tools.diagnose.check.hazard import CheckReport, Hazard
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.public import public_function


@public_function("checking")
def check(
    model: ModelSource | Source,
    runner: str | None = None,
    *,
    float16: bool = False,
    fix: StrPath | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    signature: str | None = None,
    progress: Progress | None = None,
) -> CheckReport:
    """Find the portability hazards of a model.

    Args:
        runner: keep to what affects this runner, and add what it lacks. An ONNX model is checked
            for a TFLite runner in the form that `convert` would give it.
        float16: its float32 layers are to run in float16, as GPUs and NPUs often run them.
        fix: where to write a copy without the hazards whose repair is certain.
        shapes, constants: as for `Session`, where the model cannot be read without them.
        signature: the TFLite signature whose layers to check. By default, the first.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    source = Source.of(model).for_signature(signature)
    if fix is not None:
        check_not_an_input(fix, source.files)
    is_tflite = RUNNERS["litert"].reads(source.model)
    converting = runner in RUNNERS and RUNNERS[runner].format == "tflite" and not is_tflite
    format = "tflite" if converting else source.model.format
    target = runner_named(runner, format) if runner else None

    notes: list[str] = []
    biases = bias_hazards(source)
    hazards = [found.hazard for found in biases]
    try:
        sized = SizedModel.of(source.model, shapes, constants)
        graph = sized.read()
    except (UnsupportedError, InputError) as error:
        if converting or shapes or constants:
            raise
        notes.append(f"The layers could not be read, so their ranges were not checked: {error}")
        if target and target.package is None and isinstance(error, UnsupportedError):
            hazards.append(Hazard("missing-operator", None, str(error), ""))
    else:
        misread = {hazard.tensor for hazard in hazards}
        hazards += (
            x
            for x in _range_hazards(source, graph, float16)
            if x.tensor not in misread or x.cause != "accumulator-overflow"
        )
        hazards += batch_hazards(source.model, graph, sized.shapes, sized.frozen)
        if sized.guessed:  # a sum over a free axis overflows only from some length on
            notes.append(guess_note(sized.guessed))
    job = Job.of(source)
    if converting:
        from samebits.formats.tflite.writer import write_tflite

        job = Job(write_tflite(source.legalized(graph)).content)
        notes.append("The operators were checked as `samebits convert` would write them.")
    if converting or is_tflite:
        hazards += _kernel_hazards(job.content, runner)
    if target:
        hazards = [x for x in hazards if not x.runners or target.name in x.runners]
        if not any(x.cause in ("missing-operator", "bias-type") for x in hazards):
            hazards += _refusal(target, job, notes)

    name = str(source.path or "the model")
    cured = tuple(found.hazard for found in biases if found.hazard.repairable)
    if fix is None:
        return CheckReport(name, runner, tuple(hazards), notes=tuple(notes))
    _write_repaired(fix, source, biases)
    return CheckReport(name, runner, tuple(hazards), cured, str(fix), tuple(notes))


def _write_repaired(path: StrPath, source: Source, biases: list[BiasHazard]) -> None:
    """With nothing to repair, the copy has the bytes of the model's file."""
    if any(x.hazard.repairable for x in biases) or source.model.dependencies:
        write_model(path, repaired(source, biases), source.files)
    elif source.path and source.path.is_file():  # `content` is the binary form of a text file
        write_file(path, source.path.read_bytes())
    else:  # a pipe can be read only once
        write_file(path, source.content)


def _range_hazards(source: Source, graph: Graph, float16: bool) -> Iterator[Hazard]:
    rules = list(ranges.RULES)
    if not source.model.may_saturate_pairs():
        rules.remove(ranges.pair_saturation)
    network = EditableNetwork(graph, source.profile)
    yield from (x for rule in rules for node in network.nodes.values() for x in rule(node))
    yield from float16_hazards(network, float16)


def _kernel_hazards(content: Content, runner: str | None) -> Iterator[Hazard]:
    from samebits.formats.tflite.listing import operators
    from samebits.tools.diagnose.check import kernels

    for operator in operators(content):
        if runner == "micro" and (lacking := kernels.micro_lacks(operator)):
            yield lacking
        else:
            yield from kernels.quirks(operator)


def _refusal(runner: Runner, job: Job, notes: list[str]) -> Iterator[Hazard]:
    """Asks the runner itself to load the model, which finds what our tables do not list."""
    if runner.package is None or not isinstance(outcome := execute(runner, job, []), RunFailure):
        return
    if outcome.kind == "missing":
        notes.append(f"{runner.name} was not asked to load the model: {outcome.message}")
    else:
        text = f"{runner.title} cannot load the model: {outcome.message}"
        fix = "Export the model without what the runtime names, or choose another runtime."
        yield Hazard(outcome.kind, None, text, fix, runners=(runner.name,))
