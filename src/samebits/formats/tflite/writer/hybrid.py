"""Integer products whose result becomes a float, as in a dynamically quantised ONNX model.

The integers stay floats throughout. TFLite's hybrid layer multiplies in int8, after it has given
each row of its input a scale and a zero point. Here one more column holds 255 in each row. That
makes the scale 1, so the layer multiplies exactly the source's integers.
"""

from __future__ import annotations

import math

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Node, Quantization, Value, constant
from samebits.ir.sizes import surely_le
from samebits.layers import Bounds

_MOVES = tosa.Reshape | tosa.Transpose | tosa.Annotate
_BYTE = Bounds(0, 255)
_MOST_TERMS = 1 << 15  # beyond it, a sum could wrap


def _cast(x: Value) -> Value:
    return tosa.cast(x, DType.FLOAT32)


def _is_whole(x: Value) -> bool:
    if x.op == tosa.add:
        return all(map(_is_whole, x.operands))
    if isinstance(x.op, _MOVES):
        return _is_whole(x.operands[0])
    return x.op == tosa.rint or (isinstance(x.op, tosa.Cast) and x.operands[0].dtype.is_integer)


def _bytes(x: Value) -> Value:
    """An 8-bit tensor as floats from 0 to 255, which for int8 are 128 higher."""
    op = x.op
    if isinstance(op, _MOVES):
        inner = _bytes(x.operands[0])
        return inner if isinstance(op, tosa.Annotate) else op(inner)
    if op == tosa.Rescale(DType.INT8, input_zp=128) and x.operands[0].dtype is DType.UINT8:
        _, multiplier, shift = (each.literal for each in x.operands)
        if multiplier is not None and shift is not None and np.all(multiplier == 2.0**shift):
            return _bytes(x.operands[0])
    if op != tosa.Cast(DType.UINT8) or (real := x.operands[0]).dtype is not DType.FLOAT32:
        return _cast(x) if x.dtype is DType.UINT8 else tosa.add(_cast(x), 128)
    if real.op == tosa.add and _is_whole(real):
        terms = map(_as_floats, real.operands)
        y = layers.Binary("add", activation=_BYTE)(*terms)
    else:
        y = layers.Clip(activation=_BYTE)(tosa.rint(real))
    y.set_label(x.label)  # so that verification still finds this rounding
    return y


def _is_product(x: Value) -> bool:
    if not isinstance(x.op, tosa.Conv) or x.op != tosa.Conv(input_zp=x.op.input_zp):
        return False
    rows, weights, bias = x.operands
    if rows.dtype is not DType.INT8 or weights.literal is None or bias.literal is None:
        return False
    # Arm's kernels overflow on a weight of -128.
    fits = weights.dtype is DType.INT8 and weights.literal.min() > DType.INT8.min
    return fits and weights.shape[1:3] == (1, 1) and surely_le(rows.shape[3], _MOST_TERMS)


def _product(op: tosa.Conv, x: Value, weights: Value, bias: Value) -> Value:
    assert weights.literal is not None and bias.literal is not None
    matrix, rows = weights.literal[:, 0, 0], _bytes(x)
    rows = tosa.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1]))
    highest = tosa.broadcast_to(constant(_BYTE.high, DType.FLOAT32), (rows.shape[0], 1))
    offsets = bias.literal - (128 + op.input_zp) * matrix.sum(1, np.int64)
    y = layers.FullyConnected(asymmetric=True)(
        tosa.concat([rows, highest], 1),
        constant(np.pad(matrix, ((0, 0), (0, 1))), quantization=Quantization.of(DType.INT8, 1)),
        constant(offsets, DType.FLOAT32),
    )
    return tosa.reshape(y, (*x.shape[:-1], len(matrix)))


def _has_product(x: Value) -> bool:
    """Whether `x` is such a product, perhaps less the term for a computed zero point."""
    if isinstance(x.op, _MOVES) or x.op == tosa.sub:
        return _has_product(x.operands[0])
    return _is_product(x)


def _as_floats(x: Value) -> Value:
    """The value of some integers. Only a sum beyond 2**24 is rounded, as its cast would do."""
    op, operands = x.op, x.operands
    if isinstance(op, tosa.Conv) and _is_product(x):
        return _product(op, *operands)
    if isinstance(op, _MOVES):
        inner = _as_floats(operands[0])
        return inner if isinstance(op, tosa.Annotate) else op(inner)
    if x.dtype in (DType.INT8, DType.UINT8):
        return _bytes(x) if x.dtype is DType.UINT8 else tosa.sub(_bytes(x), 128)
    if isinstance(op, tosa.Cast) and x.dtype.bits >= 32 and operands[0].dtype.bits == 8:
        return _as_floats(operands[0])
    if op and (op == tosa.mul or _has_product(x)) and x.dtype is DType.INT32:
        return op(*map(_as_floats, operands))
    return _cast(x)


def hybrid_product(node: Node) -> Value | None:
    (x,) = node.inputs
    if node.output.dtype is not DType.FLOAT32 or x.dtype is not DType.INT32:
        return None
    return _as_floats(x) if _has_product(x) else None
