"""A StableHLO program as plain data: one function, in which every call has been inlined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from samebits.errors import support
from samebits.ir import DType, Quantization, TensorInfo

ELEMENTS: Mapping[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
NARROW = {"i2": "i8", "i4": "i8", "ui2": "ui8", "ui4": "ui8"}
"""Types for weights alone, and what holds them."""

# The custom calls that mean an operator. Any other names code on the host, and is never run.
CUSTOM_CALLS = frozenset(
    [
        "LayoutConstraint",
        "Sharding",
        "annotate_device_placement",
        "mhlo.erf",
        "mhlo.tan",
        "mhlo.topk",
        "shape_assertion",
        "stablehlo.dynamic_reduce_window",
        "stablehlo.dynamic_top_k",
    ]
)


class Uniform(NamedTuple):
    """A quantised type. Stored values lie from `low` to `high`, and stand for `expressed` ones."""

    low: int
    high: int
    expressed: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None


@dataclass(frozen=True, eq=False)
class Variable:
    """A value in SSA form. `element` is MLIR's name for its stored type, or for any other type.

    A size that is not fixed is a string.
    """

    name: str
    element: str
    shape: tuple[int | str, ...] | None
    uniform: Uniform | None = None

    @property
    def dtype(self) -> DType:
        element = NARROW.get(self.element, self.element)
        support(element in ELEMENTS, f"values of type {self.element}")
        return DType.of(ELEMENTS[element])

    @property
    def real_dtype(self) -> DType:
        """The type in which operators compute it."""
        return Variable("", self.uniform.expressed, ()).dtype if self.uniform else self.dtype

    @property
    def quantization(self) -> Quantization | None:
        q = self.uniform
        return q and Quantization.of(self.dtype, q.scales, q.zero_points, q.axis)

    @property
    def info(self) -> TensorInfo:
        dtype = ELEMENTS.get(NARROW.get(self.element, self.element))
        if dtype is None:
            return TensorInfo(self.name, self.shape, np.dtype(object))
        return TensorInfo(self.name, self.shape, dtype, self.quantization)


@dataclass(frozen=True, eq=False)
class HloOperation:
    """`kind` is the operator, and `@TARGET` for a custom call. `name` is unique in the module."""

    kind: str
    name: str
    operands: Sequence[Variable]
    results: Sequence[Variable]
    attributes: Mapping[str, Any]
    regions: Sequence[HloBlock] = ()

    @property
    def title(self) -> str:
        """The operator as the file spells it."""
        if self.kind.startswith("@"):
            return f"stablehlo.custom_call {self.kind}"
        return self.kind if "." in self.kind else f"stablehlo.{self.kind}"

    def walk(self) -> Iterator[HloOperation]:
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(frozen=True, eq=False)
class HloBlock:
    parameters: Sequence[Variable]
    operations: Sequence[HloOperation]
    results: Sequence[Variable]

    def walk(self) -> Iterator[HloOperation]:
        for operation in self.operations:
            yield from operation.walk()

    def expressions(self, variables: Sequence[Variable], first: int = 0) -> list[object]:
        """Each as nested tuples of an operator and its operands, for recognising a small body.

        A parameter is its position less `first`, and a comparison is its direction.
        """
        found: dict[Variable, object] = {x: at - first for at, x in enumerate(self.parameters)}
        for op in self.operations if len(self.operations) <= 24 else ():
            others = {name: x for name, x in op.attributes.items() if name != "compare_type"}
            kind = others.pop("comparison_direction", op.kind)
            if len(op.results) == 1 and not (others or op.regions):
                found[op.results[0]] = (kind, *(found.get(x, x) for x in op.operands))
        return [found.get(x, x) for x in variables]


@dataclass(frozen=True, eq=False)
class HloModule:
    """`outputs` has the names of the results of `main`, and `lines` the source of operations."""

    main: HloBlock
    outputs: Sequence[Variable]
    lines: Mapping[str, str] = field(default_factory=dict)
