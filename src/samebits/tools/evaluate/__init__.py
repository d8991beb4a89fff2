"""`evaluate`: accuracy over a data set, and agreement between models or runners."""

from samebits.tools.evaluate.driver import evaluate
from samebits.tools.evaluate.report import EvaluationReport

__all__ = ["EvaluationReport", "evaluate"]
