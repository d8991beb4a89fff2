"""`convert`: write a model in another format, and verify that it still means the same."""

from samebits.tools.convert.driver import convert
from samebits.tools.convert.report import ConversionReport, VerificationError

__all__ = ["ConversionReport", "VerificationError", "convert"]
