"""Verifying a TFLite file: its source runs in one real runtime, and it runs in another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from samebits.content import Content
from samebits.formats.tflite import listing, micro
from samebits.formats.tflite.schema import unpack
from samebits.formats.tflite.surgery import tensor_names
from samebits.formats.tflite.writer import TfliteFile
from samebits.formats.tflite.writer.micro import micro_lacks
from samebits.ir import Array, DType, Quantization, Value
from samebits.passes.approximations import recorded
from samebits.progress import activity
from samebits.runners import RUNNERS, Job, RunResult
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import TensorDifference, Verification, first_failure, worst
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


@dataclass(frozen=True)
class _CutSource:
    """The source with the `cuts` that could be made in it.

    Attributes:
        run: takes the file's tensors at the cuts, for each run. The source's tensors at the cuts
            follow its own outputs.
        run_again: does the same in a second implementation of the format, if there is one.
    """

    cuts: dict[str, Cut]
    run: Callable[[Runs], list[RunResult]]
    run_again: Callable[[Runs], list[list[Array]]] = lambda _: []


@activity("verifying")
def verify(
    requests: Sequence[ExportRequest], file: TfliteFile, runners: Sequence[str]
) -> Verification:
    """Compare the file with its source in each of `runners`: LiteRT, then any target."""
    if problem := _misdeclared(requests[0], file.content):
        return Verification.impossible(problem)
    try:
        found = [_compared(_TfliteVerifier(request, file), runners) for request in requests]
    except CannotRun as problem:
        return Verification.impossible(problem)
    return first_failure(found)


def _compared(verifier: _TfliteVerifier, runners: Sequence[str]) -> Verification:
    if verifier.oracle is None:
        return verifier.without_oracle(runners)
    found = [verifier.against_oracle(runner) for runner in runners]
    comparisons = tuple(c for verification in found for c in verification.comparisons)
    result = Verification("; ".join(verification.method for verification in found), comparisons)
    with contextlib.suppress(CannotRun):
        if not result.passed and verifier.end_to_end(["reference"], runners).passed:
            return disputed(result, verifier.oracle)
    return result


def _misdeclared(request: ExportRequest, content: Content) -> str | None:
    """A wrong name or scale of an input or output. A run would not show it, but users need it."""
    main = unpack(content, "the converted model").subgraphs[0]
    sides = (request.interface.inputs, main.inputs), (request.interface.outputs, main.outputs)
    for changes, indices in sides:
        if len(changes) != len(indices):
            return f"the file has {len(indices)} tensors in place of {list(changes)}"
        for (name, change), tensor in zip(changes.items(), (main.tensors[at] for at in indices)):
            if tensor.name.decode() != name:
                return f"the file calls {name!r} {tensor.name.decode()!r}"
            if change.int8:
                q = tensor.quantization
                declared = q and Quantization.of(DType.INT8, q.scale, q.zeroPoint)
                if declared != change.int8:
                    return f"the file gives {name!r} {declared} in place of {change.int8}"
    return None


class _TfliteVerifier(LayerVerifier):
    """The source is cut, and each of its layers is fed what the file computed."""

    def __init__(self, request: ExportRequest, file: TfliteFile):
        super().__init__(request, file.graph)
        self.file, self.oracle = file, usable_oracle(request)

    def _cuts(self, values: Iterable[Value]) -> dict[str, Cut]:
        names = tensor_names(self.file.content)
        return {
            y.label.name: Cut(names[self.file.tensors[y]], y, y.label, self.dtypes[y.label.name])
            for y in values
            if y.label and y.label.name in self.dtypes
        }

    def _layer_by_layer(self, runner: str, values: Iterable[Value]) -> Verification:
        assert self.oracle
        is_onnx = RUNNERS["onnxruntime"].reads(self.source.model)
        source = (self._cut_onnx if is_onnx else self._cut_in_framework)(self._cuts(values))
        steps = self._allowed_steps(cuts := source.cuts)

        results = self._run_file(runner, [each.name for each in cuts.values()])
        traces = [
            {name: each.as_in_source(result.tensors[each.name]) for name, each in cuts.items()}
            for result in results
        ]
        expected = source.run(traces)
        names = [*(info.name for info in self.source.model.outputs), *cuts]
        judge = FloatJudge.of_source(
            self.source,
            self.source_runs,
            self.factor,
            traces,
            lambda: [dict(zip(names, outputs)) for outputs in source.run_again(traces)],
        )

        inner = (
            judge.difference(run, name, runner, x, y.ravel(), steps[name])
            for run, (trace, wanted) in enumerate(zip(traces, expected))
            for (name, x), y in zip(
                trace.items(), wanted.outputs[len(self.source.model.outputs) :], strict=True
            )
        )
        comparisons = worst(inner, self._outputs(judge, runner, results, expected))
        if cuts:  # exposing tensors changed the file, so also check it as it is written
            plain = self._run_file(runner)
            comparisons = worst(comparisons, self._outputs(judge, runner, plain, expected))
        how = "layer by layer" if cuts else "end to end"
        return Verification(
            f"{RUNNERS[runner].title} against {self.oracle.title}, {how}", comparisons
        )

    def _cut_onnx(self, cuts: dict[str, Cut]) -> _CutSource:
        from samebits.formats.onnx.reference import run_reference
        from samebits.formats.onnx.surgery import cut

        dtypes = {name: each.dtype.numpy for name, each in cuts.items()}
        model = cut(self.source.content, self.source.path, dtypes)

        def runs(traces: Runs) -> list[dict[str, Array]]:
            return [
                inputs | {model.feeds[name]: x for name, x in trace.items()}
                for inputs, trace in zip(self.source_runs, traces)
            ]

        return _CutSource(
            {name: cuts[name] for name in model.feeds},
            lambda traces: run_onnx_source(model.content, runs(traces), model.has_integer_products),
            lambda traces: run_reference(model.content, runs(traces)),
        )

    def _cut_in_framework(self, cuts: dict[str, Cut]) -> _CutSource:
        """A framework's runner replaces tensors as it runs. If it cannot, nothing is cut."""
        assert self.oracle
        oracle, inputs = self.oracle, {info.name for info in self.source.model.inputs}
        cuts = {name: x for name, x in cuts.items() if oracle.takes_tensors and name not in inputs}

        def run(traces: Runs) -> list[RunResult]:
            runs = [{**inputs, **trace} for inputs, trace in zip(self.source_runs, traces)]
            _, results = run_source([oracle.name], Job.of(self.source, list(cuts)), runs)
            return [RunResult([*x.outputs, *(x.tensors[name] for name in cuts)]) for x in results]

        return _CutSource(cuts, run)

    def _run_file(self, runner: str, watch: Sequence[str] = ()) -> list[RunResult]:
        job = Job(self.file.content, watch=watch)
        return run_in(runner, job, self.file_runs)

    def without_oracle(self, runners: Sequence[str]) -> Verification:
        """Run both files in the first runtime that runs a TFLite source.

        For a source with no outside runtime at hand, our reference back end stands in.
        """
        if not self.request.source_is_tflite:
            return self.end_to_end(["reference"], runners)
        oracles = [*runners[1:], *TFLITE_RUNNERS]
        if any(map(micro.faults, listing.operators(self.source.content))):
            oracles = [*(x for x in oracles if x != "micro"), "reference"]
        if (first := self.end_to_end(oracles, runners)).passed:
            return first
        # That runtime may run the source wrongly, as LiteRT's reference kernel does a local
        # response normalisation. XNNPACK and samebits together can overrule it.
        with contextlib.suppress(CannotRun):
            second = self.end_to_end(["litert"], runners)
            if second.passed and self.end_to_end(["reference"], runners).passed:
                return second
        return first

    def end_to_end(self, oracles: Sequence[str], runners: Sequence[str]) -> Verification:
        """Against the source in the first of `oracles` that runs it. Integers must be equal."""
        # Only a way round one of Micro's faults may change a TFLite source's integers.
        steps = sum(x.steps or 0 for x in recorded()) if self.request.source_is_tflite else 0
        source = Job(self.source.content, self.source.path, floats=self.source.floats)
        oracle, expected = run_source(oracles, source, self.source_runs)
        runner = oracle if oracle in TFLITE_RUNNERS else "litert-ref"
        if runner != "micro":
            self._run_file("litert")  # it must at least be able to run the file
        elif any(map(micro_lacks, self.file.nodes)):
            runner = "litert-ref"  # an operator that only Micro has became some that it lacks
        judge = FloatJudge.of_source(self.source, self.source_runs, self.factor)
        comparisons = worst(self._outputs(judge, runner, self._run_file(runner), expected, steps))
        if not all(c.agrees for c in comparisons):
            comparisons = worst(self._first_to_differ(oracle, source, runner), comparisons)
        against = "the source there" if runner == oracle else RUNNERS[oracle].title
        method = f"{RUNNERS[runner].title} against {against}, end to end"
        if "micro" in runners and runner != "micro":
            method += "; TFLite Micro against samebits' own run of the file"
            comparisons += self._in_micro()
        return Verification(method, comparisons)

    def _first_to_differ(self, oracle: str, source: Job, runner: str) -> list[TensorDifference]:
        """The earliest inner tensor that differs, which is the result of the node at fault."""
        cuts = self._cuts(y for node in self.file.graph.nodes for y in node.outputs)
        try:
            _, expected = run_source([oracle], replace(source, watch=list(cuts)), self.source_runs)
            found = self._run_file(runner, [cut.name for cut in cuts.values()])
        except CannotRun:
            return []
        differences = (
            TensorDifference.of(name, runner, x, wanted.ravel(), factor=self.factor)
            for name, cut in cuts.items()
            for a, b in zip(found, expected)
            if (wanted := b.tensors.get(name)) is not None
            for x in [cut.as_in_source(a.tensors[cut.name])]
        )
        return list(itertools.islice((c for c in differences if not c.agrees), 1))

    def _in_micro(self) -> tuple[TensorDifference, ...]:
        """Micro rounds otherwise than LiteRT, so only our `micro` profile can say what is right."""
        job = Job(self.file.content, floats=self.source.floats)
        expected = run_in("reference", job, self.file_runs)
        return worst(
            TensorDifference.of(name, "micro", x, y, factor=self.factor)
            for a, b in zip(self._run_file("micro"), expected)
            for name, x, y in zip(self.request.interface.outputs, a.outputs, b.outputs)
        )
