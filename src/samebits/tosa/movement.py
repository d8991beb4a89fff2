"""Operators that move elements without computing. They keep their operand's quantisation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from samebits.errors import require, support
from samebits.ir import (
    AlongAxis,
    Array,
    Label,
    Node,
    Op,
    Quantization,
    Shape,
    TensorType,
    Value,
    constant,
)
from samebits.ir.graph import MAX_SHAPE_ELEMENTS
from samebits.ir.sizes import (
    as_size,
    equal_shapes,
    is_zero,
    may_be_zero,
    surely_equal,
    surely_same,
    varies,
)
from samebits.tosa.sizes import Sizes, sized

_form_is_free = ContextVar("form_is_free", default=False)


@contextmanager
def in_any_form() -> Iterator[None]:
    """Inside this block, a RESHAPE or another move that might be needless is kept, with no guard.

    Elsewhere it must go just where it would for fixed sizes, since it could keep two layers from
    merging, and so change bits. So this is for nodes that no pass which decides bits will see.
    """
    token = _form_is_free.set(True)
    try:
        yield
    finally:
        _form_is_free.reset(token)


def form_is_free() -> bool:
    return _form_is_free.get()


def same_shapes(a: Sequence[int], b: Sequence[int]) -> bool:
    """`a == b`. Under `in_any_form` it adds no guard, and False means that they may differ."""
    return surely_same(a, b) if form_is_free() else equal_shapes(a, b)


def is_settled(x: Value) -> bool:
    """Whether `x` is a reshaped or sliced input, or such a result of an `OPAQUE` operator.

    No layer can be merged with it, so a needless move of it changes no bits.
    """
    while isinstance(x.op, Reshape | Slice):
        x = x.operands[0]
    return x.op is None or x.op.OPAQUE


def is_unchanged(x: Value, shape: Sequence[int]) -> bool:
    """Whether a move of `x` to `shape` can be left out.

    A needless move may keep two layers from merging, which changes bits. Only where it could is the
    answer guarded.
    """
    if x.is_constant or (x.op and x.op.OPAQUE) or (may_be_zero(x.type.size) and is_settled(x)):
        return surely_same(x.shape, shape)
    return same_shapes(x.shape, shape)


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def check_axis(axis: int, x: TensorType) -> None:
    require(0 <= axis < x.rank, f"axis {axis} does not exist")


@dataclass(frozen=True)
class Movement(Op):
    SERVES_EMPTY: ClassVar = True

    def evaluate_sizes(self, node: Node, *operands: Array) -> Array | None:
        return None if varies(self) else np.asarray(self.evaluate(*operands), object)

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        """A part of a shape may hold only fixed sizes, and is then a literal."""
        (y,) = cast(list[Value], super().fold(inputs, results))
        are_plain = all(x.formula is None or isinstance(x.formula.op, Sizes) for x in inputs)
        if y.formula and are_plain and y.dtype.is_integer and not (y.quantization or varies(self)):
            if y.type.size <= MAX_SHAPE_ELEMENTS and (sizes := y.sizes) is not None:
                return [sized(list(sizes.flat), y.dtype, y.shape)]
        return [y]

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        """Which result axis is `axis` of the first operand, or None if that is cut or merged."""
        return None

    def moved(self, x: TensorType, shape: Iterable[int]) -> TensorType:
        """The result's type: that of `x` with `shape`. Per-channel scales follow their axis."""
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            axis = self.axis_after(x.shape, quantization.axis)
            support(axis is not None, f"{self.name} across per-channel scales")
            quantization = replace(quantization, axis=axis)
        return TensorType(x.dtype, tuple(shape), quantization)


@dataclass(frozen=True)
class Annotate(Op):
    """Changes the quantisation parameters, and not the stored values. Lowering removes it."""

    SERVES_EMPTY: ClassVar = True
    quantization: Quantization | None

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, x.shape, self.quantization)

    def evaluate(self, x: Array) -> Array:
        return x

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        return [inputs[0].retyped(results[0])]

    def permuted(self, perm: Shape) -> Op | None:
        q = self.quantization
        return self if q is None or q.axis is None else Annotate(replace(q, axis=perm[q.axis]))

    def input_label(self, node: Node, label: Label) -> Label | None:
        return label


@dataclass(frozen=True)
class Reshape(Movement):
    NAME: ClassVar = "RESHAPE"
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(math.prod(self.shape) == x.size, f"{list(self.shape)} has another element count")
        return self.moved(x, self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        wanted = math.prod(shape[:axis]), shape[axis]
        found = [(math.prod(self.shape[:at]), size) for at, size in enumerate(self.shape)]
        return found.index(wanted) if wanted in found else None

    def input_label(self, node: Node, label: Label) -> Label | None:
        """A label with a transpose is kept only if the reshape adds or drops axes of size one."""
        if label.perm is None:
            return label
        if varies(shape := node.inputs[0].shape):
            return None
        old, new = ([at for at, n in enumerate(sizes) if n != 1] for sizes in (shape, self.shape))
        if [shape[at] for at in old] != [self.shape[at] for at in new]:
            return None
        ones = (at for at in range(len(shape)) if at not in old)
        return Label(
            label.name,
            (*ones, *(old[new.index(at)] for at in label.perm if at in new)),
            label.shape,
        )


@dataclass(frozen=True)
class Transpose(Movement):
    NAME: ClassVar = "TRANSPOSE"
    perm: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} is not a permutation")
        return self.moved(x, (x.shape[axis] for axis in self.perm))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        return self.perm.index(axis)

    def input_label(self, node: Node, label: Label) -> Label | None:
        perm = tuple(self.perm[axis] for axis in label.perm or range(len(self.perm)))
        return Label(label.name, None if list(perm) == sorted(perm) else perm, label.shape)


@dataclass(frozen=True)
class Slice(Movement):
    NAME: ClassVar = "SLICE"
    start: Shape
    size: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.start) == len(self.size) == x.rank, "each axis needs a start and a size")
        require(
            all(0 <= at <= at + n <= end for at, n, end in zip(self.start, self.size, x.shape)),
            f"{list(self.size)} elements from {list(self.start)} do not lie inside the tensor",
        )
        return self.moved(x, self.size)

    def evaluate(self, x: Array) -> Array:
        return x[tuple(slice(at, at + n) for at, n in zip(self.start, self.size))]

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        return axis if self.size[axis] == shape[axis] else None

    def permuted(self, perm: Shape) -> Op | None:
        return Slice(*(tuple(xs[at] for at in inverse(perm)) for xs in (self.start, self.size)))


@dataclass(frozen=True)
class Pad(Movement):
    """`padding` holds (before, after) for each axis. The second operand is the one fill value."""

    NAME: ClassVar = "PAD"
    padding: tuple[tuple[int, int], ...]

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        require(len(self.padding) == x.rank, "each axis needs a pair of paddings")
        require(all(n >= 0 for pair in self.padding for n in pair), "padding must not be negative")
        require(fill.size == 1 and fill.dtype is x.dtype, f"the fill must be one {x.dtype} value")
        return self.moved(x, (size + sum(pair) for size, pair in zip(x.shape, self.padding)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        return np.pad(x, self.padding, constant_values=fill.reshape(())) if x.ndim else x

    def permuted(self, perm: Shape) -> Op | None:
        return Pad(tuple(self.padding[axis] for axis in inverse(perm)))


@dataclass(frozen=True)
class Concat(AlongAxis, Movement):
    NAME: ClassVar = "CONCAT"
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        require(parts, "there must be at least one operand")
        first, axis = parts[0], self.axis
        check_axis(axis, first)
        others = [(p.dtype, p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in parts]
        require(
            all(x == others[0] for x in others), f"the operands must differ only along axis {axis}"
        )
        require(len({p.quantization for p in parts}) == 1, "the operands must have equal scales")
        total = sum(part.shape[axis] for part in parts)
        return self.moved(first, (*first.shape[:axis], total, *first.shape[axis + 1 :]))

    def required(self, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        return ()

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Tile(Movement):
    NAME: ClassVar = "TILE"
    multiples: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.multiples) == x.rank, "each axis needs a multiple")
        return self.moved(x, (size * times for size, times in zip(x.shape, self.multiples)))

    def evaluate(self, x: Array) -> Array:
        return np.tile(x, self.multiples)

    def permuted(self, perm: Shape) -> Op | None:
        return Tile(tuple(self.multiples[axis] for axis in inverse(perm)))


@dataclass(frozen=True)
class Reverse(AlongAxis, Movement):
    NAME: ClassVar = "REVERSE"
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        return self.moved(x, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axis)


def annotate(x: Value, quantization: Quantization | None) -> Value:
    if isinstance(x.op, Annotate):
        (x,) = x.operands
    return x if x.quantization == quantization else Annotate(quantization)(x)


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """One size may be -1, for whatever remains."""
    sizes = tuple(map(as_size, shape))
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
        sizes = tuple(x.type.size // rest if size == -1 else size for size in sizes)
    if isinstance(x.op, Reshape):
        (x,) = x.operands
    return x if is_unchanged(x, sizes) else Reshape(sizes)(x)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    order = tuple(map(int, perm))
    if isinstance(x.op, Transpose) and sorted(order) == list(range(x.rank)):
        order, (x,) = tuple(x.op.perm[axis] for axis in order), x.operands
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


def slice_axis(x: Value, axis: int, start: int, stop: int) -> Value:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    if is_unchanged(x, shape) and start == 0:
        return x
    return Slice(tuple(start if at == axis else 0 for at in range(x.rank)), shape)(x)


def pad(x: Value, padding: Iterable[Sequence[int]], fill: Value | float | None = None) -> Value:
    """`fill` is a stored value, and not a real one. By default it is the zero point, or 0."""
    pairs = tuple((as_size(before), as_size(after)) for before, after in padding)
    amounts = [n for pair in pairs for n in pair]
    if len(pairs) == x.rank and all(n >= 0 for n in amounts) and same_shapes([sum(amounts)], [0]):
        return x
    if fill is None:
        fill = x.quantization.zero_point if x.quantization else 0
    if not isinstance(fill, Value):
        fill = constant(fill, x.dtype)
    return Pad(pairs)(x, annotate(reshape(fill, (1,) * x.rank), x.quantization))


def concat(parts: Sequence[Value], axis: int) -> Value:
    """An empty part is left out, since the rest may then merge with a layer, or be a constant."""
    may_stay = all(map(is_settled, parts)) and len({part.is_constant for part in parts}) == 1
    filled = [
        x for x in parts if not (is_zero(x.type.size) if may_stay else x.type.size == 0)
    ] or parts
    return filled[0] if len(filled) == 1 else Concat(axis)(*filled)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    kept = [not surely_equal(have, 1) and have == want for have, want in zip(x.shape, shape)]
    require(
        x.rank == len(shape) and all(stays or have == 1 for stays, have in zip(kept, x.shape)),
        f"{list(x.shape)} does not broadcast to {list(shape)}",
    )
    multiples = tuple(1 if stays else want for stays, want in zip(kept, shape))
    return x if is_unchanged(x, shape) else Tile(multiples)(x)
