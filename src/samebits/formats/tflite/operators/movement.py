"""Operators that rearrange, join, repeat or pad whole tensors."""

from __future__ import annotations

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, windows
from samebits.formats.ops.operands import constant_integer, constant_integers, normalized_axis
from samebits.formats.ops.padding import pad_from_within
from samebits.formats.tflite.call import Call, OpenSlice, reads
from samebits.formats.tflite.operators.slicing import with_row_replaced
from samebits.formats.tflite.schema import integers, schema
from samebits.ir import DType, Value
from samebits.layers.quantize import ConcatenationOperand


@reads("RESHAPE")
def reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    option = integers(call.option("newShape", ()))
    if shape is not None and shape.rank == 1 and shape.dtype is DType.INT32:
        return tosa.reshape(x, constant_integers(shape, "a shape"))
    if option == (0,) and x.type.size == 1:  # how old files write a scalar
        return tosa.reshape(x, ())
    return tosa.reshape(x, option or call.results[0].shape)


@reads("SQUEEZE")
def squeeze(call: Call, x: Value) -> Value:
    axes = {normalized_axis(axis, x.rank) for axis in integers(call.option("squeezeDims", ()))}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    return arrays.squeeze(x, axes)


@reads("EXPAND_DIMS")
def expand_dims(call: Call, x: Value, axis: Value) -> Value:
    return arrays.expand_dims(x, normalized_axis(constant_integer(axis, "an axis"), x.rank + 1))


@reads("TRANSPOSE")
def transpose(call: Call, x: Value, perm: Value) -> Value:
    return tosa.transpose(x, (normalized_axis(a, x.rank) for a in constant_integers(perm, "axes")))


@reads("REVERSE_V2")
def reverse(call: Call, x: Value, axes: Value) -> Value:
    for axis in {normalized_axis(axis, x.rank) for axis in constant_integers(axes, "axes")}:
        x = tosa.Reverse(axis)(x)
    return x


@reads("TILE")
def tile(call: Call, x: Value, multiples: Value) -> Value:
    return tosa.Tile(constant_integers(multiples, "multiples"))(x)


def _pairs(padding: Value, x: Value) -> list[tuple[int, int]]:
    require(padding.shape == (x.rank, 2), "each axis needs a pair of paddings")
    flat = constant_integers(padding, "padding")
    return list(zip(flat[::2], flat[1::2]))


@reads("PAD")
@reads("PADV2")
def pad(call: Call, x: Value, padding: Value, fill: Value | None = None) -> Value:
    return tosa.pad(tosa.annotate(x, call.output), _pairs(padding, x), fill)


@reads("MIRROR_PAD")
def mirror_pad(call: Call, x: Value, padding: Value) -> Value:
    reflects = call.option("mode", 0) == schema.MirrorPadMode.REFLECT
    return pad_from_within(x, _pairs(padding, x), "reflect" if reflects else "symmetric")


@reads("DILATE")
def dilate(call: Call, x: Value, dilations: Value, fill: Value) -> Value:
    steps = constant_integers(dilations, "dilations")
    require(len(steps) == x.rank, "each axis needs a dilation")
    return windows.padded(x, fill, ((0, 0),) * x.rank, [step - 1 for step in steps])


@reads("CONCATENATION")
def concatenation(call: Call, *operands: Value | OpenSlice) -> Value:
    require(operands, "there must be at least one operand")
    parts = [x if x.rank else tosa.reshape(x, [1]) for x in operands if isinstance(x, Value)]
    parts = [_at_output_scale(call, x) for x in parts]
    if len(parts) < len(operands):
        quantizations = {
            x.quantization if isinstance(x, Value) else x.x.quantization for x in operands
        }
        support(quantizations == {call.output}, "a list whose scale changes")
        return call.activated(with_row_replaced(operands, call.option("axis", 0)))
    axis = normalized_axis(call.option("axis", 0), parts[0].rank)
    return call.activated(tosa.concat(parts, axis))


def _at_output_scale(call: Call, x: Value) -> Value:
    if not (x.quantization and call.output) or x.quantization == call.output:
        return tosa.annotate(x, call.output)
    if x.dtype is not DType.UINT8:
        call.notice(
            f"the operands of {call.name!r} have unequal scales, which TFLite runtimes allow only "
            "for uint8. samebits converts them as it does those."
        )
    return ConcatenationOperand(output=call.output)(x)


@reads("PACK")
def pack(call: Call, first: Value, *others: Value) -> Value:
    require(call.option("valuesCount") == 1 + len(others), "it miscounts its operands")
    require(all(x.shape == first.shape for x in others), "the operands must have one shape")
    axis = normalized_axis(call.option("axis"), first.rank + 1)
    parts = [arrays.expand_dims(tosa.annotate(x, call.output), axis) for x in (first, *others)]
    return tosa.concat(parts, axis)
