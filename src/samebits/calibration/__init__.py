"""`quantize`: from a float model and some data to an integer model, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, get_args

from numpy.typing import ArrayLike

from samebits import tosa
from samebits.calibration.building import quantized_graph
from samebits.calibration.measuring import Measuring, Probing, added
from samebits.calibration.network import Blueprint, Network, name_of
from samebits.calibration.planning import Plan, Settings, make_plan, shared_scale_warnings
from samebits.calibration.ranges import Method
from samebits.calibration.report import LayerReport, OutputReport, Report
from samebits.calibration.selection import PRODUCTS, computing, named_layers, select
from samebits.calibration.statistics import Observations, Observing, Statistics
from samebits.calibration.writing import FORMATS, write
from samebits.compiler import ModelSource, Source
from samebits.errors import InputError
from samebits.evaluation import Progress, input_names
from samebits.evaluation.deviation import Deviation
from samebits.evaluation.engines import PortableModel
from samebits.files import StrPath, check_not_an_input, write_file
from samebits.inputs.checking import by_input_name, checked_type, open_inputs
from samebits.inputs.datasets import Data, DataSet, open_data
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import Feeder, Sample, Unreadable
from samebits.ir import Array, DType, Node, Value
from samebits.workers import Task, Workers, open_workers

__all__ = ["Report", "quantize"]

T = TypeVar("T")

_PROBES = 16  # samples for the search for sensitive layers, which runs each once for each layer
_POOR = 10.0  # decibels: the noise is a third of the signal


def quantize(
    model: ModelSource | Source,
    output: StrPath,
    data: Data,
    *,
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
) -> Report:
    """Quantise `model` to the format that the suffix of `output` names, and measure the result.

    Args:
        model: a path, or the contents of a float ONNX or TFLite file.
        output: a path that ends in .tflite, .tosa or .onnx.
        data: an .npz, a folder, or a dict of arrays with one row for each sample.
        method: how ranges are chosen: "mse" for the least squared error, "minmax" or "percentile".
        percentile: for that method, the share of values that each end keeps. By default 99.99.
        activations: "int8" or "int16". Weights are int8, with a scale for each channel.
        bias_correction: take the average effect of rounding the weights out of each bias.
        keep_float: layers to leave in float, by name or by a pattern such as "head/*".
        keep_sensitive: leave in float this many of the layers that harm the outputs most.
        io_layout: "nhwc" puts the channels of NCHW inputs and outputs last.
        io_type: "int8" leaves out the quantising of inputs and the dequantising of outputs.
        target: "micro" refuses whatever TFLite Micro cannot run, and measures the file there.
        preprocessing: how images become inputs.
        shapes: sizes for inputs with symbolic dimensions. By default, those of the first sample.
        constants: values for inputs, which then stop being inputs.
        jobs: how many local processes share the work. The file does not depend on it.
        scheduler: the address of a Dask scheduler, whose workers then do the work.
        progress: called with an activity, the samples done and their total.
    """
    path = Path(output)
    settings = _settings(path, method, percentile, activations, bias_correction)
    _check_options(settings, keep_sensitive, io_layout, io_type, target)
    source = model if isinstance(model, Source) else Source(model)
    dataset = open_data(data, input_names(source.model))
    check_not_an_input(path, [*filter(None, [source.path]), *source.model.dependencies])
    check_not_an_input(path, dataset.files)

    declared = {info.name: info for info in source.model.inputs}
    given = by_input_name(source.model, constants or {})
    frozen = {name: checked_type(declared[name], value) for name, value in given.items()}
    inputs = open_inputs(source.model, shapes or {}, frozen)
    feeder = Feeder(source.model, inputs, preprocessing or Preprocessing())
    first = _first_inputs(dataset, feeder)
    fixed = tuple(replace(info, shape=first[info.name].shape) for info in inputs)
    notices = [
        f"input {old.name!r} is {old}, which is now {new}. --shape sets other sizes."
        for old, new in zip(inputs, fixed)
        if old.static_shape is None
    ]
    portable = PortableModel.of(source, jobs == 1 and not scheduler)
    network = Network(Blueprint(portable, fixed, frozen, feeder.preprocessing, settings.dtype.bits))
    _check_is_float(network)
    names = [keep_float] if isinstance(keep_float, str) else keep_float
    kept = dict.fromkeys(named_layers(network, names), "it was named")

    with open_workers(jobs, scheduler) as workers:
        passes = _Passes(network, dataset, workers, progress)
        seen, sensitivities = passes.observe(), {}
        plan, reasons = _planned(network, seen, kept, settings)
        if keep_sensitive:
            sensitivities = passes.probe(plan)
            worst = sorted(sensitivities, key=sensitivities.__getitem__)[:keep_sensitive]
            kept |= dict.fromkeys(worst, "the outputs are sensitive to it")
            plan, reasons = _planned(network, seen, kept, settings)
        graph, _ = quantized_graph(network, plan)
        file = write(graph, settings, first, bool(io_layout), bool(io_type), bool(target))
        deviations = passes.measure("measuring", Measuring(network.blueprint, plan, file))

    errors = tuple(
        OutputReport(name, x.sqnr, x.largest)
        for name, x in zip(graph.outputs, deviations[len(plan.layers) :], strict=True)
    )
    write_file(path, file.content)
    return Report(
        path,
        len(file.content),
        file.inputs,
        file.outputs,
        dataset.count - len(passes.unreadable),
        tuple(sorted(passes.unreadable)),
        tuple(_layer_reports(network, plan, deviations, sensitivities, reasons)),
        file.runner,
        errors,
        (*shared_scale_warnings(network, seen, plan), *_poor_outputs(errors)),
        (*dataset.notices, *notices, *file.notices),
    )


def _settings(
    path: Path, method: Method, percentile: float | None, activations: str, bias_correction: bool
) -> Settings:
    if (format := path.suffix.lower()[1:]) not in FORMATS:
        raise InputError(f"cannot tell a format from {path}. End it in .{', .'.join(FORMATS)}.")
    if not path.parent.is_dir():  # which is better said before the work than after
        raise InputError(f"cannot write {path}: there is no such folder. Choose another path.")
    _check_choice("--method", method, *get_args(Method))
    _check_choice("--activations", activations, "int8", "int16")
    if percentile is not None and (method != "percentile" or not 50 < percentile <= 100):
        raise InputError("--percentile goes with --method percentile, and lies from 50 to 100.")
    return Settings(format, DType(activations), method, percentile or 99.99, bias_correction)


def _check_options(
    settings: Settings, sensitive: int, layout: str | None, io_type: str | None, target: str | None
) -> None:
    _check_choice("--io-layout", layout, "nhwc")
    _check_choice("--io-type", io_type, "int8")
    _check_choice("--for", target, "micro")
    if sensitive < 0:
        raise InputError(f"--keep-sensitive is {sensitive}. Pass a number of layers.")
    if target and settings.format != "tflite":
        raise InputError("--for is about TFLite files. Leave it out, or write a .tflite file.")
    if io_type and settings.dtype is not DType.INT8:
        raise InputError("--io-type int8 needs 8-bit activations. Leave one of the options out.")


def _check_choice(option: str, given: str | None, *choices: str) -> None:
    if given is not None and given not in choices:
        raise InputError(f"{option} cannot be {given!r}. Use {' or '.join(choices)}.")


def _check_is_float(network: Network) -> None:
    products = [node for node in network.graph.nodes if isinstance(node.op, PRODUCTS)]
    if any(x.quantization for node in products for x in node.inputs):
        raise InputError("the model is quantised already. Pass the float one, or use `convert`.")
    if not any(node.output.dtype.is_float for node in products):
        raise InputError(
            "the model has no float convolution or matrix product outside loops and branches, "
            "so there is nothing to quantise. Pass a float ONNX or TFLite model, or use `convert`."
        )


def _first_inputs(dataset: DataSet, feeder: Feeder) -> dict[str, Array]:
    first: Unreadable | None = None
    for sample in dataset.samples():
        try:
            return feeder(sample)
        except InputError as error:
            first = first or Unreadable.of(sample, error)
    assert first is not None
    raise first.as_only_outcome()


def _planned(
    network: Network, seen: Mapping[Value, Statistics], kept: Mapping[Node, str], settings: Settings
) -> tuple[Plan, dict[Node, str]]:
    chosen, reasons = select(network, seen, kept)
    if not chosen:
        node = next(node for node in reasons if isinstance(node.op, PRODUCTS))
        raise InputError(
            f"no layer is left to quantise: {name_of(node.output)!r} stays in float because "
            f"{reasons[node]}. Check the data and the options."
        )
    return make_plan(network, seen, chosen, settings), reasons


@dataclass
class _Passes:
    """The runs over the data. The first finds the `unreadable` samples, which the rest skip."""

    network: Network
    dataset: DataSet
    workers: Workers
    progress: Progress | None
    unreadable: Sequence[Unreadable] = ()

    def _over(
        self, activity: str, task: Task[Sequence[Sample], tuple[int, T]], wanted: Collection[int]
    ) -> Iterator[T]:
        report, done = self.progress or (lambda *_: None), 0
        report(activity, done, len(wanted))
        for count, result in self.workers.map(
            task, self.dataset.chunks(self.workers.count, wanted)
        ):
            done += count
            report(activity, done, len(wanted))
            yield result

    def _readable(self) -> list[int]:
        return sorted(set(range(self.dataset.count)) - {x.index for x in self.unreadable})

    def observe(self) -> dict[Value, Statistics]:
        found, task = Observations(), Observing(self.network.blueprint)
        for part in self._over("calibrating", task, range(self.dataset.count)):
            found.merge(part)
        if not found.tensors:
            raise min(found.unreadable).as_only_outcome()
        self.unreadable = found.unreadable
        return dict(zip(self.network.tensors, found.tensors, strict=True))

    def measure(self, activity: str, task: Measuring | Probing, most: int = 0) -> list[Deviation]:
        """Over all readable samples, or at `most` so many, evenly spread."""
        readable, totals = self._readable(), list[Deviation]()
        wanted = set(readable[:: math.ceil(len(readable) / most) if most else 1])
        for part in self._over(activity, task, wanted):
            totals = added(totals, part)
        return totals

    def probe(self, plan: Plan) -> dict[Node, float]:
        """For each layer, the worst output's SQNR when that layer alone is quantised."""
        network, outputs = self.network, len(self.network.graph.outputs)
        nodes = computing([node for at in plan.layers if (node := network.tensors[at].node)])
        task = Probing(network.blueprint, plan, tuple(network.positions[x.output] for x in nodes))
        ratios = [x.sqnr for x in self.measure("probing layers", task, _PROBES)]
        return {node: min(ratios[at * outputs :][:outputs]) for at, node in enumerate(nodes)}


def _layer_reports(
    network: Network,
    plan: Plan,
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


def _poor_outputs(errors: Sequence[OutputReport]) -> Iterator[str]:
    if poor := [repr(x.name) for x in errors if x.sqnr < _POOR]:
        yield (
            f"the SQNR of {', '.join(poor)} is below {_POOR:g} dB. Check the preprocessing, "
            "then try --keep-sensitive 3 or --activations int16."
        )
