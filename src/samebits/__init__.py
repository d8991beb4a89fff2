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
    from samebits.formats.onnx.custom import custom_operator as custom_operator
    from samebits.inputs.images import Preprocessing as Preprocessing
    from samebits.progress import reporting_progress as reporting_progress
    from samebits.session import Session as Session
    from samebits.session.variables import Variables as Variables
    from samebits.tools.bench.driver import bench as bench
    from samebits.tools.bench.report import BenchmarkReport as BenchmarkReport
    from samebits.tools.compile.driver import compile as compile
    from samebits.tools.compile.report import CompilationReport as CompilationReport
    from samebits.tools.convert import ConversionReport as ConversionReport
    from samebits.tools.convert import VerificationError as VerificationError
    from samebits.tools.convert import convert as convert
    from samebits.tools.diagnose.capture.instrument import (
        InstrumentationReport as InstrumentationReport,
    )
    from samebits.tools.diagnose.capture.instrument import instrument as instrument
    from samebits.tools.diagnose.check.driver import check as check
    from samebits.tools.diagnose.check.hazard import CheckReport as CheckReport
    from samebits.tools.diagnose.compare.driver import diff as diff
    from samebits.tools.diagnose.report.diff_report import DiffReport as DiffReport
    from samebits.tools.evaluate import EvaluationReport as EvaluationReport
    from samebits.tools.evaluate import evaluate as evaluate
    from samebits.tools.generate import Generation as Generation
    from samebits.tools.generate import LanguageModel as LanguageModel
    from samebits.tools.generate import generate as generate
    from samebits.tools.inspect import InspectionReport as InspectionReport
    from samebits.tools.inspect import inspect as inspect
    from samebits.tools.quantize import AccuracyError as AccuracyError
    from samebits.tools.quantize import QuantizationReport as QuantizationReport
    from samebits.tools.quantize import quantize as quantize
    from samebits.tools.run import RunReport as RunReport
    from samebits.tools.run import run as run

sys.meta_path.insert(0, IeeeImporter)

# Each is imported on first use, so `import samebits` is quick. Type checkers read the lines above.
_NAMES = {
    "formats.onnx.custom": ["custom_operator"],
    "inputs.images": ["Preprocessing"],
    "progress": ["reporting_progress"],
    "session": ["Session"],
    "session.variables": ["Variables"],
    "tools.bench.driver": ["bench"],
    "tools.bench.report": ["BenchmarkReport"],
    "tools.compile.driver": ["compile"],
    "tools.compile.report": ["CompilationReport"],
    "tools.convert": ["ConversionReport", "VerificationError", "convert"],
    "tools.diagnose.capture.instrument": ["InstrumentationReport", "instrument"],
    "tools.diagnose.check.driver": ["check"],
    "tools.diagnose.check.hazard": ["CheckReport"],
    "tools.diagnose.compare.driver": ["diff"],
    "tools.diagnose.report.diff_report": ["DiffReport"],
    "tools.evaluate": ["EvaluationReport", "evaluate"],
    "tools.generate": ["Generation", "LanguageModel", "generate"],
    "tools.inspect": ["InspectionReport", "inspect"],
    "tools.quantize": ["AccuracyError", "QuantizationReport", "quantize"],
    "tools.run": ["RunReport", "run"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = [
    "BackendError",
    "InputError",
    "InvalidModelError",
    "SamebitsError",
    "SamebitsWarning",
    "UnsupportedError",
]
__all__ += _MODULES


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return importlib.import_module("samebits.onnx_backend")
    if name not in _MODULES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(importlib.import_module(f"samebits.{_MODULES[name]}"), name)
