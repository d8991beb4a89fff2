"""What `bench` measured. Times are medians in seconds, from the Python call to its result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from samebits.backends.gpu import GpuTimes
from samebits.tools.reports import Block, Report, TextTable, counted, duration, json_object

_NAME_WIDTH = 40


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
class BenchmarkReport(Report):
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

    def lines(self) -> Iterator[Block]:
        if self.kernels:
            detail = "candidate" if self.gpu else ">of limit"
            yield TextTable(
                [">time", ">share", detail, "operators", "result", "source"],
                (
                    [
                        duration(kernel.seconds),
                        f"{kernel.share:.1%}",
                        (kernel.candidate or "")
                        if kernel.of_limit is None
                        else f"{kernel.of_limit:.0%}",
                        kernel.operators[:_NAME_WIDTH],
                        kernel.result,
                        "".join(kernel.sources[:1])[:_NAME_WIDTH],
                    ]
                    for kernel in self.kernels
                ),
            )
            yield ""
        if self.gpu:
            times = (x for x in asdict(self.gpu).items() if x[1] or x[0] != "cpu")
            yield ", ".join(f"{name} {duration(seconds)}" for name, seconds in times)
        rows = [[f"samebits ({self.isa or self.backend})", duration(self.seconds), "", ""]]
        for peer in self.peers:
            timed = [duration(peer.seconds), f"{peer.ratio:.2f}×"] if peer.seconds else ["", ""]
            rows.append([peer.name, *timed, peer.failure or f"outputs within {peer.error:.2%}"])
        yield TextTable(
            [counted(self.threads, "thread"), ">median", ">ratio" * bool(self.peers), ""],
            rows,
        )
