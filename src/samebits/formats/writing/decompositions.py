"""Layers and TOSA operators that file formats lack, as float layers and simpler operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.formats.writing.primitives import Primitives, widest
from samebits.ir import Array, DType, Graph, Node, Quantization, Value, constant
from samebits.ir.rewrite import inline
from samebits.numerics.profiles import Profile

Convolution = tosa.Conv | tosa.DepthwiseConv | tosa.TransposeConv
Take = Callable[[Value, int, Value], Value]
"""`take(x, axis, positions)`: how a format writes `np.take`."""

_EXACT_IN_FLOAT32 = 1 << 24


def lowered(node: Node, profile: Profile) -> list[Value]:
    """A layer's results from TOSA operators, exactly as `profile` defines them."""
    variables = list(dict.fromkeys(x for x in node.inputs if not x.is_constant))
    graph = layers.lower(Graph.of(variables, node.outputs), profile)
    results = inline(graph, [tosa.annotate(x, None) for x in variables])
    return [tosa.annotate(new, old.quantization) for old, new in zip(node.outputs, results)]


def with_groups(op: tosa.DepthwiseConv, weights: Value) -> tuple[tosa.Conv, Value]:
    """The equal convolution, and its weights."""
    filters = tosa.transpose(tosa.reshape(weights, (*weights.shape[:2], -1, 1)), (2, 0, 1, 3))
    return tosa.Conv(op.window, op.input_zp, op.weight_zp, groups=weights.shape[2]), filters


def group_by_group(
    op: layers.Convolution | tosa.Conv | tosa.TransposeConv, x: Value, weights: Value, bias: Value
) -> Value:
    """A grouped convolution as one convolution for each group."""

    def part(whole: Value, axis: int, group: int) -> Value:
        size = whole.shape[axis] // op.groups
        return tosa.slice_axis(whole, axis, group * size, (group + 1) * size)

    single, last = replace(op, groups=1), x.rank - 1
    groups = range(op.groups)
    return tosa.concat(
        [single(part(x, last, g), part(weights, 0, g), part(bias, 0, g)) for g in groups], last
    )


def convolution(
    primitives: Primitives, op: Convolution, y: Value, x: Value, weights: Value, bias: Value
) -> Value | None:
    """A TOSA convolution as a float layer, or as several if it is of integers."""
    layer: layers.Linear
    if isinstance(op, tosa.DepthwiseConv):
        op, weights = with_groups(op, weights)
    if isinstance(op, tosa.Conv):
        layer = layers.Convolution(op.window, op.groups)
    else:
        crop = tuple((-before, -after) for before, after in op.padding)
        layer = layers.TransposeConvolution(op.stride, (1,) * len(crop), crop, op.groups)
    if not x.shape[-1]:
        return tosa.broadcast_to(bias, y.shape)
    if x.dtype.is_float:
        return layer(x, weights, tosa.broadcast_to(bias, y.shape[-1:]))
    zeros, length = constant(np.zeros(y.shape[-1], np.float32)), math.prod(weights.shape[1:])
    operands = (x, op.input_zp), (weights, op.weight_zp)
    total = integer_product(primitives, lambda a, b: layer(a, b, zeros), y, length, *operands)
    return total and tosa.add(total, bias)


def integer_product(
    primitives: Primitives,
    product: Callable[[Value, Value], Value],
    y: Value,
    length: int,
    *operands: tuple[Value, int],
) -> Value | None:
    """An exact sum of `length` products of centred integers, from a format's float kernels.

    The operands are split into digits that are short enough for every sum to fit a float32.
    """
    bits = [_centred_bits(*operand) for operand in operands]
    room = (_EXACT_IN_FLOAT32 // max(length, 1)).bit_length() - 1
    if room < 2 or max(bits) > 32:
        return None

    def cost(width: int) -> tuple[int, int]:
        """The number of products, and of the second operand's digits, if those have this width."""
        copies = math.ceil(bits[1] / width)
        return math.ceil(bits[0] / (room - width)) * copies, copies

    width, terms = min(range(1, room), key=cost), []
    for (a, a_shift), (b, b_shift) in itertools.product(
        _digits(*operands[0], room - width), _digits(*operands[1], width)
    ):
        term = primitives.cast(product(a, b), y.dtype)
        weight = np.asarray(2 ** (a_shift + b_shift), np.uint64).astype(y.dtype.numpy)
        terms.append(term if weight == 1 else tosa.mul(term, weight))
    return reduce(tosa.add, terms)


def _centred_bits(x: Value, zero_point: int) -> int:
    ends = (x.dtype.min, x.dtype.max) if x.data is None else (x.data.min(), x.data.max())
    return max(*(abs(int(end) - zero_point) for end in ends), 1).bit_length()


def _digits(x: Value, zero_point: int, width: int) -> list[tuple[Value, int]]:
    """Floats of at most `width` bits, and the left shifts with which they add up to centred `x`."""
    bits, digits = _centred_bits(x, zero_point), []
    if bits <= width and x.dtype.bits == 8:  # in this form, weights keep their size in the file
        return [(layers.Dequantize()(tosa.annotate(x, Quantization.of(x.dtype, 1, zero_point))), 0)]
    x = tosa.sub(tosa.cast(x, DType.INT32), zero_point)
    for shift in range(0, bits, width):
        digit = x
        if shift + width < bits:
            x = tosa.intdiv(x, 1 << width)
            digit = tosa.sub(digit, tosa.mul(x, 1 << width))
        digits.append((tosa.cast(digit, DType.FLOAT32), shift))
    return digits


def pool(primitives: Primitives, op: tosa.Pool, x: Value) -> Value:
    """A TOSA pool as a float layer. An integer average is a convolution with ones, then divided."""
    if isinstance(op, tosa.MaxPool):
        real = x if x.dtype.is_float else tosa.cast(x, DType.FLOAT32)
        if op.ignore_nan:
            real = tosa.select(tosa.equal(real, real), real, -np.inf)
        return tosa.cast(layers.MaxPooling(op.kernel, op.window)(real), x.dtype)
    assert isinstance(op, tosa.AvgPool)
    if x.dtype.is_float:
        return layers.AveragePooling(op.kernel, op.window)(x)
    ones = constant(np.ones((*op.kernel, x.shape[3], 1)), DType.INT32)
    wide = tosa.sub(tosa.cast(x, DType.INT32), op.input_zp)
    total = tosa.DepthwiseConv(op.window)(wide, ones, _int32(np.zeros(1)))
    counts = _int32(op.window.counts(x.shape[1:3], op.kernel))
    return primitives.spelled_out(lambda t, n: op.average(t, n, x.dtype), total, counts)


def dynamic_slice(op: tosa.DynamicSlice, x: Value, starts: Value, take: Take) -> Value:
    for axis, size in enumerate(op.size):
        if size < x.shape[axis]:
            start = tosa.Clamp(0, x.shape[axis] - size)(tosa.slice_axis(starts, 0, axis, axis + 1))
            x = take(x, axis, tosa.add(start, np.arange(size)))
    return x


def resize(primitives: Primitives, op: tosa.Resize, x: Value, take: Take) -> Value:
    (top, down), (left, across) = (
        np.divmod(np.arange(axis.size) * axis.step + axis.offset, axis.unit)
        for axis in (op.rows, op.columns)
    )

    def sampled(rows: Array, columns: Array) -> Value:
        picked = take(x, 1, _int32(np.clip(rows, 0, x.shape[1] - 1)))
        return take(picked, 2, _int32(np.clip(columns, 0, x.shape[2] - 1)))

    if not op.bilinear:
        return sampled(top + (2 * down >= op.rows.unit), left + (2 * across >= op.columns.unit))
    corners = (tosa.annotate(sampled(top + dy, left + dx), None) for dy in (0, 1) for dx in (0, 1))
    distances = _int32(down[:, None, None]), _int32(across[:, None])
    blended = primitives.spelled_out(op.blend, *distances, *corners)
    return tosa.cast(blended, op.result_dtype(x.dtype))


def _int32(numbers: Array) -> Value:
    return constant(numbers, DType.INT32)


def rebase(op: tosa.Rescale, y: Value, x: Value, multiplier: Value, shift: Value) -> Value | None:
    """A RESCALE by one, which lowerings use to move a zero point, needs no 64-bit product."""
    if multiplier.data is None or shift.data is None or x.shape != y.shape:
        return None
    narrow = widest(x.dtype) is widest(y.dtype) is DType.INT32
    if not narrow or np.any(multiplier.data != 2.0 ** shift.data.astype(np.int64)):
        return None
    offset = op.output_zp - op.input_zp
    low, high = max(x.dtype.min, y.dtype.min - offset), min(x.dtype.max, y.dtype.max - offset)
    kept = tosa.cast(x, DType.INT32)
    if (low, high) != (x.dtype.min, x.dtype.max):
        kept = tosa.Clamp(low, high)(kept)
    return tosa.cast(tosa.add(kept, offset) if offset else kept, y.dtype)
