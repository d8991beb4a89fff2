"""Exporting to ONNX, and verifying the file in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from samebits import layers, tosa
from samebits.content import Content
from samebits.formats.model import SOURCE_FORMAT
from samebits.formats.onnx import surgery
from samebits.formats.onnx.reader import OnnxModel
from samebits.formats.onnx.reference import run_reference
from samebits.formats.onnx.writer import OnnxFile, onnx_file
from samebits.formats.onnx.writer.forms import has_hybrid_layers
from samebits.formats.onnx.writer.layout import ChannelsFirst
from samebits.formats.tflite.metadata import has_metadata
from samebits.formats.tflite.surgery import without_hybrid_operators
from samebits.formats.writing.sizes import shape_at
from samebits.formats.writing.state import StatePair
from samebits.ir import Array, DType, Graph, Node, Value
from samebits.layers.linear import Product
from samebits.loader import Source
from samebits.numerics.profiles import LITERT_REF
from samebits.passes.kernel_errors import report_kernel_errors
from samebits.progress import activity
from samebits.runners import RUNNERS, Job, RunResult
from samebits.runners.runtime import Feedback
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.free_sizes import Point, resized
from samebits.tools.convert.report import Verification
from samebits.tools.convert.rounding_error import FloatJudge
from samebits.tools.convert.verifier import (
    SOURCE_IS_DISPUTED,
    TFLITE_RUNNERS,
    CannotRun,
    Cut,
    Verifier,
    has_oracle,
    oracle_notices,
    oracle_of,
    run_in,
    run_onnx_source,
    worst,
)

_FUSED, _PLAIN = "onnxruntime-exact", "onnxruntime-plain"
_RUNS_WITH_STATE = 4

PAIR_SATURATION = (
    "on x86 without VNNI, ONNX Runtime clips sums of int8 products unless "
    "session.x64quantprecision is 1. Compare @onnxruntime with @onnxruntime-exact in `eval`."
)


@activity("writing ONNX")
def export(request: ExportRequest) -> ExportResult:
    source, graph, free = request.source, request.graph, request.free
    model, is_tflite = source.model, RUNNERS["litert"].reads(source.model)
    if is_tflite:
        report_kernel_errors(graph, LITERT_REF)
    shapes = free.in_file(request.interface) if free else None
    metadata = model.metadata if isinstance(model, OnnxModel) else {SOURCE_FORMAT: model.format}
    profile = LITERT_REF if is_tflite else source.profile
    file = onnx_file(graph, shapes, profile, metadata, may_use_uint8=True)

    samples, points = list(request.samples), [free.nominal if free else ()] * len(request.samples)
    if free:
        points += (others := free.points_to_verify(graph.results))
        samples += (resized(samples[0], free.shapes_at(point)) for point in others)
    elif file.state:
        samples, points = (samples * _RUNS_WITH_STATE)[:_RUNS_WITH_STATE], [()] * _RUNS_WITH_STATE
    with activity("verifying"):
        verification, notices = _verify(replace(request, samples=samples), file, points)
    if is_tflite and has_hybrid_layers(graph):
        method = f"{verification.method}, with the source's weights dequantised"
        verification = replace(verification, method=method)
    notices += [*oracle_notices(model), *map(_state_notice, file.state)]
    notices += [PAIR_SATURATION] * any(map(_multiplies_by_int8, file.graph.nodes))
    if is_tflite and has_metadata(source.content):
        notices.append("ONNX has no place for TFLite's metadata and labels, so they were left out.")
    return ExportResult(
        file.content,
        file.operator_counts,
        verification,
        _float_parts(graph),
        tuple(notices),
        file.state,
    )


def _state_notice(pair: StatePair) -> str:
    first = f"the output {pair.initial_output!r}" if pair.initial_output else pair.initial.flat[0]
    return f"input {pair.input!r} is state. Start it at {first}, then feed {pair.output!r} back."


def _multiplies_by_int8(node: Node) -> bool:
    op = node.op.layer if isinstance(node.op, ChannelsFirst) else node.op
    is_8_bit = isinstance(op, Product) and op.output is not None and op.output.dtype.bits == 8
    return is_8_bit and node.inputs[1].dtype is DType.INT8


def _is_quantized(graph: Graph) -> bool:
    return any(y.quantization for node in graph.nodes for y in node.outputs)


def _float_parts(graph: Graph) -> tuple[str, ...]:
    if not _is_quantized(graph):
        return ()
    moves = layers.Dequantize | tosa.Movement | tosa.Cast
    floats = (x for x in graph.nodes if x.outputs[0].dtype.is_float and not isinstance(x.op, moves))
    return tuple(dict.fromkeys(source for node in floats for source in node.sources))


def _verify(
    request: ExportRequest, file: OnnxFile, points: Sequence[Point]
) -> tuple[Verification, list[str]]:
    """With ONNX Runtime's optimisations, as users run it. Some are wrong, so then without."""
    oracle = oracle_of(request.source.model) if has_oracle(request) else None
    choices: list[Sequence[str]] = [[oracle.name if oracle else "reference"]]
    if RUNNERS["litert"].reads(request.source.model):
        # Each set of kernels has faults of its own. For floats, XNNPACK's is far the quickest.
        choices = [[*TFLITE_RUNNERS, "reference"], ["litert"]]
        if not _is_quantized(request.graph):
            choices = [["litert", *choices[0]], ["litert-ref"]]
        if has_hybrid_layers(request.graph):
            content = without_hybrid_operators(request.source.content)
            request = replace(request, source=Source(content, floats=request.source.floats))

    def compared(runner: str, oracles: Sequence[str]) -> Verification:
        try:
            return _OnnxVerifier(request, file, oracles, points).against_oracle(runner)
        except CannotRun as problem:
            return Verification("not compared", problem=str(problem))

    if (fused := compared(_FUSED, choices[0])).passed:
        return fused, []
    if choices[1:] and (second := compared(_FUSED, choices[1])).passed:
        return second, []
    if (plain := compared(_PLAIN, choices[0])).passed:
        return plain, [f"switch off ONNX Runtime's optimisations, with which {fused.failure}."]
    if oracle and compared(_PLAIN, ["reference"]).passed:
        return replace(plain, remark=SOURCE_IS_DISPUTED.format(oracle.title)), []
    return plain, []


class _OnnxVerifier(Verifier):
    """The file is cut, and each of its layers is fed what the source computed.

    The source runs in the first of `oracles` that can. `points` has the sizes of each run.
    """

    def __init__(
        self,
        request: ExportRequest,
        file: OnnxFile,
        oracles: Sequence[str],
        points: Sequence[Point],
    ):
        super().__init__(request, file.graph)
        self.file, self.oracles, self.points = file, list(oracles), points

    def _layer_by_layer(self, runner: str, values: Iterable[Value]) -> Verification:
        by_tensor = {
            self.file.tensors[y]: Cut(self.file.tensors[y], y, y.label, self.dtypes[y.label.name])
            for y in values
            if y.label and y.label.name in self.dtypes and y in self.file.tensors
        }
        cuts = {cut.label.name: cut for cut in by_tensor.values()}
        expected = self._run_source([x for x in cuts if x not in self.request.graph.inputs])
        cuts = {name: x for name, x in cuts.items() if all(name in y.tensors for y in expected)}
        traces = [{name: result.tensors[name].ravel() for name in cuts} for result in expected]
        shapes = [{x: shape_at(y.value.shape, at) for x, y in cuts.items()} for at in self.points]
        found = self._run_cut_file(runner, cuts, traces, shapes)

        again = partial(self._second_reading, traces)
        judge = FloatJudge.of_source(self.source, self.source_runs, self.factor, traces, again)
        steps = self._allowed_steps(cuts)
        inner = (
            judge.difference(run, name, runner, result.tensors[name], x, steps[name])
            for run, (trace, result) in enumerate(zip(traces, found))
            for name, x in trace.items()
        )
        comparisons = worst(inner, self._outputs(judge, runner, found, expected))
        how = "layer by layer" if cuts else "end to end"
        if self.file.state:
            how += f", over {len(found)} runs"
        title = RUNNERS["onnxruntime" if runner == _FUSED else runner].title
        against = RUNNERS[self.oracles[0]].title
        return Verification(f"{title} against {against}, {how}", comparisons)

    def _run_source(self, watch: Sequence[str]) -> list[RunResult]:
        if self.oracles == ["onnxruntime"]:
            model = surgery.exposed(self.source.content, self.source.path, {*watch})
            results = run_onnx_source(model.content, self.source_runs, model.has_integer_products)
            own = len(self.source.model.outputs)
            return [RunResult(x.outputs, dict(zip(model.feeds, x.outputs[own:]))) for x in results]
        job, problems = Job.of(self.source, watch), []
        for oracle in self.oracles:
            try:
                results = run_in(oracle, job, self.source_runs, "the source")
            except CannotRun as problem:
                problems.append(problem)
            else:
                self.oracles = [oracle]
                return results
        raise problems[0]

    def _second_reading(self, traces: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        if self.oracles != ["onnxruntime"] or traces[0]:
            return []
        content = surgery.exposed(self.source.content, self.source.path, ()).content
        names = [info.name for info in self.source.model.outputs]
        return [dict(zip(names, outputs)) for outputs in run_reference(content, self.source_runs)]

    def _run_cut_file(
        self,
        runner: str,
        cuts: Mapping[str, Cut],
        traces: Sequence[Mapping[str, Array]],
        shapes: Sequence[Mapping[str, tuple[int, ...]]],
    ) -> list[RunResult]:
        """The outputs, and what the file computes for each cut tensor, as the source has that."""
        own, first = len(self.request.interface.outputs), len(self.written.outputs)
        if not cuts or any(y.value.quantization for y in cuts.values()):
            whole = self._run_file(runner, self.file.content, self.file_runs)  # it must run uncut
            if not cuts:
                return [RunResult(result.outputs[:own]) for result in whole]
        dtypes = {cut.name: cut.value.dtype.numpy for cut in cuts.values()}
        model, runs = surgery.cut(self.file.content, None, dtypes), []
        for inputs, trace, shape in zip(self.file_runs, traces, shapes):
            if wrong := [x for x in cuts if trace[x].size != np.prod(shape[x])]:
                raise CannotRun(f"the file's tensor for {wrong[0]!r} has another size")
            fed = {y.name: y.as_in_file(trace[x], shape[x]).ravel() for x, y in cuts.items()}
            runs.append({**inputs, **{feed: fed[name] for name, feed in model.feeds.items()}})
        found = []
        for result in self._run_file(runner, model.content, runs):
            computed = dict(zip(model.feeds, result.outputs[first:]))
            tensors = {name: cut.as_in_source(computed[cut.name]) for name, cut in cuts.items()}
            found.append(RunResult(result.outputs[:own], tensors))
        return found

    def _run_file(
        self, runner: str, content: Content, runs: Sequence[Mapping[str, Array]]
    ) -> list[RunResult]:
        inputs, outputs = list(self.written.inputs), list(self.written.outputs)
        feedback = [
            Feedback(x.input, inputs.index(x.input), x.output, outputs.index(x.output), x.initial)
            for x in self.file.state
        ]
        return run_in(runner, Job(content, feedback=feedback), runs, "the converted model")
