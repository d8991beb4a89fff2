"""Operators that cut parts out of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import layers, tosa
from samebits.errors import UnsupportedError, require
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.operands import constant_integer, constant_integers, normalized_axis
from samebits.formats.ops.slices import update_slice
from samebits.formats.tflite.call import Call, OpenSlice, reads
from samebits.ir import DType, Value


@reads("SLICE")
def slice_(call: Call, x: Value, begin: Value, size: Value) -> Value | OpenSlice:
    require(begin.shape == size.shape == (x.rank,), "each axis needs a start and a size")
    if len(call.reading.callers) > 1 and (part := _part_of_list(x, begin, size)):
        return part
    sizes = constant_integers(size, "a size")
    if not begin.is_constant and -1 not in sizes:
        choices = tuple(end - n + 1 for n, end in zip(sizes, x.shape))
        begin = checks.coordinates(begin, choices, role="a slice's start")
        return tosa.DynamicSlice(sizes)(x, tosa.cast(begin, DType.INT32))
    starts = constant_integers(begin, "a size")
    sizes = tuple(end - at if n == -1 else n for at, n, end in zip(starts, sizes, x.shape))
    return x if tosa.is_unchanged(x, sizes) and not any(starts) else tosa.Slice(starts, sizes)(x)


def _part_of_list(x: Value, begin: Value, size: Value) -> OpenSlice | None:
    """`x[:n]` or `x[n:]` for a computed `n`, as TensorFlow slices a tensor list in a loop."""
    starts, sizes = ([_number(_entry(v, axis)) for axis in range(x.rank)] for v in (begin, size))
    if any(at != 0 or n not in (-1, end) for at, n, end in zip(starts[1:], sizes[1:], x.shape[1:])):
        return None
    if (starts[:1], sizes[:1]) == ([0], [None]):
        return OpenSlice(x, stop=_entry(size, 0))
    if (starts[:1], sizes[:1]) == ([None], [-1]):
        return OpenSlice(x, start=_entry(begin, 0))
    return None


def with_row_replaced(parts: Sequence[Value | OpenSlice], axis: int) -> Value:
    """`concat(x[:n], row, x[n + 1:])`, which is how TensorFlow writes to a list in a loop."""
    match parts, axis:
        case [
            OpenSlice(x, None, Value() as stop),
            Value() as row,
            OpenSlice(y, Value() as start),
        ], 0:
            after = _unshaped(start)
            terms = {
                _unshaped(term) if term.data is None else _number(term) for term in after.operands
            }
            adds = after.op == layers.Binary("add")
            if x is y and row.shape[:1] == (1,) and adds and terms == {_unshaped(stop), 1}:
                stop = checks.indices(stop, x.shape[0])
                starts = tosa.pad(tosa.reshape(stop, [1]), [(0, x.rank - 1)])
                return update_slice(x, row, starts)
    raise UnsupportedError("an operand whose size is computed from the input's data")


def _unshaped(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, tosa.Reshape) else x


def _number(x: Value) -> float | None:
    return x.data.item() if x.data is not None and x.type.size == 1 else None


@reads("STRIDED_SLICE")
def strided_slice(call: Call, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    """Python's `x[...]`. Bit `n` of each mask concerns the `n`th entry between the brackets."""
    steps = constant_integers(strides, "strides")
    require(begin.shape == end.shape == (len(steps),), "each stride needs a start and an end")
    require(all(steps), "a stride is zero")
    open_start, open_end, ellipsis, new_axis, shrink = (
        [call.option(f"{name}Mask", 0) >> entry & 1 for entry in range(len(steps))]
        for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    )
    named = sum(not (dots or new) for dots, new in zip(ellipsis, new_axis))
    require(named <= x.rank and sum(ellipsis) <= 1, "it has more entries than there are axes")
    relative = call.option("offset", False)

    axis, shape = 0, list[int]()
    for entry, step in enumerate(steps):
        if ellipsis[entry]:
            shape += x.shape[axis : axis + x.rank - named]
            axis += x.rank - named
            continue
        if new_axis[entry]:
            shape.append(1)
            continue
        size, start = x.shape[axis], _entry(begin, entry)
        if shrink[entry] and not start.is_constant and not open_start[entry]:
            x = arrays.gather(x, checks.at_most(start, size - 1, "an index"), axis)
        else:
            first = None if open_start[entry] else constant_integer(start, "a slice's start")
            ends = (0, size) if step > 0 else (size - 1, -1)
            at, stop = ends[0] if first is None else _position(first, size, step), ends[1]
            if not (shrink[entry] or open_end[entry]):
                given = constant_integer(_entry(end, entry), "a slice's end")
                stop = _position(given + relative * at, size, step)
            count = max(-((at - stop) // step), 0)
            if shrink[entry]:
                require(count, f"the index {first} is beyond an axis of {size}")
            x = arrays.evenly_spaced(x, axis, at, 1 if shrink[entry] else count, step)
        shape += [] if shrink[entry] else [x.shape[axis]]
        axis += 1
    return tosa.reshape(x, (*shape, *x.shape[axis:]))


def _position(given: int, size: int, step: int) -> int:
    """A bound as Python's slices clamp it. A `range` would fix a size that varies."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    return arrays.slice_bound(given, size, low, high)


def _entry(vector: Value, position: int) -> Value:
    """One element. From a concatenation it takes the operand's, which may be constant."""
    for part in vector.operands if vector.op == tosa.Concat(0) else ():
        if position < part.shape[0]:
            return _entry(part, position)
        position -= part.shape[0]
    return tosa.slice_axis(vector, 0, position, position + 1)


def _count(call: Call, option: str) -> int:
    require(call.option(option) == len(call.results), "it miscounts its results")
    return len(call.results)


@reads("SPLIT")
def split(call: Call, axis: Value, x: Value) -> list[Value]:
    position = normalized_axis(constant_integer(axis, "an axis"), x.rank)
    count = _count(call, "numSplits")
    return arrays.split(x, position, [x.shape[position] // count] * count)


@reads("SPLIT_V")
def split_v(call: Call, x: Value, sizes: Value, axis: Value) -> list[Value]:
    position = normalized_axis(constant_integer(axis, "an axis"), x.rank)
    given = constant_integers(sizes, "sizes")
    require(len(given) == _count(call, "numSplits"), "each result needs a size")
    rest = x.shape[position] - sum(given) - 1
    return arrays.split(x, position, [rest if size == -1 else size for size in given])


@reads("UNPACK")
def unpack(call: Call, x: Value) -> list[Value]:
    axis = normalized_axis(call.option("axis"), x.rank)
    parts = arrays.split(x, axis, [1] * _count(call, "num"))
    return [arrays.squeeze(part, [axis]) for part in parts]


@reads("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: Call, x: Value, update: Value, start: Value) -> Value:
    return update_slice(x, update, start)
