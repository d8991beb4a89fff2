"""`evaluate`: accuracy over a data set, and agreement between models or runners."""

from samebits.evaluation.driver import evaluate
from samebits.evaluation.report import Report

__all__ = ["Report", "evaluate"]
