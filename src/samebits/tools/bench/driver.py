"""One model's latency, its time in each kernel, and its peers' latencies beside it."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from samebits.backends.cpu import CpuExecutable
from samebits.backends.gpu import GpuExecutable
from samebits.errors import InputError, SizesError
from samebits.inputs.checking import checked_constants
from samebits.ir import Array
from samebits.loader import ModelSource, Source
from samebits.progress import Progress, activity
from samebits.runners.isolation import Loader, RunFailure, try_out
from samebits.session import Session
from samebits.session.configuration import thread_count
from samebits.session.whole import WholeModel
from samebits.tools.bench.peak import peak_rates
from samebits.tools.bench.peers import peers
from samebits.tools.bench.report import BenchmarkReport, KernelTime, PeerTime
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.first_run import first_run
from samebits.tools.public import public_function

_OURS = "samebits"
WRONG = 0.25
"""A peer whose `error` is above this computes something else, and its time does not count.

Rounding alone, piled up through a deep int8 network, stays below a tenth.
"""


@public_function("benchmarking")
def bench(
    model: ModelSource | Source,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    signature: str | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    backend: str = "cpu",
    threads: int | None = 1,
    vs: bool = False,
    seconds: float = 2,
    progress: Progress | None = None,
) -> BenchmarkReport:
    """Measure a model's latency, and the time in each of its kernels.

    Args:
        model: a path, or whatever else `Session` takes.
        inputs: an array for each input. By default, seeded random data.
        shapes, constants, state, signature, numerics, floats, backend: as for `Session`.
        threads: for samebits, and for each peer. With None, as many as a `Session` has.
        vs: time the other installed runtimes too, interleaved, and check their outputs.
        seconds: how long to measure for.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    if not 0 <= seconds < math.inf:
        raise InputError(f"cannot measure for {seconds} seconds. Pass a number from 0 up.")
    if state and vs:
        raise InputError("the peers keep no state. Leave out --vs, or --state.")
    source = Source.of(model, numerics, floats).for_signature(signature)
    frozen = checked_constants(source.interface, constants or {})
    session, feed, outputs = first_run(
        source, inputs, shapes or {}, frozen, state or {}, backend=backend, threads=threads
    )
    _refuse_growth(session, feed)
    threads = thread_count(threads)
    calls: dict[str, Callable[[], object]] = {_OURS: functools.partial(session.run, feed)}
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        found = []
        if vs:
            everything = {x.name: {**feed, **frozen}[x.name] for x in source.model.inputs}
            for name, load in peers(source, everything, threads, Path(folder)):
                peer, call = _loaded(name, load, everything, list(outputs.values()))
                found.append(peer)
                calls |= {name: call} if call else {}
        with activity("timing"):
            times = dict(zip(calls, interleaved_medians(list(calls.values()), seconds)))
    ours = times.pop(_OURS)
    found = [
        replace(x, seconds=times[x.name], ratio=times[x.name] / ours) if x.name in times else x
        for x in found
    ]
    report = BenchmarkReport(backend, ours, threads, found, [])
    return _with_kernels(report, session, feed, runs=min(max(int(seconds / 4 / ours), 3), 1000))


def _loaded(
    name: str, load: Loader | RunFailure, inputs: Mapping[str, Array], expected: Sequence[Array]
) -> tuple[PeerTime, Callable[[], object] | None]:
    """What is known of a peer before it is timed, and a call that runs it, unless it fails."""
    if isinstance(load, RunFailure):
        return PeerTime(name, failure=load.message), None
    with activity(f"loading the model into {name}"):
        if isinstance(tried := try_out(load, inputs), RunFailure):  # a crash must not be ours
            return PeerTime(name, failure=tried.message), None
        call = functools.partial(load().run, inputs)
        error = _error(call(), expected)
    failure = None if error <= WRONG else "its outputs are wrong"
    return PeerTime(name, error=error, failure=failure), call


@activity("timing each kernel")
def _with_kernels(
    report: BenchmarkReport, session: Session, inputs: Mapping[str, Array], runs: int
) -> BenchmarkReport:
    if not isinstance(plan := session.plan, WholeModel):
        return report
    executable = plan.last_run
    if isinstance(executable, CpuExecutable):
        limits = {kind: rate * report.threads for kind, rate in peak_rates(executable.isa).items()}
        times = executable.instruction_seconds(functools.partial(session.run, inputs), runs)
        kernels = _kernel_times(executable, times, limits)
        return replace(report, kernels=kernels, isa=executable.isa.name)
    if isinstance(executable, GpuExecutable):
        _, arguments = plan.prepare({**inputs, **session.state})
        kernels = _kernel_times(executable, executable.instruction_seconds(arguments, runs), {})
        return replace(report, kernels=kernels, gpu=executable.times(arguments, runs))
    return report


def _refuse_growth(session: Session, inputs: Mapping[str, Array]) -> None:
    if not (shapes := [x.shape for x in session.state.values()]):
        return
    with suppress(SizesError):
        session.run(inputs)
        if shapes == [x.shape for x in session.state.values()]:
            return
    raise InputError(
        "the state grows, so no two runs take the same time. "
        "Leave out --state, or time a decoder with `samebits generate --json`."
    )


def _error(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """A peer whose outputs have other sizes is off by their whole spread."""
    if [x.size for x in found] != [x.size for x in expected]:
        return 1.0
    worst = 0.0
    for a, b in zip(found, expected):
        theirs, ours = (np.nan_to_num(x.astype(np.float64)).ravel() for x in (a, b))
        if ours.size:
            spread = max(float(np.ptp(ours)), float(abs(ours).max()), 1e-3)
            worst = max(worst, float(abs(theirs - ours).mean()) / spread)
    return worst


def _kernel_times(
    executable: CpuExecutable | GpuExecutable,
    times: Array,
    limits: Mapping[str, float],
) -> list[KernelTime]:
    kernels = []
    choices = executable.choices if isinstance(executable, GpuExecutable) else [None] * len(times)
    for kernel, seconds, choice in zip(executable.instructions, times.tolist(), choices):
        if kernel and seconds:
            limit = limits.get(kernel["arithmetic"], 0)
            of_limit = kernel["macs"] / seconds / limit if kernel["macs"] and limit else None
            facts = {key: kernel[key] for key in ("operators", "sources", "result", "macs")}
            facts |= {"seconds": seconds, "share": seconds / times.sum()}
            kernels.append(KernelTime(**facts, of_limit=of_limit, candidate=choice))
    return kernels
