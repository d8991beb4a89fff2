"""The coarsest numbers that either side uses, which decide what can pass for rounding."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.ir import DType, Value
from samebits.ir.regions import all_nodes
from samebits.layers import BlockQuantized
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.graph.network import was_float16
from samebits.tools.diagnose.graph.node_matching import is_blockwise

_FEWEST_WEIGHTS = 64  # a shorter constant may be a table of round numbers


class NumberFormat(enum.IntEnum):
    FLOAT32 = enum.auto()
    FLOAT16 = enum.auto()
    BFLOAT16 = enum.auto()
    INTEGERS = enum.auto()

    @staticmethod
    def coarsest(sides: Sequence[Side]) -> NumberFormat:
        if any(map(_is_quantized, sides)):
            return NumberFormat.INTEGERS
        if any(x.dtype is DType.BFLOAT16 for side in sides for x in _operands(side)):
            return NumberFormat.BFLOAT16
        return NumberFormat.FLOAT16 if any(map(_has_float16, sides)) else NumberFormat.FLOAT32

    @property
    def is_lossy(self) -> bool:
        return self is not NumberFormat.FLOAT32

    @property
    def limits(self) -> RoundingLimits:
        return _LIMITS[self]


class RoundingLimits(NamedTuple):
    """The NRMSE that rounding may give one `layer`, and the `outputs` on the median input.

    `cause` is what a report calls outputs that are further apart, though each layer only rounds.
    """

    layer: float
    outputs: float
    cause: str


_LIMITS = {
    NumberFormat.FLOAT32: RoundingLimits(0, 1e-3, "unknown"),
    NumberFormat.FLOAT16: RoundingLimits(0.005, 0.05, "fp16"),
    NumberFormat.BFLOAT16: RoundingLimits(0.04, 0.15, "fp16"),
    NumberFormat.INTEGERS: RoundingLimits(0.05, 0.15, "calibration"),  # a healthy model has 0.05
}


def _operands(side: Side) -> Iterator[Value]:
    nodes = all_nodes(side.network.graph) if side.network else []
    return (x for node in nodes for x in node.inputs)


def _is_quantized(side: Side) -> bool:
    narrow = (DType.INT8, DType.UINT8)
    return any(
        x.quantization
        or x.dtype in narrow
        or isinstance(x, BlockQuantized)
        or (x.data is not None and is_blockwise(x.data))
        for x in _operands(side)
    )


def _has_float16(side: Side) -> bool:
    """Whether it computes in float16, or has weights that were once stored so."""
    constants = (x.data for x in _operands(side) if x.dtype is DType.FLOAT32 and x.data is not None)
    return any(x.dtype is DType.FLOAT16 for x in _operands(side)) or any(
        x.size >= _FEWEST_WEIGHTS and was_float16(x) for x in constants
    )
