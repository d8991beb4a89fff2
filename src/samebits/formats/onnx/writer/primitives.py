"""The primitives of `numerics.scalar` as ONNX operators, to write any elementwise operator."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from samebits import tosa
from samebits.formats.onnx.writer.file import element_type
from samebits.formats.onnx.writer.rules import OnnxElementwise, onnx_operator
from samebits.formats.writing.primitives import Primitives, times, widest
from samebits.ir import Array, DType, TensorType, Value, constant

_BITCAST_OPSET = 26
_LARGEST_SHIFT = 62  # 2 to the power of one more is not an int64


def _elementwise(
    kind: str, dtype: DType, *operands: Value, opset: int = 0, **attributes: int | str
) -> Value:
    op = OnnxElementwise(kind, TensorType(dtype, ()), attributes, opset)
    return op(*tosa.align_ranks(*operands))


def _cast(x: Value, dtype: DType) -> Value:
    if x.literal is not None:
        return constant(x.literal.astype(dtype.numpy), dtype)
    return x if x.dtype is dtype else _elementwise("Cast", dtype, x, to=element_type(dtype))


def _bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype.is_integer and dtype.is_integer:
        return _cast(x, dtype)
    return _elementwise("BitCast", dtype, x, opset=_BITCAST_OPSET, to=element_type(dtype))


def _lookup(table: Array, index: Value) -> Value:
    if index.literal is not None:
        return constant(table[index.literal])
    entries = constant(table)
    positions = tosa.cast(index, DType.INT32)
    return onnx_operator("Gather", entries.type.with_shape(index.shape), entries, positions)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return tosa.divide(a, b)
    wide = widest(a.dtype)
    return tosa.cast(_elementwise("Div", wide, tosa.cast(a, wide), tosa.cast(b, wide)), a.dtype)


def _power_of_two(count: Value) -> Value:
    powers = np.uint64(1) << np.arange(count.dtype.bits, dtype=np.uint64)
    return _lookup(powers.astype(count.dtype.numpy), count)


def _shift_right(x: Value, count: Value) -> Value:
    """BitShift takes only unsigned types, so a signed number is rounded down and divided."""
    if not x.dtype.is_signed:
        dtype = DType.UINT32 if x.dtype is DType.UINT16 else x.dtype
        wide = (tosa.cast(each, dtype) for each in (x, count))
        return tosa.cast(_elementwise("BitShift", dtype, *wide, direction="RIGHT"), x.dtype)
    shifted, count = tosa.cast(x, DType.INT64), tosa.cast(count, DType.INT64)
    counts = [count]
    if x.dtype.bits > 32 and (count.literal is None or count.literal.max() > _LARGEST_SHIFT):
        counts = [first := tosa.minimum(count, _LARGEST_SHIFT), tosa.sub(count, first)]
    for power in map(_power_of_two, counts):
        shifted = _divide(tosa.bitwise_and(shifted, tosa.sub(0, power)), power)
    return tosa.cast(shifted, x.dtype)


def _either(on_bool: Callable[..., Value], on_bits: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: (on_bool if xs[0].dtype is DType.BOOL else on_bits)(*xs)


PRIMITIVES = Primitives(
    "ONNX",
    _cast,
    _bitcast,
    _lookup,
    {
        "div": _divide,
        "and": _either(tosa.logical_and, tosa.bitwise_and),
        "or": _either(tosa.logical_or, tosa.bitwise_or),
        "xor": _either(tosa.logical_xor, tosa.bitwise_xor),
        "not": _either(tosa.logical_not, tosa.bitwise_not),
        "shl": lambda x, count: times(x, _power_of_two(count)),
        "shr": _shift_right,
    },
)
