"""Constants that a file gives as integers and scales, and that stay so until they are multiplied.

To every pass and tool such a constant is the floats that it stands for, which are computed if
anything asks for them. Lowering does not ask: it gives products and GATHER the packed form.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import Array, DType, Op, Shape, TensorType, Value, constant
from samebits.ir.sizes import ceil_div
from samebits.layers.layer import data_of
from samebits.tosa.packed import WHOLE_BLOCK

_LARGE = 1 << 14  # elements. Fewer stay in cache as floats


class PackedRows(NamedTuple):
    """A matrix as `product` takes it."""

    product: tosa.PackedMatMul
    weights: Value
    scales: Value
    zero_points: Value


class BlockQuantized(Value):
    """`(stored - zero_point) * scale` in float32, and then rounded to `dtype`.

    `block` has a length for each axis, and the last block may be cut short. `scales` has an entry
    for each block, and so has `zero_points`, unless it has a single one.
    """

    __slots__ = ("_floats", "block", "scales", "stored", "zero_points")

    def __init__(
        self, stored: Array, scales: Array, zero_points: Array, block: Shape, dtype: DType
    ):
        super().__init__(TensorType(dtype, stored.shape))
        require(len(block) == stored.ndim and min(block) > 0, "the blocks do not fit")
        grid = tuple(map(ceil_div, stored.shape, block))
        require(scales.size == math.prod(grid), "each block must have one scale")
        require(zero_points.size in (1, scales.size), "each block must have one zero point")
        self.stored, self.scales = stored, scales.reshape(grid)
        self.zero_points = zero_points.reshape(grid if zero_points.size > 1 else [1] * len(grid))
        self.block = tuple(map(min, block, stored.shape))

    @staticmethod
    def per_axis(
        stored: Array, scales: Array, zero_points: Array, axis: int | None, dtype: DType
    ) -> BlockQuantized:
        block = tuple(1 if at == axis else size for at, size in enumerate(stored.shape))
        return BlockQuantized(stored, scales, zero_points, block, dtype)

    @staticmethod
    def of_product(op: tosa.PackedMatMul, x: Value, *parameters: Value) -> BlockQuantized | None:
        """The weights of a packed product, if they are constants."""
        if any(parameter.literal is None for parameter in parameters[:3]):
            return None
        scales, zero_points = map(data_of, parameters[1:3])
        unpacked = data_of(tosa.unpack(parameters[0], op.bits))
        stored = unpacked.reshape(len(unpacked), -1)[:, : x.shape[-1]]
        return BlockQuantized(stored, scales, zero_points, (1, unpacked.shape[2]), x.dtype)

    @staticmethod
    def suits(stored: Value, dtype: DType) -> bool:
        """Whether an integer tensor that is dequantised to `dtype` can become one of these."""
        is_narrow = stored.dtype.is_integer and stored.dtype.size == 1 and dtype.bits <= 32
        return is_narrow and stored.literal is not None and stored.rank > 1 and stored.type.size > 0

    @property
    def is_constant(self) -> bool:
        return True

    @property
    def literal(self) -> Array:
        if self._floats is None:
            with np.errstate(all="ignore"):
                real = self.stored.astype(np.float32)
                real -= self._spread(self.zero_points)
                real *= self._spread(self.scales)
                self._floats: Array | None = real.astype(self.dtype.numpy, copy=False)
        return self._floats

    @literal.setter
    def literal(self, floats: Array | None) -> None:
        self._floats = floats

    def _spread(self, parameter: Array) -> Array:
        for axis, (size, length) in enumerate(zip(self.shape, self.block)):
            if length > 1 and parameter.shape[axis] > 1:
                parameter = parameter.take(np.arange(size) // length, axis)
        return parameter.astype(np.float32, copy=False)

    def folded(self, op: Op) -> BlockQuantized | None:
        arrays = self.stored, self.scales, self.zero_points
        match op:
            case tosa.Transpose(perm):
                stored, scales, zero_points = (x.transpose(perm) for x in arrays)
                block = tuple(self.block[axis] for axis in perm)
                return BlockQuantized(stored, scales, zero_points, block, self.dtype)
            case tosa.Reshape(shape) if _without_ones(shape) == _without_ones(self.shape):
                lengths = (length for length, size in zip(self.block, self.shape) if size != 1)
                block = tuple(1 if size == 1 else next(lengths) for size in shape)
                return BlockQuantized(self.stored.reshape(shape), *arrays[1:], block, self.dtype)
            case tosa.Cast(dtype) if self.dtype is DType.FLOAT32 and dtype.is_half:
                return self.rounded_to(dtype)
        return None

    def rounded_to(self, dtype: DType) -> BlockQuantized:
        return BlockQuantized(self.stored, self.scales, self.zero_points, self.block, dtype)

    def packed(self) -> PackedRows | None:
        """For a large matrix whose blocks run along its rows."""
        (rows, depth), (down, across) = self.shape, self.block
        if self.type.size < _LARGE or (across < depth and across % WHOLE_BLOCK):
            return None
        (bits, least), size = field_of(self.stored), across + -across % WHOLE_BLOCK
        unsigned = np.zeros((rows, self.scales.shape[1] * size), np.uint8)
        np.add(self.stored.view(np.uint8), -least, out=unsigned[:, :depth])
        zeros = self.zero_points.astype(np.float32) - least
        if np.array_equal(zeros, zeros.clip(0, DType.UINT8.max).round()):
            zeros = zeros.astype(np.uint8)
        zeros = zeros[:1, :1] if np.all(zeros == zeros.flat[0]) else zeros.repeat(down, 0)[:rows]
        weights = pack_bits(unsigned, bits).reshape(rows, -1, size * bits // 8)
        parts = weights, self.scales.repeat(down, 0)[:rows], zeros
        return PackedRows(tosa.PackedMatMul(bits), *map(constant, parts))


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def field_of(stored: Array) -> tuple[int, int]:
    """The fewest of 2, 4 and 8 bits that hold some bytes, and the number that all zeros mean."""
    low, high = int(stored.min()), int(stored.max())
    for bits in (2, 4):
        for least in (-1 << bits - 1, 0, DType.INT8.min):  # lowering moves uint8 to the last
            if least <= low and high < least + (1 << bits):
                return bits, least
    return 8, DType.of(stored.dtype).min


def pack_bits(values: Array, bits: int) -> Array:
    """The inverse of `tosa.unpack`, for the low `bits` of some bytes. Zeros fill the last one."""
    count, values = 8 // bits, values.view(np.uint8) & (1 << bits) - 1
    if spare := -values.shape[-1] % count:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
    packed = values[..., ::count].copy()
    for at in range(1, count):
        packed |= values[..., at::count] << at * bits
    return packed


def packed_product(x: Value, weights: Value, bias: Value) -> Value | None:
    """`x[..., K]` times `weights[N, K]`, with the bits that the floats would give."""
    rows = weights.packed() if isinstance(weights, BlockQuantized) and x.dtype.is_float else None
    return rows and rows.product(x, *rows[1:], bias)


def packed_gather(table: Value, indices: Value) -> Value | None:
    """GATHER, of which only the rows that it takes are dequantised."""
    if not isinstance(table, BlockQuantized) or table.shape[0] > 1 or indices.is_constant:
        return None
    (_, size, width), count = table.shape, indices.shape[1]
    matrix = tosa.reshape(table, (size, width))
    assert isinstance(matrix, BlockQuantized)

    def taken(x: Value) -> Value:
        if x.shape[0] < size:  # all rows share it
            return x
        rows = tosa.Gather()(tosa.reshape(x, (1, size, x.type.size // size)), indices)
        return tosa.reshape(rows, (count, *x.shape[1:]))

    if rows := matrix.packed():
        real = rows.product.dequantized(matrix, *map(taken, rows[1:]))
    elif matrix.block == (size, 1) and matrix.type.size >= _LARGE:
        parts = matrix.stored, matrix.zero_points, matrix.scales
        stored, zeros, scales = (tosa.cast(taken(constant(x)), DType.FLOAT32) for x in parts)
        real = tosa.cast(tosa.mul(tosa.sub(stored, zeros), scales), table.dtype)
    else:
        return None
    return tosa.reshape(real, (1, count, width))
