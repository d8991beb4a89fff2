"""`quantize`: from a float model and some data to an integer model, and what that costs."""

from samebits.tools.quantize.driver import quantize
from samebits.tools.quantize.report import AccuracyError, QuantizationReport

__all__ = ["AccuracyError", "QuantizationReport", "quantize"]
