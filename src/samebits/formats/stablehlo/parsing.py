"""Parsing in a child process, since MLIR's reader of bytecode may crash on a damaged file."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import weakref

from samebits.errors import BackendError, InvalidModelError, UnsupportedError
from samebits.formats.stablehlo.module import HloModule

_INSTALL = 'Run `pip install "samebits[jax]"`.'
_SERVE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from samebits.formats.stablehlo.extraction import serve; serve()"
)
_SECONDS, _BYTES_PER_SECOND = 120, 1 << 20

# Commands open one file several times.
_in_use: weakref.WeakValueDictionary[bytes, HloModule] = weakref.WeakValueDictionary()


def parse(content: bytes, name: str) -> HloModule:
    key = hashlib.sha256(content).digest()
    if (module := _in_use.get(key)) is not None:
        return module
    if importlib.util.find_spec("jaxlib") is None:
        raise BackendError(f"{name} is StableHLO, which needs JAX. {_INSTALL}")
    try:
        module = _in_use[key] = in_child(content)
    except InvalidModelError as error:
        raise InvalidModelError(
            f"{name} is not valid StableHLO: {error}. Export or copy it again."
        ) from None
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot read {name}: {error}") from None
    return module


def in_child(content: bytes) -> HloModule:
    status, printed, log = run_parser(content)
    if status:
        last = "".join(log.decode(errors="replace").splitlines()[-1:])[:300]
        if last.startswith(("ImportError", "ModuleNotFoundError", "AttributeError: module")):
            raise BackendError(f"this jaxlib cannot read StableHLO ({last}). {_INSTALL}")
        if -status == getattr(signal, "SIGVTALRM", None):
            raise InvalidModelError("MLIR's parser never comes to its end")
        ending = signal.strsignal(-status) if status < 0 else last
        raise InvalidModelError(f"MLIR's parser died on it ({ending})")
    answer: HloModule | Exception = pickle.loads(printed)
    if isinstance(answer, Exception):
        raise answer
    return answer


def run_parser(content: bytes) -> tuple[int, bytes, bytes]:
    """The child's exit status, its answer and its log."""
    timeout = _SECONDS + len(content) // _BYTES_PER_SECOND
    try:
        done = subprocess.run(
            [sys.executable, "-c", _SERVE, *sys.path],
            input=content,
            capture_output=True,
            timeout=timeout,
            check=False,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
    except subprocess.TimeoutExpired:
        raise InvalidModelError(f"MLIR's parser did not finish within {timeout} s") from None
    return done.returncode, done.stdout, done.stderr
