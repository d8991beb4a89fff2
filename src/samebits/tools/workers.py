"""Splitting work between this process, local processes and a Dask cluster.

Everything goes through `concurrent.futures`. Chunks travel with their tasks, so workers need not
see the user's files, and only a few are in flight at any time.
"""

from __future__ import annotations

import hashlib
import itertools
import multiprocessing
import pickle
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar

import cloudpickle

from samebits.__about__ import __version__
from samebits.content import lending_maps
from samebits.errors import BackendError, InputError, SamebitsError
from samebits.errors.advice import called_by, current_caller
from samebits.numerics.float_mode import ieee_mode

Chunk = TypeVar("Chunk", contravariant=True)
Outcome = TypeVar("Outcome", covariant=True)

MAX_JOBS = 256
_QUEUED = 2  # chunks for each worker
_RESTARTS = 3
_TIMEOUT = 30  # seconds to wait for a scheduler, and then for its first worker
_worker = threading.local()


class Task(Protocol[Chunk, Outcome]):
    """Work that can be pickled. A chunk may be done twice, so there must be no side effects."""

    def start(self) -> Callable[[Chunk], Outcome]:
        """Load what is needed, once in each worker, and return the function that does a chunk."""


class Workers:
    """Does all the work in this process. Subclasses send it elsewhere."""

    count = 1

    def map(self, task: Task[Chunk, Outcome], chunks: Iterable[Chunk]) -> Iterator[Outcome]:
        """One result for each chunk, in any order."""
        return map(task.start(), chunks)


@contextmanager
def open_workers(jobs: int, scheduler: str | None) -> Iterator[Workers]:
    if not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs is {jobs}. Pass a number from 1 to {MAX_JOBS}.")
    if scheduler and jobs > 1:
        raise InputError("a cluster has its own workers. Pass --jobs or --scheduler, not both.")
    with ExitStack() as stack:
        if scheduler:
            yield _Cluster(scheduler, stack)
        else:
            yield _Processes(jobs, stack) if jobs > 1 else Workers()


@ieee_mode()
def _perform(version: str, key: str, task: bytes | Path, chunk: bytes) -> Any:
    if version != __version__:
        raise BackendError(f"a worker has samebits {__version__}. Install {version} there.")
    if getattr(_worker, "key", None) != key:
        _worker.key = _worker.work = None  # frees the last task before the next one loads
        loaded, _worker.caller = pickle.loads(
            task if isinstance(task, bytes) else task.read_bytes()
        )
        with called_by(_worker.caller):
            _worker.work = loaded.start()
        _worker.key = key
    with called_by(_worker.caller):
        return _worker.work(pickle.loads(chunk))


class _RemoteWorkers(Workers):
    executor: futures.Executor
    is_local = False

    def share(self, key: str, task: bytes) -> Any:
        """A small handle to send with each chunk. The worker gets `task`, or a path to it."""
        raise NotImplementedError

    def recover(self, error: BaseException) -> bool:
        """Whether the executor can now take its unfinished chunks again. It may raise instead."""
        raise NotImplementedError

    def map(self, task: Task[Chunk, Outcome], chunks: Iterable[Chunk]) -> Iterator[Outcome]:
        try:
            # Unlike pickle, this also sends the functions of a plugin.
            with lending_maps() if self.is_local else nullcontext():
                pickled = cloudpickle.dumps((task, current_caller()))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"a custom operator cannot be sent to the workers: {error}. "
                "Leave out --jobs and --scheduler."
            ) from None
        key = hashlib.sha256(pickled).hexdigest()
        shared = self.share(key, pickled)
        waiting = (pickle.dumps(chunk) for chunk in chunks)
        running: dict[futures.Future[Outcome], bytes] = {}

        def submit(chunk: bytes) -> None:
            try:
                future = self.executor.submit(_perform, __version__, key, shared, chunk)
            except futures.BrokenExecutor as error:
                (future := futures.Future()).set_exception(error)
            running[future] = chunk

        max_running = 1  # the first chunk goes alone, so that the others find its code in the cache
        while True:
            for chunk in itertools.islice(waiting, max_running - len(running)):
                submit(chunk)
            if not running:
                return
            future = futures.wait(running, return_when=futures.FIRST_COMPLETED).done.pop()
            try:
                result = future.result()
            except Exception as error:
                if not self.recover(error):
                    raise
                for lost in list(running):
                    submit(running.pop(lost))
            else:
                del running[future]
                max_running = _QUEUED * self.count
                yield result


class _Processes(_RemoteWorkers):
    is_local = True

    def __init__(self, count: int, stack: ExitStack):
        self.count, self._restarts = count, 0
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-")))
        self._start()
        stack.callback(lambda: self.executor.shutdown(cancel_futures=True))

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit threads' locks
        ignore = signal.SIGINT, signal.SIG_IGN  # the parent handles Ctrl-C
        self.executor = futures.ProcessPoolExecutor(self.count, context, signal.signal, ignore)

    def share(self, key: str, task: bytes) -> Path:
        (self._folder / key).write_bytes(task)
        return self._folder / key

    def recover(self, error: BaseException) -> bool:
        if not isinstance(error, futures.BrokenExecutor):
            return False
        self._restarts += 1
        if self._restarts > _RESTARTS:
            raise BackendError(
                "the worker processes keep dying, perhaps for lack of memory. Use fewer --jobs. "
                "A script that passes jobs must do so under `if __name__ == '__main__':`."
            ) from None
        self.executor.shutdown()
        self._start()
        return True


class _Cluster(_RemoteWorkers):
    """The scheduler itself gives the chunks of a lost worker to another."""

    def __init__(self, address: str, stack: ExitStack):
        try:
            import distributed
        except ImportError:
            raise BackendError('Dask is missing. Run `pip install "samebits[cluster]"`.') from None
        try:
            self._client = distributed.Client(address, timeout=_TIMEOUT, set_as_default=False)
            stack.enter_context(self._client)
            self._client.wait_for_workers(1, timeout=_TIMEOUT)
        except (OSError, ValueError) as error:
            raise BackendError(
                f"no Dask scheduler with a worker answers at {address}: {error}. Check the address."
            ) from None
        self.count = max(sum(self._client.nthreads().values()), 1)
        self.executor = self._client.get_executor(pure=False)

    def share(self, key: str, task: bytes) -> Any:
        """Shared as the result of a Dask task, since scattered data is lost with its worker."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(bytes, task, key=f"samebits-{key}")

    def recover(self, error: BaseException) -> bool:
        if isinstance(error, SamebitsError):
            return False
        raise BackendError(
            f"the cluster failed with {type(error).__name__}: {error}. "
            "Check its logs, and that each worker has samebits."
        ) from error
