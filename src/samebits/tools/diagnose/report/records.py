"""The entries of a `DiffReport`. Their fields are the keys that `--json` prints."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from samebits.tools.diagnose.report.text import percent

Verdict = Literal["identical", "rounding", "inconclusive", "diverged"]
"""From the best to the worst."""

_FLOAT_ROUNDING = 1e-4  # of a tensor's range


@dataclass(frozen=True)
class ErrorStats:
    """How far apart two tensors are.

    Attributes:
        differing: the share of values that differ at all.
        largest: the largest difference, dequantised.
        relative: `largest` as a share of the tensor's range.
        steps: `largest` in quantisation steps, or None for floats.
        snr: the ratio of the first tensor's power to the difference's, in decibels. None if either
            is zero, or if a NaN or an infinity is on one side only.
        cosine: the cosine similarity. None if a tensor is all zeros, or as for `snr`.
    """

    differing: float = 0.0
    largest: float = 0.0
    relative: float = 0.0
    steps: float | None = None
    snr: float | None = None
    cosine: float | None = None

    def __str__(self) -> str:
        if not self.differing:
            return "no value differs"
        size = f"{self.largest:.3g}"
        if self.steps is not None and math.isfinite(self.steps):
            steps = round(self.steps) if self.steps > 0.95 else round(self.steps, 2)
            size = f"{steps} step{'s' * (steps != 1)}"
        elif self.differing > 0.5 or self.relative < _FLOAT_ROUNDING:
            # The last bits of floats differ almost everywhere, so a count would only alarm.
            return f"the values are up to {size} apart"
        return f"{percent(self.differing)} of the values differ, by up to {size}"

    @property
    def snr_text(self) -> str:
        if self.snr is None:
            return "none" if self.differing else "exact"
        return f"{round(self.snr, 1) + 0:.1f} dB"

    @property
    def cosine_text(self) -> str:
        return "none" if self.cosine is None else f"{self.cosine:.6f}"

    @property
    def in_full(self) -> str:
        if not self.differing or self.snr is self.cosine is None:
            return str(self)
        return f"{self}; SNR {self.snr_text}, cosine {self.cosine_text}"


@dataclass(frozen=True)
class GraphTensor:
    """A tensor near a fault, and what computes it. `inputs` are the positions of earlier ones."""

    name: str
    operators: str
    type: str
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Finding:
    """One difference, in one layer.

    Attributes:
        cause: a name from docs/diagnosing.md.
        proved: whether one side, edited as the cause says, reproduced the other's values.
        fault: False for harmless rounding.
        a_tensor, b_tensor: the layer's output, by its name in each file.
        a_layer, b_layer: the names of the nodes that compute it.
        a_source, b_source: the line of the model's own code for each node that is blamed, by the
            node's name. Only a framework's export records them.
        runner: the runner that departs from its own file, or None where the files differ.
        error: between the two sides, when both are given the same input.
        channel_errors: the largest error for each index of the last axis.
        parameters: rows of a name and its value on each side.
        layers: how many were tested as one, if any of them may be at fault. The last is named.
        a_graph, b_graph: the tensors just before and after it in each file, in order.
    """

    cause: str
    proved: bool
    explanation: str
    fix: str = ""
    fault: bool = True
    a_tensor: str | None = None
    b_tensor: str | None = None
    a_layer: str | None = None
    b_layer: str | None = None
    a_source: dict[str, str] = field(default_factory=dict, hash=False)
    b_source: dict[str, str] = field(default_factory=dict, hash=False)
    operator: str | None = None
    runner: str | None = None
    error: ErrorStats | None = None
    channel_errors: tuple[float, ...] = field(default=(), repr=False)
    parameters: tuple[tuple[str, str, str], ...] = field(default=(), repr=False)
    a_graph: tuple[GraphTensor, ...] = field(default=(), repr=False)
    b_graph: tuple[GraphTensor, ...] = field(default=(), repr=False)
    layers: int = 1

    @property
    def title(self) -> str:
        place = f"one of {self.layers} layers" if self.layers > 1 else self.operator
        return self.cause + f" in {place}" * bool(place) + " (proved)" * self.proved


@dataclass(frozen=True)
class LayerError:
    """A layer's error: `alone` on equal inputs, and `accumulated` as built up in the two runs."""

    operator: str
    a_tensor: str | None
    b_tensor: str | None
    alone: ErrorStats | None
    accumulated: ErrorStats | None
    faulty: bool = False


@dataclass(frozen=True)
class OutputError:
    """`top1` is the share of `rows` whose highest score is the same class, if these are scores."""

    a_tensor: str
    b_tensor: str
    error: ErrorStats
    top1: float | None = None
    rows: int = 0

    @property
    def top1_text(self) -> str:
        return "" if self.top1 is None else f"{round(self.top1 * self.rows)} of {self.rows}"

    def __str__(self) -> str:
        top1 = f"; the same top-1 in {self.top1_text}" * (self.top1 is not None)
        return f"{self.a_tensor}: {self.error.in_full}{top1}"


@dataclass(frozen=True)
class RunnerOutcome:
    """Runners of one `group` gave the same bits. One that gave none has a `failure` instead."""

    runner: str
    group: int | None = None
    verdict: Verdict | None = None
    error: ErrorStats | None = None
    failure: str | None = None
