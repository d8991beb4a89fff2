"""Resource variables that the sessions of several signatures have in common."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from samebits.backends.executable import Executable
from samebits.errors import InputError, UnsupportedError
from samebits.ir import Array, TensorInfo
from samebits.loader import Source
from samebits.session.locking import LockOwner


class Variables(LockOwner):
    """Sessions of one TFLite file that are given the same `Variables` share its resource variables.

    Such sessions take turns. The values are copied only when the signature changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._file: bytes | None = None
        self._names: frozenset[str] = frozenset()
        self._types: dict[str, TensorInfo] = {}
        self._initial: dict[str, Array] = {}
        self._values: dict[str, Array] = {}
        self._holder: Executable | None = None  # its own are newer than `_values`

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._take_back()
            own = {name: x for name, x in vars(self).items() if name != "_lock"}
            return {name: copy.copy(x) for name, x in own.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(state)

    def admit(self, source: Source) -> None:
        with self._lock:
            if self._file not in (None, source.file_digest):
                raise InputError("these variables belong to another model. Pass new Variables().")
            self._file, self._names = source.file_digest, source.model.shared_variables

    def run(self, executable: Executable, inputs: Sequence[Array]) -> list[Array]:
        with self._lock:
            if executable is not self._holder:
                self._take_back()
                self._lend_to(executable)
            outputs = executable.run(inputs)
            self._holder = executable
            return outputs

    def reset(self) -> None:
        with self._lock:
            self._values, self._holder = dict(self._initial), None

    def _take_back(self) -> None:
        if holder := self._holder:
            found = zip(holder.signature.states, holder.get_state())
            self._values |= {x.name: data for x, data in found if x.name in self._names}
        self._holder = None

    def _lend_to(self, executable: Executable) -> None:
        state = executable.get_state()
        for at, info in enumerate(executable.signature.states):
            if info.name not in self._names:
                continue
            known = self._types.setdefault(info.name, info)
            if (known.dtype, known.shape) != (info.dtype, info.shape):
                raise UnsupportedError(
                    f"the variable {info.name!r} is {known}, and here would have to be {info}. "
                    "Give every signature shapes that keep it the same."
                )
            if info.name not in self._values:  # so no signature has written it
                self._initial[info.name] = self._values[info.name] = state[at]
            state[at] = self._values[info.name]
        executable.set_state(state)
