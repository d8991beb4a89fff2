"""Operators that TOSA has, with attributes or operands that it does not allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from samebits import tosa
from samebits.errors import InvalidModelError, support
from samebits.formats.tosa.legalize.common import centred, saturated
from samebits.formats.tosa.legalize.types import INT32, SMALL_UNSIGNED, fits_file
from samebits.formats.tosa.specification import LEVELS
from samebits.formats.tosa.validator import check_sampling
from samebits.formats.writing.decompositions import group_by_group
from samebits.formats.writing.fft import fft_in_stages
from samebits.ir import Array, DType, Graph, Node, Value, constant
from samebits.layers.arranging import take
from samebits.numerics.rounding import MAX_SHIFT, MIN_SHIFT
from samebits.passes.tensor_ranges import range_of, zero_points
from samebits.tosa.products import depthwise

_INT8, _INT16 = DType.INT8, DType.INT16


def rescale_parts(node: Node) -> tuple[tosa.Rescale, Value, Array, Array]:
    op, (x, multiplier, shift) = node.op, node.inputs
    assert isinstance(op, tosa.Rescale)
    support(multiplier.data is not None and shift.data is not None, "a computed scale in TOSA")
    m, s = np.broadcast_arrays(np.asarray(multiplier.data), np.asarray(shift.data))
    support(
        m.min() >= 0 and MIN_SHIFT <= s.min() <= s.max() <= MAX_SHIFT, "a scale beyond RESCALE's"
    )
    return op, x, m, s


def rescale_last_axis(node: Node) -> Value | None:
    """TOSA lets the scale vary only along the last axis."""
    op, x, multiplier, shift = rescale_parts(node)
    shape = node.output.shape
    if x.shape == shape and math.prod(multiplier.shape[:-1]) == 1:
        return None
    perm = sorted(range(x.rank), key=lambda axis: multiplier.shape[axis] > 1)
    moved = tosa.transpose(tosa.broadcast_to(x, shape), perm)
    factors = (constant(part.ravel()) for part in (multiplier, shift))
    y = op(tosa.reshape(moved, (-1, multiplier.size)), *factors)
    return tosa.transpose(tosa.reshape(y, moved.shape), tosa.inverse(perm))


def rescale_rounding(node: Node) -> Value | None:
    op, x, multiplier, shift = rescale_parts(node)
    if op.double_round and shift.max() <= 31:  # it makes no difference, and needs an extension
        return replace(op, double_round=False)(*node.inputs)
    if op.double_round and multiplier.dtype == np.int16:
        return op(x, constant(multiplier, INT32), node.inputs[2])
    return None


def rescale_types(node: Node) -> Value | None:
    """Make the input and output types legal.

    TOSA allows a zero point only on 8-bit types, and on uint16 if it is 32768. If one side is
    unsigned, the other must be int8 or int16.
    """
    op, x, multiplier, _ = rescale_parts(node)
    source, target, factors = x.dtype, op.dtype, node.inputs[1:]

    def is_allowed(side: DType, zero_point: int, opposite: DType) -> bool:
        if side in SMALL_UNSIGNED:
            return opposite in (_INT8, _INT16) and (side is DType.UINT8 or zero_point in (0, 32768))
        return side is _INT8 or (side in (_INT16, INT32) and not zero_point)

    accumulated = source is DType.INT48 and not isinstance(x.op, tosa.Cast)
    takes_int48 = accumulated and multiplier.dtype == np.int16 and not op.input_zp
    if not (takes_int48 or is_allowed(source, op.input_zp, target)):
        if not fits_file(x):
            return None
        return replace(op, input_zp=0)(centred(x, op.input_zp), *factors)
    if is_allowed(target, op.output_zp, source) or not fits_file(node.output):
        return None
    return saturated(replace(op, dtype=INT32, output_zp=0)(*node.inputs), op.output_zp, target)


def ungroup(node: Node) -> Value | None:
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, tosa.Conv | tosa.TransposeConv)
    if op.groups == 1:
        return None
    if isinstance(op, tosa.Conv) and x.rank == 4 and weights.shape[3] == 1:
        return depthwise(op, x, weights, bias)
    return group_by_group(op, x, weights, tosa.broadcast_to(bias, weights.shape[:1]))


def crop_after_transpose_conv(node: Node) -> Value | None:
    """TOSA can crop less than the kernel's size, so a SLICE does the rest."""
    op, kernel = node.op, node.inputs[1].shape[1:-1]
    assert isinstance(op, tosa.TransposeConv)
    padding = tuple(
        (max(a, 1 - size), max(b, 1 - size)) for (a, b), size in zip(op.padding, kernel)
    )
    if padding == op.padding:
        return None
    start = (new[0] - old[0] for new, old in zip(padding, op.padding))
    return tosa.Slice((0, *start, 0), node.output.shape)(replace(op, padding=padding)(*node.inputs))


def _bytes_of(x: Value, zero_point: int) -> list[tuple[Value, int]]:
    """int8 tensors with zero points, least significant first, that add up to the centred `x`."""
    if x.dtype is _INT8:
        return [(x, zero_point)]
    if x.dtype is DType.UINT8:
        return [(tosa.bitwise_xor(tosa.cast(x, _INT8), -128), zero_point - 128)]
    rest, parts = centred(x, zero_point), []
    while True:
        parts.append((tosa.cast(rest, _INT8), 0))
        if range_of(rest).fits(_INT8) or len(parts) == INT32.size:
            return parts
        rest = tosa.ArithmeticRightShift(round=True)(rest, 8)


def split_product(node: Node) -> Value | None:
    """A dot product of integer types that TOSA lacks, as a sum of products of their bytes."""
    op, (x, weights, *bias), y = node.op, node.inputs, node.output
    assert isinstance(op, tosa.MatMul | tosa.Conv | tosa.DepthwiseConv | tosa.TransposeConv)
    is_matmul, (input_zp, weight_zp) = isinstance(op, tosa.MatMul), zero_points(op)
    if x.dtype.is_float or x.dtype is weights.dtype is _INT8:
        return None

    def product(a: tuple[Value, int], b: tuple[Value, int], *more: Value) -> Value:
        if isinstance(op, tosa.MatMul):
            return tosa.MatMul(a[1], b[1])(a[0], b[0])
        return replace(op, input_zp=a[1], weight_zp=b[1])(a[0], b[0], *more)

    if x.dtype is _INT8 and weights.dtype is DType.INT4 and not (is_matmul or weight_zp):
        return None
    if x.dtype is _INT16 and not input_zp:
        if is_matmul and weights.dtype.bits <= 8:
            return product((x, 0), (tosa.cast(centred(weights, weight_zp), _INT16), 0))
        if is_matmul and weights.dtype is _INT16 and not weight_zp:
            return None
        if not is_matmul and weights.dtype is _INT8 and bias[0].data is not None:
            return None
    if not all(map(fits_file, [*node.inputs, y])):
        return None
    terms = []
    for n, a in enumerate(_bytes_of(x, input_zp)):
        for byte, b in enumerate(_bytes_of(weights, weight_zp)[: INT32.size - n], start=n):
            addends = (constant([0], INT32) if byte else tosa.cast(c, INT32) for c in bias)
            term = product(a, b, *addends)
            terms.append(tosa.logical_left_shift(term, 8 * byte) if byte else term)
    return tosa.cast(reduce(tosa.add, terms), y.dtype)


def gather_resize(node: Node) -> Value | None:
    """A resize beyond TOSA's limits or types becomes gathers, along one axis at a time."""
    (x,), op, y = node.inputs, node.op, node.output
    assert isinstance(op, tosa.Resize)
    try:
        check_sampling(op.rows, x.shape[1])
        check_sampling(op.columns, x.shape[2])
        if x.dtype.is_float or x.dtype in (_INT8, _INT16):
            return None
    except InvalidModelError:
        pass
    x = tosa.cast(x, y.dtype)
    for axis, (size, unit, step, offset) in ((2, op.columns), (1, op.rows)):
        nearer = 0 if op.bilinear else unit // 2
        before, distance = np.divmod(np.arange(size) * step + offset + nearer, unit)
        low, high = (
            take(x, axis, constant(np.clip(before + n, 0, x.shape[axis] - 1), INT32))
            for n in (0, 1)
        )
        if op.bilinear:
            weights = np.array([unit - distance, distance]).reshape(2, -1, *[1] * (3 - axis))
            weights = weights / unit if x.dtype.is_float else weights
            low = tosa.add(tosa.mul(low, weights[0]), tosa.mul(high, weights[1]))
        x = low
    return x


def nest_concat(node: Node) -> Value | None:
    op, limit = node.op, LEVELS[0].operands
    assert isinstance(op, tosa.Concat)
    parts = [x for x in node.inputs if x.type.size]
    if len(parts) == len(node.inputs) <= limit:
        return None
    runs = [tosa.concat(parts[at : at + limit], op.axis) for at in range(0, len(parts), limit)]
    return tosa.concat(runs, op.axis)


def pad_with_computed_fill(node: Node) -> Value | None:
    (x, fill), op = node.inputs, node.op
    assert isinstance(op, tosa.Pad)
    if not x.type.size:
        return tosa.broadcast_to(fill, node.output.shape)
    if fill.data is not None:
        return None
    inside = tosa.pad(constant(np.ones(x.shape, bool)), op.padding)
    return tosa.select(inside, tosa.pad(x, op.padding), fill)


def drop_scalar_movement(node: Node) -> Value | None:
    """Most of these operators need an axis, and without one they do nothing."""
    return node.inputs[0] if node.inputs[0].shape == node.output.shape == () else None


def scalar_condition(node: Node) -> Sequence[Value] | None:
    """TOSA allows any rank, but MLIR's lowering does not."""
    op, (first, *others) = node.op, node.inputs
    if isinstance(op, tosa.CondIf) and first.rank:
        return op.apply(tosa.reshape(first, ()), *others)
    if isinstance(op, tosa.WhileLoop) and (flag := op.condition.results[0]).rank:
        condition = Graph.of(op.condition.parameters, [tosa.reshape(flag, ())])
        return replace(op, condition=condition).apply(*node.inputs)
    return None


def split_long_fft(node: Node) -> list[Value] | None:
    """Level 8K limits FFT2D, and Arm's reference model takes quadratic time over it."""
    assert isinstance(node.op, tosa.Fft)
    too_long = max(node.inputs[0].shape[1:]) > LEVELS[0].kernel
    return fft_in_stages(node.op, *node.inputs) if too_long else None
