"""What a name in an ONNX graph can stand for. Only a `Value` ever reaches the model graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from samebits.errors import UnsupportedError
from samebits.ir import Value


@dataclass(frozen=True)
class Narrow:
    """A tensor of a type that no back end has, such as int4, held exactly in a wider one."""

    value: Value
    type_name: str


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence whose length is known before the model runs."""

    items: tuple[Value, ...]


Operand = Value | Narrow | TensorList


def refusal_of(x: Narrow | TensorList) -> UnsupportedError:
    return UnsupportedError(
        f"tensors of type {x.type_name}" if isinstance(x, Narrow) else "a sequence"
    )


def tensor_of(x: Operand) -> Value:
    """`x`, which is refused unless it is an ordinary tensor."""
    if not isinstance(x, Value):
        raise refusal_of(x)
    return x


def optional_tensors(operands: Iterable[Operand | None]) -> list[Value | None]:
    return [None if x is None else tensor_of(x) for x in operands]


def numbers_of(x: Value | Narrow) -> Value:
    return x.value if isinstance(x, Narrow) else x
