"""Verifying a TFLite file: its source runs in one real runtime, and it runs in another.

Rounding moves a deep quantised network's outputs by tens of quantisation steps, so such a model is
compared layer by layer. The source is cut at each quantised tensor, and every layer is fed what
the file computed there. Our own graph only proposes which tensors correspond. A wrong proposal
makes the comparison fail, so no fault of ours can make it pass.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.content import Content
from samebits.formats.model import Model
from samebits.formats.tflite.schema import unpack
from samebits.formats.tflite.surgery import tensor_names
from samebits.formats.tflite.writer import TfliteFile
from samebits.formats.tflite.writer.functions import only_finds_special_values
from samebits.formats.tflite.writer.micro import micro_lacks
from samebits.ir import Array, DType, Label, Node, Quantization, Value
from samebits.passes.approximations import Approximation, recorded
from samebits.runners import RUNNERS, Job, RunFailure, Runner, RunResult, execute
from samebits.runners.table import DEFAULTS
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import TensorDifference, Verification, float_factor
from samebits.tools.convert.rounding_error import FloatJudge

_TFLITE_RUNNERS = ("litert-ref", "micro", "litert")
_SATURATING = ("LOGISTIC", "SOFTMAX", "TANH")
_DATA_MOVEMENT = ("CAST", "CONCATENATION", "RESHAPE", "TRANSPOSE")
_DISCONTINUOUS = ("FLOOR", "CEIL", "ROUND")
_SOURCE_IS_DISPUTED = (
    ". The file agrees with samebits' own run of the source, so it is samebits and {} "
    "that disagree, and either may be off. `samebits diff SOURCE` compares the two"
)


class _CannotRun(Exception):
    pass


@dataclass(frozen=True)
class _Cut:
    """The file's tensor `name` holds the source's tensor `label`, whose type is `dtype`."""

    name: str
    value: Value
    label: Label
    dtype: DType

    def as_in_source(self, x: Array) -> Array:
        """`x` in the source's order and type. It is flat, since the source reshapes it itself."""
        x = x.transpose(self.label.perm) if self.label.perm else x
        if {self.dtype.numpy, x.dtype} == {np.dtype(np.uint8), np.dtype(np.int8)}:
            return (x.view(np.uint8) ^ 128).view(self.dtype.numpy).ravel()
        return x.astype(self.dtype.numpy).ravel()


_Traces = Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class _CutSource:
    """The cuts that could be made, and how to run the source. They follow its own outputs.

    `run_again` does the same in a second implementation of the format, if one can.
    """

    cuts: dict[str, _Cut]
    run: Callable[[_Traces], list[RunResult]]
    run_again: Callable[[_Traces], list[list[Array]]] = lambda _: []


def oracle_of(model: Model) -> Runner | None:
    """The source's own runtime or framework. A TFLite source shares its runtime with the file."""
    runner = RUNNERS.get(DEFAULTS.get(model.format, ""))
    return None if model.custom_operators or RUNNERS["litert"].reads(model) else runner


def verify(request: ExportRequest, file: TfliteFile, runners: Sequence[str]) -> Verification:
    """Compare the file with its source in each of `runners`: LiteRT, then any target."""
    if problem := _misdeclared(request, file.content):
        return Verification("not compared", problem=problem)
    verifier = _TfliteVerifier(request, file)
    oracle = verifier.oracle
    has_oracle = oracle is not None and oracle.installed
    if oracle is RUNNERS["onnxruntime"]:
        has_oracle = not any(map(_computes_in_bfloat16, request.graph.nodes))
    try:
        if has_oracle:
            found = [verifier.against_oracle(runner) for runner in runners]
        else:
            found = [verifier.in_same_runtime(runners)]
    except _CannotRun as problem:
        return Verification("not compared", problem=str(problem))
    comparisons = tuple(c for verification in found for c in verification.comparisons)
    result = Verification("; ".join(verification.method for verification in found), comparisons)
    if oracle and has_oracle and not result.passed:
        with contextlib.suppress(_CannotRun):
            if verifier.in_same_runtime(runners).passed:
                return replace(result, remark=_SOURCE_IS_DISPUTED.format(oracle.title))
    return result


def _computes_in_bfloat16(node: Node) -> bool:
    """ONNX Runtime only casts and moves that type on a CPU."""
    is_arithmetic = not isinstance(node.op, tosa.Cast | tosa.Movement)
    return is_arithmetic and any(x.dtype is DType.BFLOAT16 for x in node.inputs)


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


def _run(runner: str, job: Job, runs: Sequence[Mapping[str, Array]], what: str) -> list[RunResult]:
    outcome = execute(RUNNERS[runner], job, runs)
    if isinstance(outcome, RunFailure):
        raise _CannotRun(
            f"{RUNNERS[runner].title} cannot run {what}: {outcome.message.rstrip('.')}"
        )
    return outcome


def _run_source(
    content: Content, runs: Sequence[Mapping[str, Array]], has_integer_products: bool
) -> list[RunResult]:
    """Run the source without optimisations, since fused kernels depart from the specification.

    But on AVX2, integer products are exact only with an optimisation, which refuses some files.
    """
    if has_integer_products:
        with contextlib.suppress(_CannotRun):
            return _run("onnxruntime-exact", Job(content), runs, "the source")
    return _run("onnxruntime-plain", Job(content), runs, "the source")


def _worst(*groups: Iterable[TensorDifference]) -> tuple[TensorDifference, ...]:
    """The worst comparison of each tensor, in the order in which the tensors first appear."""
    by_tensor: dict[str, list[TensorDifference]] = {}
    for comparison in itertools.chain(*groups):
        by_tensor.setdefault(comparison.tensor, []).append(comparison)
    return tuple(
        max(each, key=lambda c: (not c.agrees, c.has_nan, c.error)) for each in by_tensor.values()
    )


class _TfliteVerifier:
    def __init__(self, request: ExportRequest, file: TfliteFile):
        self.request, self.file, self.source = request, file, request.source
        self.oracle = oracle_of(self.source.model)
        self.source_runs, self.file_runs = request.runs()
        values = [y for node in request.graph.nodes for y in node.outputs]
        self.dtypes = {y.label.name: y.dtype for y in reversed(values) if y.label}
        self.quantized = {y.label.name for y in values if y.label and y.quantization}
        self.factor = float_factor(request.graph)

    def against_oracle(self, runner: str) -> Verification:
        def is_rounded(y: Value) -> bool:
            bytewide = y.dtype in (DType.INT8, DType.UINT8)
            return bytewide or (y.label is not None and y.label.name in self.quantized)

        values = [y for node in self.file.graph.nodes for y in node.outputs]
        first = self._layer_by_layer(runner, filter(is_rounded, values))
        if any(y.label and y.label.name in self.quantized for y in values):
            return first
        if first.passed:
            if not (logits := self._logits()):
                return first
            # A saturated probability hides what came before it.
            hidden = self._layer_by_layer(runner, logits).comparisons
            return replace(first, comparisons=_worst(hidden, first.comparisons))
        # Cutting at float tensors too finds the layer at fault. If there is none, a model with a
        # threshold or an arg-max passes, since there the last bit can change the whole result.
        try:
            closer = self._layer_by_layer(runner, values)
        except _CannotRun:
            return first
        return closer if not closer.passed or self._is_discontinuous() else first

    def _logits(self) -> list[Value]:
        """The inputs of the softmax, sigmoid or tanh that each output comes from."""
        found, pending = [], list(self.file.graph.outputs.values())
        while pending:
            y = pending.pop()
            if y.op and y.op.name in _SATURATING:
                found += [x for x in y.operands if x.node]
            elif y.op and y.op.name in _DATA_MOVEMENT:
                pending += y.operands
        return found

    def _is_discontinuous(self) -> bool:
        return any(
            any(x.dtype.is_float for x in node.inputs[:1])
            and (node.op.name in _DISCONTINUOUS or not node.outputs[-1].dtype.is_float)
            and not only_finds_special_values(node)
            for node in self.file.nodes
        )

    def _cuts(self, values: Iterable[Value]) -> dict[str, _Cut]:
        names = tensor_names(self.file.content)
        return {
            y.label.name: _Cut(names[self.file.tensors[y]], y, y.label, self.dtypes[y.label.name])
            for y in values
            if y.label and y.label.name in self.dtypes
        }

    def _allowed_steps(self, cuts: Mapping[str, _Cut]) -> dict[str, int]:
        """For each cut: one step, or the sum of the approximations since the previous cuts."""
        reported = defaultdict(set)
        for approximation in recorded():
            for source in approximation.sources:
                reported[source].add(approximation)
        fed = {cut.value for cut in cuts.values()}
        upstream: dict[Value, set[Approximation]] = {}
        from_floats: set[Value] = set()
        for node in self.file.graph.nodes:
            earlier = [x for x in node.inputs if x in upstream and x not in fed]
            found = set[Approximation]().union(
                *(upstream[x] for x in earlier), *(reported[source] for source in node.sources)
            )
            upstream |= dict.fromkeys(node.outputs, found)
            if any(x.dtype.is_float for x in node.inputs) or not from_floats.isdisjoint(earlier):
                from_floats.update(node.outputs)

        def allowed(name: str, cut: _Cut) -> int:
            if name in self.quantized:
                return max(sum(each.steps or 0 for each in upstream[cut.value]), 1)
            # Dynamically quantised tensors have no fixed scale, but are rounded from floats too.
            return int(cut.value in from_floats and cut.dtype in (DType.INT8, DType.UINT8))

        return {name: allowed(name, cut) for name, cut in cuts.items()}

    def _layer_by_layer(self, runner: str, values: Iterable[Value]) -> Verification:
        assert self.oracle
        is_onnx = RUNNERS["onnxruntime"].reads(self.source.model)
        source = (self._cut_file if is_onnx else self._cut_run)(self._cuts(values))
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
        comparisons = _worst(inner, self._outputs(judge, runner, results, expected))
        if cuts:  # exposing tensors changed the file, so also check it as it is written
            plain = self._run_file(runner)
            comparisons = _worst(comparisons, self._outputs(judge, runner, plain, expected))
        how = "layer by layer" if cuts else "end to end"
        return Verification(
            f"{RUNNERS[runner].title} against {self.oracle.title}, {how}", comparisons
        )

    def _cut_file(self, cuts: dict[str, _Cut]) -> _CutSource:
        from samebits.formats.onnx.reference import run_reference
        from samebits.formats.onnx.surgery import cut

        dtypes = {name: each.dtype.numpy for name, each in cuts.items()}
        model = cut(self.source.content, self.source.path, dtypes)

        def runs(traces: _Traces) -> list[dict[str, Array]]:
            return [
                inputs | {model.feeds[name]: x for name, x in trace.items()}
                for inputs, trace in zip(self.source_runs, traces)
            ]

        return _CutSource(
            {name: cuts[name] for name in model.feeds},
            lambda traces: _run_source(model.content, runs(traces), model.has_integer_products),
            lambda traces: run_reference(model.content, runs(traces)),
        )

    def _cut_run(self, cuts: dict[str, _Cut]) -> _CutSource:
        """A framework's runner takes the file's tensors as it runs, if it can at all."""
        assert self.oracle
        oracle, inputs = self.oracle, {info.name for info in self.source.model.inputs}
        cuts = {name: x for name, x in cuts.items() if oracle.takes_tensors and name not in inputs}

        def run(traces: _Traces) -> list[RunResult]:
            runs = [{**inputs, **trace} for inputs, trace in zip(self.source_runs, traces)]
            results = _run(oracle.name, Job.of(self.source, list(cuts)), runs, "the source")
            return [RunResult([*x.outputs, *(x.tensors[name] for name in cuts)]) for x in results]

        return _CutSource(cuts, run)

    def _run_file(self, runner: str, watch: Sequence[str] = ()) -> list[RunResult]:
        job = Job(self.file.content, watch=watch)
        return _run(runner, job, self.file_runs, "the converted model")

    def _outputs(
        self,
        judge: FloatJudge,
        runner: str,
        found: Iterable[RunResult],
        wanted: Iterable[RunResult],
    ) -> list[TensorDifference]:
        interface = self.request.interface
        return [
            judge.difference(run, name, runner, y, expected)
            for run, (a, b) in enumerate(zip(found, wanted))
            for name, y, expected in zip(
                interface.outputs, interface.source_outputs(a.outputs), b.outputs
            )
        ]

    def in_same_runtime(self, runners: Sequence[str]) -> Verification:
        """Compare outputs in the first runtime that runs a TFLite source. Integers must be equal.

        For a source with no outside runtime at hand, our reference back end stands in.
        """
        is_tflite = RUNNERS["litert"].reads(self.source.model)
        candidates = [*runners[1:], *_TFLITE_RUNNERS] if is_tflite else ["reference"]
        source, problems = Job(self.source.content, self.source.path, floats=self.source.floats), []
        for candidate in candidates:
            try:
                expected = _run(candidate, source, self.source_runs, "the source")
            except _CannotRun as problem:
                problems.append(problem)
                continue
            runner = candidate if candidate in _TFLITE_RUNNERS else "litert-ref"
            if runner == "micro" and any(map(micro_lacks, self.file.nodes)):
                runner = "litert-ref"  # a Micro-only operator became some that Micro lacks
            elif runner != "micro":
                for other in runners:  # these must at least be able to run the file
                    self._run_file(other)
            judge = FloatJudge.of_source(self.source, self.source_runs, self.factor)
            comparisons = _worst(self._outputs(judge, runner, self._run_file(runner), expected))
            against = "the source there" if runner == candidate else RUNNERS[candidate].title
            return Verification(
                f"{RUNNERS[runner].title} against {against}, end to end", comparisons
            )
        raise problems[0]
