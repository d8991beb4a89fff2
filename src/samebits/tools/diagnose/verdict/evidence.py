"""What speaks for and against a fault, and the verdict that follows."""

from __future__ import annotations

from dataclasses import dataclass, field

from samebits.errors.advice import advice
from samebits.tools.diagnose.layerwise.mismatch import Mismatch
from samebits.tools.diagnose.report.records import Finding, Verdict

COMPARE_SOURCES = "Compare each file with the one that it came from."
_LISTED_DOUBTS = 3


def ask_for_data() -> str:
    return advice("pass real data with --input or --data")


def place_of(finding: Finding) -> str:
    return str(finding.b_tensor or finding.a_tensor)


@dataclass
class Evidence:
    """It is gathered for one examination of the layers.

    Attributes:
        faults: the findings that make the verdict `diverged`.
        confirmed: the mismatches behind them.
        refuted: mismatches that come from a wrong alignment of the layers.
        harmless: mismatches that float16 explains.
        hidden: differences between the files that another input might bring to the outputs.
        unresolved: those of them that leave the verdict inconclusive, if no input does.
        lacking: other reasons why nothing can be concluded.
        has_state: whether a hidden difference changes the state.
    """

    faults: list[Finding] = field(default_factory=list)
    confirmed: list[Mismatch] = field(default_factory=list)
    refuted: list[Mismatch] = field(default_factory=list)
    harmless: list[Finding] = field(default_factory=list)
    hidden: list[Finding] = field(default_factory=list)
    unresolved: list[Finding] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_state: bool = False

    def verdict(self, outputs_differ: bool) -> Verdict:
        if self.faults:
            return "diverged"
        if self.lacking or self.unresolved:
            return "inconclusive"
        return "rounding" if outputs_differ else "identical"

    def reasons(self) -> tuple[str, ...]:
        """Why the verdict is inconclusive, and what to pass."""
        more_calls = "give the state more calls with --steps" if self.has_state else None
        step = advice("pass an input that uses it with --input or --data", more_calls)
        reasons = list(self.lacking)
        for x in self.unresolved[:_LISTED_DOUBTS]:
            place = f"{place_of(x)} ({x.cause})" if x.proved else place_of(x)
            reasons.append(
                f"At {place}: {x.explanation} No input brought that to an output. {step}"
            )
        return tuple(dict.fromkeys(reasons))
