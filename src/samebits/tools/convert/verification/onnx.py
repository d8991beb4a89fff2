"""Verifying an ONNX file in ONNX Runtime."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from samebits.content import Content
from samebits.formats.onnx import surgery
from samebits.formats.onnx.reference import run_reference
from samebits.formats.onnx.writer import OnnxFile
from samebits.formats.onnx.writer.forms import has_hybrid_layers
from samebits.formats.tflite.surgery import without_hybrid_operators
from samebits.formats.writing.sizes import shape_at
from samebits.ir import Array, Value
from samebits.loader import Source
from samebits.progress import activity
from samebits.runners import RUNNERS, Job, RunResult
from samebits.runners.runtime import Feedback
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import Verification, first_failure, worst
from samebits.tools.convert.verification.layers import Cut, LayerVerifier
from samebits.tools.convert.verification.rounding_error import FloatJudge
from samebits.tools.convert.verification.runtimes import (
    TFLITE_RUNNERS,
    CannotRun,
    Runs,
    disputed,
    run_in,
    run_onnx_source,
    run_source,
    usable_oracle,
)

_FUSED, _PLAIN = "onnxruntime-exact", "onnxruntime-plain"
_RUNS_WITH_STATE = 4


@activity("verifying")
def verify(request: ExportRequest, file: OnnxFile) -> tuple[Verification, list[str]]:
    """With ONNX Runtime's optimisations, as users run it. Some are wrong, so then without.

    Also returns notices.
    """
    if file.state:
        samples = itertools.islice(itertools.cycle(request.samples), _RUNS_WITH_STATE)
        request = replace(request, samples=list(samples))
    oracle, remark = usable_oracle(request), ""
    choices: list[Sequence[str]] = [[oracle.name if oracle else "reference"]]
    if request.source_is_tflite:
        # Each set of kernels has faults of its own. For floats, XNNPACK's is far the quickest.
        choices = [[*TFLITE_RUNNERS, "reference"], ["litert"]]
        if not request.is_quantized:
            choices = [["litert", *choices[0]], ["litert-ref"]]
        if has_hybrid_layers(request.graph):
            content = without_hybrid_operators(request.source.content)
            request = replace(request, source=Source(content, floats=request.source.floats))
            remark = ", with the source's weights dequantised"
    requests = request.at_all_sizes(request.graph.results)

    def compared(runner: str, oracles: Sequence[str]) -> Verification:
        try:
            each = [_OnnxVerifier(x, file, oracles).against_oracle(runner) for x in requests]
        except CannotRun as problem:
            return Verification.impossible(problem)
        found = first_failure(each)
        return replace(found, method=found.method + remark)

    if (fused := compared(_FUSED, choices[0])).passed:
        return fused, []
    if choices[1:] and (second := compared(_FUSED, choices[1])).passed:
        return second, []
    if (plain := compared(_PLAIN, choices[0])).passed:
        return plain, [f"switch off ONNX Runtime's optimisations, with which {fused.failure}."]
    if oracle and compared(_PLAIN, ["reference"]).passed:
        return disputed(plain, oracle), []
    return plain, []


class _OnnxVerifier(LayerVerifier):
    """The file is cut, and each of its layers is fed what the source computed.

    The source runs in the first of `oracles` that can.
    """

    def __init__(self, request: ExportRequest, file: OnnxFile, oracles: Sequence[str]):
        super().__init__(request, file.graph)
        self.file, self.oracles = file, list(oracles)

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
        found = self._run_cut_file(runner, cuts, traces)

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
        oracle, results = run_source(self.oracles, Job.of(self.source, watch), self.source_runs)
        self.oracles = [oracle]
        return results

    def _second_reading(self, traces: Runs) -> list[dict[str, Array]]:
        """The outputs of an uncut ONNX source in ONNX's reference evaluator."""
        if self.oracles != ["onnxruntime"] or traces[0]:
            return []
        content = surgery.exposed(self.source.content, self.source.path, ()).content
        names = [info.name for info in self.source.model.outputs]
        return [dict(zip(names, outputs)) for outputs in run_reference(content, self.source_runs)]

    def _run_cut_file(self, runner: str, cuts: Mapping[str, Cut], traces: Runs) -> list[RunResult]:
        """The outputs, and the file's tensor at each cut, in the source's layout and type."""
        own, first = len(self.request.interface.outputs), len(self.written.outputs)
        if not cuts or any(y.value.quantization for y in cuts.values()):
            whole = self._run_file(runner, self.file.content, self.file_runs)  # it must run uncut
            if not cuts:
                return [RunResult(result.outputs[:own]) for result in whole]
        dtypes = {cut.name: cut.value.dtype.numpy for cut in cuts.values()}
        free = self.request.free
        model, runs = surgery.cut(self.file.content, None, dtypes), []
        for sample, inputs, trace in zip(self.request.samples, self.file_runs, traces):
            point = free.point_of({x: y.shape for x, y in sample.items()}) if free else ()
            shape = {name: shape_at(cut.value.shape, point) for name, cut in cuts.items()}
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

    def _run_file(self, runner: str, content: Content, runs: Runs) -> list[RunResult]:
        inputs, outputs = list(self.written.inputs), list(self.written.outputs)
        feedback = [
            Feedback(x.input, inputs.index(x.input), x.output, outputs.index(x.output), x.initial)
            for x in self.file.state
        ]
        return run_in(runner, Job(content, feedback=feedback), runs)
