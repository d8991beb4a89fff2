"""Elementwise operators and layers."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.activations import activated
from samebits.formats.tflite.writer.builtin import builtin, writes
from samebits.formats.tflite.writer.functions import FUNCTIONS
from samebits.formats.tflite.writer.primitives import PRIMITIVES, raw_cast
from samebits.formats.tflite.writer.ranks import broadcasting
from samebits.formats.writing import decompositions
from samebits.formats.writing.primitives import has_plain_meaning, widest
from samebits.ir import DType, Value
from samebits.passes.legalize import has_conversion_kernel

_FLOAT_KERNELS = {
    "ABS": "ABS",
    "CEIL": "CEIL",
    "COS": "COS",
    "FLOOR": "FLOOR",
    "POW": "POW",
    "RSQRT": "RSQRT",
    "SIGMOID": "LOGISTIC",
    "SIN": "SIN",
    "TANH": "TANH",
    "divide": "DIV",
    "rint": "ROUND",
    "sqrt": "SQRT",
}
_LOGICAL_KERNELS = {
    "EQUAL": "EQUAL",
    "LOGICAL_AND": "LOGICAL_AND",
    "LOGICAL_NOT": "LOGICAL_NOT",
    "LOGICAL_OR": "LOGICAL_OR",
    "LOGICAL_XOR": "NOT_EQUAL",
}
_NUMBER_KERNELS = {
    name: name
    for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "EQUAL", "GREATER", "GREATER_EQUAL")
} | {"NEGATE": "NEG"}
_KERNELS = {
    DType.BOOL: _LOGICAL_KERNELS,
    DType.FLOAT32: _NUMBER_KERNELS | _FLOAT_KERNELS,
    DType.INT32: _NUMBER_KERNELS,
    DType.INT64: _NUMBER_KERNELS,
}
"""For each type of operand, the built-in operator that is the TOSA operator of this name."""

_UNARY_LAYERS = {
    "abs": "ABS",
    "exp": "EXP",
    "gelu": "GELU",
    "gelu_tanh": "GELU",
    "hard_swish": "HARD_SWISH",
    "leaky_relu": "LEAKY_RELU",
    "rsqrt": "RSQRT",
    "sigmoid": "LOGISTIC",
    "tanh": "TANH",
}


@writes(tosa.Elementwise)
def elementwise(op: tosa.Elementwise, y: Value, *operands: Value) -> Value | None:
    if any(x.dtype is DType.UINT64 for x in operands):
        return None
    xs = [tosa.annotate(x, None) for x in operands]
    dtype = widest(xs[0].dtype)
    code = _KERNELS.get(dtype, {}).get(op.name)
    if dtype is DType.FLOAT32 and op.name in FUNCTIONS and has_plain_meaning(op, xs[0]):
        return FUNCTIONS[op.name](*xs)
    if code and has_plain_meaning(op, xs[0]):
        if xs[0].dtype is dtype:
            return broadcasting(code, y.type, *xs)
        return tosa.cast(op(*(tosa.cast(x, dtype) for x in xs)), y.dtype)
    return tosa.cast(tosa.broadcast_to(PRIMITIVES.spelled_out(op.element, *xs), y.shape), y.dtype)


@writes(tosa.Function)
def integer_divide(op: tosa.Function, y: Value, a: Value, *others: Value) -> Value | None:
    """A positive constant divisor needs no guard against zero or overflow."""
    if op != tosa.intdiv or a.dtype is not DType.INT32 or (divisor := others[0].data) is None:
        return None
    return broadcasting("DIV", y.type, a, *others) if np.all(divisor > 0) else None


@writes(tosa.Select)
def select(op: tosa.Select, y: Value, condition: Value, *arms: Value) -> Value:
    if y.dtype is DType.UINT16:
        return tosa.cast(op(condition, *(tosa.cast(x, DType.INT32) for x in arms)), y.dtype)
    return broadcasting("SELECT_V2", y.type, condition, *(tosa.annotate(x, None) for x in arms))


@writes(tosa.Cast)
def cast(op: tosa.Cast, y: Value, x: Value) -> Value:
    x = tosa.annotate(x, None)
    if not (x.dtype.is_float and y.dtype.is_integer):
        return raw_cast(x, y.dtype)
    # CAST truncates, and is undefined out of range.
    x, limit = tosa.cast(x, DType.FLOAT32), np.float32(y.dtype.max + 1)
    highest = int(np.nextafter(limit, np.float32(0)))
    whole = raw_cast(tosa.rint(tosa.Clamp(y.dtype.min, float(highest))(x)), y.dtype)
    if highest == y.dtype.max or (isinstance(x.op, tosa.Clamp) and x.op.high < limit):
        return whole
    saturates = tosa.cast(tosa.greater_equal(x, limit), y.dtype)
    return tosa.add(whole, tosa.mul(saturates, y.dtype.max - highest))


@writes(tosa.Rescale)
def rebase(op: tosa.Rescale, y: Value, x: Value, multiplier: Value, shift: Value) -> Value | None:
    return decompositions.rebase(op, y, x, multiplier, shift)


@writes(layers.Unary)
def unary(op: layers.Unary, y: Value, x: Value) -> Value | None:
    if op.function == "elu" and op.parameters in ((), (1.0,)):
        return builtin("ELU", y.type, x)
    if (code := _UNARY_LAYERS.get(op.function)) is None or not (op.output or x.dtype.is_float):
        return None
    if code in FUNCTIONS and not op.output:
        return FUNCTIONS[code](x)
    if code == "LEAKY_RELU":
        return builtin(code, y.type, x, alpha=op.parameters[0])
    if code == "GELU":
        return builtin(code, y.type, x, approximate=op.function == "gelu_tanh")
    return builtin(code, y.type, x)


@writes(layers.Binary)
def binary(op: layers.Binary, y: Value, a: Value, b: Value) -> Value | None:
    code = op.function.upper()
    if not (op.output or a.dtype.is_float):
        return None
    if code in ("ADD", "SUB", "MUL", "DIV"):
        general = {"potScaleInt16": False} if code in ("ADD", "SUB") and y.dtype.bits == 16 else {}
        return activated(
            lambda name: broadcasting(code, y.type, a, b, fusedActivationFunction=name, **general),
            op.activation,
            y.type,
        )
    kernels = "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU" if op.output else "FLOOR_MOD"
    if code == "PRELU" and a.shape == y.shape and b.shape[-1:] == (b.type.size,):
        plain = builtin(code, y.type, a, tosa.reshape(b, [-1]))  # the form that XNNPACK takes
    elif code in FUNCTIONS and not op.output:
        plain = FUNCTIONS[code](a, b)
    elif code in kernels:
        plain = broadcasting(code, y.type, a, b)
    else:
        return None
    if op.activation == layers.UNBOUNDED:
        return plain
    return layers.Clip(activation=op.activation, output=op.output)(plain)


@writes(layers.Quantize, layers.Requantize)
def quantize(op: layers.Layer, y: Value, x: Value) -> Value | None:
    if x.type == y.type:
        return x
    readable = x.dtype.is_float or has_conversion_kernel(x.quantization)
    return builtin("QUANTIZE", y.type, x) if readable and has_conversion_kernel(op.output) else None


@writes(layers.Dequantize)
def dequantize(op: layers.Dequantize, y: Value, x: Value) -> Value | None:
    if x.data is None and has_conversion_kernel(x.quantization):
        return builtin("DEQUANTIZE", y.type, x)
    return None
