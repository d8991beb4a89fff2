"""The plain kernel of a product with packed weights, and the arithmetic that schedules share."""

from __future__ import annotations

from samebits import tosa
from samebits.codegen.loop_ir.index import Index, Position
from samebits.codegen.operators.elements import Elements, element, read_padded
from samebits.ir import DType, Node
from samebits.numerics.scalar import LEAST_FACTOR, Expr, add_term, const, flushed, maximum, select
from samebits.tosa.packed import LARGEST_STEP, SMALLEST_BLOCK


def magnitude_bits(x: Expr) -> Expr:
    """Magnitudes of float32 are ordered as these integers are, with NaN above infinity."""
    return x.bitcast(DType.INT32) & DType.INT32.max


def step_size(largest: Expr) -> Expr:
    """The scale of a block of activations, from their `largest` magnitude."""
    return flushed(largest / LARGEST_STEP, LEAST_FACTOR)


def steps_per_unit(largest: Expr) -> Expr:
    return select(largest < SMALLEST_BLOCK, 0, LARGEST_STEP / largest)


def steps(x: Expr, per_unit: Expr) -> Expr:
    """An activation as an int32 count of steps."""
    real = x * per_unit
    return select(real.is_nan(), 0, real).rint().cast(DType.INT32)


def add_block(total: Expr, dot: Expr, scale: Expr, step: Expr) -> Expr:
    """`dot` is the integer product of a block of steps with weights less their zero point."""
    return add_term(total, flushed(dot.cast(DType.FLOAT32) * scale, LEAST_FACTOR), step)


def real_weight(stored: Expr, zero_point: Expr, scale: Expr, dtype: DType) -> Expr:
    """A weight as the float32 that the float rule multiplies an input of `dtype` by."""
    real = (stored.cast(DType.FLOAT32) - zero_point) * scale
    return flushed(real.cast(dtype).cast(DType.FLOAT32), LEAST_FACTOR)


@element.register
def _packed_matmul(op: tosa.PackedMatMul, tensors: Elements, node: Node, at: Position) -> Expr:
    (x, weights, scales, zero_points, bias), b = node.inputs, tensors.builder
    (*row, channel), size, per_byte = at, op.block_size(weights), 8 // op.bits

    def activation(k: Index) -> Expr:
        return read_padded(tensors, x, (*row, k), 0).cast(DType.FLOAT32)

    def stored(block: Index, k: Index) -> Expr:
        byte = tensors.read(weights, (channel, block, k // per_byte)).cast(DType.INT32)
        return byte >> (k % per_byte * op.bits).expr & (1 << op.bits) - 1

    total = b.let(const(0, DType.FLOAT32))
    with b.loop(weights.shape[1]) as block:
        scale = b.let(tensors.read(scales, (channel, block)).cast(DType.FLOAT32))
        zero_point = tensors.read(zero_points, (channel, block))
        zero_point = b.let(zero_point.cast(DType.INT32 if op.integer else DType.FLOAT32))
        first = block * size
        if op.integer:
            bits, dot = b.let(const(0, DType.INT32)), b.let(const(0, DType.INT32))
            with b.loop(size) as k:
                b.assign(bits, maximum(bits, magnitude_bits(activation(first + k))))
            largest = bits.bitcast(DType.FLOAT32)
            per_unit = b.let(steps_per_unit(largest))
            with b.loop(size) as k:
                centred = stored(block, k) - zero_point
                b.assign(dot, dot + steps(activation(first + k), per_unit) * centred)
            b.assign(total, add_block(total, dot, scale, step_size(largest)))
        else:
            with b.loop((x.shape[-1] - first).at_most(size)) as k:
                weight = real_weight(stored(block, k), zero_point, scale, x.dtype)
                value = tensors.read(x, (*row, first + k)).cast(DType.FLOAT32)
                b.assign(total, add_term(total, value, weight))
    return add_term(total, tensors.read(bias, [channel]).cast(DType.FLOAT32)).cast(x.dtype)
