"""What `bench` measured. Times are medians in seconds, from the Python call to its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from samebits.backends.gpu import GpuTimes
from samebits.tools.reports import json_object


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
class BenchmarkReport:
    """The result of `samebits.bench`. `seconds` is the time of one run in samebits."""

    backend: str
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

    def to_json(self) -> dict[str, Any]:
        return json_object(self)
