"""The two extensions that turn sizes into tensors. With fixed sizes, both fold to constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from samebits.ir import Array, DType, Node, Op, Shape, TensorType, Value, constant
from samebits.ir.sizes import varies


@dataclass(frozen=True)
class Sizes(Op):
    """A small tensor with these `values`, in row-major order. Those that vary fit int32."""

    NAME: ClassVar = "sizes"
    values: Shape
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        return np.array(list(map(int, self.values)), self.type.dtype.numpy).reshape(self.type.shape)

    def evaluate_sizes(self, node: Node, *operands: Array) -> Array:
        return size_array(self.values, self.type.shape)


@dataclass(frozen=True)
class Iota(Op):
    """The numbers from 0 to `count - 1`."""

    NAME: ClassVar = "iota"
    SERVES_EMPTY: ClassVar = True
    count: int
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(int(self.count)).astype(self.dtype.numpy)


def size_array(values: Sequence[Any], shape: Shape) -> Array:
    """An array of objects. NumPy's own constructors would ask each size for its value."""
    return np.fromiter(values, object, len(values)).reshape(shape)


def sized(values: Any, dtype: DType, shape: Shape | None = None) -> Value:
    """Like `constant`, but `values` may be a size that varies, or a flat sequence with some."""
    is_flat = isinstance(values, tuple | list)
    flat, limits = values if is_flat else [values], DType.INT32
    if dtype.is_integer and dtype.max < limits.max:
        limits = dtype
    low = limits.min if dtype.is_float else max(limits.min, dtype.min)
    if varies(flat) and all(low <= x <= limits.max for x in flat if varies(x)):
        shape = (len(flat),) * is_flat if shape is None else shape
        return Sizes(tuple(flat), TensorType(dtype, shape))()
    array = np.asarray(values, dtype.numpy)
    return constant(array if shape is None else array.reshape(shape), dtype)


def arange(count: int, dtype: DType = DType.INT32) -> Value:
    return Iota(count, dtype)()
