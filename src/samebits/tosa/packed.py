"""Products with weights of a few bits each, which have a scale for each block of the depth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits.errors import require, support
from samebits.ir import Array, DType, Op, TensorType, Value
from samebits.ir.sizes import ceil_div
from samebits.numerics.evaluate import flush
from samebits.numerics.scalar import LEAST_FACTOR
from samebits.tosa import functions as f
from samebits.tosa.conversion import cast
from samebits.tosa.movement import pad, reshape, slice_axis, transpose
from samebits.tosa.products import Accumulate, Conv, MatMul, accumulate, multiply_add, with_bias
from samebits.tosa.reduction import Reduce

LARGEST_STEP = 127  # what a block's largest activation is quantised to
SMALLEST_BLOCK = 2.0**-120  # for a smaller magnitude, `LARGEST_STEP` divided by it could overflow
WHOLE_BLOCK = 16  # weights; a multiple of this fills whole words and vectors, as fast kernels need
_CHUNK_WEIGHTS = 1 << 22  # NumPy unpacks this many at a time


def unpack(x: Value, bits: int) -> Value:
    """Each byte along the last axis holds several values, the first in its lowest bits."""
    support(bits in (2, 4, 8), f"{bits}-bit weights")
    require(x.dtype is DType.UINT8 and x.rank, "packed values must be uint8")
    shifted = f.logical_right_shift(reshape(x, (*x.shape, 1)), np.arange(0, 8, bits))
    values = f.bitwise_and(shifted, (1 << bits) - 1)
    return reshape(values, (*x.shape[:-1], x.shape[-1] * 8 // bits))


@dataclass(frozen=True)
class PackedMatMul(Op):
    """An extension: `x[..., K]` times N rows of packed weights, plus `bias[N]`.

    `weights[N, blocks, bytes]` holds unsigned numbers of `bits` each, as `unpack` reads them. The
    last block may reach beyond K. A weight stands for `(stored - zero_point) * scale`, with
    `scales[N, blocks]`, and `zero_points` of that shape or `[1, 1]`.

    With `integer`, each block of `x` is quantised to int8 first. docs/numerics.md has both rules.
    """

    NAME: ClassVar = "packed_matmul"
    bits: int = 4
    integer: bool = False

    def block_size(self, weights: TensorType | Value | Array) -> int:
        return weights.shape[2] * 8 // self.bits

    def infer(
        self,
        x: TensorType,
        weights: TensorType,
        scales: TensorType,
        zero_points: TensorType,
        bias: TensorType,
    ) -> TensorType:
        support(self.bits in (2, 4, 8), f"{self.bits}-bit weights")
        require(x.dtype.is_float and scales.dtype.is_float, "the input and scales must be floats")
        support(max(x.dtype.bits, scales.dtype.bits) <= 32, "packed weights in float64")
        require(weights.dtype is DType.UINT8 and weights.rank == 3, "the weights must be uint8")
        require(x.rank and weights.shape[2], "the input needs an axis, and a block some weights")
        support(x.shape[-1], "an input without features")
        grid = weights.shape[0], ceil_div(x.shape[-1], self.block_size(weights))
        require(weights.shape[:2] == grid, "the inner sizes differ")
        require(scales.shape == grid, "each block must have one scale")
        require(zero_points.shape in (grid, (1, 1)), "each block must have one zero point")
        require(
            zero_points.dtype is DType.UINT8 or (zero_points.dtype.is_float and not self.integer),
            "the zero points must be uint8" + " or floats" * (not self.integer),
        )
        require(
            bias.plain == TensorType(x.dtype, grid[:1]), f"the bias must be {grid[0]} {x.dtype}"
        )
        return TensorType(x.dtype, (*x.shape[:-1], grid[0]))

    def evaluate(
        self,
        x: Array,
        weights: Array,
        scales: Array,
        zero_points: Array,
        bias: Array,
        summed: Accumulate = accumulate,
    ) -> Array:
        depth, size = x.shape[-1], self.block_size(weights)
        rows, zero_points = x.reshape(-1, depth), np.broadcast_to(zero_points, scales.shape)
        rows, scales = flush(rows.astype(np.float32)), flush(scales.astype(np.float32, copy=False))
        if self.integer:
            steps, step_sizes = quantized_blocks(np.pad(rows, ((0, 0), (0, -depth % size))), size)
        total = np.zeros((len(rows), len(weights)), np.float32)
        count = max(_CHUNK_WEIGHTS // depth, 1)
        for part in (slice(at, at + count) for at in range(0, len(weights), count)):
            centred = _unpacked(weights[part], self.bits)
            centred -= flush(zero_points[part, :, None].astype(np.float32))
            if self.integer:
                for block in range(weights.shape[1]):
                    dot = _exact_product(steps[:, block], centred[:, block].T)
                    scaled = flush(dot * scales[part, block], LEAST_FACTOR)
                    total[:, part] = multiply_add(step_sizes[:, block], scaled, total[:, part])
            else:
                centred = flush(centred)
                centred *= scales[part, :, None]
                real = centred.reshape(len(centred), -1)[:, :depth].astype(x.dtype, copy=False)
                columns = np.ascontiguousarray(real.T, np.float32)
                total[:, part] = summed([(rows[None], columns[None])])[0]
        return with_bias(total, bias).reshape(*x.shape[:-1], -1)

    def dequantized(self, x: Value, weights: Value, scales: Value, zero_points: Value) -> Value:
        """The weights as `[N, K]` floats of the type of `x`."""
        stored = cast(unpack(weights, self.bits), DType.FLOAT32)
        zeros, factors = (
            reshape(cast(y, DType.FLOAT32), (*y.shape, 1)) for y in (zero_points, scales)
        )
        real = reshape(f.mul(f.sub(stored, zeros), factors), (weights.shape[0], -1))
        return cast(slice_axis(real, 1, 0, x.shape[-1]), x.dtype)

    def rounded_input(self, x: Value, weights: Value) -> Value:
        """The real numbers that the integer rule multiplies in place of `x`."""
        steps, step_sizes = _in_steps(x, self.block_size(weights))
        real = reshape(
            f.mul(f.rint(steps), step_sizes), (steps.shape[0], math.prod(steps.shape[1:]))
        )
        return cast(reshape(slice_axis(real, 1, 0, x.shape[-1]), x.shape), x.dtype)

    def expanded(
        self, x: Value, weights: Value, scales: Value, zero_points: Value, bias: Value
    ) -> Value:
        """The same bits from other operators. Constant weights fold, and so take more room."""
        (*outer, depth), (outputs, blocks, _) = x.shape, weights.shape
        rows, size = math.prod(outer), self.block_size(weights)
        if not self.integer:
            real = self.dequantized(x, weights, scales, zero_points)
            y = Conv()(reshape(x, (1, 1, rows, depth)), reshape(real, (outputs, 1, 1, depth)), bias)
            return reshape(y, (*outer, outputs))
        steps, step_sizes = _in_steps(x, size)
        steps = transpose(cast(steps, DType.INT8), (1, 0, 2))
        middle = 1 << self.bits - 1
        signed = cast(f.sub(cast(unpack(weights, self.bits), DType.INT32), middle), DType.INT8)
        dot = MatMul()(steps, transpose(signed, (1, 2, 0)))
        offsets = f.sub(middle, cast(transpose(zero_points, (1, 0)), DType.INT32))
        if offsets.literal is None or offsets.literal.any():
            offsets = reshape(offsets, (offsets.shape[0], 1, offsets.shape[1]))
            dot = f.add(dot, f.mul(Reduce("SUM", 2)(cast(steps, DType.INT32)), offsets))
        factors = transpose(cast(scales, DType.FLOAT32), (1, 0))
        scaled = f.mul(cast(transpose(dot, (1, 0, 2)), DType.FLOAT32), factors)
        total = MatMul()(reshape(step_sizes, (rows, 1, blocks)), scaled)
        y = f.add(reshape(total, (*outer, outputs)), cast(bias, DType.FLOAT32))
        return cast(y, x.dtype)


def _in_steps(x: Value, size: int) -> tuple[Value, Value]:
    """`[rows, blocks, size]` counts of steps before rounding, and each block's step."""
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
    wide = pad(reshape(cast(x, DType.FLOAT32), (rows, depth)), ((0, 0), (0, -depth % size)))
    wide = reshape(wide, (rows, ceil_div(depth, size), size))
    largest = Reduce("MAX", 2)(f.absolute(wide))
    inverse = f.select(f.greater(SMALLEST_BLOCK, largest), 0, f.divide(LARGEST_STEP, largest))
    return f.mul(wide, inverse), f.divide(largest, LARGEST_STEP)


def _unpacked(packed: Array, bits: int) -> Array:
    values = np.empty((*packed.shape, 8 // bits), np.float32)
    for at in range(8 // bits):
        values[..., at] = packed >> at * bits & (1 << bits) - 1
    return values.reshape(*packed.shape[:-1], -1)


def quantized_blocks(rows: Array, size: int) -> tuple[Array, Array]:
    """Whole numbers `[rows, blocks, size]`, and the size of a step for each block."""
    blocks = rows.reshape(len(rows), -1, size)
    largest = abs(blocks).max(axis=2, keepdims=True)
    inverse = np.where(largest < SMALLEST_BLOCK, np.float32(0), LARGEST_STEP / largest)
    return np.nan_to_num(np.rint(blocks * inverse)), flush(largest / LARGEST_STEP, LEAST_FACTOR)


def _exact_product(steps: Array, centred: Array) -> Array:
    """The int32 product of two matrices of whole floats, as float32."""
    fits = len(centred) * LARGEST_STEP * DType.UINT8.max < 2**24
    dot = steps @ centred if fits else steps.astype(np.float64) @ centred.astype(np.float64)
    return np.asarray(dot.astype(np.int64).astype(np.int32), np.float32)
