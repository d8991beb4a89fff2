"""Joining the conversions of a TFLite file's signatures, and verifying them in the joined file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.content import Content
from samebits.formats.model import SignatureKeys
from samebits.formats.tflite.merging import merged
from samebits.progress import activity
from samebits.runners import RUNNERS, Job, RunFailure, RunResult, execute
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.report import TensorDifference, Verification, float_factor
from samebits.tools.convert.rounding_error import FloatJudge

_Call = tuple[ExportRequest, SignatureKeys, int]  # with the number of a sample
_ROUNDS = 2  # so that each signature runs after each other one


def joined(parts: Sequence[tuple[ExportRequest, ExportResult]]) -> ExportResult:
    """The first part is the source's first subgraph."""
    requests, results = zip(*parts)
    model = requests[0].source.model
    content, _ = model.copy_metadata_to(merged(model.content, [x.content for x in results]))
    with activity("verifying the signatures together"):
        together = _verify(requests, content)
    alone = [_named(x.verification, request) for request, x in parts]
    # One with variables may not run before another has, and only their turns show that.
    problems = (x.problem for x, request in zip(alone, requests) if not request.graph.states)
    methods = dict.fromkeys(x.method for x in (*alone, together) if not x.problem)
    keys = ", ".join(map(repr, model.signature_graphs))
    notices = [f"the file has the signatures {keys}. Its inputs and outputs here are the first's."]
    return ExportResult(
        content,
        dict(sum((Counter(x.operators) for x in results), Counter[str]()).most_common()),
        Verification(
            "; ".join(methods) or together.method,
            tuple(c for x in (*alone, together) for c in x.comparisons),
            next(filter(None, problems), together.problem),
        ),
        tuple(dict.fromkeys(name for x in results for name in x.float_parts)),
        tuple(dict.fromkeys([*notices, *(notice for x in results for notice in x.notices)])),
    )


def _named(verification: Verification, request: ExportRequest) -> Verification:
    """Tensors in different signatures may have one name."""
    prefix = "".join(f"{x.key}/" for x in request.source.model.signatures[:1])
    comparisons = tuple(replace(c, tensor=prefix + c.tensor) for c in verification.comparisons)
    return replace(verification, comparisons=comparisons)


def _verify(requests: Sequence[ExportRequest], content: Content) -> Verification:
    """Call the signatures in turn by their keys, as an application would, in both files."""
    calls = [
        (request, keys, turn % len(request.samples))
        for turn in range(_ROUNDS)
        for request in requests
        for keys in request.source.model.signatures
    ]

    def run(runner: str, file: Content, side: int) -> list[RunResult] | RunFailure:
        feeds = ((keys, request.runs()[side][sample]) for request, keys, sample in calls)
        runs = [
            {key: x[name] for key, name in keys.inputs.items() if name in x} for keys, x in feeds
        ]
        return execute(RUNNERS[runner], Job(file, signatures=[x[1].key for x in calls]), runs)

    for runner in ("litert-ref", "litert"):
        if not isinstance(expected := run(runner, requests[0].source.content, 0), RunFailure):
            break
    title = RUNNERS[runner].title
    if isinstance(expected, RunFailure):
        return Verification(
            "not compared", problem=f"LiteRT cannot run the source: {expected.message}"
        )
    if isinstance(found := run(runner, content, 1), RunFailure):
        problem = f"{title} cannot run the converted model: {found.message}"
        return Verification("not compared", problem=problem)
    if runner != "litert" and isinstance(delegated := run("litert", content, 1), RunFailure):
        if not isinstance(run("litert", requests[0].source.content, 0), RunFailure):
            problem = f"XNNPACK cannot run the converted model: {delegated.message}"
            return Verification("not compared", problem=problem)
    for (_, keys, _), a, b in zip(calls, found, expected):
        if a.tensors.keys() != b.tensors.keys():
            problem = (
                f"{keys.key!r} has the outputs {list(a.tensors)} in place of {list(b.tensors)}"
            )
            return Verification("not compared", problem=problem)
    comparisons = tuple(_differences(calls, runner, found, expected))
    return Verification(f"each signature in turn, by its keys, in {title}", comparisons)


def _differences(
    calls: Sequence[_Call], runner: str, found: Sequence[RunResult], expected: Sequence[RunResult]
) -> Iterator[TensorDifference]:
    for (request, keys, sample), a, b in zip(calls, found, expected):
        runs, factor = request.runs()[0], float_factor(request.graph)
        judge = FloatJudge.of_source(request.source, runs, factor)
        for key, name in keys.outputs.items():
            y = request.interface.outputs[name].to_source(a.tensors[key])
            difference = judge.difference(sample, name, runner, y, b.tensors[key])
            yield replace(difference, tensor=f"{keys.key}/{name}")
