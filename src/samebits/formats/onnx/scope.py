"""Reading the nodes of one ONNX graph or function body, in terms of the values around it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import samebits.formats.onnx.operators  # noqa: F401  (fills the registry)
from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.formats.onnx import functions, registry, structure
from samebits.formats.onnx.custom import CustomOperator
from samebits.formats.onnx.functions import MAX_NESTED_NODES, TOO_MANY_NODES, Functions
from samebits.formats.onnx.operands import Operand, optional_tensors, tensor_of
from samebits.formats.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)
from samebits.formats.onnx.registry import Context, OnnxGraph, Reader
from samebits.formats.onnx.structure import node_name, ordered, qualified
from samebits.formats.onnx.tensors import Tensors
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.loops import NodeBudget
from samebits.formats.ops.random import Generator, Stream
from samebits.formats.refusals import Refusals
from samebits.formats.staging import DataSizeError, staged
from samebits.ir import Label, Value

Definition = Reader | CustomOperator | FunctionProto | functions.StandardFunction
MAX_DEPTH = 40  # of subgraphs and function calls within each other
_ATTRIBUTE_FIELDS = {"float": "f", "int": "i", "string": "s", "tensor": "t", "graph": "g"}
_ATTRIBUTE_FIELDS |= {"type_proto": "tp"}  # the others are named as their types are


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {structure.domain_of(entry.domain): entry.version for entry in imports}


@dataclass(frozen=True)
class Environment:
    """What a subgraph inherits. Inside a function, `caller` is the name of the calling node."""

    tensors: Tensors
    opsets: Mapping[str, int]
    functions: Functions
    custom: Mapping[str, CustomOperator]
    expansions: hashlib._Hash = field(default_factory=hashlib.sha256)
    budget: NodeBudget = field(default_factory=lambda: NodeBudget(MAX_NESTED_NODES, TOO_MANY_NODES))
    attributes: Mapping[str, AttributeProto | OnnxGraph] = field(default_factory=dict)
    stream: Stream = field(default_factory=lambda: Stream(Generator()))
    caller: str | None = None
    depth: int = 0


class Scope:
    def __init__(
        self,
        environment: Environment,
        values: Mapping[str, Operand | None],
        graph: GraphProto | None = None,
        parent: Scope | None = None,
    ):
        support(environment.depth <= MAX_DEPTH, f"more than {MAX_DEPTH} levels of nesting")
        self._environment, self._parent = environment, parent
        self._initializers = structure.initializers(graph) if graph else {}
        self.values = dict(values)
        self.counted: dict[str, Counted] = {}
        self.refusals = Refusals()
        self.unknown: set[str] = set()
        """The names of the results of refused nodes, and of whatever depends on them."""

    @property
    def expansions(self) -> str:
        """A digest of everything that custom operators have built so far."""
        return self._environment.expansions.hexdigest()

    @property
    def generator(self) -> Generator:
        return self._environment.stream.generator

    def _stream(self, node: NodeProto) -> Stream:
        """Nodes need no names, but the names of their results are unique in a graph."""
        return self._environment.stream.within(str(next(filter(None, node.output), "")))

    def walk(self, nodes: Iterable[NodeProto]) -> None:
        """Read `nodes`, which are in order. Reading goes on after a refusal, to find them all."""
        for node in nodes:
            kind = qualified(node.domain, node.op_type)
            location = self._environment.caller or node_name(node)
            ready = not self.unknown or self.unknown.isdisjoint(structure.operands_of(node))
            if (reader := self._reader(kind, node)) is None:
                self.refusals.add(kind, location)
            elif ready:
                with self.refusals.reading(kind, location):
                    self._read(node, reader)
                    continue
            elif callable(reader):
                with self.refusals.reading(kind, location):
                    registry.check_node(reader, self._attributes(node, node.attribute))
            self.unknown.update(filter(None, node.output))

    def results(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Operand]:
        """Read a subgraph or the body of a function."""
        self._environment.budget.spend(len(nodes))
        with staged(False):
            self.walk(ordered(nodes, outputs))
            self.refusals.check()
        return [self.required(name) for name in outputs]

    def required(self, name: str) -> Operand:
        if (value := self._operand(name)) is None:
            raise InvalidModelError(f"nothing computes the tensor {name!r}")
        return value

    def _operand(self, name: str) -> Operand | None:
        if name in self.values or not name:
            return self.values.get(name)
        if name in self.counted:
            raise DataSizeError("an operand whose shape depends on the data")
        if name in self._initializers:
            self.values[name] = self._environment.tensors.operand(self._initializers[name])
            return self.values[name]
        if self._parent is None:
            raise InvalidModelError(f"nothing computes the tensor {name!r}")
        return self._parent._operand(name)

    def _opset(self, node: NodeProto) -> int:
        return self._environment.opsets.get(structure.domain_of(node.domain), 1)

    def _reader(self, kind: str, node: NodeProto) -> Definition | None:
        opset = self._opset(node)
        return (
            self._environment.custom.get(kind)
            or self._environment.functions.get((kind, node.overload))
            or registry.find_reader(kind, opset)
            or functions.standard_function(structure.domain_of(node.domain), node.op_type, opset)
        )

    def _read(self, node: NodeProto, reader: Definition) -> None:
        operands = [self._operand(name) for name in node.input]
        while operands and operands[-1] is None:
            operands.pop()
        try:
            results = self._results_of(node, reader, operands)
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            raise InvalidModelError(f"its inputs and attributes do not fit ({error})") from error
        names = list(filter(None, node.output))
        support(all(name in results for name in names), f"{len(node.output)} outputs")
        for name in names:
            if isinstance(y := results[name], Counted):
                self.counted[name] = y
                continue
            self.values[name] = y
            if isinstance(y, Value) and not self._environment.depth:
                y.set_label(Label(name, shape=y.shape))

    def _results_of(
        self, node: NodeProto, reader: Definition, operands: Sequence[Operand | None]
    ) -> Mapping[str, Operand | Counted]:
        attributes, opset = self._attributes(node, node.attribute), self._opset(node)
        if isinstance(reader, functions.StandardFunction):
            plain = _resolved(node, operands, attributes)
            reader = functions.standard_body(
                reader.schema, opset, plain, optional_tensors(operands)
            )
        if isinstance(reader, FunctionProto):
            return self._call(reader, node, operands, attributes)
        decoded = {name: self._decoded(x) for name, x in attributes.items()}
        if isinstance(reader, CustomOperator):
            tensors = optional_tensors(operands)
            expansion = reader.expand(partial(self._apply, node), *tensors, **decoded)
            return dict(zip(node.output, expansion))
        context = Context(opset, len(node.output), self._stream(node))
        found = registry.call_reader(reader, context, operands, decoded)
        return dict(zip(node.output, found))

    def _apply(
        self, caller: NodeProto, node: NodeProto, operands: Mapping[str, Value], opset: int
    ) -> list[Value]:
        """Read one of the nodes that a custom operator expands to."""
        outer = self._environment
        outer.expansions.update(node.SerializeToString() + str(opset).encode())
        for x in operands.values():
            outer.expansions.update(
                str(x.type).encode() + (b"" if x.data is None else x.data.tobytes())
            )
        inner = replace(
            outer,
            opsets={**outer.opsets, "": opset},
            stream=self._stream(caller).within(outer.expansions.hexdigest()),
            caller=outer.caller or node_name(caller),
            depth=outer.depth + 1,
        )
        return list(map(tensor_of, Scope(inner, operands).results([node], node.output)))

    def _attributes(
        self, node: NodeProto, given: Iterable[AttributeProto]
    ) -> dict[str, AttributeProto | OnnxGraph]:
        """A node's attributes by name, with references to those of the calling node resolved."""
        found: dict[str, AttributeProto | OnnxGraph] = {}
        for attribute in given:
            if reference := attribute.ref_attr_name:
                if reference in self._environment.attributes:
                    found[attribute.name] = self._environment.attributes[reference]
            elif attribute.HasField("g"):
                found[attribute.name] = self._graph(attribute.g, self._stream(node))
            else:
                found[attribute.name] = attribute
        return found

    def _graph(self, graph: GraphProto, stream: Stream) -> OnnxGraph:
        def condition_slice() -> OnnxGraph | None:
            part = structure.condition_slice(graph)
            return None if part is None else self._graph(part, stream)

        read, budget = partial(self._subgraph, graph), self._environment.budget
        return OnnxGraph(read, len(graph.output), stream, budget, condition_slice)

    def _decoded(self, attribute: AttributeProto | OnnxGraph) -> Any:
        def decoded(item: Any) -> Any:
            if isinstance(item, TensorProto | SparseTensorProto):
                return self._environment.tensors.operand(item)
            return item.decode(errors="replace") if isinstance(item, bytes) else item

        if isinstance(attribute, OnnxGraph):
            return attribute
        require(attribute.type, f"its attribute {attribute.name} has no type")
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        value = getattr(attribute, _ATTRIBUTE_FIELDS.get(kind, kind))
        return tuple(map(decoded, value)) if kind.endswith("s") else decoded(value)

    def _subgraph(
        self, graph: GraphProto, arguments: Sequence[Operand], stream: Stream
    ) -> list[Operand]:
        constants = structure.initializers(graph)
        names = [x.name for x in graph.input]
        if len(names) != len(arguments):
            names = [name for name in names if name not in constants]
        require(len(names) == len(arguments), f"its subgraph must take {len(arguments)} inputs")
        inner = replace(self._environment, stream=stream, depth=self._environment.depth + 1)
        scope = Scope(inner, dict(zip(names, arguments)), graph, self)
        results = scope.results(graph.node, [y.name for y in graph.output])
        return [tosa.annotate(y, None) if isinstance(y, Value) else y for y in results]

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        operands: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto | OnnxGraph],
    ) -> dict[str, Operand]:
        require(len(operands) <= len(function.input), "it has too many inputs")
        outer = self._environment
        inner = replace(
            outer,
            opsets={**outer.opsets, **opsets_of(function.opset_import)},
            attributes={**self._attributes(node, function.attribute_proto), **attributes},
            stream=self._stream(node),
            caller=outer.caller or node_name(node),
            depth=outer.depth + 1,
        )
        scope = Scope(inner, dict.fromkeys(function.input) | dict(zip(function.input, operands)))
        wanted = {name: formal for name, formal in zip(node.output, function.output) if name}
        return dict(zip(wanted, scope.results(function.node, list(wanted.values()))))


def _resolved(
    node: NodeProto,
    operands: Sequence[Operand | None],
    attributes: Mapping[str, AttributeProto | OnnxGraph],
) -> NodeProto:
    """`node` with the operands and attributes that it has in this call of its function."""
    names = [name if x else "" for name, x in zip(node.input, operands)]
    plain = NodeProto(op_type=node.op_type, input=names, output=node.output)
    for name, attribute in attributes.items():
        if isinstance(attribute, OnnxGraph):
            raise UnsupportedError(f"the subgraph {name}")
        plain.attribute.append(attribute)
        plain.attribute[-1].name = name
    return plain
