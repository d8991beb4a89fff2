"""`quantize` from start to end: observe, plan, write the file, and measure it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from samebits import tosa
from samebits.errors import InputError
from samebits.errors.advice import advice, offers_its_keywords
from samebits.files import StrPath, check_not_an_input
from samebits.formats import write_model
from samebits.inputs.checking import checked_constants, unfrozen_inputs
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder
from samebits.ir import Node
from samebits.loader import ModelSource, Source
from samebits.numerics.float_mode import ieee_mode
from samebits.tools.convert.free_sizes import free_dimensions, keeping_sizes_free
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.evaluate.sample_runner import PortableModel
from samebits.tools.quantize.building import quantized_graph
from samebits.tools.quantize.data_passes import DataPasses, first_inputs
from samebits.tools.quantize.free_sizes import with_free_sizes
from samebits.tools.quantize.measuring import ErrorTask
from samebits.tools.quantize.network import FloatNetwork, NetworkSpec, name_of
from samebits.tools.quantize.planning import (
    QuantizationPlan,
    make_plan,
    moved_to_outputs,
    uneven_concats,
)
from samebits.tools.quantize.ranges import Method
from samebits.tools.quantize.report import LayerReport, OutputReport, QuantizationReport
from samebits.tools.quantize.selection import PRODUCTS, named_layers, select
from samebits.tools.quantize.settings import Settings, format_for
from samebits.tools.quantize.statistics import TensorStats
from samebits.tools.quantize.weights_alone import quantize_weights
from samebits.tools.quantize.writing import write
from samebits.tools.workers import Progress, open_workers

_POOR_SQNR = 10.0  # decibels: the noise is a third of the signal


@ieee_mode()
@offers_its_keywords
def quantize(
    model: ModelSource | Source,
    output: StrPath,
    data: Data | None = None,
    *,
    weights: str | None = None,
    method: Method = "mse",
    percentile: float | None = None,
    activations: str = "int8",
    bias_correction: bool = True,
    keep_float: Sequence[str] = (),
    keep_sensitive: int = 0,
    io_layout: str | None = None,
    io_type: str | None = None,
    target: str | None = None,
    preprocessing: Preprocessing | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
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
        activations: "int8" or "int16". Weights are int8, with a scale for each channel.
        bias_correction: take the average effect of rounding the weights out of each bias.
        keep_float: layers to leave in float, by name or by a pattern such as "head/*".
        keep_sensitive: leave in float this many of the layers that harm the outputs most.
        io_layout: "nhwc" puts the channels of NCHW inputs and outputs last.
        io_type: "int8" leaves out the quantising of inputs and the dequantising of outputs.
        target: "micro" refuses whatever TFLite Micro cannot run, and measures the file there.
        preprocessing: how images and arrays of pixels become inputs.
        shapes: fixed sizes for symbolic dimensions, which otherwise stay free if they can.
        constants: values for inputs, which then stop being inputs.
        jobs: how many local processes share the work. The file does not depend on it.
        scheduler: the address of a Dask scheduler, whose workers then do the work.
        progress: called with an activity, the samples done and their total.
    """
    format = format_for(path := Path(output))
    settings = Settings(
        format, activations, method, percentile, bias_correction, io_layout, io_type, target
    )
    if keep_sensitive < 0:
        raise InputError(f"--keep-sensitive is {keep_sensitive}. Pass a number of layers.")
    source = model if isinstance(model, Source) else Source(model)
    names = [keep_float] if isinstance(keep_float, str) else keep_float
    if weights is not None:
        if keep_sensitive or settings != Settings(format, io_layout=io_layout):
            raise InputError("--weights calibrates nothing. Leave out the options for calibration.")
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
            progress=progress,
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
    kept = dict.fromkeys(named_layers(network, names), "it was named")

    with open_workers(jobs, scheduler) as workers:
        passes = DataPasses(network, dataset, workers, progress and ieee_mode()(progress))
        stats, sensitivities = passes.observe(), {}
        plan, reasons = _planned(network, stats, kept, settings)
        if keep_sensitive:
            sensitivities = passes.sensitivities(plan)
            worst = sorted(sensitivities, key=sensitivities.__getitem__)[:keep_sensitive]
            kept |= dict.fromkeys(worst, "the outputs are sensitive to it")
            plan, reasons = _planned(network, stats, kept, settings)
        graph, _ = quantized_graph(network, plan)
        file = write(graph, settings, first)
        if settings.format != "tosa" and target is None:
            free_file, notices = keeping_sizes_free(
                source.model,
                frozen,
                {name: x.shape for name, x in first.items()},
                free_dimensions(source.model, inputs, shapes or {}),
                partial(with_free_sizes, network, plan, file, first),
            )
            file = free_file or file
        deviations = passes.measure("measuring", ErrorTask(spec, plan, file))

    errors = tuple(
        OutputReport(name, x.sqnr, x.largest)
        for name, x in zip(graph.outputs, deviations[len(plan.layers) :], strict=True)
    )
    write_model(path, file.content, source.files)
    return QuantizationReport(
        path,
        len(file.content),
        file.signature.inputs,
        file.signature.outputs,
        dataset.count - len(passes.unreadable),
        tuple(sorted(passes.unreadable)),
        tuple(_layer_reports(network, plan, deviations, sensitivities, reasons)),
        file.runner,
        errors,
        (*_shared_scales(network, stats, plan), *_poor_outputs(errors, settings)),
        (*dataset.notices, *builder.notices(dataset.samples()), *notices, *file.notices),
    )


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


def _planned(
    network: FloatNetwork, stats: TensorStats, kept: Mapping[Node, str], settings: Settings
) -> tuple[QuantizationPlan, dict[Node, str]]:
    chosen, reasons = select(network, stats, kept)
    if not chosen:
        node = next(node for node in reasons if isinstance(node.op, PRODUCTS))
        raise InputError(
            f"no layer is left to quantise: {name_of(node.output)!r} stays in float because "
            f"{reasons[node]}. Check the data and the options."
        )
    plan = make_plan(network, stats, chosen, settings)
    # Scores that share a scale with box coordinates would all round to zero, so such an output
    # stays in float. With --io-type int8, the user has asked for that one scale.
    in_outputs = set() if settings.io_type else moved_to_outputs(network)
    uneven = uneven_concats(network, stats, plan)
    if harmful := {y.node: f"it {fault}" for y, fault in uneven if y.node and y in in_outputs}:
        return _planned(network, stats, {**kept, **harmful}, settings)
    return plan, reasons


def _layer_reports(
    network: FloatNetwork,
    plan: QuantizationPlan,
    deviations: Sequence[Deviation],
    sensitivities: Mapping[Node, float],
    reasons: Mapping[Node, str],
) -> Iterator[LayerReport]:
    measured = dict(zip(plan.layers, deviations))
    for node in network.graph.nodes:
        y = node.outputs[0]
        at = network.positions.get(y)
        if at is None or (
            isinstance(node.op, tosa.Movement) and not isinstance(node.op, tosa.Concat)
        ):
            continue
        q, sqnr = (plan.scales[at], measured[at].sqnr) if at in measured else (None, None)
        yield LayerReport(
            name_of(y), node.op.name, q, sqnr, sensitivities.get(node), reasons.get(node)
        )


def _shared_scales(
    network: FloatNetwork, stats: TensorStats, plan: QuantizationPlan
) -> Iterator[str]:
    for y, fault in uneven_concats(network, stats, plan):
        name = repr(name_of(y))
        yield f"{name} {fault}. Make them separate outputs, or pass --keep-float {name}."


def _poor_outputs(errors: Sequence[OutputReport], settings: Settings) -> Iterator[str]:
    if poor := [repr(x.name) for x in errors if x.sqnr < _POOR_SQNR]:
        can_widen = settings.dtype.bits == 8 and not settings.io_type
        yield (
            f"the SQNR of {', '.join(poor)} is below {_POOR_SQNR:g} dB. Check the preprocessing, "
            f"then try --keep-sensitive 3{' or --activations int16' * can_widen}."
        )
