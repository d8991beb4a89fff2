"""A model with its runner, in a form that can be sent to a worker and run there."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits.backends import BACKENDS
from samebits.compiler import Source
from samebits.errors import BackendError, InputError, SamebitsError, SamebitsWarning
from samebits.ir import Array
from samebits.runners import RUNNERS, Failure, Job, execute
from samebits.runners.isolation import TIMEOUT
from samebits.runners.own import read_for
from samebits.session import Session


@dataclass(frozen=True)
class PortableModel:
    """`path` is set only for a model whose weights lie in other files, which workers must see."""

    content: bytes
    path: Path | None = None

    @staticmethod
    def of(source: Source, stays_here: bool) -> PortableModel:
        if not stays_here and getattr(source.model, "custom_operators", False):
            raise InputError("workers do not load plugins. Leave out --jobs and --scheduler.")
        path = source.path if source.model.dependencies else None
        return PortableModel(source.content, path and path.absolute())

    def open(self) -> Source:
        return Source(self.path or self.content)


class Engine:
    """Runs each sample from the model's initial state."""

    def __init__(self, model: PortableModel, runner: str, constants: Mapping[str, Array]):
        self.source, self._runner, self._constants = model.open(), RUNNERS[runner], constants
        self._job = Job(model.content, model.path)
        self._session: Session | None = None
        self._is_stateless: bool | None = None

    def run(self, feeds: Sequence[Mapping[str, Array]]) -> list[list[Array]]:
        """The outputs for each of `feeds`, in the model's order."""
        if not feeds:
            return []
        if self._runner.name in BACKENDS:
            return list(map(self._in_session, feeds))
        names = [info.name for info in self.source.model.inputs]
        runs = [{name: {**feed, **self._constants}[name] for name in names} for feed in feeds]
        groups = [runs] if self._can_share_a_load(runs[0]) else [[run] for run in runs]
        return [outputs for group in groups for outputs in self._outside(group)]

    def _in_session(self, feed: Mapping[str, Array]) -> list[Array]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamebitsWarning)  # or every worker would repeat them
            self._session = self._session or Session(
                self.source, backend=self._runner.name, threads=1, constants=self._constants
            )
            self._session.reset()
            return list(self._session.run(feed).values())

    def _can_share_a_load(self, run: Mapping[str, Array]) -> bool:
        """Outside runtimes are reset by loading the model again."""
        if self._is_stateless is None:
            model = self.source.model
            try:
                self._is_stateless = model.format == "onnx" or not read_for(model, run).states
            except SamebitsError:
                self._is_stateless = False
        return self._is_stateless

    def _outside(self, runs: Sequence[Mapping[str, Array]]) -> list[list[Array]]:
        outcome = execute(self._runner, self._job, runs, TIMEOUT * len(runs))
        if isinstance(outcome, Failure):
            raise BackendError(f"{self._runner.title} cannot run the model: {outcome.message}")
        return [result.outputs for result in outcome]
