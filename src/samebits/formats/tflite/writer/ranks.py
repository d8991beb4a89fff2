"""Folding axes together, for kernels that take only a few."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from samebits import tosa
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK, builtin
from samebits.ir import TensorType, Value
from samebits.ir.sizes import surely_le
from samebits.layers.arranging import as_rows


def along(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Apply `change`, which works on the middle one of three axes, to `axis`."""
    y = change(as_rows(x, axis))
    return tosa.reshape(y, (*x.shape[:axis], y.shape[1], *x.shape[axis + 1 :]))


def on_last_axis(x: Value, axis: int) -> tuple[Value, Callable[[Value], Value]]:
    """`x` with `axis` last, and a function that puts the axis of a result back."""
    if axis == x.rank - 1 and x.rank <= PORTABLE_RANK:
        return x, lambda y: y

    def restore(y: Value) -> Value:
        shape = (*x.shape[:axis], y.shape[-1], *x.shape[axis + 1 :])
        return tosa.reshape(tosa.transpose(y, (0, 2, 1)), shape)

    return tosa.transpose(as_rows(x, axis), (0, 2, 1)), restore


def broadcasting(code: str, result: TensorType, *operands: Value, **options: Any) -> Value:
    """An elementwise operator. Neighbouring axes that broadcast alike become one if need be."""
    if result.rank <= PORTABLE_RANK:
        return builtin(code, result, *operands, **options)
    axes = [axis for axis, size in enumerate(result.shape) if not surely_le(size, 1)]
    alike = itertools.groupby(axes, lambda axis: [surely_le(x.shape[axis], 1) for x in operands])
    runs = [list(run) for _, run in alike]
    if len(runs) > PORTABLE_RANK:
        whole = (tosa.broadcast_to(x, result.shape) for x in operands)
        return broadcasting(code, result, *whole, **options)

    def folded(shape: tuple[int, ...]) -> list[int]:
        return [math.prod(shape[axis] for axis in run) for run in runs]

    parts = (tosa.reshape(x, folded(x.shape)) for x in operands)
    y = builtin(code, result.with_shape(folded(result.shape)), *parts, **options)
    return tosa.reshape(y, result.shape)
