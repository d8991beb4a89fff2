"""QuantizeLinear and DequantizeLinear, for tensors and for packed constants."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.formats.onnx.writer.file import OnnxBuilder, Operand
from samebits.ir import Array, DType, Node, Quantization, TensorType, Value, constant
from samebits.ir.types import numpy_type
from samebits.layers.blocks import field_of
from samebits.layers.layer import quantization_of

_CONVERTED = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_WIDER_TYPES = 21  # the opset that adds 16 bits, 4 bits and blocks
_ALMOST_HALF = 0.49  # of a step. Runtimes differ in how they round a bound at a tie


def needs_clamp(op: layers.Activated) -> bool:
    """Whether the activation does more than quantising to the layer's output does anyway."""
    if op.output is None or op.output.axis is not None:
        return op.activation != layers.UNBOUNDED
    low, high = np.array(op.activation) / op.output.scale + op.output.zero_point
    dtype = op.output.dtype
    return bool(low > dtype.min + _ALMOST_HALF or high < dtype.max - _ALMOST_HALF)


def moves_real_numbers(node: Node) -> bool:
    """Whether to write a move between conversions, so that its scale is known on both sides.

    Runtimes drop such pairs. Those that do not would dequantise a whole table to look up a row.
    """
    q = node.outputs[0].quantization
    if not (isinstance(node.op, tosa.Movement) and q and q.dtype in _CONVERTED):
        return False
    return q.axis is None and (isinstance(node.op, tosa.Concat) or not node.inputs[0].is_constant)


def real_operands(file: OnnxBuilder, node: Node) -> list[Value]:
    operands = list(node.inputs)
    if isinstance(node.op, tosa.Pad) and operands[1].literal is not None:
        operands[1] = _by_arithmetic(operands[1])
    return [_real(file, x) if x.quantization else x for x in operands]


def _real(file: OnnxBuilder, x: Value) -> Value:
    if x not in file.dequantized or x.literal is not None:
        file.dequantized[x] = file.value(_dequantized(file, x), TensorType(DType.FLOAT32, x.shape))
    return file.dequantized[x]


def _parameters(file: OnnxBuilder, q: Quantization) -> tuple[Array, Array]:
    if q.dtype.bits in (4, 16):
        file.needs_opset(_WIDER_TYPES)
    shape = () if q.axis is None else (-1,)
    zero_points = np.array(q.zero_points, q.dtype.numpy)
    return np.array(q.scales, np.float32).reshape(shape), zero_points.reshape(shape)


def _dequantized(file: OnnxBuilder, x: Value) -> Operand:
    q = quantization_of(x)
    is_bias = q.dtype is DType.INT32 and not any(q.zero_points)
    if not (q.dtype.storage in _CONVERTED or is_bias):
        return _by_arithmetic(x)
    scales, zero_points = _parameters(file, q)
    if (stored := x.literal) is None:
        parameters = map(file.constant, (scales, zero_points))
        return file.add("DequantizeLinear", x, *parameters, axis=q.axis)
    if q.dtype is DType.INT4:
        stored, zero_points = _as_int4(stored), _as_int4(zero_points)
    # With session.x64quantprecision, ONNX Runtime refuses weights that share a tensor.
    parts = map(file.initializer, (stored, scales, zero_points))
    return file.add("DequantizeLinear", *parts, axis=q.axis)


def _by_arithmetic(x: Value) -> Value:
    scales, zero_points = quantization_of(x).arrays(x.rank)
    return tosa.mul(tosa.sub(tosa.cast(tosa.annotate(x, None), DType.FLOAT32), zero_points), scales)


def quantized(file: OnnxBuilder, real: Operand, result: TensorType) -> Operand:
    """`real` is float32."""
    q = result.quantization
    assert q is not None
    if q.dtype in _CONVERTED:
        parameters = map(file.constant, _parameters(file, q))
        return file.add("QuantizeLinear", real, *parameters, axis=q.axis)
    scales, zero_points = q.arrays(result.rank)
    steps = tosa.divide(file.value(real, TensorType(DType.FLOAT32, result.shape)), scales)
    return tosa.cast(tosa.add(tosa.rint(steps), zero_points), q.dtype)


def _as_int4(x: Array) -> Array:
    return x.astype(numpy_type("int4"))


def write_blocks(file: OnnxBuilder, x: layers.BlockQuantized) -> str:
    """A DequantizeLinear of the stored integers, in 4 bits if they fit."""
    (bits, least), stored = field_of(x.stored), x.stored
    zero_points = np.broadcast_to(x.zero_points.astype(np.float32), x.scales.shape)

    def fit(numbers: Array, dtype: DType) -> bool:
        return np.array_equal(numbers.round().clip(dtype.min, dtype.max), numbers)

    shift = 0 if fit(np.array([least, least + (1 << bits) - 1]), DType.INT4) else least + 8
    if bits <= 4 and fit(zero_points - shift, DType.INT4):
        stored = _as_int4((stored.view(np.uint8) - np.uint8(shift % 256)).view(np.int8))
        zero_points = zero_points - shift
    elif not fit(zero_points, DType.of(stored.dtype)):  # they are fractions
        return file.constant(x.literal)
    (scales, zero_points), options = _along_one_axis(x, x.scales.astype(np.float32), zero_points)
    if "block_size" in options or stored.dtype != x.stored.dtype:
        file.needs_opset(_WIDER_TYPES)
    offsets = file.initializer(zero_points.astype(stored.dtype)) if zero_points.any() else ""
    operands = file.initializer(stored), constant(scales), offsets
    real = file.add("DequantizeLinear", *operands, **options)
    return real if x.dtype is DType.FLOAT32 else file.cast(real, x.dtype)


def _along_one_axis(x: layers.BlockQuantized, *grids: Array) -> tuple[list[Array], dict[str, int]]:
    """The parameters as ONNX takes them, and the attributes that say how."""
    differing = [axis for axis, count in enumerate(x.scales.shape) if count > 1]
    if not differing:
        return [grid.reshape(()) for grid in grids], {}
    if len(differing) == 1 and x.block[differing[0]] == 1:
        return [grid.ravel() for grid in grids], {"axis": differing[0]}
    axis = max(range(x.rank), key=x.block.__getitem__)
    spread = np.ix_(
        *(
            np.arange(x.scales.shape[at]) if at == axis else np.arange(size) // x.block[at]
            for at, size in enumerate(x.shape)
        )
    )
    return [grid[spread] for grid in grids], {"axis": axis, "block_size": x.block[axis]}
