"""One operator of a TFLite file, as the function that reads it sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from samebits import layers
from samebits.errors import require, support
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.loops import NodeBudget
from samebits.formats.tflite.schema import ACTIVATIONS, integers, item
from samebits.formats.tflite.tensors import StoredSubgraph
from samebits.formats.tflite.variables import StateVariable, VariableTable
from samebits.ir import Quantization, TensorType, Value
from samebits.layers import lstm


@dataclass(frozen=True)
class Complex:
    """A complex tensor. The graph has no such type, so it lasts only while the file is read."""

    real: Value
    imaginary: Value


@dataclass(frozen=True)
class OpenSlice:
    """`x[start:stop]` with a computed bound, and so no shape. Only tensor lists can use it."""

    x: Value
    start: Value | None = None
    stop: Value | None = None


Operand = Value | StateVariable | Complex | OpenSlice

BEFORE_LSTM_STATE = lstm.PARAMETERS.index("norm input")
"""How many of an LSTM's parameters come before its two state operands."""

BOUNDS = {
    "NONE": layers.UNBOUNDED,
    "RELU": layers.RELU,
    "RELU6": layers.Bounds(0.0, 6.0),
    "RELU_N1_TO_1": layers.Bounds(-1.0, 1.0),
    "RELU_0_TO_1": layers.Bounds(0.0, 1.0),
}


@dataclass(frozen=True)
class Reading(ABC):
    """What the subgraphs share while one graph is built. `callers` are those being read."""

    subgraphs: Sequence[StoredSubgraph]
    variables: VariableTable
    budget: NodeBudget
    notices: dict[str, None] = field(default_factory=dict)
    callers: tuple[int, ...] = (0,)

    def subgraph(self, index: int) -> StoredSubgraph:
        return item(self.subgraphs, index, "subgraph")

    @abstractmethod
    def enter(self, index: int, arguments: Sequence[Operand]) -> list[Operand]:
        """Read another subgraph, and return its results."""


@dataclass
class Call:
    """`table` is the operator's `OperatorT`, and `name` is that of its first result."""

    name: str
    table: Any
    subgraph: StoredSubgraph
    reading: Reading
    consumed: set[str] = field(default_factory=set)
    ignores_scales: bool = False

    @cached_property
    def results(self) -> list[TensorType]:
        """The types that the file declares. Their shapes are stale after a resize."""
        require(integers(self.table.outputs), "it has no result")
        return [self.subgraph.type(index) for index in integers(self.table.outputs)]

    @property
    def intermediates(self) -> list[Quantization | None]:
        return [self.subgraph.type(at).quantization for at in integers(self.table.intermediates)]

    @property
    def options(self) -> Any:
        return self.table.builtinOptions or self.table.builtinOptions2

    @property
    def custom_options(self) -> bytes:
        return b"" if self.table.customOptions is None else bytes(self.table.customOptions)

    @property
    def output(self) -> Quantization | None:
        return None if self.ignores_scales else self.results[0].quantization

    def option(self, name: str, default: Any = None) -> Any:
        """Read an option, and mark it as used. `default` applies if there is no options table."""
        self.consumed.add(name)
        if self.options is None and default is not None:
            return default
        require(hasattr(self.options, name), f"it lacks the option {name}")
        return getattr(self.options, name)

    def activation_name(self) -> str:
        return ACTIVATIONS.get(self.option("fusedActivationFunction", 0), "of an unknown kind")

    def activation(self) -> layers.Bounds:
        name = self.activation_name()
        support(name in BOUNDS, f"the fused activation {name}")
        return BOUNDS[name]

    def activated(self, y: Value) -> Value:
        """`y` after the fused activation, for operators whose layer has no clamp of its own."""
        if self.activation_name() == "TANH":
            return layers.Unary("tanh", output=y.quantization)(y)
        if (bounds := self.activation()) == layers.UNBOUNDED:
            return y
        return layers.Clip(activation=bounds, output=y.quantization)(y)

    def is_resized(self, position: int, x: Value) -> bool:
        """Whether an operand differs from its declared shape, other than in the batch size."""
        return x.shape[1:] != integers(self.subgraph.tensor(self.table.inputs[position]).shape)[1:]

    def notice(self, message: str) -> None:
        self.reading.notices[message] = None

    def overwrite(self, position: int, value: Value) -> None:
        """Store `value` in the variable tensor that is the operand at `position`."""
        variable = self.subgraph.variable(self.table.inputs[position])
        require(variable, f"operand {position} must be a variable tensor")
        assert variable is not None
        self.reading.variables.write(variable, value)

    def check_all_consumed(self) -> None:
        if self.options is not None:
            defaults = vars(type(self.options)())
            for name, value in vars(self.options).items():
                ignorable = name in self.consumed or str(value) == str(defaults[name])
                support(ignorable, f"the option {name} = {value}")


Reader = Callable[..., Operand | Counted | Sequence[Operand | Counted]]
READERS: dict[str, Reader] = {}
F = TypeVar("F", bound=Reader)


def reads(name: str) -> Callable[[F], F]:
    """Register `reader(call, *operands)`. Its annotations say what each operand may be.

    An operand that the file leaves out is None.
    """

    def register(reader: F) -> F:
        READERS[name] = reader
        return reader

    return register
