"""Checking what a user passes against what a model declares."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.formats.interface import Interface
from samebits.ir import Array, Shape, TensorInfo

T = TypeVar("T")


def listed(infos: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{info.name!r} {info}" for info in infos) or "none"


def by_input_name(model: Interface, given: Mapping[str, T]) -> dict[str, T]:
    """`given`, with signature keys replaced by the names of their tensors."""
    names, found = {info.name for info in model.inputs}, {}
    for key, item in given.items():
        name = key if key in names else model.aliases.get(key)
        if name is None or name not in names:
            raise InputError(
                f"the model has no input {key!r}. Its inputs are {listed(model.inputs)}."
            )
        if name in found:
            raise InputError(f"input {name!r} is given twice. Leave one out.")
        found[name] = item
    return found


def checked_shape(model: Interface, info: TensorInfo, shape: Sequence[int]) -> Shape:
    free = model.resizable.get(info.name, frozenset())

    def fits(sizes: Sequence[int]) -> bool:
        return info.shape is None or (
            len(sizes) == len(info.shape)
            and all(
                have == want or (have >= 0 and (isinstance(want, str) or axis in free))
                for axis, (have, want) in enumerate(zip(sizes, info.shape))
            )
        )

    sizes = tuple(map(int, shape))
    if fits(sizes):
        return sizes
    advice = "Pass an array of that shape."
    if fits((1, *sizes)):
        advice = "Add a batch axis with x[None]."
    elif len(sizes) == 4 and fits((sizes[0], sizes[3], *sizes[1:3])):
        advice = "The array is NHWC, but the model wants NCHW: use x.transpose(0, 3, 1, 2)."
    elif len(sizes) == 4 and fits((sizes[0], *sizes[2:], sizes[1])):
        advice = "The array is NCHW, but the model wants NHWC: use x.transpose(0, 2, 3, 1)."
    raise InputError(
        f"input {info.name!r} is {info}, but was given the shape {list(sizes)}. {advice}"
    )


def open_inputs(
    model: Interface, shapes: Mapping[str, Sequence[int]], frozen: Container[str]
) -> tuple[TensorInfo, ...]:
    """The inputs that are not `frozen`, with `shapes` in place of what they declare."""
    fixed = by_input_name(model, shapes)
    return tuple(
        replace(x, shape=checked_shape(model, x, fixed[x.name])) if x.name in fixed else x
        for x in model.inputs
        if x.name not in frozen
    )


def checked_type(info: TensorInfo, given: ArrayLike) -> Array:
    """`given` in the input's type. Only conversions that users make without thinking are made."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"input {info.name!r} is not an array: {error}") from None
    have, want = array.dtype, info.dtype
    if have.name == want.name or (have.name == "float64" and want.kind == "f"):
        return array.astype(want, copy=False)
    if not isinstance(given, np.ndarray | np.generic) and have.kind in "biu":
        if np.array_equal(converted := array.astype(want), array):
            return converted
    advice = f"Convert it with x.astype('{want}')."
    if (q := info.quantization) and q.axis is None and have.kind == "f":
        advice = f"Quantise it first: round(x / {q.scale:.6g}) + {q.zero_point}, clipped to {want}."
    raise InputError(f"input {info.name!r} is {info}, but was given {have.name} values. {advice}")
