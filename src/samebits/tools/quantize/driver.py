"""`quantize` from start to end: observe, plan, write the file, and measure it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from samebits import tosa
from samebits.content import release_heap
from samebits.errors import InputError, UnsupportedError
from samebits.errors.advice import advice
from samebits.files import StrPath, check_not_an_input
from samebits.formats import write_model
from samebits.inputs.checking import checked_constants, unfrozen_inputs
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder
from samebits.ir import Node
from samebits.loader import ModelSource, Source
from samebits.progress import Progress
from samebits.runners.isolation import stop_large_children
from samebits.tools.convert.free_sizes import free_dimensions, keeping_sizes_free
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.evaluate.sample_runner import PortableModel
from samebits.tools.public import public_function
from samebits.tools.quantize.data_passes import DataPasses, first_inputs
from samebits.tools.quantize.free_sizes import with_free_sizes
from samebits.tools.quantize.measuring import ErrorTask
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec, name_of
from samebits.tools.quantize.planner import Planner
from samebits.tools.quantize.planning import uneven_concats
from samebits.tools.quantize.precision import SENSITIVE, multiply_adds
from samebits.tools.quantize.ranges import Method
from samebits.tools.quantize.report import (
    AccuracyError,
    LayerReport,
    OutputReport,
    QuantizationReport,
)
from samebits.tools.quantize.search import Candidate, Search
from samebits.tools.quantize.selection import PRODUCTS, is_table, named_layers, select
from samebits.tools.quantize.settings import GOOD_SQNR, Settings, format_for
from samebits.tools.quantize.weights_alone import quantize_weights
from samebits.tools.workers import open_workers

_NAMED = 5  # layers, in an error
_MORE_KEPT = 3  # layers, as advice
_ACCEPT = "A lower --min-sqnr accepts the file as it is."
_NOT_FINITE = (
    "Only one of the two models gives a NaN or an infinity: leave out samples that have one, "
    "or pass --keep-float for the layers before a root, a division or a logarithm."
)


@public_function("quantising")
def quantize(
    model: ModelSource | Source,
    output: StrPath,
    data: Data | None = None,
    *,
    weights: str | None = None,
    method: Method = "mse",
    percentile: float | None = None,
    activations: str | None = None,
    min_sqnr: float | None = None,
    bias_correction: bool = True,
    keep_float: Sequence[str] = (),
    keep_sensitive: int = 0,
    io_layout: str | None = None,
    io_type: str | None = None,
    target: str | None = None,
    preprocessing: Preprocessing | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    signature: str | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> QuantizationReport:
    """Quantise `model` to the format that the suffix of `output` names, and measure the result.

    Args:
        model: a path, or the contents of a float model file.
        output: a path that ends in .tflite, .tosa or .onnx.
        data: an .npz, a folder, or a dict of arrays with one row for each sample.
        weights: "int8" or "int4" quantises weights alone. That needs no data.
        method: how ranges are chosen: "mse" for the least squared error, "minmax" or "percentile".
        percentile: for that method, the share of values that each end keeps. By default 99.99.
        activations: "int8" or "int16" throughout. By default int8, or float where that is needed.
        min_sqnr: the decibels that each output must reach: 20, or 10 if the type is fixed.
        bias_correction: let the other weights and the bias make up for each weight's rounding.
        keep_float: layers to leave in float, by name or by a pattern such as "head/*".
        keep_sensitive: leave in float this many of the layers that harm the outputs most.
        io_layout: "nhwc" puts the channels of NCHW inputs and outputs last, and "nchw" does the
            opposite.
        io_type: "int8" leaves out the quantising of inputs and the dequantising of outputs.
        target: "micro" refuses whatever TFLite Micro cannot run, and measures the file there.
        preprocessing: how images and arrays of pixels become inputs.
        shapes: fixed sizes for symbolic dimensions, which otherwise stay free if they can.
        constants: values for inputs, which then stop being inputs.
        signature: the TFLite signature to quantise. By default, the first.
        jobs: how many local processes share the work. The file does not depend on it.
        scheduler: the address of a Dask scheduler, whose workers then do the work.
        progress: called as `progress(activity, done, total)` while the work goes on.

    Raises:
        AccuracyError: if the file falls short of `min_sqnr`. Nothing is written then.
    """
    format = format_for(path := Path(output))
    settings = Settings(
        format,
        activations,
        method,
        percentile,
        bias_correction,
        io_layout,
        io_type,
        target,
        min_sqnr,
    )
    if keep_sensitive < 0:
        raise InputError(f"--keep-sensitive is {keep_sensitive}. Pass a number of layers.")
    source = Source.of(model).with_signature_first(signature)
    names = [keep_float] if isinstance(keep_float, str) else keep_float
    if weights is not None:
        if keep_sensitive or settings != Settings(format, io_layout=io_layout):
            raise InputError("--weights calibrates nothing. Leave out the options for calibration.")
        if signature is not None:
            raise InputError("--weights keeps all signatures. Leave out --signature.")
        return quantize_weights(
            source,
            path,
            data,
            weights=weights,
            keep_float=names,
            io_layout=io_layout,
            preprocessing=preprocessing,
            shapes=shapes or {},
            constants=constants or {},
            jobs=jobs,
            scheduler=scheduler,
        )
    if data is None:
        raise InputError(
            "activations are calibrated on samples. "
            + advice("pass them with --data", "quantise weights alone with --weights")
        )
    dataset = open_data(data, source.model.input_names)
    check_not_an_input(path, [*source.files, *dataset.files])

    frozen = checked_constants(source.model, constants or {})
    inputs = unfrozen_inputs(source.model, shapes or {}, frozen)
    builder = InputBuilder(source.model, inputs, preprocessing or Preprocessing())
    first = first_inputs(dataset, builder)
    fixed = tuple(replace(info, shape=first[info.name].shape) for info in inputs)
    notices = [
        f"input {old.name!r} is {old}, which is now {new}. --shape sets other sizes."
        for old, new in zip(inputs, fixed)
        if old.static_shape is None
    ]
    portable = PortableModel.of(source)
    spec = NetworkSpec(portable, fixed, frozen, builder.preprocessing, settings.dtype.bits)
    network = FloatNetwork(spec)
    _check_is_float(network)
    if format == "onnx" and network.graph.states:
        raise UnsupportedError(
            "state that is kept between runs, in a quantised ONNX file. "
            "Write a .tflite file, and `convert` that."
        )
    kept = dict.fromkeys(named_layers(network, names), "it was named")

    with open_workers(jobs, scheduler) as workers:
        passes = DataPasses(network, dataset, workers)
        planner = Planner(passes, settings, kept)
        search = Search(passes, planner, first)
        found = search.best(keep_sensitive)
        plan, file, is_good = found.plan, found.file, found.sqnr >= settings.required_sqnr
        is_probed = keep_sensitive or not is_good or search.integer_sqnr is not None
        sensitivities = search.sensitivity.by_layer() if is_probed else {}
        planner.finish()
        release_heap()
        free_file = None
        if is_good and settings.format != "tosa" and target is None:
            free_file, notices = keeping_sizes_free(
                source.model,
                frozen,
                {name: x.shape for name, x in first.items()},
                free_dimensions(source.model, inputs, shapes or {}),
                partial(with_free_sizes, network, plan, file, first),
            )
            file = free_file or file
        stop_large_children()
        task = ErrorTask(network, plan, plan.layers, free_file)
        deviations = passes.measure("measuring", task)

    notices += [
        f"the signature {key!r} was left out. --weights keeps all signatures, and "
        "--signature gives one a file of its own."
        for key in source.model.other_signatures
        if signature is None
    ]
    outputs = zip(network.graph.outputs, deviations[len(plan.layers) :] or found.outputs)
    integer = (y.node for at in plan.layers if (y := network.tensors[at]).node)
    products = sum(map(multiply_adds, network.graph.nodes))
    report = QuantizationReport(
        path,
        len(file.content),
        file.signature.inputs,
        file.signature.outputs,
        dataset.count - len(passes.unreadable),
        tuple(sorted(passes.unreadable)),
        tuple(_layer_reports(planner, found, deviations, sensitivities)),
        file.runner,
        tuple(OutputReport(name, x.sqnr, x.largest) for name, x in outputs),
        tuple(_warnings(planner, found)),
        (*dataset.notices, *builder.notices(dataset.samples()), *notices, *file.notices),
        judged=len(passes.judging),
        held_out=passes.judging.isdisjoint(passes.fitted),
        integer_share=sum(map(multiply_adds, integer)) / max(products, 1),
        integer_sqnr=search.integer_sqnr,
        source_size=sum(file.stat().st_size for file in source.files) or len(portable.job.content),
    )
    if not is_good:
        raise AccuracyError(replace(report, failure=_shortfall(network, found, sensitivities)))
    write_model(path, file.content, source.files)
    return report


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
            name_of(y), node.op.name, q, sqnr, sensitivities.get(node), reasons.get(node), is_narrow
        )


def _worst(network: FloatNetwork, found: Candidate) -> str:
    y = min(found.judged, key=found.judged.__getitem__)
    name = next((name for name, x in network.graph.outputs.items() if x is y), name_of(y))
    return f"the SQNR of {name!r} is {found.sqnr:.1f} dB"


def _ways_to_widen(network: FloatNetwork, found: Candidate) -> str:
    settings = found.plan.settings
    products = sum(isinstance(network.tensors[at].op, PRODUCTS) for at in found.plan.layers)
    more = min(_MORE_KEPT, products - 1)  # one must be left to quantise
    kept = sum(reason == SENSITIVE for reason in found.precision.kept.values())
    steps = [f"--keep-sensitive {kept + more}"] * (more > 0)
    if settings.dtype.bits == 8 and not settings.io_type:
        steps.append("--activations int16")
    if settings.activations and replace(settings, activations=None).may_widen:
        steps.append("no --activations, which gives each layer what it needs")
    return ", or ".join(steps)


def _warnings(planner: Planner, found: Candidate) -> Iterator[str]:
    network, settings = planner.network, planner.settings
    for y, fault in uneven_concats(network, planner.stats, found.plan):
        name = repr(name_of(y))
        yield f"{name} {fault}. Make them separate outputs, or pass --keep-float {name}."
    if settings.min_sqnr is None and settings.required_sqnr <= found.sqnr < GOOD_SQNR:
        ways = _ways_to_widen(network, found)
        yield f"{_worst(network, found)}." + f" For {GOOD_SQNR:g} dB, try {ways}." * bool(ways)


def _shortfall(network: FloatNetwork, found: Candidate, sensitivities: Mapping[Node, float]) -> str:
    settings, integer = found.plan.settings, {network.tensors[at] for at in found.plan.layers}
    ways = "" if settings.may_widen else _ways_to_widen(network, found)
    worst = [(x, sqnr) for x, sqnr in sensitivities.items() if x.outputs[0] in integer][:_NAMED]
    named = ", ".join(f"{name_of(x.output)!r} ({sqnr:.1f} dB alone)" for x, sqnr in worst)
    return (
        f"{_worst(network, found)}, and {settings.required_sqnr:g} dB is required. "
        + f"The layers that cost most are {named}. " * bool(named)
        + "Check the preprocessing"
        + f", then try {ways}" * bool(ways)
        + f". {_NOT_FINITE if found.sqnr == -math.inf else _ACCEPT}"
    )
