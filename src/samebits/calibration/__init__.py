"""`quantize`: from a float model and some data to an integer model, and what that costs."""

from samebits.calibration.driver import quantize
from samebits.calibration.report import Report

__all__ = ["Report", "quantize"]
