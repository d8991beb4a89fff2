"""The base classes of layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.errors import require, support
from samebits.ir import Array, Op, Quantization, Shape, TensorType, Value
from samebits.numerics.profiles import ONNX, Profile


class Bounds(NamedTuple):
    """A clamp, in real numbers."""

    low: float = -math.inf
    high: float = math.inf

    def then(self, other: Bounds) -> Bounds:
        """One clamp with the effect of this one followed by `other`."""
        return Bounds(*(min(max(bound, other.low), other.high) for bound in self))

    def __str__(self) -> str:
        return f"[{self.low:g}, {self.high:g}]"


UNBOUNDED = Bounds()
RELU = Bounds(0.0)


@dataclass(frozen=True, kw_only=True)
class Layer(Op):
    """A composite operator on real numbers. `lower` defines its exact result, in TOSA operators.

    A layer is quantised when it has `output` parameters; its operands then carry their own.
    """

    output: Quantization | None = None

    def lower(self, profile: Profile, *operands: Any, **_: Any) -> Value | Sequence[Value]:
        """The stored results, computed by TOSA operators.

        Quantised uint8 operands arrive in their int8 form, and results must be in that form too:
        see `stored`.
        """
        raise NotImplementedError

    @property
    def stored(self) -> Quantization:
        """The quantisation of what `lower` returns: `output`, with uint8 changed to int8."""
        assert self.output is not None
        return self.output.signed

    def result(self, shape: Shape, *operands: TensorType) -> TensorType:
        """The type of a result of `shape` that is computed from `operands`."""
        if self.output is None:
            support(not any(x.quantization for x in operands), f"a half-quantised {self.name}")
            require(len({x.dtype for x in operands}) == 1, "the operands must have one type")
            return TensorType(operands[0].dtype, shape)
        support(all(x.quantization for x in operands), f"a half-quantised {self.name}")
        return TensorType(self.output.dtype, shape, self.output)

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        if any(x.quantization for x in (*(value.type for value in inputs), *results)):
            return None  # the profile is not known yet
        lowered = self.lower(ONNX, *inputs)  # without quantisation, all profiles agree
        return [lowered] if isinstance(lowered, Value) else list(lowered)


@dataclass(frozen=True, kw_only=True)
class Activated(Layer):
    """A layer with a fused activation, which is a clamp such as ReLU or ReLU6."""

    activation: Bounds = UNBOUNDED


def quantization_of(x: Value) -> Quantization:
    assert x.quantization is not None
    return x.quantization


def data_of(x: Value) -> Array:
    """The contents of a value that was computed from constants alone."""
    assert x.data is not None
    return x.data
