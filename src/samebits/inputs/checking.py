"""Checking what a user passes against what a model declares, or an option allows."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.formats.interface import ModelInterface
from samebits.ir import Array, Shape, TensorInfo, kind_of
from samebits.ir.types import as_array

T = TypeVar("T")

_LAYOUT_MISTAKES = (
    *permutations(("NHWC", "NCHW")),
    *permutations(("NDHWC", "NCDHW")),
    ("HWC", "NCHW"),
    ("CHW", "NHWC"),
    *permutations(("NLC", "NCL")),
)


def listed(infos: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{info.name!r} {info}" for info in infos) or "none"


def check_choice(option: str, given: str | None, *choices: str) -> None:
    if given is not None and given not in choices:
        valid = " or ".join(choices) if choices[1:] else f"{choices[0]}, or leave the option out"
        raise InputError(f"{option} cannot be {given!r}. Use {valid}.")


def checked_suffix(path: Path, suffixes: Collection[str]) -> str:
    if (suffix := path.suffix.lower()) not in suffixes:
        raise InputError(f"cannot tell a format from {path}. End it in {', '.join(suffixes)}.")
    return suffix


def by_input_name(model: ModelInterface, given: Mapping[str, T]) -> dict[str, T]:
    """`given`, with signature keys replaced by the names of their tensors."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"{given!r:.60} does not say which input it is for. "
            f"Pass a dict by the inputs' names, which are {listed(model.inputs)}."
        )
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


def batch_axis(info: TensorInfo) -> Shape:
    """An array may resize this axis unasked. Along any other, a new size is usually a mistake."""
    return (0,) if info.shape and info.shape[1:] and info.shape[0] == 1 else ()


def _fits(model: ModelInterface, info: TensorInfo, resized: Iterable[int], sizes: Shape) -> bool:
    """The `resized` axes may have any size too, if the format allows that."""
    if info.shape is None:
        return min(sizes, default=0) >= 0
    free = {*model.resizable.get(info.name, ()), *(resized if model.can_resize else ())}
    return len(sizes) == len(info.shape) and all(
        have == want or (have >= 0 and (isinstance(want, str) or axis in free))
        for axis, (have, want) in enumerate(zip(sizes, info.shape))
    )


def _misfit(info: TensorInfo, sizes: Shape, step: str) -> InputError:
    return InputError(
        f"input {info.name!r} is {info}, but was given the shape {list(sizes)}. {step}"
    )


def checked_shape(
    model: ModelInterface, info: TensorInfo, sizes: Shape, resized: Sequence[int] = ()
) -> Shape:
    """The shape of an array for this input."""
    if (fits := partial(_fits, model, info, resized))(sizes):
        return sizes
    can_resize = model.can_resize and len(sizes) == len(info.shape or ())
    raise _misfit(info, sizes, _shape_advice(sizes, fits, can_resize))


def requested_shape(
    model: ModelInterface, info: TensorInfo, shape: Sequence[int], resized: Sequence[int] = ()
) -> Shape:
    """The shape that `shapes` asks for. There is no array to change, so the advice differs."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(
            f"the shape for input {info.name!r} is {shape!r}. Pass a list of integers."
        ) from None
    if _fits(model, info, resized, sizes):
        return sizes
    kept = "" if resized and model.can_resize else ", and keep those that the model fixes"
    raise _misfit(info, sizes, f"Give a size from 0 up for each of its axes{kept}.")


def _shape_advice(sizes: Shape, fits: Callable[[Shape], bool], can_resize: bool) -> str:
    if fits((1, *sizes)):
        return "Add a batch axis with x[None]."
    for have, want in _LAYOUT_MISTAKES:
        if len(have) == len(sizes):
            perm = tuple(have.index(axis) for axis in want if axis in have)
            batch = (1,) * (len(want) - len(have))
            if fits(batch + tuple(sizes[axis] for axis in perm)):
                fix = f"x.transpose{perm}" + "[None]" * len(batch)
                return f"The array is {have}, but the model wants {want}: use {fix}."
    return advice("pass an array of that shape", "resize the input with --shape" * can_resize)


def unfrozen_inputs(
    model: ModelInterface, shapes: Mapping[str, Sequence[int]], frozen: Container[str]
) -> tuple[TensorInfo, ...]:
    """The inputs that are not `frozen`, with `shapes` in place of what they declare."""
    fixed = by_input_name(model, shapes)
    return tuple(
        replace(x, shape=requested_shape(model, x, fixed[x.name], range(len(x.shape or ()))))
        if x.name in fixed
        else x
        for x in model.inputs
        if x.name not in frozen
    )


def sharing_sizes(model: ModelInterface, inputs: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """`inputs`, where an open axis takes the size that another of them has for the same name.

    This is for made-up data. A user's arrays need not agree in that way.
    """
    declared = {x.name: x.shape or () for x in model.inputs}
    pairs = (pair for x in inputs for pair in zip(declared[x.name], x.shape or ()))
    sizes: dict[int | str, int | str] = {
        name: size for name, size in pairs if isinstance(name, str) and name not in ("?", size)
    }
    return tuple(
        replace(x, shape=x.shape and tuple(sizes.get(n, n) for n in x.shape)) for x in inputs
    )


def checked_constants(model: ModelInterface, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Copies of the values of frozen inputs, by the names of their tensors and in their types.

    A single number will do for an input of any rank that holds one element.
    """
    declared, constants = {info.name: info for info in model.inputs}, {}
    for name, value in by_input_name(model, given).items():
        if np.isscalar(value) and (info := declared[name]).dtype != object:
            value = checked_type(info, value).reshape([1] * len(info.shape or ()))
        constants[name] = checked_value(model, declared[name], value).copy()
    return constants


def checked_inputs(
    model: ModelInterface,
    inputs: Sequence[TensorInfo],
    given: Mapping[str, ArrayLike],
    state: Container[str] = (),
) -> dict[str, Array]:
    """A checked array for each of `inputs`: those of `model` that are not frozen, or `state`."""
    if not isinstance(given, Mapping):
        raise InputError(f"pass a dict from name to array. The inputs are {listed(inputs)}.")
    values, names = by_input_name(model, given), {info.name for info in inputs}
    if frozen := [name for name in values if name not in names]:
        reason = "is held as state" if frozen[0] in state else "was frozen as a constant"
        raise InputError(f"input {frozen[0]!r} {reason}. Leave it out.")
    if missing := [info for info in inputs if info.name not in values]:
        raise InputError(f"no value was given for {listed(missing)}. Pass every input.")
    return {x.name: checked_value(model, x, values[x.name]) for x in inputs}


def checked_value(model: ModelInterface, info: TensorInfo, given: Any) -> Any:
    """`given` as an array of the input's type, if it has a shape that the input takes."""
    if info.dtype == object:  # strings or a sequence, which only another runtime will see
        return given if info.shape is None else np.asarray(given, object)
    array = checked_type(info, given)
    checked_shape(model, info, array.shape, batch_axis(info))
    return array


def checked_type(info: TensorInfo, given: ArrayLike) -> Array:
    """`given` in the input's type. Only float64 and exact Python integers are converted."""
    if isinstance(given, str | os.PathLike):
        raise InputError(
            f"input {info.name!r} is {info}, but was given {os.fspath(given)!r:.60}. "
            "Pass numbers. In Python, `np.load` and `Preprocessing.read` give those of a file."
        )
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {info.name!r} is not an array: {error}. Pass one.") from None
    have, want = array.dtype, info.dtype
    if have.name == "void16" and want.name == "bfloat16":  # as it comes back from an .npy file
        return array.view(want)
    if have.name == want.name or (have.name == "float64" and kind_of(want) == "f"):
        with np.errstate(over="ignore"):  # narrowing rounds, up to infinity
            return as_array(array, want)
    if not isinstance(given, np.ndarray | np.generic) and have.kind in "biu":
        if np.array_equal(converted := array.astype(want), array):
            return converted
    step = f"Convert it with x.astype('{want}')."
    if (q := info.quantization) and q.axis is None and kind_of(have) == "f":
        step = f"Quantise it first: round(x / {q.scale:.6g}) + {q.zero_point}, clipped to {want}."
    raise InputError(f"input {info.name!r} is {info}, but was given {have.name} values. {step}")
