"""Choosing the tensors to capture, so that few runs on a device narrow a fault to one layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial

from samebits import layers, tosa
from samebits.ir import Value
from samebits.tools.diagnose.graph.file_tensors import labelled, nearest_before
from samebits.tools.diagnose.graph.network import EditableNetwork

_AT_ONCE = 40  # so few tensors are all captured. Among more, cuts leave at most this many between
_FEWEST_CUTS = 16
_INSIDE_A_LAYER = 3  # the cost of capturing a tensor that a compiler may fuse away, against 1


def capturable(network: EditableNetwork, names: Collection[str]) -> dict[Value, str]:
    """The computed tensors among the file's `names` that can be outputs without harm, in order."""
    found = {}
    for name, (value, *_) in labelled(network.graph).items():
        is_computed = name in names and value in network.readers and value.type.size
        if is_computed and not _only_renames(value) and not _is_inside_qdq(network, value):
            found[value] = name
    return found


def _only_renames(value: Value) -> bool:
    """Whether it holds the numbers of an earlier tensor of the file, in the same order."""
    label = value.label
    while isinstance(value.op, tosa.Reshape | tosa.Annotate):
        if (value := value.operands[0]).label:
            return value.label != label
    return False


def _is_inside_qdq(network: EditableNetwork, value: Value) -> bool:
    """Whether it is a float that a runtime never computes, if it fuses the conversion beside it."""
    before = value
    while isinstance(before.op, tosa.Movement) and len(before.operands) == 1:
        before = before.operands[0]
    if isinstance(before.op, layers.Dequantize):
        return True
    while value.dtype.is_float and len(readers := network.readers[value]) == 1:
        if isinstance(readers[0].op, layers.Quantize):
            return True
        if not readers[0].is_view and not isinstance(readers[0].op, layers.Clip):
            break
        value = readers[0].output
    return False


def spread(
    network: EditableNetwork, candidates: Sequence[Value], seen: Collection[Value]
) -> list[Value]:
    """All the `candidates` if they are few, and else those that cut the graph at even distances.

    `seen` tensors are captured anyway. A cut takes every tensor that a later layer still reads, or
    a skip connection would carry a fault past it. So each is made where the graph is narrowest.
    """
    if len(candidates) <= _AT_ONCE:
        return list(candidates)
    known, boundaries = {*candidates, *seen}, set(network.boundaries())
    last_read: dict[Value, int] = {}
    for value in sorted(known, key=lambda value: value.serial):
        last_read |= dict.fromkeys(nearest_before(network, value, known), value.serial)
    distance = min(math.ceil(len(candidates) / _FEWEST_CUTS), _AT_ONCE // 2)
    cuts: list[list[Value]] = [[]]  # what is still to be read, after each number of candidates
    for value in candidates:
        cuts.append([x for x in (*cuts[-1], value) if last_read.get(x, -1) > value.serial])
    chosen: set[Value] = set()

    def cost(position: int, ideal: int) -> tuple[int, int]:
        new = (x for x in cuts[position] if x not in chosen)
        return sum(1 if x in boundaries else _INSIDE_A_LAYER for x in new), abs(position - ideal)

    for ideal in range(distance, len(candidates), distance):
        first = ideal - distance // 2
        nearby = range(first, min(first + distance, len(cuts)))
        chosen.update(cuts[min(nearby, key=partial(cost, ideal=ideal))])
    return [value for value in candidates if value in chosen]
