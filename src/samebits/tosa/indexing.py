"""Operators that find elements by index.

TOSA leaves an index out of range unpredictable. Here it is clamped, so no input can make a program
touch memory that is not its own. Where it is an error, the reader adds a `Check`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits.errors import require
from samebits.ir import Array, DType, Node, Op, Shape, TensorType
from samebits.ir.sizes import minimum
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr
from samebits.tosa.elementwise import widened
from samebits.tosa.movement import Movement
from samebits.tosa.reduction import Reduce, Reduction


@dataclass(frozen=True)
class Gather(Movement):
    """Rows of `values[N, K, C]` chosen by `indices[N, W]`, as `[N, W, C]`."""

    NAME: ClassVar = "GATHER"
    OPAQUE: ClassVar = True

    def infer(self, values: TensorType, indices: TensorType) -> TensorType:
        require(values.rank == 3 and indices.rank == 2, "the ranks must be 3 and 2")
        require(indices.dtype is DType.INT32, "the indices must be int32")
        require(values.shape[0] == indices.shape[0], "the batch sizes must match")
        require(values.shape[1] >= minimum(indices.size, 1), "there is nothing to gather from")
        return self.moved(values, (*indices.shape, values.shape[2]))

    def evaluate(self, values: Array, indices: Array) -> Array:
        batches = np.arange(len(values))[:, None]
        return np.asarray(values[batches, np.clip(indices, 0, values.shape[1] - 1)])

    def evaluate_sizes(self, node: Node, *operands: Array) -> Array | None:
        return self.evaluate(operands[0], operands[1].astype(np.int64))


@dataclass(frozen=True)
class Scatter(Op):
    """`values[N, K, C]` with the rows `indices[N, W]` replaced by `updates[N, W, C]`.

    Updates are made in order, so the last of equal indices wins. As an extension, `reduction`
    combines each update with what is there.
    """

    NAME: ClassVar = "SCATTER"
    SERVES_EMPTY: ClassVar = True
    reduction: Reduction | None = None

    def required(self, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        return operands[:1]

    def combine(self, old: Expr, new: Expr) -> Expr:
        if self.reduction is None:
            return new
        return Reduce(self.reduction, 0).combine(widened(old), widened(new)).cast(old.dtype)

    def infer(self, values: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        expected = Gather().infer(values, indices)
        require(updates == expected, f"the updates must be {expected}")
        return values

    def evaluate(self, values: Array, indices: Array, updates: Array) -> Array:
        result, batches = values.copy(), np.arange(len(values))
        for rows, update in zip(np.clip(indices.T, 0, values.shape[1] - 1), updates.swapaxes(0, 1)):
            result[batches, rows] = (
                compute(self.combine, result[batches, rows], update) if self.reduction else update
            )
        return result


@dataclass(frozen=True)
class DynamicSlice(Movement):
    """An extension: SLICE at a computed `starts[rank]`, which is clamped so that the slice fits."""

    NAME: ClassVar = "dynamic_slice"
    size: Shape

    def infer(self, x: TensorType, starts: TensorType) -> TensorType:
        require(
            starts.plain == TensorType(DType.INT32, (x.rank,)), "each axis needs an int32 start"
        )
        require(
            len(self.size) == x.rank and all(n <= end for n, end in zip(self.size, x.shape)),
            f"{list(self.size)} elements do not fit inside the tensor",
        )
        return self.moved(x, self.size)

    def evaluate(self, x: Array, starts: Array) -> Array:
        inside = np.clip(starts, 0, np.subtract(x.shape, self.size))
        return x[tuple(slice(at, at + n) for at, n in zip(inside, self.size))]

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        return axis if self.size[axis] == shape[axis] else None
