"""Operators that find elements by index.

TOSA leaves an index out of range unpredictable. Here it is clamped, so no input can make a program
touch memory that is not its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits.errors import require
from samebits.ir import Array, DType, TensorType
from samebits.tosa.movement import Movement


@dataclass(frozen=True)
class Gather(Movement):
    """Rows of `values[N, K, C]` chosen by `indices[N, W]`, as `[N, W, C]`."""

    NAME: ClassVar = "GATHER"

    def infer(self, values: TensorType, indices: TensorType) -> TensorType:
        require(values.rank == 3 and indices.rank == 2, "the ranks must be 3 and 2")
        require(indices.dtype is DType.INT32, "the indices must be int32")
        require(values.shape[0] == indices.shape[0], "the batch sizes must match")
        require(values.shape[1] or not indices.size, "there is nothing to gather from")
        return self.moved(values, (*indices.shape, values.shape[2]))

    def evaluate(self, values: Array, indices: Array) -> Array:
        batches = np.arange(len(values))[:, None]
        return np.asarray(values[batches, np.clip(indices, 0, values.shape[1] - 1)])
