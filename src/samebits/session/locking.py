"""Locks that are free again in a forked child, where the thread that held one does not exist."""

from __future__ import annotations

import os
import threading
import weakref

_owners: weakref.WeakSet[LockOwner] = weakref.WeakSet()


class LockOwner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        _owners.add(self)


def _replace_locks() -> None:
    for owner in _owners:
        owner._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
