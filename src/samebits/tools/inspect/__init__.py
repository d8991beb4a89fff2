"""`inspect`: a model's interface, operators, work and memory, without running it."""

from samebits.tools.inspect.driver import inspect
from samebits.tools.inspect.report import InspectionReport

__all__ = ["InspectionReport", "inspect"]
