"""Verifying a TFLite file's signatures together, since they may share variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from samebits.content import Content
from samebits.formats.model import SignatureKeys
from samebits.ir import Array
from samebits.progress import activity
from samebits.runners import RUNNERS, Job, RunFailure, RunResult, execute
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import TensorDifference, Verification, float_factor
from samebits.tools.convert.verification.rounding_error import FloatJudge
from samebits.tools.convert.verification.runtimes import CannotRun, run_in, run_source

_ROUNDS = 2  # so that each signature runs after each other one


class _Call(NamedTuple):
    request: ExportRequest
    keys: SignatureKeys
    sample: int

    def inputs(self) -> list[dict[str, Array]]:
        """By their keys, for the source and for the converted model."""
        return [
            {key: arrays[name] for key, name in self.keys.inputs.items() if name in arrays}
            for arrays in self.request.interface.feeds(self.request.samples[self.sample])
        ]


@activity("verifying the signatures together")
def verify_together(
    requests: Sequence[ExportRequest], each_alone: Sequence[Verification], content: Content
) -> Verification:
    """What was found for each signature alone, and for all of them in the file `content`."""
    try:
        together = _in_turn(requests, content)
    except CannotRun as problem:
        together = Verification.impossible(problem)
    alone = list(map(_named, each_alone, requests))
    # A signature with variables may be unable to run alone, before another has assigned them.
    problems = (x.problem for x, request in zip(alone, requests) if not request.graph.states)
    methods = dict.fromkeys(x.method for x in (*alone, together) if not x.problem)
    return Verification(
        "; ".join(methods) or together.method,
        tuple(c for x in (*alone, together) for c in x.comparisons),
        next(filter(None, problems), together.problem),
    )


def _named(verification: Verification, request: ExportRequest) -> Verification:
    """Tensors in different signatures may have one name."""
    prefix = "".join(f"{x.key}/" for x in request.source.model.signatures[:1])
    comparisons = tuple(replace(c, tensor=prefix + c.tensor) for c in verification.comparisons)
    return replace(verification, comparisons=comparisons)


def _in_turn(requests: Sequence[ExportRequest], content: Content) -> Verification:
    """Call the signatures in turn by their keys, as an application would, in both files."""
    calls = [
        _Call(request, keys, turn % len(request.samples))
        for turn in range(_ROUNDS)
        for request in requests
        for keys in request.source.model.signatures
    ]
    order = [call.keys.key for call in calls]
    source, file = (Job(x, signatures=order) for x in (requests[0].source.content, content))
    source_runs, file_runs = zip(*(call.inputs() for call in calls))
    runner, expected = run_source(("litert-ref", "litert"), source, source_runs)
    found = run_in(runner, file, file_runs)
    if runner != "litert":  # XNNPACK must be able to run the file too, if it can run the source
        try:
            run_in("litert", file, file_runs)
        except CannotRun:
            if not isinstance(execute(RUNNERS["litert"], source, source_runs), RunFailure):
                raise
    for key, a, b in zip(order, found, expected):
        if a.tensors.keys() != b.tensors.keys():
            raise CannotRun(
                f"{key!r} has the outputs {list(a.tensors)} in place of {list(b.tensors)}"
            )
    method = f"each signature in turn, by its keys, in {RUNNERS[runner].title}"
    return Verification(method, tuple(_differences(calls, runner, found, expected)))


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
