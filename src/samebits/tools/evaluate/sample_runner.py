"""Running a model on samples, with one of our back ends or an outside runtime."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress

from samebits.backends import BACKENDS
from samebits.errors import (
    BackendError,
    CheckError,
    InputError,
    InvalidModelError,
    SamebitsError,
    SamebitsWarning,
)
from samebits.ir import Array
from samebits.loader import Source
from samebits.runners import RUNNERS, Job, RunFailure, execute
from samebits.runners.isolation import TIMEOUT
from samebits.runners.own import read_for
from samebits.session import Session


class RejectedFeedError(InputError):
    """One of the feeds failed a check. The arguments are its position and the finding."""

    def __str__(self) -> str:
        return str(self.args[1])


class SampleRunner:
    """Runs each sample from the model's initial state."""

    def __init__(self, source: Source, runner: str, constants: Mapping[str, Array]):
        self.source, self._runner, self._constants = source, RUNNERS[runner], constants
        self._job = Job.of(source)
        self._session: Session | None = None
        self._is_stateless: bool | None = None

    def run(self, feeds: Sequence[Mapping[str, Array]]) -> list[list[Array]]:
        """The outputs for each of `feeds`, in the model's order."""
        if not feeds:
            return []
        if self._runner.name in BACKENDS:
            return list(itertools.starmap(self._run_in_session, enumerate(feeds)))
        names = [info.name for info in self.source.model.inputs]
        runs = [{name: {**feed, **self._constants}[name] for name in names} for feed in feeds]
        groups = [runs] if self._can_share_a_load(runs[0]) else [[run] for run in runs]
        return [outputs for group in groups for outputs in self._run_outside(group)]

    def _run_in_session(self, position: int, feed: Mapping[str, Array]) -> list[Array]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamebitsWarning)  # or every worker would repeat them
            self._session = self._session or Session(
                self.source, backend=self._runner.name, threads=1, constants=self._constants
            )
            self._session.reset()
            try:
                return list(self._session.run(feed).values())
            except CheckError as error:
                raise RejectedFeedError(position, error.finding) from None

    def _can_share_a_load(self, run: Mapping[str, Array]) -> bool:
        """Whether the model has no state. Only loading it again resets an outside runtime."""
        if self._is_stateless is None:
            model = self.source.model
            try:
                self._is_stateless = not (model.may_have_state and read_for(model, run).states)
            except SamebitsError:
                self._is_stateless = False
        return self._is_stateless

    def _run_outside(self, runs: Sequence[Mapping[str, Array]]) -> list[list[Array]]:
        outcome = execute(self._runner, self._job, runs, TIMEOUT * len(runs))
        if isinstance(outcome, RunFailure):
            cause = f"{self._runner.title} cannot run the model: {outcome.message}"
            raise BackendError(f"{cause}\n{self._advice(runs)}")
        return [result.outputs for result in outcome]

    def _advice(self, runs: Sequence[Mapping[str, Array]]) -> str:
        """No runner helps if the model itself does not take a sample's sizes."""
        with suppress(SamebitsError):
            try:
                for run in {tuple(x.shape for x in run.values()): run for run in runs}.values():
                    read_for(self.source.model, run)
            except InvalidModelError as error:
                return f"Nor can samebits: {error}"
        return "Choose another runner, as in MODEL@cpu."
