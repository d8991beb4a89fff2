"""Our back ends as runners of a model whose data decides a size, which has no single graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from samebits.backends import BACKENDS
from samebits.ir import Array
from samebits.runners import Job, Runner
from samebits.runners.runtime import Runtime
from samebits.session import Session


class _SessionRuntime(Runtime):
    def __init__(self, backend: str, job: Job):
        self._session = Session(job.open(), backend=backend, threads=1)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        return list(self._session.run(inputs).values())


def in_stages(runner: Runner) -> Runner:
    """It shows only the outputs. Another runtime's runner stays as it is."""
    if runner.name not in BACKENDS:
        return runner
    return replace(runner, load=partial(_SessionRuntime, runner.name))
