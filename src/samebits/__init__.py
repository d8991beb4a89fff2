"""One model, the same bits everywhere, and when another runtime disagrees, the reason."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from samebits.__about__ import __version__ as __version__
from samebits.errors import (
    BackendError,
    InputError,
    InvalidModelError,
    SamebitsError,
    SamebitsWarning,
    UnsupportedError,
)
from samebits.numerics.float_mode import IeeeImporter

if TYPE_CHECKING:
    from samebits.formats.onnx.custom import custom_operator
    from samebits.inputs.images import Preprocessing
    from samebits.progress import reporting_progress
    from samebits.session import Session
    from samebits.session.variables import Variables
    from samebits.tools.bench.driver import bench
    from samebits.tools.compile.driver import compile
    from samebits.tools.convert import VerificationError, convert
    from samebits.tools.diagnose.capture.instrument import instrument
    from samebits.tools.diagnose.check.driver import check
    from samebits.tools.diagnose.compare.driver import diff
    from samebits.tools.evaluate import evaluate
    from samebits.tools.generate import LanguageModel, generate
    from samebits.tools.inspect import inspect
    from samebits.tools.quantize import AccuracyError, quantize
    from samebits.tools.run import run

sys.meta_path.insert(0, IeeeImporter)

__all__ = [
    "AccuracyError",
    "BackendError",
    "InputError",
    "InvalidModelError",
    "LanguageModel",
    "Preprocessing",
    "SamebitsError",
    "SamebitsWarning",
    "Session",
    "UnsupportedError",
    "Variables",
    "VerificationError",
    "bench",
    "check",
    "compile",
    "convert",
    "custom_operator",
    "diff",
    "evaluate",
    "generate",
    "inspect",
    "instrument",
    "quantize",
    "reporting_progress",
    "run",
]

# The module that defines each name. It is imported on first use, so `import samebits` is quick.
_MODULES = {
    "Session": "session",
    "Variables": "session.variables",
    "AccuracyError": "tools.quantize",
    "VerificationError": "tools.convert",
    "Preprocessing": "inputs.images",
    "evaluate": "tools.evaluate",
    "generate": "tools.generate",
    "LanguageModel": "tools.generate",
    "quantize": "tools.quantize",
    "check": "tools.diagnose.check.driver",
    "instrument": "tools.diagnose.capture.instrument",
    "diff": "tools.diagnose.compare.driver",
    "convert": "tools.convert",
    "bench": "tools.bench.driver",
    "compile": "tools.compile.driver",
    "inspect": "tools.inspect",
    "run": "tools.run",
    "reporting_progress": "progress",
    "custom_operator": "formats.onnx.custom",
}


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return importlib.import_module("samebits.onnx_backend")
    if name not in _MODULES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(importlib.import_module(f"samebits.{_MODULES[name]}"), name)
