"""Weights of a few bits each, with a scale for each block, as language models are shipped."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import Narrow, numbers_of
from samebits.formats.onnx.operators.quantization import dequantize
from samebits.formats.onnx.registry import reads
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import Array, DType, Value, constant


def _unpacked(x: Value, bits: int) -> Value:
    """Each byte along the last axis holds several values, the first in its lowest bits."""
    support(bits in (2, 4, 8), f"{bits}-bit weights")
    require(x.dtype is DType.UINT8 and x.rank, "packed values must be uint8")
    shifted = tosa.logical_right_shift(tosa.reshape(x, (*x.shape, 1)), np.arange(0, 8, bits))
    values = tosa.bitwise_and(shifted, (1 << bits) - 1)
    return tosa.reshape(values, (*x.shape[:-1], x.shape[-1] * 8 // bits))


def _contents(x: Value) -> Array:
    support(x.data is not None, "computed weights")
    assert x.data is not None
    return x.data


@reads("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # the least precision allowed, which floats always meet
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """The weights are dequantised to floats when the model is read."""
    support(not groups, "g_idx")
    support(not weight_prepacked, "weights that are laid out for a GPU")
    blocks = -(-K // block_size)
    values = _contents(_unpacked(b, bits)).reshape(N, blocks, block_size).astype(np.float32)
    if zero_points:
        zeros = tosa.reshape(zero_points, (N, -1))
        zeros = zeros if zeros.dtype.is_float else _unpacked(zeros, bits)
        values -= _contents(zeros)[:, :blocks, None]
    else:
        values -= 1 << bits - 1
    values *= _contents(scales).reshape(N, blocks, 1)
    weights = constant(values.reshape(N, -1)[:, :K], a.dtype)
    return layers.FullyConnected()(a, weights, bias or layers.zero_bias(a, N))


@reads("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    table: Value | Narrow,
    indices: Value,
    scales: Value,
    zero_points: Value | Narrow | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the gathered rows are dequantised. An index out of range gives zeros."""
    stored, zeros = numbers_of(table), numbers_of(zero_points) if zero_points else None
    picks, blocks = (normalized_axis(axis, stored.rank) for axis in (gather_axis, quantize_axis))
    support(picks != blocks, "blocks along the axis that it gathers from")
    given, size = tosa.reshape(indices, (indices.type.size,)), stored.shape[picks]
    flat = tosa.Clamp(-size, size - 1)(given)
    rows, scales = (arrays.gather(x, flat, picks) for x in (stored, scales))
    zeros = zeros and arrays.gather(zeros, flat, picks)
    if isinstance(table, Value):
        require(picks == 0, "a packed table is gathered along its first axis")
        rows = _unpacked(rows, bits)
        if zeros:
            zeros = tosa.slice_axis(_unpacked(zeros, bits), zeros.rank - 1, 0, scales.shape[-1])
        else:
            zeros = constant(1 << bits - 1, DType.UINT8)
    y = dequantize(rows, scales, zeros, axis=blocks, block_size=block_size or rows.shape[blocks])
    along_picks = arrays.with_size((1,) * y.rank, picks, *flat.shape)
    y = tosa.select(tosa.reshape(tosa.equal(flat, given), along_picks), y, 0)
    return tosa.reshape(y, arrays.with_size(y.shape, picks, *indices.shape))
