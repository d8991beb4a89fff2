"""What every reader provides, and the pieces that readers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, NamedTuple

from samebits.errors import (
    ConstantCheckError,
    InputError,
    InvalidModelError,
    UnsupportedError,
    require,
    support,
)
from samebits.errors.advice import advice
from samebits.formats.snapshot import Snapshot
from samebits.ir import (
    Array,
    DType,
    Graph,
    Label,
    Node,
    Shape,
    TensorInfo,
    TensorType,
    Value,
    constant,
    sources,
)
from samebits.ir.graph import nodes_between

MAX_SHAPE_ELEMENTS = 64  # an input that determines a shape is small; a larger one is data


class SignatureKeys(NamedTuple):
    """A TFLite signature: its own key, and the name of the input or output for each key in it."""

    key: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Model(ABC):
    """A parsed file. It becomes a graph once the shapes of its inputs are known."""

    format: ClassVar[str]

    default_numerics: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    aliases: Mapping[str, str] = {}
    """Other accepted names for inputs and outputs."""
    signatures: Sequence[SignatureKeys] = ()
    repeated_outputs: Sequence[str] = ()
    """Names that the file lists more than once. Each is one output, at its first position."""
    resizable: Mapping[str, frozenset[int]] = {}
    """Axes of inputs that have a declared size, but accept any."""
    external: Snapshot = Snapshot()
    """Other files that hold part of the model."""

    binary: bytes | None = None
    """For a file in a text format: the model as other runtimes need it."""

    @property
    def dependencies(self) -> Sequence[Path]:
        return self.external.paths

    @abstractmethod
    def build(self, inputs: Mapping[str, Value]) -> Graph:
        """The canonical model graph, given a value for each input. Constants are not inputs."""

    @abstractmethod
    def operator_names(self) -> Iterable[str]:
        """One for each node in the file, as its format spells it. This needs no shapes."""

    def check_interface(self) -> None:  # noqa: B027
        """Refuse inputs and outputs that the back ends cannot hold, whatever their shapes."""

    @property
    def extensible(self) -> bool:
        """Whether users' code could change what the model means. If not, it has no fingerprint."""
        return False

    def fingerprint(self, shapes: Mapping[str, Shape], constants: Mapping[str, Array]) -> str:
        """Identifies whatever decides the graph, besides these arguments and the model's files."""
        return ""

    def read(
        self,
        shapes: Mapping[str, Shape] | None = None,
        constants: Mapping[str, Array] | None = None,
    ) -> Graph:
        """The model graph for these input shapes, with the inputs in `constants` frozen."""
        inputs = self.input_values(shapes, constants)
        try:
            graph = self.build(inputs)
        except NeedsValuesError as needed:
            for name in needed.names:  # state and what a loop carries have names too
                support(
                    name in inputs and inputs[name].data is None,
                    f"the model's shapes depend on {name!r}, which changes as it runs. "
                    "Export it with fixed shapes.",
                )
            raise
        _refuse_failing_constants(graph.nodes)
        return graph

    def input_values(
        self, shapes: Mapping[str, Shape] | None, constants: Mapping[str, Array] | None
    ) -> dict[str, Value]:
        self.check_interface()
        inputs = {}
        for info in self.inputs:
            if constants and info.name in constants:
                value = constant(constants[info.name], DType.of(info.dtype), info.quantization)
            elif (shape := (shapes or {}).get(info.name, info.static_shape)) is not None:
                value = Value(TensorType(DType.of(info.dtype), shape, info.quantization))
            else:
                raise InputError(
                    f"input {info.name!r} is {info}, which leaves its shape open. "
                    + advice("give it with --shape NAME=1x2x3")
                )
            value.set_label(Label(info.name))
            inputs[info.name] = value
        return inputs


class NeedsValuesError(InputError):
    """The graph cannot be built until the values of these inputs are known."""

    def __init__(self, names: Sequence[str]):
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model's shapes depend on {listed}. " + advice("freeze with --const NAME=VALUE")


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _refuse_failing_constants(nodes: Iterable[Node]) -> None:
    """A check that a constant fails would end every run, so say so at once."""
    from samebits.tosa import Check  # a cached program starts without the operators

    for node in nodes:
        if isinstance(node.op, Check) and (data := node.inputs[1].data) is not None:
            if error := node.op.failure(data):
                raise ConstantCheckError(
                    f"{error.finding} The value is a constant, or follows from the inputs' shapes "
                    "or from a frozen input. Correct those, or else the model."
                )


def constant_value(value: Value, role: str) -> Array:
    """The contents of an operand that must be known before the model runs."""
    if value.data is not None:
        return value.data
    _refuse_failing_constants(nodes := nodes_between([], [value]))
    ancestors = [value, *(x for node in nodes for x in node.inputs)]
    roots = dict.fromkeys(x for x in ancestors if x.node is None and x.data is None)
    names = [x.label.name for x in roots if x.label and x.type.size <= MAX_SHAPE_ELEMENTS]
    support(names and len(names) == len(roots), f"{role} computed from the input's data")
    raise NeedsValuesError(names)


def constant_integers(value: Value, role: str) -> Shape:
    require(value.dtype.is_integer, f"{role} must be integers, not {value.dtype}")
    return tuple(constant_value(value, role).ravel().tolist())


def constant_integer(value: Value, role: str) -> int:
    require(value.type.size == 1, f"{role} must be one value")
    return constant_integers(value, role)[0]


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return int(axis) % rank


class NodeBudget:
    """Counts the nodes read inside subgraphs, which a small file can multiply without end."""

    def __init__(self, limit: int, refusal: str):
        self._left, self._refusal = limit, refusal

    def spend(self, nodes: int) -> None:
        self._left -= nodes + 1  # an empty subgraph takes time too
        support(self._left >= 0, self._refusal)


class RefusedError(UnsupportedError):
    """Everything unsupported in a graph: `places` lists the source nodes for each feature."""

    def __init__(self, message: str, places: Mapping[str, Sequence[str]] | None = None):
        super().__init__(message)
        self.places = places or {}


class Refusals:
    """Collects everything unsupported in a model, to report it in one message."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = {}

    def add(self, feature: str, place: str) -> None:
        self.places.setdefault(feature, []).append(place)

    @contextmanager
    def reading(self, operator: str, place: str) -> Iterator[None]:
        """Read one source node. If it is refused, the block is left and reading goes on."""
        try:
            with sources(place):
                yield
        except RefusedError as nested:
            for feature, places in nested.places.items():
                self.places.setdefault(feature, []).extend(places)
        except UnsupportedError as error:
            self.add(f"{operator} with {error}", place)
        except InvalidModelError as error:
            raise type(error)(f"{operator} node {place!r} is invalid: {error}") from None

    @property
    def operators(self) -> set[str]:
        return {feature.partition(" with ")[0] for feature in self.places}

    def check(
        self, next_step: str = "Export the model without them, or cut it before the first."
    ) -> None:
        if not self.places:
            return
        lines = [
            f"  {feature}, at {places[0]!r}"
            + (f" and {len(places) - 1} more" if places[1:] else "")
            for feature, places in self.places.items()
        ]
        message = "\n".join(["the model has unsupported parts:", *lines, next_step])
        raise RefusedError(message, self.places)
