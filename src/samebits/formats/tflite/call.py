"""One operator of a TFLite file, as the function that reads it sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from samebits import layers
from samebits.errors import require, support
from samebits.formats.tflite.schema import ACTIVATIONS
from samebits.ir import Quantization, TensorType, Value

BOUNDS = {
    "NONE": layers.UNBOUNDED,
    "RELU": layers.RELU,
    "RELU6": layers.Bounds(0.0, 6.0),
    "RELU_N1_TO_1": layers.Bounds(-1.0, 1.0),
    "RELU_0_TO_1": layers.Bounds(0.0, 1.0),
}


@dataclass
class Call:
    """`results` are the types that the file declares. Their shapes are stale after a resize."""

    name: str
    results: Sequence[TensorType]
    options: Any
    notices: list[str]
    consumed: set[str] = field(default_factory=set)

    @property
    def output(self) -> Quantization | None:
        return self.results[0].quantization

    def option(self, name: str, default: Any = None) -> Any:
        """`default` stands in where the file has no options table at all."""
        self.consumed.add(name)
        if self.options is None and default is not None:
            return default
        require(hasattr(self.options, name), f"it lacks the option {name}")
        return getattr(self.options, name)

    def activation(self) -> layers.Bounds:
        name = ACTIVATIONS.get(self.option("fusedActivationFunction", 0), "of an unknown kind")
        support(name in BOUNDS, f"the fused activation {name}")
        return BOUNDS[name]

    def check_all_consumed(self) -> None:
        if self.options is not None:
            defaults = vars(type(self.options)())
            for name, value in vars(self.options).items():
                ignorable = name in self.consumed or str(value) == str(defaults[name])
                support(ignorable, f"the option {name} = {value}")


Reader = Callable[..., Value | Sequence[Value]]
READERS: dict[str, Reader] = {}
F = TypeVar("F", bound=Reader)


def reads(name: str) -> Callable[[F], F]:
    """Register `reader(call, *operands)`. An operand that the file leaves out is None."""

    def register(reader: F) -> F:
        READERS[name] = reader
        return reader

    return register
