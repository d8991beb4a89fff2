"""Sequences, as exporters write Python's lists. They exist only while the model is read."""

from __future__ import annotations

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import TensorList
from samebits.formats.onnx.registry import OnnxGraph, reads
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import constant_integer, constant_integers, normalized_axis
from samebits.ir import DType, Value, constant

MAX_ITEMS = 10_000  # each is a node of its own


def _index(sequence: TensorList, position: Value | None, beyond: int = 0) -> int:
    """A non-negative index, by default the highest. `beyond=1` allows one past the end."""
    count = len(sequence.items)
    index = constant_integer(position, "a position") if position else count - 1 + beyond
    require(-count <= index < count + beyond, f"{count} items have no position {index}")
    return index + count if index < 0 else index


@reads("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorList:
    return TensorList(())


@reads("SequenceConstruct")
def sequence_construct(*items: Value) -> TensorList:
    return TensorList(items)


@reads("SequenceLength")
def sequence_length(sequence: TensorList) -> Value:
    return constant(len(sequence.items), DType.INT64)


@reads("SequenceAt")
def sequence_at(sequence: TensorList, position: Value) -> Value:
    return sequence.items[_index(sequence, position)]


@reads("SequenceInsert")
def sequence_insert(sequence: TensorList, item: Value, position: Value | None = None) -> TensorList:
    at = _index(sequence, position, beyond=1)
    return TensorList((*sequence.items[:at], item, *sequence.items[at:]))


@reads("SequenceErase")
def sequence_erase(sequence: TensorList, position: Value | None = None) -> TensorList:
    at = _index(sequence, position)
    return TensorList(sequence.items[:at] + sequence.items[at + 1 :])


@reads("SequenceMap")
def sequence_map(
    first: TensorList, *others: Value | TensorList, body: OnnxGraph
) -> list[TensorList]:
    count = len(first.items)
    columns = (x.items if isinstance(x, TensorList) else (x,) * count for x in others)
    items = enumerate(zip(first.items, *columns, strict=True))
    rows = [body.at(constant(position))(*arguments) for position, arguments in items]
    return [TensorList(tuple(row[at] for row in rows)) for at in range(body.outputs)]


@reads("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    axis = normalized_axis(axis, x.rank)
    too_many = f"more than {MAX_ITEMS} items"
    if split and split.rank:
        support(split.type.size <= MAX_ITEMS, too_many)
        return TensorList(tuple(arrays.split(x, axis, constant_integers(split, "sizes"))))
    length, each = x.shape[axis], constant_integer(split, "a size") if split else 1
    require(each > 0, "the size must be positive")
    support(length <= each * MAX_ITEMS, too_many)
    items = arrays.split(x, axis, [min(each, length - start) for start in range(0, length, each)])
    if each == 1 and not keepdims:  # even if the 1 is given: PyTorch and ONNX Runtime agree on that
        items = [arrays.squeeze(item, [axis]) for item in items]
    return TensorList(tuple(items))


@reads("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    items = sequence.items
    require(items, "the sequence is empty")
    axis = normalized_axis(axis, items[0].rank + bool(new_axis))
    if new_axis:
        items = tuple(arrays.expand_dims(x, axis) for x in items)
    return tosa.concat(items, axis)
