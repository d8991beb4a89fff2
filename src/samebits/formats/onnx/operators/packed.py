"""Weights of a few bits each, with a scale for each block, as language models are shipped."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import Narrow, numbers_of
from samebits.formats.onnx.registry import reads
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import matmul
from samebits.formats.ops.operands import normalized_axis
from samebits.formats.ops.quantization import dequantize
from samebits.ir import DType, Value, constant
from samebits.layers.arranging import look_up
from samebits.layers.packed import INT8_ACTIVATIONS

# For each width of weights, the block sizes at which ONNX Runtime quantises the activations.
_INT8_BLOCK_SIZES = {2: (32, 64, 128), 4: (16, 32, 64, 128, 256), 8: (16, 32, 64, 128, 256)}


# What each of the 16 codes stands for in the FP4 and NF4 of bitsandbytes.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_CODEBOOKS = {0: (*_FP4, *-_FP4), 1: _NF4}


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
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    support(not groups, "g_idx")
    support(not weight_prepacked, "weights that are laid out for a GPU")
    support(bits in (2, 4, 8), f"{bits}-bit weights")
    require(block_size > 0 and block_size * bits % 8 == 0, "a block must fill whole bytes")
    require(a.shape[-1:] == (K,), f"the input must have K = {K} features")
    blocks = -(-K // block_size)
    if not zero_points:
        zeros = constant([[1 << bits - 1]], DType.UINT8)
    else:
        zeros = tosa.reshape(zero_points, (N, -1))
        zeros = zeros if zeros.dtype.is_float else tosa.unpack(zeros, bits)
        zeros = tosa.slice_axis(zeros, 1, 0, blocks)
    has_integer_form = block_size in _INT8_BLOCK_SIZES[bits] and not zeros.dtype.is_float
    integer = accuracy_level == INT8_ACTIVATIONS and has_integer_form
    weights = tosa.reshape(b, (N, blocks, block_size * bits // 8))
    operands = weights, tosa.reshape(scales, (N, blocks)), zeros, bias or layers.zero_bias(a, N)
    return layers.PackedFullyConnected(bits, integer)(a, *operands)


@reads("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Value,
    b: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # concerns only the gradient
    transB: int = 1,
) -> Value:
    """The codes are not evenly spaced, so no packed kernel takes them, and they become floats."""
    support(quant_type in _CODEBOOKS, f"quant_type {quant_type}")
    support(transB, "transB 0, which only training uses")
    require(block_size > 0 and b.dtype is DType.UINT8, "it needs blocks of bytes")
    count, blocks = N * K, -(-N * K // block_size)
    require(b.type.size == -(-count // 2) and scales.type.size == blocks, "the blocks do not fit")
    pairs = tosa.Reverse(1)(tosa.unpack(tosa.reshape(b, (-1, 1)), 4))  # the high half comes first
    codes = arrays.with_length(tosa.reshape(pairs, (-1,)), 0, blocks * block_size)
    levels = look_up(np.array(_CODEBOOKS[quant_type], np.float32), tosa.cast(codes, DType.INT32))
    factors = tosa.cast(tosa.reshape(scales, (blocks, 1)), DType.FLOAT32)
    real = tosa.reshape(tosa.mul(tosa.reshape(levels, (blocks, block_size)), factors), (-1,))
    weights = tosa.cast(tosa.reshape(tosa.slice_axis(real, 0, 0, count), (N, K)), a.dtype)
    return matmul(a, arrays.swap_last_axes(weights))


def _gather_narrow(table: Value, indices: Value, axis: int) -> Value:
    """A table of 4-bit numbers arrives with a byte for each. Compiled code gets two in a byte."""
    data, low = table.literal, DType.INT4.min * table.dtype.is_signed
    if data is None or not table.dtype.is_integer or axis == table.rank - 1 or table.shape[-1] % 2:
        return arrays.gather(table, indices, axis)
    pairs = (data[..., 0::2] - low).view(np.uint8) | (data[..., 1::2] - low).view(np.uint8) << 4
    rows = tosa.unpack(arrays.gather(constant(pairs), indices, axis), 4)
    return tosa.add(tosa.cast(rows, table.dtype), low)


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
    gather = _gather_narrow if isinstance(table, Narrow) else arrays.gather
    rows, scales = gather(stored, flat, picks), arrays.gather(scales, flat, picks)
    zeros = zeros and arrays.gather(zeros, flat, picks)
    if isinstance(table, Value):
        require(picks == 0, "a packed table is gathered along its first axis")
        rows = tosa.unpack(rows, bits)
        if zeros:
            zeros = tosa.slice_axis(tosa.unpack(zeros, bits), zeros.rank - 1, 0, scales.shape[-1])
        else:
            zeros = constant(1 << bits - 1, DType.UINT8)
    y = dequantize(rows, scales, zeros, axis=blocks, block_size=block_size or rows.shape[blocks])
    along_picks = arrays.with_size((1,) * y.rank, picks, *flat.shape)
    y = tosa.select(tosa.reshape(tosa.equal(flat, given), along_picks), y, 0)
    return tosa.reshape(y, arrays.with_size(y.shape, picks, *indices.shape))
