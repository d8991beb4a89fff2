"""Ways to run a model, behind one interface. Each runtime is imported only when it is used."""

from samebits.runners.isolation import RunFailure, RunResult, execute
from samebits.runners.runtime import Job, Runtime
from samebits.runners.table import RUNNERS, Runner, runner_named, runners_for, split_runner

__all__ = [
    "RUNNERS",
    "Job",
    "RunFailure",
    "RunResult",
    "Runner",
    "Runtime",
    "execute",
    "runner_named",
    "runners_for",
    "split_runner",
]
