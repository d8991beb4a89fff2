"""Computing in IEEE 754's default mode, whatever mode the caller's thread is in.

Other libraries turn on flush-to-zero or change the rounding direction, and Python and NumPy obey.
So every entry point runs under `ieee_mode`, and so does the import of each of our modules, since
their literals and tables are rounded then. `runtime/float_mode.h` does the same for C.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from samebits.errors import BackendError

if sys.platform == "win32":
    # From <float.h>: the fields for denormals, rounding and traps, and their default values.
    _FIELDS, _DEFAULTS = 0x0308031F, 0x0008001F
    _control = ctypes.PyDLL("ucrtbase")._control87

    def _select_default() -> Callable[[], object]:
        """Returns what restores the present mode."""
        before = _control(0, 0)
        _control(_DEFAULTS, _FIELDS)
        return lambda: _control(before, _FIELDS)

else:
    _process = ctypes.PyDLL(None)  # a program that embeds Python may keep its libraries private
    _libm = _process if hasattr(_process, "fesetenv") else ctypes.PyDLL("libm.so.6")
    _Environment = ctypes.c_uint64 * 32  # larger than any system's `fenv_t`
    # FE_DFL_ENV is a macro: the address of a symbol on macOS and the BSDs, and -1 on Linux.
    _symbols = (getattr(_libm, name, None) for name in ("_FE_DFL_ENV", "__fe_dfl_env"))
    _DEFAULT_ENVIRONMENT = next(filter(None, _symbols), ctypes.c_void_p(-1))

    def _select_default() -> Callable[[], object]:
        """Returns what restores the present mode."""
        _libm.fegetenv(before := _Environment())
        _libm.fesetenv(_DEFAULT_ENVIRONMENT)
        return lambda: _libm.fesetenv(before)


def _is_ieee() -> bool:
    """Whether denormals survive, and sums on either side of one round back to it."""
    smallest, nudge = sys.float_info.min, sys.float_info.epsilon / 8
    return smallest / 2 * 2 == smallest and 1 + nudge == 1 - nudge


def _default_numpy_errors() -> AbstractContextManager[object]:
    """Undoes `np.seterr`. Nobody can have called that before NumPy is imported, which is slow."""
    if "numpy" not in sys.modules:
        return nullcontext()
    import numpy as np

    return np.errstate(all="warn", under="ignore")


@contextmanager
def ieee_mode() -> Iterator[None]:
    """Round to nearest, keep denormals and trap nothing, until the block or function ends.

    Around foreign code, such as a plugin, this also undoes whatever mode that code leaves.
    """
    restore = _select_default()
    try:
        if not _is_ieee():
            raise BackendError(
                "another library has changed the floating-point mode, and this system's C library "
                "cannot change it back. Run samebits in a process without that library."
            )
        with _default_numpy_errors():
            yield
    finally:
        restore()


class _IeeeLoader(SourceFileLoader):
    @ieee_mode()
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)


class IeeeImporter:
    """For `sys.meta_path`. It compiles and runs our modules, and no others, under `ieee_mode`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.startswith("samebits.") else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _IeeeLoader(name, spec.loader.path)
        return spec
