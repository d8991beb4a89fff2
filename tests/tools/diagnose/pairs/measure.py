"""Runs a command, and measures the CPU time and memory of all its processes. Linux only."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
SAMPLE_SECONDS = 0.05


@dataclass
class Usage:
    status: int = 0
    cpu_seconds: float = 0
    largest_bytes: int = 0  # the peak resident size of the largest process, from the kernel
    total_bytes: int = 0  # the peak of all the processes together, sampled


def measure(command, timeout, **options):
    """The caller must have no other child process."""
    # Workers that outlive their parent then become our children, so their time is counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    process = subprocess.Popen(command, process_group=0, **options)
    usage, deadline = Usage(), time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            pid, status, used = os.wait4(-1, os.WNOHANG)
            if not pid:
                usage.total_bytes = max(usage.total_bytes, resident_bytes())
                time.sleep(SAMPLE_SECONDS)
                continue
            usage.cpu_seconds += used.ru_utime + used.ru_stime
            usage.largest_bytes = max(usage.largest_bytes, used.ru_maxrss * 1024)
            if pid == process.pid:
                process.returncode = os.waitstatus_to_exitcode(status)
    except ChildProcessError:
        pass  # all have ended
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                used = os.wait4(-process.pid, 0)[2]
                usage.cpu_seconds += used.ru_utime + used.ru_stime
    usage.status = -signal.SIGKILL if process.returncode is None else process.returncode
    usage.total_bytes = max(usage.total_bytes, usage.largest_bytes)
    return usage


def resident_bytes():
    """The processes map the same libraries, so only the largest such share is counted."""
    pages = list(descendants_pages(os.getpid()))
    private = sum(resident - shared for resident, shared in pages)
    return (private + max((shared for _, shared in pages), default=0)) * os.sysconf("SC_PAGE_SIZE")


def descendants_pages(pid):
    with suppress(OSError):  # a process may end at any moment
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                _, resident, shared, *_ = Path(f"/proc/{child}/statm").read_text().split()
                yield int(resident), int(shared)
                yield from descendants_pages(child)
