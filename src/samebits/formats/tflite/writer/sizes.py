"""Tensors that depend on sizes which stay free."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from samebits import tosa
from samebits.formats.tflite.writer.builtin import builtin, int32, writes
from samebits.formats.writing.sizes import SizeWriter
from samebits.ir import DType, Shape, TensorType, Value
from samebits.ir.sizes import varies

_CODES = {"add": "ADD", "mul": "MUL", "div": "FLOOR_DIV", "min": "MINIMUM", "max": "MAXIMUM"}


@writes(tosa.Sizes)
def sizes(op: tosa.Sizes, y: Value) -> Value:
    return tosa.cast(tosa.reshape(int32(op.values), y.shape), y.dtype)


@writes(tosa.Iota)
def iota(op: tosa.Iota, y: Value) -> Value:
    bounds = int32(0), int32(op.count), int32(1)
    return tosa.cast(builtin("RANGE", TensorType(DType.INT32, y.shape), *bounds), y.dtype)


class TfliteSizes(SizeWriter[int]):
    """`emit` adds an operator with an int32 result of a given shape, and returns that tensor."""

    def __init__(
        self,
        inputs: Mapping[str, Value],
        index_of: Callable[[Value], int],
        emit: Callable[..., int],
    ):
        super().__init__(inputs)
        self._index_of, self._emit = index_of, emit

    def number(self, value: int) -> int:
        return self._index_of(int32([value]))

    def size_of(self, x: Value, axis: int) -> int:
        shape = self._emit("SHAPE", (x.rank,), [self._index_of(x)], outType=DType.INT32)
        bounds = map(self.number, (axis, axis + 1, 1))
        return self._emit("STRIDED_SLICE", (1,), [shape, *bounds])

    def apply(self, operation: str, a: int, b: int) -> int:
        return self._emit(_CODES[operation], (1,), [a, b])

    def stop_unless_one(self, count: int, name: str) -> int:
        return self._emit("RESHAPE", (1,), [self.number(1), count], name)

    def tensor(self, values: Shape, shape: Shape) -> int:
        if not varies(values):
            return self._index_of(int32(np.reshape(list(map(int, values)), shape)))
        flat, *others = parts = list(map(self.write, values))
        if others:
            flat = self._emit("CONCATENATION", (len(parts),), parts, axis=0)
        if len(shape) == 1:
            return flat
        return self._emit("RESHAPE", shape, [flat, self._index_of(int32(shape))])
