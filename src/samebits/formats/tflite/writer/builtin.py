"""TFLite's built-in operators as nodes of the graph, and the table of rules that choose them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from samebits.ir import DType, Node, Op, Quantization, TensorType, Value, constant
from samebits.ir.rewrite import Rule

PORTABLE_RANK = 4  # every kernel of every runtime takes this many axes

ABSENT = constant(False)  # stands for an optional operand that is left out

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


def int32(numbers: ArrayLike) -> Value:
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
