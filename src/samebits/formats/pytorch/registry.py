"""The table of ATen operators.

A reader takes the operator's first argument by position, and the others by their names in ATen's
schema, so one function serves all overloads. It may also ask for `dtype`, the recorded type of the
first result, which spares it PyTorch's rules of promotion, and for a `context`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import normalized_axis
from samebits.formats.pytorch.program import AtenCall, TensorMeta
from samebits.ir import DType, Value, constant
from samebits.ir.sizes import varies

F = TypeVar("F", bound=Callable[..., Any])
Operand = Value | float
Sizes = Sequence[int]
Aliasing = Literal["never", "always", "if_viewable", "if_unchanged", "each", "if_not_summed"]

MAX_UNROLLED = 1 << 16
# These say where and how PyTorch keeps a tensor, or concern only its gradient.
IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}
IGNORED |= {"cudnn_enable", "cudnn_enabled", "implicit", "scale_grad_by_freq", "sparse_grad"}


class Reader(NamedTuple):
    """`aliasing` says when the results share memory with the first argument.

    Where the tensors come in a list, "each" result is a view of one, or the result of an einsum is
    a view of its only operand "if_not_summed".

    With `takes_scalars`, a number that the data decides may be passed as a tensor.
    """

    function: Callable[..., Any]
    aliasing: Aliasing = "never"
    takes_scalars: bool = False


@dataclass(frozen=True)
class CallContext:
    """`outputs` counts the results up to the last that is used. `first` is the first argument."""

    outputs: int
    first: TensorMeta | None


READERS: dict[str, Reader] = {}
"""By operator, as in `aten.add`, or where overloads differ by overload, as in `aten.max.dim`."""
COMPLEX_READERS: dict[str, Reader] = {}
"""For the calls that take or give a complex tensor."""


def reads(
    names: str,
    aliasing: Aliasing = "never",
    scalars: bool = False,
    table: dict[str, Reader] = READERS,
) -> Callable[[F], F]:
    """Register a reader for the operators in `names`. The namespace `aten` is left out."""

    def register(function: F) -> F:
        for name in names.split():
            qualified = name.replace("::", ".") if "::" in name else f"aten.{name}"
            table[qualified] = Reader(function, aliasing, scalars)
        return function

    return register


def find_reader(call: AtenCall) -> Reader | None:
    """`add_` is read as `add`, and `view_copy` as `view`."""
    name, table = call.operator, COMPLEX_READERS if call.is_complex else READERS
    if call.is_in_place:
        name = name.replace("__i", "__") if name.endswith("__") else name[:-1]
    if reader := table.get(f"{name}.{call.overload}") or table.get(name):
        return reader
    view = table.get(name.removesuffix("_copy"))
    return view._replace(aliasing="never") if view and view.aliasing != "never" else None


@functools.cache
def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def check_arguments(reader: Reader, call: AtenCall) -> None:
    known = parameters_of(reader.function)
    for name, _ in call.arguments[1:]:
        support(name in known or name in IGNORED or name == "dtype", f"the argument {name}")
    given = {"dtype", "context", *(name for name, _ in call.arguments[1:])}
    required = (name for name, p in list(known.items())[1:] if p.default is p.empty)
    support(given.issuperset(required), f"the overload {call.overload}")


def number_dtype(x: float) -> DType:
    """The type that PyTorch gives a Python number, or a size."""
    return {bool: DType.BOOL, float: DType.FLOAT32}.get(type(x), DType.INT64)


def as_type(x: Operand, dtype: DType) -> Value:
    """A tensor or a number, converted as PyTorch does: floats truncate, and integers wrap."""
    if isinstance(x, Value):
        return arrays.truncating_cast(x, dtype)
    if varies(x):
        return tosa.cast(tosa.sized(x, DType.INT64), dtype)
    with np.errstate(all="ignore"):
        number = x if isinstance(x, bool | float) else int(x)
        return constant(np.asarray(number).astype(dtype.numpy))


def computing_type(dtype: DType) -> DType:
    """PyTorch computes 16-bit floats in float32, and rounds each operator's result."""
    return DType.FLOAT32 if dtype.is_half else dtype


def axis_of(x: Value, dim: int) -> int:
    """A tensor of rank 0 counts as having one axis."""
    return normalized_axis(dim, max(x.rank, 1))


def unrolled(count: int) -> range:
    """The positions of results or windows that each get nodes of their own."""
    support(count <= MAX_UNROLLED, f"more than {MAX_UNROLLED:,} results or windows")
    return range(count)
