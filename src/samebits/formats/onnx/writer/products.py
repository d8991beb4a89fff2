"""Matrix products, and the LSTM."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.formats.onnx.writer.file import OnnxBuilder, Operand
from samebits.formats.onnx.writer.rules import Written, onnx_operator, write
from samebits.ir import DType, TensorType, Value, constant
from samebits.layers.blocks import pack_bits
from samebits.layers.lstm import Lstm
from samebits.layers.packed import INT8_ACTIVATIONS
from samebits.layers.scaling import move_zero_point

LSTM_GATES = "input", "output", "forget", "cell"  # in ONNX's order
_BLOCK_SIZES = 16, 32, 64, 128, 256


def unless_zero(bias: Value) -> Operand:
    return "" if bias.literal is not None and not bias.literal.any() else bias


@write.register
def _fully_connected(
    op: layers.FullyConnected, file: OnnxBuilder, x: Value, weights: Value, bias: Value
) -> Operand:
    if x.rank == 2:
        return file.add("Gemm", x, weights, unless_zero(bias), transB=1)
    if isinstance(weights, layers.BlockQuantized) or not weights.is_constant:
        # ONNX Runtime would quantise the input of a MatMul whose weights DequantizeLinear gives.
        rows = op(tosa.reshape(x, (-1, x.shape[-1])), weights, bias)
        return tosa.reshape(rows, (*x.shape[:-1], weights.shape[0]))
    product = file.add("MatMul", x, tosa.transpose(weights, (1, 0)))
    return file.add("Add", product, bias) if unless_zero(bias) else product


@write.register
def _batch_matmul(op: layers.BatchMatMul, file: OnnxBuilder, a: Value, b: Value) -> Written:
    return file.add("MatMul", a, b) if a.dtype.is_float else None


def integer_product(
    kind: str, result: TensorType, *operands: tuple[Value, int], **attributes: object
) -> Value:
    """Of two 8-bit tensors with their zero points, in uint8, which no processor saturates."""
    tensors = [
        move_zero_point(x, DType.UINT8, output_zp=128) if x.dtype.is_signed else x
        for x, _ in operands
    ]
    zero_points = [constant(zero + 128 * x.dtype.is_signed, DType.UINT8) for x, zero in operands]
    return onnx_operator(kind, result, *tensors, *zero_points, **attributes)


@write.register
def _matmul(op: tosa.MatMul, file: OnnxBuilder, a: Value, b: Value) -> Operand:
    result = op.infer(a.type, b.type)
    if a.dtype.is_float:
        return file.add("MatMul", tosa.cast(a, result.dtype), tosa.cast(b, result.dtype))
    operands = (a, op.a_zp), (b, op.b_zp)
    if a.dtype.size == b.dtype.size == 1:
        return integer_product("MatMulInteger", result, *operands)
    wide = [(tosa.cast(x, result.dtype), zero) for x, zero in operands]
    return file.add("MatMul", *(tosa.sub(x, zero) if zero else x for x, zero in wide))


def has_packed_kernel(op: tosa.PackedMatMul, x: Value, *parameters: Value) -> bool:
    weights, scales, zero_points = parameters[:3]
    holds_scales = x.dtype in (DType.FLOAT32, scales.dtype)
    takes_zero_points = op.bits == 4 or _fit_in_fields(op, zero_points)
    return op.block_size(weights) in _BLOCK_SIZES and holds_scales and takes_zero_points


def _fit_in_fields(op: tosa.PackedMatMul, zero_points: Value) -> bool:
    known = zero_points.literal
    return known is not None and known.dtype == np.uint8 and int(known.max()) < 1 << op.bits


@write.register
def _packed_matmul(op: tosa.PackedMatMul, file: OnnxBuilder, x: Value, *parameters: Value) -> str:
    weights, scales, zero_points, bias = parameters
    every = tosa.broadcast_to(zero_points, scales.shape)
    offsets: Operand = tosa.cast(every, x.dtype)
    if _fit_in_fields(op, zero_points) and (known := every.literal) is not None:
        is_default = np.all(known == 1 << op.bits - 1)
        offsets = "" if is_default else file.initializer(pack_bits(known, op.bits))
    factors: Operand = tosa.cast(scales, x.dtype)
    if op.integer and scales.literal is not None:  # ONNX Runtime misreads any but an initialiser
        factors = file.initializer(scales.literal.astype(x.dtype.numpy, copy=False))
    file.needs_opset(1, "com.microsoft")
    return file.add(
        "MatMulNBits",
        *(x, weights, factors, offsets, "", unless_zero(bias)),
        domain="com.microsoft",
        K=int(x.shape[-1]),
        N=int(weights.shape[0]),
        bits=op.bits,
        block_size=int(op.block_size(weights)),
        accuracy_level=INT8_ACTIVATIONS if op.integer else None,
    )


def is_plain_lstm(op: Lstm, x: Value) -> bool:
    """ONNX's `clip` is another one than TFLite's, which bounds the cell."""
    basic = {f"{kind} {gate}" for kind in ("weights", "recurrent", "bias") for gate in LSTM_GATES}
    is_plain = set(op.names) == basic and op.activation is None and op.cell_clip <= 0
    return is_plain and x.dtype is DType.FLOAT32


@write.register
def _lstm(op: Lstm, file: OnnxBuilder, x: Value, *operands: Value) -> Written:
    states, named = operands[:2], dict(zip(op.names, operands[2:]))
    weights, recurrent, bias = (
        tosa.concat([named[f"{kind} {gate}"] for gate in LSTM_GATES], 0)
        for kind in ("weights", "recurrent", "bias")
    )
    biases = tosa.pad(bias, [(0, bias.shape[0])])  # the second half is added to the first
    one_way = [tosa.reshape(y, (1, *y.shape)) for y in (weights, recurrent, biases, *states)]
    size = int(states[0].shape[1])
    results = file.add_many(3, "LSTM", x, *one_way[:3], "", *one_way[3:], hidden_size=size)
    shapes = (*x.shape[:2], size), states[0].shape, states[1].shape
    return list(map(file.reshaped, results, shapes))
