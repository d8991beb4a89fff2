"""Quantising weights and activations: observe, plan, write the file, and measure it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.content import Content, release_heap
from samebits.errors import InputError, UnsupportedError
from samebits.errors.advice import advice
from samebits.inputs.datasets import DataSet
from samebits.inputs.samples import advising_image_size
from samebits.ir import Array, Node
from samebits.runners.isolation import stop_large_children
from samebits.tools.convert.free_sizes import free_dimensions, notices_of_fixed
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.quantize.data_passes import DataPasses
from samebits.tools.quantize.free_sizes import freed, layers_with_varying_constants
from samebits.tools.quantize.measuring import ErrorTask
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec, OneSizeError, layer_name
from samebits.tools.quantize.planner import Planner
from samebits.tools.quantize.precision import multiply_adds
from samebits.tools.quantize.report import (
    LayerReport,
    OutputReport,
    QuantizationReport,
)
from samebits.tools.quantize.request import QuantizeRequest
from samebits.tools.quantize.search import Candidate, Search
from samebits.tools.quantize.selection import PRODUCTS, is_table, named_layers, select
from samebits.tools.quantize.shortfall import shortfall, warnings_for
from samebits.tools.quantize.signatures import with_rest_of_source
from samebits.tools.workers import open_workers

_PACKED = "its weights are packed in fewer bits already"
_VARYING = "it reads a constant that follows the sizes"


class _FixedSizesError(Exception):
    """The work must start again, for a file with no free size. The text says why."""


def quantize_calibrated(
    request: QuantizeRequest, dataset: DataSet, keep_sensitive: int
) -> tuple[QuantizationReport, Content]:
    """The report has a `failure` if the file falls short."""
    request.builder.warn_of_large_images(dataset.samples())
    first = request.first_inputs(dataset)
    spec = NetworkSpec(
        request.source.self_contained(),
        request.inputs,
        {name: x.shape for name, x in first.items()},
        free_dimensions(request.source.model, request.inputs, request.shapes),
        request.frozen,
        request.preprocessing,
        request.settings.dtype.bits,
        keeps_packed=request.settings.may_widen,
        samples_vary=True,
    )
    of_file, of_samples = list[str](), list[str]()
    while True:  # each error gives up what caused it, so neither comes twice
        try:
            with advising_image_size(request.builder, dataset.samples()):
                report, content = _quantized(request, dataset, first, spec, keep_sensitive)
            return replace(report, notices=(*of_file, *report.notices, *of_samples)), content
        except _FixedSizesError as error:
            reasons = dict.fromkeys(spec.dimensions, str(error))
            of_file = notices_of_fixed(reasons, spec.shapes, spec.dimensions)
            spec = replace(spec, dimensions={})
        except OneSizeError as error:
            of_samples = [_notice_of_one_size(str(error), dataset)]
            spec = replace(spec, samples_vary=False)


def _notice_of_one_size(reason: str, dataset: DataSet) -> str:
    resized = "Images were resized to them. " * any(x.is_image for x in dataset.samples({0}))
    step = advice("set others with --shape")
    return f"only the first sample's sizes were used, since {reason}. {resized}{step}".strip()


def _quantized(
    request: QuantizeRequest,
    dataset: DataSet,
    first: Mapping[str, Array],
    spec: NetworkSpec,
    keep_sensitive: int,
) -> tuple[QuantizationReport, Content]:
    source, settings = request.source, request.settings
    if spec.dimensions and (reason := settings.conversion.why_sizes_are_fixed):
        raise _FixedSizesError(reason)
    network = FloatNetwork(spec)
    _check_is_float(network)
    if network.graph.states and not settings.format.has_state:
        raise UnsupportedError(
            f"a quantised {settings.format.conversion.title} file cannot have state that is kept "
            "between runs. Write a .tflite file, and `convert` that."
        )
    if network.graph.states and spec.dimensions:
        raise _FixedSizesError("the model has state")
    untouched = dict.fromkeys(network.packed, _PACKED)
    if settings.may_widen:
        untouched |= dict.fromkeys(layers_with_varying_constants(network), _VARYING)
    named = dict.fromkeys(named_layers(network, request.keep_float), "it was named")

    with open_workers(request.jobs, request.scheduler) as workers:
        passes = DataPasses(network, dataset, workers)
        planner = Planner(passes, settings, named, untouched)
        search = Search(passes, planner, first)
        found = search.best(keep_sensitive)
        plan, file, is_good = found.plan, found.file, found.sqnr >= settings.required_sqnr
        if not is_good and _VARYING in untouched.values():  # those could then be equalised
            raise _FixedSizesError("the file is too inexact otherwise")
        is_probed = keep_sensitive or not is_good or search.integer_sqnr is not None
        sensitivities = search.sensitivity.by_layer() if is_probed else {}
        planner.finish()
        release_heap()
        if is_good:
            file = file if passes.other_shapes else freed(network, plan, file, first)
            file = with_rest_of_source(request, file)
        stop_large_children()
        unmeasured = None if file.content is found.file.content else file
        deviations = passes.measure("measuring", ErrorTask(network, plan, plan.layers, unmeasured))

    outputs = zip(network.graph.outputs, deviations[len(plan.layers) :] or found.outputs)
    integer = (y.node for at in plan.layers if (y := network.tensors[at]).node)
    products = sum(map(multiply_adds, network.graph.nodes))
    report = QuantizationReport(
        path=request.path,
        size=len(file.content),
        inputs=file.signature.inputs,
        outputs=file.signature.outputs,
        samples=dataset.count - len(passes.unreadable),
        unreadable=tuple(sorted(passes.unreadable)),
        layers=tuple(_layer_reports(planner, found, deviations, sensitivities)),
        runner=file.runner,
        errors=tuple(OutputReport(name, x.sqnr, x.largest) for name, x in outputs),
        warnings=tuple(warnings_for(planner, found)),
        notices=(*dataset.notices, *request.builder.notices(dataset.samples()), *file.notices),
        judged=len(passes.judging),
        held_out=passes.judging.isdisjoint(passes.fitted),
        integer_share=sum(map(multiply_adds, integer)) / max(products, 1),
        integer_sqnr=search.integer_sqnr,
        source_size=sum(path.stat().st_size for path in source.files) or len(source.content),
        failure=None if is_good else shortfall(network, found, sensitivities),
    )
    return report, file.content


def _check_is_float(network: FloatNetwork) -> None:
    products = [node for node in network.graph.nodes if isinstance(node.op, PRODUCTS)]
    if any(x.quantization for node in products for x in node.inputs):
        raise InputError("the model is quantised already. Pass the float one, or use `convert`.")
    lowered = tosa.Conv | tosa.DepthwiseConv | tosa.MatMul
    if not products and any(isinstance(node.op, lowered) for node in network.graph.nodes):
        raise InputError("a TOSA program has no layers left to quantise. Pass its source model.")
    if not any(node.output.dtype.is_float for node in products):
        raise InputError(
            "the model has no float convolution or matrix product outside loops and branches, "
            "so there is nothing to quantise. Pass a float model, or use `convert`."
        )


def _layer_reports(
    planner: Planner,
    found: Candidate,
    deviations: Sequence[Deviation],
    sensitivities: Mapping[Node, float],
) -> Iterator[LayerReport]:
    network, plan = planner.network, found.plan
    measured = dict(zip(plan.layers, deviations))
    _, reasons = select(network, planner.stats, found.precision.kept)
    for node in network.graph.nodes:
        at = network.positions.get(y := node.outputs[0])
        only_moves = isinstance(node.op, tosa.Movement) and not isinstance(node.op, tosa.Concat)
        if at is None or (only_moves and not is_table(node)):
            continue
        q, sqnr = (plan.scales[at], measured[at].sqnr) if at in measured else (None, None)
        is_narrow = any(x.quantization for x in plan.constants.get(at, {}).values())
        yield LayerReport(
            layer_name(y),
            node.op.name,
            q,
            sqnr,
            sensitivities.get(node),
            reasons.get(node),
            is_narrow,
        )
