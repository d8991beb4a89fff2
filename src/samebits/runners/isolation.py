"""Running a model so that a refusal, a crash or a hang is returned as a `RunFailure`.

Outside runtimes run in a child process, which is kept for the next job unless anything went wrong.
After a large job, it is kept only until another runtime is needed.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from samebits.content import Mapped, lending_maps, release_pages
from samebits.errors import SamebitsError
from samebits.ir import Array
from samebits.numerics.float_mode import ieee_mode
from samebits.runners import transfer
from samebits.runners.runtime import Job, Runtime, how_to_install
from samebits.runners.state import FeedingBack, Resetting
from samebits.runners.table import RUNNERS, Runner

TIMEOUT = 120.0
_LARGE = 8 << 20  # bytes of model and tensors
_LOG_LINES = 3
_MESSAGE_LENGTH = 300
_SERVE = "import sys; sys.path[:] = sys.argv[1:]; import samebits.runners.isolation as i; i.serve()"

Loader = Callable[[], Runtime]
Runs = Sequence[Mapping[str, Array]]


@dataclass(frozen=True)
class RunResult:
    """One run's outputs in the model's order, and the watched tensors by name."""

    outputs: list[Array]
    tensors: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class RunFailure:
    kind: Literal["missing", "refused", "crash", "hang"]
    message: str


def execute(
    runner: Runner, job: Job, runs: Runs, timeout: float = TIMEOUT
) -> list[RunResult] | RunFailure:
    """Load the model once, and run it on each of `runs` in turn, keeping its state."""
    if runner.package and not runner.installed:
        return RunFailure("missing", f"it is not installed. {how_to_install(runner.package)}")
    if runner.package is None:
        try:
            return _run(partial(_open, runner, job), runs)
        except SamebitsError as error:
            return RunFailure("refused", str(error))
    key = os.getpid(), runner.package
    child = _idle.pop(key, None) or _ChildProcess()
    stop_large_children()
    if isinstance(job.content, Mapped) or job.path:
        release_pages()  # the child will hold the weights, perhaps twice
    outcome: list[RunResult] | RunFailure | None = None
    try:
        job = replace(job, path=job.path and job.path.absolute())
        outcome = child.ask(partial(_load, runner.name, job), runs, timeout, bool(job.watch))
        return outcome
    finally:
        child.is_large |= isinstance(outcome, list) and _is_large(job, runs, outcome)
        # Whoever watches tensors goes on to work on them, and needs the memory for that.
        is_kept = isinstance(outcome, list) and not (child.is_large and job.watch)
        if not is_kept or _idle.setdefault(key, child) is not child:
            child.stop()


def _is_large(job: Job, runs: Runs, outcome: list[RunResult]) -> bool:
    arrays = [x for inputs in runs for x in inputs.values()]
    arrays += (y for result in outcome for y in (*result.outputs, *result.tensors.values()))
    # An output may also be a sequence or a map.
    size = len(job.content) + sum(getattr(x, "nbytes", 0) for x in arrays)
    return job.path is not None or size >= _LARGE


def try_out(load: Loader, inputs: Mapping[str, Array]) -> list[RunResult] | RunFailure:
    """One run in a new child process, to see that the runtime is safe to load in this one."""
    child = _ChildProcess()
    try:
        return child.ask(load, [inputs], threading.TIMEOUT_MAX)
    finally:
        child.stop()


def _load(runner: str, job: Job) -> Runtime:
    return _open(RUNNERS[runner], job)


def _open(runner: Runner, job: Job) -> Runtime:
    runtime = Resetting(partial(runner.load, job)) if job.resets else runner.load(job)
    return FeedingBack(runtime, job.feedback) if job.feedback else runtime


@ieee_mode()
def _run(load: Loader, runs: Runs) -> list[RunResult]:
    runtime = load()
    return [RunResult(runtime.run(inputs), runtime.watched()) for inputs in runs]


class _ChildProcess:
    def __init__(self) -> None:
        self.is_large = False  # whether it has run a job that leaves it holding much memory
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by `stop`)
        self._folder = tempfile.mkdtemp(prefix="samebits-")  # a killed child cannot tidy up
        self.process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": self._folder},
        )

    def ask(
        self, load: Loader, runs: Runs, timeout: float, may_spill: bool = False
    ) -> list[RunResult] | RunFailure:
        assert self.process.stdin and self.process.stdout
        self._log.truncate(0)
        expired = threading.Event()

        def give_up() -> None:
            expired.set()
            self.process.kill()

        timer = threading.Timer(timeout, give_up)
        timer.start()
        try:
            with lending_maps():
                pickle.dump((load, runs), self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            answer: list[RunResult] | str = transfer.receive(self.process.stdout, may_spill)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            if expired.is_set():
                return RunFailure("hang", f"it gave no answer within {timeout:g} s")
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return RunFailure("crash", self._with_log(f"it died ({ending})"))
        finally:
            timer.cancel()
        return RunFailure("refused", self._with_log(answer)) if isinstance(answer, str) else answer

    def _with_log(self, message: str) -> str:
        """TFLite Micro prints its reason, and raises only that it failed."""
        self._log.seek(0)
        lines = map(str.strip, self._log.read().decode(errors="replace").splitlines())
        printed = [line for line in lines if line and not line.startswith(("INFO", "WARNING"))]
        parts = [message, *printed[-_LOG_LINES:]]
        return "; ".join(textwrap.shorten(part, _MESSAGE_LENGTH) for part in parts)

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self._log, self.process:
            pass
        shutil.rmtree(self._folder, ignore_errors=True)


_idle: dict[tuple[int, str], _ChildProcess] = {}


def stop_large_children() -> None:
    for key in [x for x, idle in list(_idle.items()) if x[0] == os.getpid() and idle.is_large]:
        if idle := _idle.pop(key, None):
            idle.stop()


@atexit.register
def stop_children() -> None:
    for key in [key for key in _idle if key[0] == os.getpid()]:
        _idle.pop(key).stop()


def serve() -> None:
    """The child's loop. Whatever a runtime prints goes to the log, and not into the answers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        load, runs = pickle.load(requests)
        answer: list[RunResult] | str
        try:
            answer = _run(load, runs)
        except Exception as error:  # each runtime has its own exception classes
            answer = str(error) or type(error).__name__
        transfer.send(answer, answers)
        del answer, load, runs
    with contextlib.suppress(OSError):  # the parent ended without `stop`
        Path(os.environ["TMPDIR"]).rmdir()
