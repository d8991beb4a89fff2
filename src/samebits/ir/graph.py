"""The graph: values, the nodes that compute them, and the operator interface.

There is no builder. Calling an operator on values makes a node, and a `Graph` is whatever its
outputs depend on, so dead code never exists and constants fold as they are met.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from samebits.content import using
from samebits.errors import InvalidModelError
from samebits.ir.floats import is_portable, portable_floats
from samebits.ir.sizes import hint, may_be_zero, minimum, varies
from samebits.ir.types import Array, DType, Quantization, Shape, TensorType, as_array

MAX_SHAPE_ELEMENTS = 64  # a tensor that determines a shape is small; a larger one is data

# Values and nodes are numbered as they are made, which is always a valid order of execution.
next_serial = itertools.count().__next__

# The names of the source nodes behind a node. Merging two nodes nests their tuples, because
# flattening them at every merge would take quadratic time.
Origins = tuple["str | Origins", ...]
current_origins: ContextVar[Origins] = ContextVar("origins", default=())


@dataclass(frozen=True)
class Label:
    """Which tensor of the source file a value holds.

    The value, transposed by `perm` (if any) and then reshaped, is the file's tensor `name`.
    `shape` is that tensor's, where the reader gave it.
    """

    name: str
    perm: tuple[int, ...] | None = None
    shape: Shape | None = field(default=None, compare=False)


class Value:
    """A tensor: a constant (`data`), the result of a `node`, or else an input of its graph.

    A constant holds a `literal`. If it depends on sizes that vary, or is a large mask, it has a
    `formula` instead: a value that TOSA nodes compute from literals. Passes treat both kinds alike,
    and so make the choices that they would make for fixed sizes.
    """

    __slots__ = ("formula", "label", "literal", "node", "serial", "shared", "type")

    def __init__(self, type: TensorType, node: Node | None = None, data: Array | None = None):
        self.type, self.node, self.literal = type, node, data
        self.formula: Value | None = None
        self.serial = next_serial()
        self.label: Label | None = None
        self.shared = False  # during a rewrite: whether more than one place reads this value

    @staticmethod
    def from_formula(type: TensorType, formula: Value) -> Value:
        value = Value(type)
        value.formula = formula
        return value

    @property
    def is_constant(self) -> bool:
        return self.literal is not None or self.formula is not None

    @property
    def data(self) -> Array | None:
        """A constant's contents. Asking a formula for them fixes the sizes that they depend on."""
        if self.formula is not None:
            if not self.dtype.is_float and (sizes := self.sizes) is not None:
                flat = np.array(list(map(int, sizes.flat)), self.dtype.numpy)
                self.literal = flat.reshape(self.shape)
            else:
                self.literal = _computed(self.formula, lambda node, arrays: node.op.run(*arrays))
            self.formula = None
        return self.literal

    @property
    def sizes(self) -> Array | None:
        """A small constant's contents as objects, which may be sizes that vary."""

        def run(node: Node, arrays: list[Array]) -> list[Array] | None:
            if not all(x.size <= MAX_SHAPE_ELEMENTS for x in arrays):
                return None
            found = node.op.evaluate_sizes(node, *(x.astype(object) for x in arrays))
            return None if found is None else [found]

        if self.formula is None:
            return None if self.literal is None else self.literal.astype(object)
        return _computed(self.formula, run)

    def folded(self, op: Op) -> Value | None:
        """`op` of this constant, if a subclass can give that without computing its `literal`."""
        return None

    def retyped(self, type: TensorType) -> Value:
        """The same constant with other quantisation parameters, or a new input."""
        return (
            Value.from_formula(type, self.formula) if self.formula else Value(type, data=self.data)
        )

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def set_label(self, label: Label | None) -> None:
        """Label this value if it has no label, and likewise any value that it only rearranges."""
        value = self
        while label is not None and value.label is None:
            value.label = label
            if value.node is None:
                break
            label, value = value.node.op.input_label(value.node, label), value.node.inputs[0]

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'value'}: {self.type}>"


def _computed(root: Value, run: Callable[[Node, list[Array]], list[Array] | None]) -> Array | None:
    """The contents of a formula, unless `run` gives None for one of its nodes."""
    arrays: dict[Value, Array] = {}
    for node in nodes_between([], [root]):
        operands = [arrays[x] if x.literal is None else x.literal for x in node.inputs]
        if (found := run(node, operands)) is None:
            return None
        arrays.update(zip(node.outputs, found))
    return arrays[root]


def constant(
    data: ArrayLike, dtype: DType | None = None, quantization: Quantization | None = None
) -> Value:
    dtype = quantization.dtype if quantization else dtype
    array = as_array(data, dtype and dtype.numpy)
    return Value(TensorType(dtype or DType.of(array.dtype), array.shape, quantization), data=array)


class Node:
    """One use of an operator."""

    __slots__ = ("inputs", "op", "origins", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Value], results: Sequence[TensorType]):
        self.op, self.inputs, self.origins = op, tuple(inputs), current_origins.get()
        self.serial = next_serial()
        self.outputs = tuple([Value(result, self) for result in results])

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the source file's nodes that this one came from."""
        return _names_in(self.origins)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def __repr__(self) -> str:
        return f"<{self.op.name} from {', '.join(self.sources) or 'nowhere'}>"


def _names_in(origins: Origins) -> tuple[str, ...]:
    names: dict[str, None] = {}
    pending, seen = list(reversed(origins)), set()
    while pending:
        if isinstance(origin := pending.pop(), str):
            names[origin] = None
        elif id(origin) not in seen:
            seen.add(id(origin))
            pending += reversed(origin)
    return tuple(names)


def current_sources() -> tuple[str, ...]:
    """The `sources` of a node that is made now."""
    return _names_in(current_origins.get())


@contextmanager
def sources(*origins: str | Node | None) -> Iterator[None]:
    """Record that the nodes made in this block come from `origins`: source names, or nodes."""
    nested = (o if isinstance(o, str) else o.origins for o in origins if o is not None)
    token = current_origins.set(tuple(nested))
    try:
        yield
    finally:
        current_origins.reset(token)


@dataclass(frozen=True)
class Op:
    """An operator with its attributes: the fields of a frozen dataclass.

    A subclass gives `infer` and `evaluate` one parameter for each operand.
    """

    NAME: ClassVar[str] = ""
    OPAQUE: ClassVar[bool] = False
    """Whether the passes that decide bits stop at it: they merge nothing across it."""
    SERVES_EMPTY: ClassVar[bool] = False
    """Whether one node may serve sizes of 0 and others. No kernel runs if its result is empty."""

    @property
    def name(self) -> str:
        return self.NAME or type(self).__name__

    def infer(self, *operands: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The result types, given the operands' types. Raises if the operands break a rule."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> Array | Sequence[Array]:
        """What the operator means, on NumPy arrays."""
        raise NotImplementedError

    def evaluate_sizes(self, node: Node, *operands: Array) -> Array | None:
        """`evaluate` on arrays of objects that may be sizes, if the operator can do that."""
        return None

    def permuted(self, perm: Shape) -> Op | None:
        """The `op` for which `self(transpose(x, perm)) == transpose(op(x), perm)`, if one exists.

        Every operand and result of such an operator has the same rank.
        """
        return None

    def input_label(self, node: Node, label: Label) -> Label | None:
        """The operand's label given the result's, if this operator only rearranges its operand."""
        return None

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        """The results as constants, given constant operands. None keeps the node."""
        if any(x.formula for x in inputs) or varies(self, [result.shape for result in results]):
            return self.as_formulas(inputs, results)
        if len(inputs) == 1 and (kept := inputs[0].folded(self)):
            return [kept]
        arrays = self.run(*(value.data for value in inputs))
        using(sum(y.nbytes for y in arrays if y.flags.owndata))  # about as much has been read
        return [Value(result, data=array) for result, array in zip(results, arrays, strict=True)]

    def as_formulas(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value]:
        operands = [x.formula or x.retyped(x.type.plain) for x in inputs]
        node = Node(self, operands, [result.plain for result in results])
        return list(map(Value.from_formula, results, node.outputs))

    def run(self, *operands: Array | None) -> list[Array]:
        with np.errstate(all="ignore"):  # overflow, NaN and infinity all have defined results
            arrays = self.evaluate(*operands)
        return list(map(np.asarray, arrays if isinstance(arrays, Sequence) else [arrays]))

    def apply(self, *inputs: Value) -> tuple[Value, ...]:
        """Make a node, or fold it if its operands are constants, and return all its results."""
        try:
            inferred = self.infer(*(value.type for value in inputs))
        except InvalidModelError as error:
            operands = ", ".join(str(value.type.plain) for value in inputs)
            raise InvalidModelError(f"{self.name} of {operands}: {error}") from None
        results = [inferred] if isinstance(inferred, TensorType) else inferred
        if self._serves_empty([value.type for value in inputs], results):
            folded = self.fold(inputs, results) if all(x.is_constant for x in inputs) else None
            return Node(self, inputs, results).outputs if folded is None else tuple(folded)
        # These are lists so that every tensor's sizes are compared with 0. The guards that this
        # leaves tell code generation that no tensor is empty.
        if False not in [0 in result.shape for result in results]:
            return tuple(Empty(result).value() for result in results)
        if False not in [0 in value.shape or value.is_constant for value in inputs]:
            known = [Empty(x.type).literal() if 0 in x.shape else x for x in inputs]
            if (folded := self.fold(known, results)) is not None:
                return tuple(folded)
        return Node(self, inputs, results).outputs

    def required(self, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        """The operands that must have elements whenever the result has, for a kernel to run."""
        return operands

    def _serves_empty(self, operands: Sequence[TensorType], results: Sequence[TensorType]) -> bool:
        """Whether one node can serve calls in which a size is 0, as well as this call.

        The only guards that this adds are that the `required` operands have elements.
        """
        sizes = [x.size for x in (*operands, *results)]
        if not (self.SERVES_EMPTY and any(map(may_be_zero, sizes)) and all(map(hint, sizes))):
            return False
        return all(x.size >= minimum(results[0].size, 1) for x in self.required(operands))

    def __call__(self, *inputs: Value) -> Value:
        (result,) = self.apply(*inputs)
        return result


@dataclass(frozen=True)
class Empty(Op):
    """A tensor without elements is a constant, wherever it comes from.

    It stays a formula while its other sizes vary, so that a CONCAT can drop it without fixing them.
    """

    type: TensorType

    def evaluate(self) -> Array:
        return np.zeros(self.type.shape, self.type.dtype.numpy)

    def literal(self) -> Value:
        return Value(self.type, data=self.evaluate())

    def value(self) -> Value:
        if not varies(self.type.shape):
            return self.literal()
        plain = self.type.plain
        return Value.from_formula(self.type, Node(Empty(plain), (), [plain]).output)


class PerElement(Op):
    """A base for operators that treat every position alike, and so work in any layout."""

    SERVES_EMPTY = True

    def permuted(self, perm: Shape) -> Op | None:
        return self


class AlongAxis(Op):
    """A base for operators that work along one `axis`, and treat the other axes alike."""

    SERVES_EMPTY = True
    axis: int

    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axis=perm[self.axis])  # type: ignore[call-arg]


RANDOM_STATE = "samebits.random"
"""The name of the first state of a graph that draws random numbers. It starts with the seed."""


@dataclass(frozen=True, eq=False)
class State:
    """A tensor kept between runs: `value` is its content before a run, and `update` after it.

    TFLite's API clears a variable tensor whenever an input is resized, but not a resource variable.
    """

    name: str
    initial: Array
    value: Value
    update: Value
    is_variable_tensor: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function from named inputs and state to named outputs and new state.

    `notices` are things that the user should be told about the model. It `is_portable` if it was
    built under that float contract.
    """

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    states: tuple[State, ...] = ()
    notices: tuple[str, ...] = field(default=(), repr=False)
    is_portable: bool = field(default_factory=is_portable, repr=False)

    def contract(self) -> AbstractContextManager[None]:
        """Put the graph's float contract in force. A region is also under that of its owner."""
        return portable_floats(self.is_portable or is_portable())

    @staticmethod
    def of(inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """A graph whose inputs and outputs are named by position."""
        return Graph(
            {str(position): value for position, value in enumerate(inputs)},
            {str(position): value for position, value in enumerate(outputs)},
        )

    @property
    def parameters(self) -> list[Value]:
        return [*self.inputs.values(), *(state.value for state in self.states)]

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *(state.update for state in self.states)]

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes in order of execution. A parameter may be a node's result, to cut a graph."""
        return nodes_between(self.parameters, self.results)


def nodes_between(starts: Iterable[Value], ends: Iterable[Value]) -> list[Node]:
    """The nodes that compute `ends` once `starts` are known, in order of execution."""
    known, pending = starts if isinstance(starts, Set) else set(starts), list(ends)
    found: set[Node] = set()
    while pending:
        value = pending.pop()
        if value not in known and value.node is not None and value.node not in found:
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.serial)


def readers_of(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that read each value, with a node repeated if it reads the value twice."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    return readers
