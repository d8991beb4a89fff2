"""What a conversion did, and how it was checked."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from samebits.errors import SamebitsError
from samebits.errors.advice import advice
from samebits.formats.writing.state import WrittenState
from samebits.ir import Array, Graph, TensorInfo, kind_of
from samebits.numerics.agreement import coarseness, magnitudes
from samebits.passes.approximations import Approximation
from samebits.tools.reports import Block, Report, counted, interface_table, json_object, size

FLOAT32_FACTOR = 1e-4
FLOAT16_FACTOR = 1e-2
_FLOAT_FLOOR = 1e-6
_LISTED = 8  # of a long list, the text shows this many and --json all


def float_factor(graph: Graph) -> float:
    """The share of a float tensor's range by which a conversion of `graph` may differ."""
    coarse = coarseness(y.dtype for node in graph.nodes for y in node.outputs)
    return coarse * FLOAT16_FACTOR or FLOAT32_FACTOR


@dataclass(frozen=True)
class TensorDifference:
    """The largest difference in a tensor of the source. Integers count in quantisation steps.

    With a `source_error`, both errors are distances from a float64 evaluation of the source.
    """

    tensor: str
    runner: str
    error: float
    allowed: float
    unit: Literal["steps", "absolute"]
    mismatch: str | None = None  # of the shapes or the types
    has_nan: bool = False  # in the source, where a NaN hides any earlier error
    source_error: float | None = None

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    @property
    def share(self) -> float:
        """The error in units of what is allowed."""
        return self.error / self.allowed if self.allowed else np.inf

    @staticmethod
    def of(
        tensor: str,
        runner: str,
        found: Array,
        expected: Array,
        steps: int = 0,
        factor: float = FLOAT32_FACTOR,
    ) -> TensorDifference:
        """Integers may differ by `steps`, and floats by `factor` of their range or magnitude."""
        is_float = kind_of(expected.dtype) == "f"
        unit: Literal["steps", "absolute"] = "absolute" if is_float else "steps"
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            mismatch = " instead of ".join(f"{x.dtype}{list(x.shape)}" for x in (found, expected))
            return TensorDifference(tensor, runner, np.inf, 0, unit, mismatch)
        # TFLite's kernels turn an infinity into the largest float.
        limit = float(np.finfo(np.float32).max)
        a, b = (np.clip(x.astype(np.float64).ravel(), -limit, limit) for x in (found, expected))
        differences = np.where(
            np.isnan(a) & np.isnan(b), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf)
        )
        error = float(differences.max(initial=0))
        if not is_float:
            return TensorDifference(
                tensor, runner, max(error, float(np.any(found != expected))), steps, unit
            )
        bounds = factor * magnitudes(np.where(abs(b) < limit, b, 0)) + _FLOAT_FLOOR
        if bounds.ndim:  # each outlier has its own, so report the value that is furthest beyond it
            at = np.argmax(differences / bounds)
            error, bounds = float(differences[at]), bounds[at]
        allowed = float(bounds)
        return TensorDifference(
            tensor, runner, error, allowed, unit, has_nan=bool(np.isnan(b).any())
        )

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.tensor!r} is {self.mismatch} in {self.runner}"
        if self.error == np.inf:
            return f"{self.tensor!r} has NaN in other places in {self.runner}"
        unit = " steps" if self.unit == "steps" else ""
        return (
            f"{self.tensor!r} differs by {self.error:.3g}{unit} in {self.runner}, "
            f"where {self.allowed:.3g} would be allowed"
        )


def worst(*groups: Iterable[TensorDifference]) -> tuple[TensorDifference, ...]:
    """The worst comparison of each tensor, in the order in which the tensors first appear."""
    by_tensor: dict[str, list[TensorDifference]] = {}
    for comparison in itertools.chain(*groups):
        by_tensor.setdefault(comparison.tensor, []).append(comparison)
    return tuple(
        max(each, key=lambda c: (not c.agrees, c.has_nan, c.error)) for each in by_tensor.values()
    )


@dataclass(frozen=True)
class Verification:
    """`method` says what was compared with what. `problem` is why that could not be done.

    `remark` is what else is known about a comparison that failed.
    """

    method: str
    comparisons: tuple[TensorDifference, ...] = ()
    problem: str | None = None
    remark: str = ""

    @staticmethod
    def impossible(problem: object) -> Verification:
        return Verification("not compared", problem=str(problem))

    @property
    def failure(self) -> str | None:
        """What went wrong first."""
        return next((f"{c}{self.remark}" for c in self.comparisons if not c.agrees), self.problem)

    @property
    def met_nan(self) -> bool:
        """Whether the source has NaN where the two first disagree, or anywhere if they do not."""
        first = [c for c in self.comparisons if not c.agrees][:1]
        return any(c.has_nan for c in first or self.comparisons)

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def largest_differences(self) -> str:
        steps, floats = (
            max((c.error for c in self.comparisons if c.unit == unit), default=0)
            for unit in ("steps", "absolute")
        )
        parts = [counted(steps, "step")] * bool(steps) + [f"{floats:.2g}"] * bool(floats)
        tensors = counted(len({c.tensor for c in self.comparisons}), "tensor")
        return f"Largest difference in {tensors}: {', and in floats '.join(parts) or 'none'}."


def first_failure(verifications: Sequence[Verification]) -> Verification:
    """The first that failed, or the first of all if none did."""
    return next((x for x in verifications if not x.passed), verifications[0])


@dataclass(frozen=True)
class ConversionReport(Report):
    """The result of `samebits.convert`.

    Attributes:
        written: whether `path` now holds the converted model, of `size` bytes.
        operators: how many of each kind the file has.
        approximations: each place where the format could not keep the source's arithmetic.
        float_parts: in a quantised model, the source nodes that stay in float.
        state: the inputs and outputs that hold the model's state, if the format has no variables.
        on_random_data: whether it was verified without the caller's inputs.
    """

    path: Path
    written: bool
    size: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operators: Mapping[str, int]
    approximations: tuple[Approximation, ...]
    float_parts: tuple[str, ...]
    notices: tuple[str, ...]
    verification: Verification
    state: tuple[WrittenState, ...] = ()
    on_random_data: bool = False

    def to_json(self) -> dict[str, Any]:
        checked = self.verification
        return json_object(
            output=self.path,
            written=self.written,
            bytes=self.size,
            inputs=self.inputs,
            outputs=self.outputs,
            state=[
                {
                    "input": x.input,
                    "output": x.output,
                    "initial": x.initial_output or x.initial.flat[0].item(),
                }
                for x in self.state
            ],
            operators=self.operators,
            approximations=self.approximations,
            float_parts=self.float_parts,
            notices=self.notices,
            verification={
                "passed": checked.passed,
                "method": checked.method,
                "failure": checked.failure,
                "comparisons": [json_object(x, agrees=x.agrees) for x in checked.comparisons],
            },
        )

    def lines(self) -> Iterator[Block]:
        yield interface_table(self.inputs, self.outputs)
        yield ""
        yield "Operators: " + ", ".join(f"{n} {name}" for name, n in self.operators.items())
        if self.float_parts:
            yield "Left in float: " + _some(list(map(repr, self.float_parts)), ", ")
        lines = [
            (f"at {a.sources[0]!r}: " if a.sources else "")
            + a.description
            + (f" (up to {counted(a.steps, 'step')})" if a.steps else "")
            for a in self.approximations
        ]
        if lines:
            yield "Not exact:\n  " + _some(lines, "\n  ")
        yield ""
        checked = self.verification
        if checked.passed:
            yield f"Verified: {checked.method}.", "passed"
            yield f"  {checked.largest_differences}"
            for c in [c for c in checked.comparisons if c.source_error is not None][:_LISTED]:
                yield (
                    f"  {c.tensor!r} is {c.error:.2g} from a float64 evaluation in the file, "
                    f"and {c.source_error:.2g} in the source."
                )
        else:
            yield f"Verification failed: {checked.failure}.", "bad"
            if checked.problem and self.on_random_data:
                yield "If the model refuses random data, pass real inputs with --input."
        if self.written:
            yield f"Wrote {self.path} ({size(self.size)})."
        else:
            yield "Nothing was written. --keep-failed keeps the file, for `samebits diff`."


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _LISTED} more"] if items[_LISTED:] else []
    return separator.join(items[:_LISTED] + more)


class VerificationError(SamebitsError):
    """The converted model was not shown to agree with its source. `report` has the details."""

    def __init__(self, report: ConversionReport):
        kept = "It was written all the same."
        if not report.written:
            kept = f"Nothing was written. {advice('keep it for `diff` with --keep-failed')}"
        super().__init__(report)  # which is what a pickle passes to this method again
        self.report = report
        self._message = f"verification failed: {report.verification.failure}. {kept}".rstrip()

    def __str__(self) -> str:
        return self._message
