"""Arithmetic, activations, comparisons and conversions."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.operands import constant_value
from samebits.formats.tflite.call import BOUNDS, READERS, Call, reads
from samebits.ir import DType, Op, Value, constant
from samebits.layers.binary import RELATIONS, QuantizedComparison
from samebits.layers.sums import AddN
from samebits.numerics.rounding import round_away

_UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG ROUND RSQRT SIGN SIN SQRT SQUARE TANH"
_BINARY = "ADD ATAN2 DIV FLOOR_DIV FLOOR_MOD MUL POW PRELU SQUARED_DIFFERENCE SUB"
_CLIPS = "RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
_LOGIC = {"LOGICAL_AND": tosa.logical_and, "LOGICAL_OR": tosa.logical_or}


def _unary(function: str, call: Call, x: Value) -> Value:
    if function in ("rsqrt", "sqrt") and (q := x.quantization) and q.axis is None:
        x = checks.at_least(x, q.zero_point, "the stored operand of a square root")
    return layers.Unary(function, output=call.output)(x)


def _binary(function: str, call: Call, a: Value, b: Value) -> Value:
    call.consumed.add("potScaleInt16")  # only LiteRT reads it, to choose where to round
    activation = call.activation() if function in ("add", "sub", "mul", "div") else layers.UNBOUNDED
    # For floats, only FLOOR_DIV treats a zero divisor as an error.
    if function == "floor_div" or (function in ("div", "floor_mod") and b.dtype.is_integer):
        b = checks.divisor(b)
    elif function == "pow" and b.dtype.is_integer and not b.quantization:
        b = checks.at_least(b, 0, "an integer exponent")
    return layers.Binary(function, activation=activation, output=call.output)(
        *tosa.align_ranks(a, b)
    )


def _extreme(function: str, call: Call, a: Value, b: Value) -> Value:
    """The kernels compare stored values, whatever their scales."""
    a, b = (tosa.annotate(x, call.output) for x in tosa.align_ranks(a, b))
    return layers.Binary(function, output=call.output)(a, b)


def _clip(bounds: layers.Bounds, call: Call, x: Value) -> Value:
    return layers.Clip(activation=bounds, output=call.output)(x)


def _compare(relation: str, call: Call, a: Value, b: Value) -> Value:
    if a.quantization and b.quantization:
        return QuantizedComparison(relation)(*tosa.align_ranks(a, b))
    return RELATIONS[relation](tosa.annotate(a, None), tosa.annotate(b, None))


def _on_stored_values(op: Op, call: Call, a: Value, b: Value) -> Value:
    return op(tosa.annotate(a, None), tosa.annotate(b, None))


READERS |= {name: partial(_unary, name.lower()) for name in _UNARY.split()}
READERS |= {name: partial(_binary, name.lower()) for name in _BINARY.split()}
READERS |= {name: partial(_extreme, name.lower()) for name in ("MAXIMUM", "MINIMUM")}
READERS |= {name: partial(_clip, BOUNDS[name]) for name in _CLIPS.split()}
READERS |= {name.upper(): partial(_compare, name) for name in RELATIONS}
READERS |= {name: partial(_on_stored_values, op) for name, op in _LOGIC.items()}
READERS["BITWISE_XOR"] = partial(_on_stored_values, tosa.bitwise_xor)
READERS["LOGISTIC"] = partial(_unary, "sigmoid")


@reads("GELU")
def gelu(call: Call, x: Value) -> Value:
    return _unary("gelu_tanh" if call.option("approximate", False) else "gelu", call, x)


@reads("LEAKY_RELU")
def leaky_relu(call: Call, x: Value) -> Value:
    return layers.Unary("leaky_relu", (call.option("alpha"),), output=call.output)(x)


@reads("NEG")
def neg(call: Call, x: Value) -> Value:
    """The smallest integer wraps, where TOSA's NEGATE would saturate."""
    return tosa.sub(0, x) if x.dtype.is_integer else _unary("neg", call, x)


@reads("LOGICAL_NOT")
def logical_not(call: Call, x: Value) -> Value:
    return tosa.logical_not(x)


@reads("RIGHT_SHIFT")
def right_shift(call: Call, x: Value, count: Value) -> Value:
    require(count.dtype.is_integer, "the count must be an integer")
    shift = tosa.ArithmeticRightShift() if x.dtype.is_signed else tosa.logical_right_shift
    return _on_stored_values(shift, call, x, tosa.Clamp(0, count.dtype.bits - 1)(count))


@reads("ADD_N")
def add_n(call: Call, first: Value, *others: Value) -> Value:
    if call.output is None:
        return reduce(partial(layers.binary, "add"), others, first)
    notice_micros_offset(call, first)
    return AddN(output=call.output)(first, *others)


def notice_micros_offset(call: Call, x: Value) -> None:
    if x.quantization and x.quantization.zero_point:
        call.notice(
            f"TFLite Micro starts the sum at {call.name!r} from minus the input's zero point. "
            "samebits starts it from zero."
        )


@reads("SELECT_V2")
def select_v2(call: Call, condition: Value, then: Value, otherwise: Value) -> Value:
    return tosa.select(condition, tosa.annotate(then, None), tosa.annotate(otherwise, None))


@reads("SELECT")
def select(call: Call, condition: Value, then: Value, otherwise: Value) -> Value:
    """A vector of conditions picks along the first axis."""
    if condition.rank == 1:
        condition = tosa.reshape(condition, condition.shape + (1,) * (then.rank - 1))
    return select_v2(call, condition, then, otherwise)


@reads("QUANTIZE")
def quantize(call: Call, x: Value) -> Value:
    require(call.output, "the result has no scale")
    return (layers.Quantize if x.dtype.is_float else layers.Requantize)(output=call.output)(x)


@reads("DEQUANTIZE")
def dequantize(call: Call, x: Value) -> Value:
    if x.dtype.is_float:
        return tosa.cast(x, DType.FLOAT32)
    return layers.Dequantize()(x)


@reads("FAKE_QUANT")
def fake_quant(call: Call, x: Value) -> Value:
    """Rounds to a grid that is moved so that zero lies on it."""
    low, high = np.float32(call.option("min")), np.float32(call.option("max"))
    bits = call.option("numBits")
    require(x.dtype is DType.FLOAT32, "the input must be float32")
    require(low < high and np.isfinite(high - low) and 2 <= bits <= 16, "its range is impossible")
    levels = np.float32(2**bits - 1)
    step = (high - low) / levels
    zero = np.float32(round_away(np.clip(-low / step, 0, levels)))
    low, high = -zero * step, (levels - zero) * step
    steps = tosa.divide(tosa.sub(tosa.Clamp(float(low), float(high))(x), low), step)
    return tosa.add(tosa.mul(tosa.floor(tosa.add(steps, 0.5)), step), low)


@reads("CAST")
def cast(call: Call, x: Value) -> Value:
    """Casts the stored values as C does, ignoring any scale."""
    call.consumed |= {"inDataType", "outDataType"}  # the tensors have their own types
    return arrays.truncating_cast(tosa.annotate(x, None), call.results[0].dtype)


@reads("BITCAST")
def bitcast(call: Call, x: Value) -> Value:
    result = call.results[0]
    if x.dtype.is_integer and result.dtype.is_integer and x.dtype.size == result.dtype.size:
        return tosa.cast(tosa.annotate(x, None), result.dtype)
    support(x.data is not None, f"{x.dtype} input and {result.dtype} output")
    require(x.type.nbytes == result.nbytes, "the result must have as many bytes as the input")
    content = constant_value(x, "an operand").tobytes()
    return constant(np.frombuffer(content, result.dtype.numpy).reshape(result.shape))
