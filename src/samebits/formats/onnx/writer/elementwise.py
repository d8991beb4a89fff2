"""Elementwise operators and layers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from samebits import layers, tosa
from samebits.formats.onnx.writer.file import OnnxBuilder
from samebits.formats.onnx.writer.primitives import PRIMITIVES
from samebits.formats.onnx.writer.rules import Written, write
from samebits.formats.writing import decompositions
from samebits.formats.writing.primitives import has_plain_meaning, widest
from samebits.ir import DType, Value
from samebits.ir.sizes import surely_same
from samebits.layers.quantize import QuantizationChange

_LOGIC = "And", "Not", "Or", "Xor"
_ON_BOOL = {f"LOGICAL_{name.upper()}": name for name in _LOGIC} | {"EQUAL": "Equal"}
_ON_BITS = {f"BITWISE_{name.upper()}": f"Bitwise{name}" for name in _LOGIC}
_ON_NUMBERS = {name.upper(): name for name in ("Abs", "Add", "Equal", "Greater", "Mul", "Sub")} | {
    "GREATER_EQUAL": "GreaterOrEqual",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "NEGATE": "Neg",
}
_ON_FLOATS = {
    **{name.upper(): name for name in ("Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Pow")},
    **{name.upper(): name for name in ("Reciprocal", "Sigmoid", "Sin", "Tanh")},
    "atan": "Atan",
    "divide": "Div",
    "rint": "Round",
    "sqrt": "Sqrt",
}
_UNARY_LAYERS = {
    "elu": ("Elu", "alpha"),
    "hard_sigmoid": ("HardSigmoid", "alpha", "beta"),
    "hard_swish": ("HardSwish",),
    "leaky_relu": ("LeakyRelu", "alpha"),
    "sign": ("Sign",),
}
_GELU_OPSET = 20


def _expm1(x: Value) -> Value:
    """Unlike `exp(x) - 1`, this keeps the digits of a small result."""
    return tosa.mul(tosa.tanh(tosa.mul(x, 0.5)), tosa.add(tosa.exp(x), 1))


def _log1p(x: Value) -> Value:
    """Near zero, a factor makes up for the digits that the sum with 1 loses."""
    total = tosa.add(x, 1)
    y, kept = tosa.log(total), tosa.sub(total, 1)
    small = tosa.select(tosa.equal(kept, 0), x, tosa.mul(y, tosa.divide(x, kept)))
    return tosa.select(tosa.greater(1, tosa.absolute(x)), small, y)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "RSQRT": lambda x: tosa.reciprocal(tosa.sqrt(x)),
    "expm1": _expm1,
    "fma": lambda a, b, c: tosa.add(tosa.mul(a, b), c),
    "log1p": _log1p,
}


@write.register
def _elementwise(op: tosa.Elementwise, file: OnnxBuilder, *xs: Value) -> Written:
    dtype, result = xs[0].dtype, op.infer(*(x.type for x in xs))
    if has_plain_meaning(op, xs[0]):
        if op.name in _FORMULAS:
            return _FORMULAS[op.name](*xs)
        if op.name == "fmod":
            return file.add("Mod", *xs, fmod=1)
        if op.name == "INTDIV" and xs[1].literal is not None and np.all(xs[1].literal > 0):
            return PRIMITIVES.others["div"](*xs)  # it needs no guard against zero or overflow
        if kind := (_ON_BOOL if dtype is DType.BOOL else _ON_BITS | _ON_FLOATS).get(op.name):
            return file.add(kind, *xs)
        if op.name in _ON_NUMBERS and not (op.name == "NEGATE" and dtype is DType.UINT64):
            if dtype.storage is widest(dtype):
                return file.add(_ON_NUMBERS[op.name], *xs)
            return tosa.cast(op(*(tosa.cast(x, widest(dtype)) for x in xs)), result.dtype)
    return tosa.broadcast_to(PRIMITIVES.spelled_out(op.element, *xs), result.shape)


@write.register
def _select(op: tosa.Select, file: OnnxBuilder, condition: Value, a: Value, b: Value) -> Written:
    if a.dtype is DType.BOOL:
        otherwise = tosa.logical_and(tosa.logical_not(condition), b)
        return tosa.logical_or(tosa.logical_and(condition, a), otherwise)
    wide = DType.INT64 if a.dtype is DType.UINT64 else widest(a.dtype)
    if a.dtype.storage is wide:
        return file.add("Where", condition, a, b)
    return tosa.cast(op(condition, tosa.cast(a, wide), tosa.cast(b, wide)), a.dtype)


@write.register
def _clamp(op: tosa.Clamp, file: OnnxBuilder, x: Value) -> Written:
    if op.ignore_nan or not (x.dtype.is_float or x.dtype in (DType.INT8, DType.UINT8, DType.INT32)):
        return PRIMITIVES.spelled_out(op.element, x)
    if x.dtype.is_float and (op.low, op.high) == layers.RELU:
        return file.add("Relu", x)
    # An absent bound would be the largest finite number, and not infinity.
    return file.add("Clip", x, *(file.constant(end, x.dtype) for end in op.bounds(x.dtype)))


@write.register
def _cast(op: tosa.Cast, file: OnnxBuilder, x: Value) -> Written:
    if not (x.dtype.is_float and op.dtype.is_integer):
        return file.cast(x, op.dtype)
    # Cast truncates, and is undefined for NaN and out of range.
    real = tosa.cast(x, DType.FLOAT32) if x.dtype.is_half else x
    return PRIMITIVES.spelled_out(op.element, real)


@write.register
def _rescale(op: tosa.Rescale, file: OnnxBuilder, *xs: Value) -> Written:
    y = Value(op.infer(*(x.type for x in xs)))
    return decompositions.rebase(op, y, *xs) or _elementwise(op, file, *xs)


@write.register
def _unary(op: layers.Unary, file: OnnxBuilder, x: Value) -> Written:
    if x.dtype not in (DType.FLOAT32, DType.FLOAT16):
        return None
    if op.function in ("gelu", "gelu_tanh"):
        file.needs_opset(_GELU_OPSET)
        return file.add("Gelu", x, approximate="none" if op.function == "gelu" else "tanh")
    if op.function not in _UNARY_LAYERS:
        return None
    kind, *names = _UNARY_LAYERS[op.function]
    return file.add(kind, x, **dict(zip(names, map(float, op.parameters))))


@write.register
def _binary(op: layers.Binary, file: OnnxBuilder, a: Value, b: Value) -> Written:
    if op.function != "prelu" or a.dtype not in (DType.FLOAT32, DType.FLOAT16):
        return None
    is_one_way = surely_same(tosa.broadcast_shape(a.shape, b.shape), a.shape)
    return file.add("PRelu", a, b) if is_one_way else None


@write.register
def _unchanged(op: layers.Clip | QuantizationChange, file: OnnxBuilder, x: Value) -> Value:
    """Their work is in the conversions and the activation, which every layer has."""
    if isinstance(op, layers.Clip):
        return x
    return tosa.cast(x, op.dtype if isinstance(op, layers.Dequantize) else DType.FLOAT32)
