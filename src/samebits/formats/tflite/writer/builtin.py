"""TFLite's built-in operators as nodes of the graph, and the table of rules that choose them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from samebits.ir import DType, Node, Op, Quantization, TensorType, Value, constant
from samebits.ir.rewrite import Rule
from samebits.ir.sizes import varies

PORTABLE_RANK = 4  # every kernel of every runtime takes this many axes

ABSENT = constant(False)  # stands for an optional operand that is left out

SIZES = "SIZES"  # no operator of TFLite: the file computes it from the shapes of its inputs

SELECT: dict[type[Op], list[Rule]] = {}
F = TypeVar("F", bound=Callable[..., Value | Sequence[Value] | None])


@dataclass(frozen=True, eq=False)
class Builtin(Op):
    """`code` and the keys of `options` are spelled as in the schema's Python classes."""

    code: str
    results: Sequence[TensorType]
    options: Mapping[str, Any]
    intermediates: Sequence[Quantization | None] = ()

    @property
    def name(self) -> str:
        return self.code

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> None:
        return None


def builtin(code: str, result: TensorType, *operands: Value, **options: Any) -> Value:
    return Builtin(code, [result], options)(*operands)


def int32(numbers: Any) -> Value:
    """A constant, unless it is a size that varies, or a vector or a list of pairs with one."""
    if varies(numbers):
        flat, shape = [numbers], list[int]()
        while isinstance(flat[0], Sequence):
            flat, shape = [n for row in flat for n in row], [*shape, len(flat[0])]
        return builtin(SIZES, TensorType(DType.INT32, tuple(shape)), values=tuple(flat))
    return constant(numbers, DType.INT32)


def writes(*kinds: type[Op]) -> Callable[[F], F]:
    """Register `rule(op, first result, *operands)`.

    It returns built-in operators, or simpler operators of any kind, or None to leave the node to
    the next rule. A subclass's rules are tried before those of its base.
    """

    def register(write: F) -> F:
        @functools.wraps(write)
        def rule(node: Node) -> Value | Sequence[Value] | None:
            return write(node.op, node.outputs[0], *node.inputs)

        for kind in kinds:
            SELECT.setdefault(kind, []).append(rule)
        return write

    return register
