"""`diff` and `check`: where and why two runtimes disagree, and where they might."""

from samebits.diagnose.checking import check
from samebits.diagnose.driver import diff
from samebits.diagnose.hazards.hazard import CheckReport, Hazard
from samebits.diagnose.report import Finding, Report
from samebits.diagnose.sides import Subject

__all__ = ["CheckReport", "Finding", "Hazard", "Report", "Subject", "check", "diff"]
