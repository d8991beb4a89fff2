"""What a conversion did, and how it was checked."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from samebits.errors import SamebitsError
from samebits.errors.advice import advice
from samebits.formats.writing.state import StatePair
from samebits.ir import Array, Graph, TensorInfo, kind_of
from samebits.numerics.agreement import coarseness, magnitudes
from samebits.passes.approximations import Approximation
from samebits.tools.reports import json_object

FLOAT32_FACTOR = 1e-4
FLOAT16_FACTOR = 1e-2
_FLOAT_FLOOR = 1e-6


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


def first_failure(verifications: Sequence[Verification]) -> Verification:
    """The first that failed, or the first of all if none did."""
    return next((x for x in verifications if not x.passed), verifications[0])


@dataclass(frozen=True)
class ConversionReport:
    """The result of `samebits.convert`.

    Attributes:
        written: whether `path` now holds the converted model, of `size` bytes.
        operators: how many of each kind the file has.
        approximations: each place where the format could not keep the source's arithmetic.
        float_parts: in a quantised model, the source nodes that stay in float.
        state: the inputs and outputs that hold the model's state, if the format has no variables.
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
    state: tuple[StatePair, ...] = ()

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
