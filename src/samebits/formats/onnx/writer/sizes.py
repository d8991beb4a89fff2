"""Sizes that stay free, as nodes and as the names of dimensions."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from samebits.formats.writing.sizes import SizeWriter
from samebits.ir import Shape, Value
from samebits.ir.sizes import varies

_KINDS = {"add": "Add", "mul": "Mul", "div": "Div", "min": "Min", "max": "Max"}


def dimensions(shape: Shape) -> list[int | str]:
    return [str(size) if varies(size) else int(size) for size in shape]


class OnnxSizes(SizeWriter[str]):
    """`add` and `integers` are those of an `OnnxBuilder`."""

    def __init__(
        self, inputs: Mapping[str, Value], add: Callable[..., str], integers: Callable[[Shape], str]
    ):
        super().__init__(inputs)
        self._add, self._integers = add, integers

    def number(self, value: int) -> str:
        return self._integers((value,))

    def size_of(self, x: Value, axis: int) -> str:
        return self._add("Shape", x, start=axis, end=axis + 1)

    def apply(self, operation: str, a: str, b: str) -> str:
        if operation == "div":  # Div truncates, but Mod has the sign of the divisor
            a = self._add("Sub", a, self._add("Mod", a, b))
        return self._add(_KINDS[operation], a, b)

    def stop_unless_one(self, count: str, name: str) -> str:
        return self._add("Reshape", self.number(1), count, name=name)
