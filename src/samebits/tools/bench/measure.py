"""One model's latency, its time in each kernel, and its peers' latencies beside it."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from samebits.backends.cpu import CpuExecutable
from samebits.backends.gpu import GpuExecutable, GpuTimes
from samebits.errors import InputError, SizesError
from samebits.inputs.accepted import run_on_accepted
from samebits.ir import Array
from samebits.loader import Source
from samebits.runners.isolation import RunFailure, try_out
from samebits.session import Session
from samebits.tools.bench.peak import peak_rates
from samebits.tools.bench.peers import peers
from samebits.tools.bench.timing import interleaved_medians

WRONG = 0.25
"""A peer whose `error` is above this computes something else, and its time does not count.

Rounding alone, piled up through a deep int8 network, stays below a tenth.
"""


@dataclass(frozen=True)
class KernelTime:
    """`share` is of the whole run. `of_limit` is of the processor's peak rate of multiply-adds."""

    operators: str
    sources: list[str]
    result: str
    macs: int
    seconds: float
    share: float
    of_limit: float | None
    candidate: str | None  # which form of the kernel a GPU runs


@dataclass(frozen=True)
class PeerTime:
    """`ratio` is its time over ours. `error` is the mean gap to our outputs, over their spread."""

    name: str
    seconds: float | None = None
    ratio: float | None = None
    error: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Measurement:
    seconds: float
    threads: int
    peers: list[PeerTime]
    kernels: list[KernelTime]
    isa: str | None = None
    gpu: GpuTimes | None = None

    @property
    def fastest_peer(self) -> PeerTime | None:
        counted = (peer for peer in self.peers if peer.failure is None)
        return min(counted, key=lambda peer: peer.seconds or 0, default=None)


def measure(
    source: Source,
    inputs: Mapping[str, Array],
    constants: Mapping[str, Array],
    *,
    backend: str = "cpu",
    threads: int = 1,
    versus: bool = False,
    seconds: float = 2,
    is_random: bool = False,
    state: Mapping[str, str] | None = None,
) -> Measurement:
    """Times are medians, from the Python call to the Python result.

    With `is_random`, inputs that fail the model's checks are drawn again.
    """
    shapes = {name: x.shape for name, x in inputs.items()}
    if state and versus:
        raise InputError("the peers keep no state. Leave out --vs, or --state.")
    session = Session(
        source, backend=backend, threads=threads, shapes=shapes, constants=constants, state=state
    )
    if is_random:
        inputs, outputs = run_on_accepted(lambda feed: (feed, session.run(feed)), inputs)
    else:
        outputs = session.run(inputs)
    _refuse_growth(session, inputs)
    expected = list(outputs.values())
    calls: dict[str, Callable[[], object]] = {"": functools.partial(session.run, inputs)}
    found = []
    given = {**inputs, **constants, **session.state}
    everything = {x.name: given[x.name] for x in source.model.inputs}
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        for name, load in peers(source, everything, threads, Path(folder)) if versus else ():
            if isinstance(load, RunFailure):
                found.append(PeerTime(name, failure=load.message))
            elif isinstance(tried := try_out(load, everything), RunFailure):
                found.append(PeerTime(name, failure=tried.message))
            else:
                calls[name] = call = functools.partial(load().run, everything)
                error = _error(call(), expected)
                wrong = None if error <= WRONG else "its outputs are wrong"
                found.append(PeerTime(name, error=error, failure=wrong))
        times = dict(zip(calls, interleaved_medians(list(calls.values()), seconds)))
    ours = times[""]
    found = [
        replace(p, seconds=times[p.name], ratio=times[p.name] / ours) if p.name in times else p
        for p in found
    ]
    if session._stages:
        return Measurement(ours, threads, found, [])
    executable = session._last_run
    runs = min(max(int(seconds / 4 / ours), 3), 1000)
    if isinstance(executable, CpuExecutable):
        limits = {kind: rate * threads for kind, rate in peak_rates(executable.isa).items()}
        kernels = _kernel_times(executable, executable.instruction_seconds(calls[""], runs), limits)
        return Measurement(ours, threads, found, kernels, isa=executable.isa.name)
    if isinstance(executable, GpuExecutable):
        _, arguments = session._prepare({**inputs, **session.state})
        kernels = _kernel_times(executable, executable.instruction_seconds(arguments, runs), {})
        return Measurement(ours, threads, found, kernels, gpu=executable.times(arguments, runs))
    return Measurement(ours, threads, found, [])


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
