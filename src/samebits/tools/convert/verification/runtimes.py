"""Which runtime can judge a conversion, and running models there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.content import Content
from samebits.formats.model import Model
from samebits.ir import Array, DType, Node
from samebits.runners import RUNNERS, Job, RunFailure, Runner, RunResult, execute
from samebits.runners.runtime import how_to_install
from samebits.runners.table import DEFAULTS
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import Verification

TFLITE_RUNNERS = ("litert-ref", "micro", "litert")

Runs = Sequence[Mapping[str, Array]]


class CannotRun(Exception):
    """A runtime refuses a model or fails on it, so there is nothing to compare."""


def oracle_of(model: Model) -> Runner | None:
    """The source's own runtime or framework. None for TFLite, which has `TFLITE_RUNNERS`."""
    runner = RUNNERS.get(DEFAULTS.get(model.format, ""))
    return None if model.custom_operators or RUNNERS["litert"].reads(model) else runner


def usable_oracle(request: ExportRequest) -> Runner | None:
    """The source's oracle, if it is installed and can run this model."""
    oracle = oracle_of(request.source.model)
    if oracle is RUNNERS["onnxruntime"]:
        return None if any(map(_computes_in_bfloat16, request.graph.nodes)) else oracle
    return oracle if oracle and oracle.installed else None


def oracle_notices(model: Model) -> list[str]:
    if (oracle := oracle_of(model)) and oracle.package and not oracle.installed:
        return [f"{oracle.title} did not verify it. {how_to_install(oracle.package)}"]
    return []


def disputed(failed: Verification, oracle: Runner) -> Verification:
    """For a file that fails against `oracle`, but passes against our own run of the source."""
    remark = (
        ". The file agrees with samebits' own run of the source, so it is samebits and "
        f"{oracle.title} that disagree, and either may be off. "
        "`samebits diff SOURCE` compares the two"
    )
    return replace(failed, remark=remark)


def _computes_in_bfloat16(node: Node) -> bool:
    """ONNX Runtime only casts and moves that type on a CPU."""
    is_arithmetic = not isinstance(node.op, tosa.Cast | tosa.Movement)
    return is_arithmetic and any(x.dtype is DType.BFLOAT16 for x in node.inputs)


def run_in(runner: str, job: Job, runs: Runs, what: str = "the converted model") -> list[RunResult]:
    outcome = execute(RUNNERS[runner], job, runs)
    if isinstance(outcome, RunFailure):
        raise CannotRun(f"{RUNNERS[runner].title} cannot run {what}: {outcome.message.rstrip('.')}")
    return outcome


def run_source(runners: Iterable[str], job: Job, runs: Runs) -> tuple[str, list[RunResult]]:
    """The first of `runners` that can run the source, and its results."""
    problems = []
    for runner in runners:
        try:
            return runner, run_in(runner, job, runs, "the source")
        except CannotRun as problem:
            problems.append(problem)
    raise problems[0]


def run_onnx_source(content: Content, runs: Runs, has_integer_products: bool) -> list[RunResult]:
    """Run the source without optimisations, since fused kernels depart from the specification.

    But on AVX2, integer products are exact only with an optimisation, which refuses some files.
    """
    runners = ["onnxruntime-exact"] if has_integer_products else []
    return run_source([*runners, "onnxruntime-plain"], Job(content), runs)[1]
