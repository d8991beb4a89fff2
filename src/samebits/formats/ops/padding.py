"""Padding with a constant, or with a tensor's own elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops.arrays import evenly_spaced, gather, with_size
from samebits.ir import Value, constant
from samebits.ir.sizes import maximum, minimum, varies


def pad(x: Value, amounts: Mapping[int, tuple[int, int]], mode: str, fill: Value | float) -> Value:
    """`np.pad`, with a pair of amounts for some axes. A negative one crops, before any padding."""
    padding = [(0, 0)] * x.rank
    for axis, (before, after) in amounts.items():
        if (size := x.shape[axis]) + minimum(before, after) < 0:  # it cuts into the other padding
            before, after = -size, size + before + after
        x = tosa.slice_axis(x, axis, maximum(-before, 0), x.shape[axis] + minimum(after, 0))
        padding[axis] = maximum(before, 0), maximum(after, 0)
    return tosa.pad(x, padding, fill) if mode == "constant" else pad_from_within(x, padding, mode)


def pad_from_within(x: Value, padding: Sequence[Sequence[int]], mode: str) -> Value:
    """`np.pad` in a mode that repeats the tensor's elements: edge, reflect, symmetric or wrap."""
    for axis, (before, after) in enumerate(padding):
        if before or after:
            size = x.shape[axis]
            require(size and before >= 0 and after >= 0, f"axis {axis} cannot be padded this way")
            x.type.with_shape(with_size(x.shape, axis, before + size + after))  # checks the size
            start = [_border(x, axis, mode, before, at_end=False)] if before else []
            end = [_border(x, axis, mode, after, at_end=True)] if after else []
            x = tosa.concat([*start, x, *end], axis)
    return x


def _border(x: Value, axis: int, mode: str, count: int, at_end: bool) -> Value:
    """Uses slices where possible: the layout pass moves transposes past those, not past gathers."""
    size = x.shape[axis]
    if mode == "edge":
        first, step = (size - 1) * at_end, 0
    elif count + (mode == "reflect") <= size:
        first, step = {
            "reflect": (size - 2 if at_end else count, -1),
            "symmetric": (size - 1 if at_end else count - 1, -1),
            "wrap": (0 if at_end else size - count, 1),
        }[mode]
    else:
        padding = (0, count) if at_end else (count, 0)
        positions = np.pad(np.arange(size), padding, cast(Any, mode))[size * at_end :][:count]
        first, (step, *others) = int(positions[0]), set(np.diff(positions).tolist()) or {1}
        if others:
            return gather(x, constant(positions), axis)
    if step == -1 and varies(count):
        return tosa.Reverse(axis)(tosa.slice_axis(x, axis, first + 1 - count, first + 1))
    if step:
        return evenly_spaced(x, axis, first, count, step)
    edge = tosa.slice_axis(x, axis, first, first + 1)
    with tosa.in_any_form():  # only a CONCAT reads it
        return tosa.broadcast_to(edge, with_size(x.shape, axis, count))
