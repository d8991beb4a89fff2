"""A TOSA program as the specification lays it out, from which `.tosa` and MLIR are written.

Unlike in a `Graph`, zero points and shapes are constant operands, integers have no sign, and
variables are read and written in order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samebits.ir import Array, DType, Shape, TensorType
from samebits.tosa.elementwise import unsigned

SHAPE = "shape"
"""The element type of an operand that holds sizes. Its data is int64."""
ELEMENT_TYPES = frozenset(map(str, DType))
"""The element types of tensors that samebits runs."""


@dataclass(eq=False)
class TosaTensor:
    """`dtype` is the name of a `DType`, or of a type that only an unsupported extension has."""

    name: str
    dtype: str
    shape: Shape
    data: Array | None = None
    is_unsigned: bool = False  # only MLIR can say so, and only an input or output shows it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(DType(self.dtype), self.shape)

    @property
    def declared_type(self) -> TensorType:
        """With its sign, as callers give or get it."""
        dtype = DType(self.dtype)
        return TensorType(unsigned(dtype) if self.is_unsigned else dtype, self.shape)

    @property
    def initial(self) -> Array:
        """A variable's first value."""
        return np.zeros(self.shape, DType(self.dtype).numpy) if self.data is None else self.data

    @property
    def integers(self) -> Shape:
        assert self.data is not None
        return tuple(map(int, self.data.flat))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False)
class TosaOperator:
    """Attributes have the specification's names. Regions are blocks, and enumerations are strings.

    VARIABLE_READ has its variable as an input, and VARIABLE_WRITE has it as an output.
    """

    name: str
    inputs: list[TosaTensor]
    outputs: list[TosaTensor]
    attributes: dict[str, Any] = field(default_factory=dict)
    sources: tuple[str, ...] = ()

    @property
    def location(self) -> str:
        """What messages call this operator."""
        return next(iter([*self.sources, *(y.name for y in self.outputs)]), self.name)

    @property
    def regions(self) -> list[TosaBlock]:
        return [value for value in self.attributes.values() if isinstance(value, TosaBlock)]


@dataclass(eq=False)
class TosaBlock:
    """`operators` is in order of execution."""

    name: str
    inputs: list[TosaTensor]
    outputs: list[TosaTensor]
    operators: list[TosaOperator]

    def walk(self, depth: int = 0) -> Iterator[tuple[TosaOperator, int]]:
        """Each operator here and in the regions within, and how deeply it is nested."""
        for operator in self.operators:
            yield operator, depth
            for region in operator.regions:
                yield from region.walk(depth + 1)


@dataclass(eq=False)
class Module:
    """A variable's `data` is its initial value. `notices` are for the user, and in no file."""

    main: TosaBlock
    variables: list[TosaTensor] = field(default_factory=list)
    notices: tuple[str, ...] = ()

    @property
    def blocks(self) -> list[TosaBlock]:
        return [self.main, *(block for op, _ in self.main.walk() for block in op.regions)]


def signless(dtype: DType) -> DType:
    """The type that holds the same bits in a file."""
    return DType(f"int{dtype.bits}") if dtype.numpy.kind == "u" else dtype


def pack(data: Array, dtype: str) -> Array:
    """An array of the file's bytes: two int4 to a byte (the first is low), and six to an int48."""
    if dtype == "int4":
        nibbles = np.append(data.ravel().view(np.uint8) & 15, np.zeros(data.size % 2, np.uint8))
        return np.asarray(nibbles[::2] | nibbles[1::2] << 4)
    return data.ravel().view(np.uint8).reshape(-1, 8)[:, :6] if dtype == "int48" else data


def unpack(raw: Array, dtype: str, shape: Shape) -> Array:
    """The inverse of `pack`. Padding at the end is ignored, and too few bytes are a ValueError."""
    count = math.prod(shape)
    if dtype == "int4":
        flat = np.stack([raw << 4, raw], 1).view(np.int8).ravel() >> 4
    elif dtype == "int48":
        flat = np.pad(raw[: 6 * count].reshape(-1, 6), ((0, 0), (2, 0))).view("<i8").ravel() >> 16
    elif dtype == "bool":
        flat = raw != 0
    else:
        flat = np.frombuffer(raw, (DType.INT64 if dtype == SHAPE else DType(dtype)).numpy, count)
    return np.require(flat[:count].reshape(shape), requirements="A")
