"""From a legal graph to a TOSA module."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.content import DistinctPieces
from samebits.errors import support
from samebits.formats.names import Names
from samebits.formats.tosa.module import (
    SHAPE,
    Module,
    TosaBlock,
    TosaOperator,
    TosaTensor,
    signless,
)
from samebits.formats.tosa.specification import SIGNATURES
from samebits.ir import Array, DType, Graph, Node, Value
from samebits.ir.regions import regions_of


def write_module(graph: Graph) -> Module:
    """`graph` must have been through `legalize`."""
    shared = [name for name in graph.outputs if name in graph.inputs]
    for name in shared:
        support(graph.outputs[name] is graph.inputs[name], f"an input and an output named {name!r}")
    names = Names(["main", *graph.inputs, *graph.outputs])
    writer = _BlockWriter(names)
    inputs = [writer.declare(x, name) for name, x in graph.inputs.items()]
    variables = []
    for state in graph.states:
        name, value = names.unique(state.name), state.value
        variables.append(TosaTensor(name, str(value.dtype), value.shape, state.initial))
        writer.emit("VARIABLE_READ", variables[-1:], [writer.declare(value)])
    writer.write(graph)
    for variable, state in zip(variables, graph.states):
        writer.emit("VARIABLE_WRITE", [writer.tensor(state.update)], [variable])
    outputs = [writer.output(y, name) for name, y in graph.outputs.items()]
    return Module(writer.finish("main", inputs, outputs), variables, graph.notices)


def _only_changes_sign(node: Node) -> bool:
    if not isinstance(node.op, tosa.Cast):
        return False
    return signless(node.op.dtype) is signless(node.inputs[0].dtype)


class _BlockWriter:
    """Tensors are named last, so that an output's name can go to the tensor that holds it."""

    def __init__(self, names: Names):
        self.names = names
        self.operators: list[TosaOperator] = []
        self.tensors: dict[Value, TosaTensor] = {}
        self.constants: dict[object, TosaTensor] = {}
        self.distinct = DistinctPieces()

    def declare(self, value: Value, name: str = "") -> TosaTensor:
        self.tensors[value] = TosaTensor(name, str(signless(value.dtype)), value.shape)
        return self.tensors[value]

    def emit(self, name: str, inputs: list[TosaTensor], outputs: list[TosaTensor]) -> TosaOperator:
        self.operators.append(TosaOperator(name, inputs, outputs))
        return self.operators[-1]

    def constant(self, data: Array, dtype: str) -> TosaTensor:
        if (key := (dtype, data.shape, self.distinct.number(data))) not in self.constants:
            self.constants[key] = TosaTensor("", dtype, data.shape, data)
            self.emit("CONST_SHAPE" if dtype == SHAPE else "CONST", [], [self.constants[key]])
        return self.constants[key]

    def numbers(self, numbers: ArrayLike, dtype: DType) -> TosaTensor:
        stored = signless(dtype)
        return self.constant(np.ravel(numbers).astype(stored.numpy), str(stored))

    def sizes(self, sizes: ArrayLike) -> TosaTensor:
        return self.constant(np.ravel(sizes).astype(np.int64), SHAPE)

    def tensor(self, value: Value) -> TosaTensor:
        if value.data is None:
            return self.tensors[value]
        return self.constant(value.data, str(value.dtype))

    def output(self, value: Value, name: str) -> TosaTensor:
        tensor = self.tensor(value)
        if tensor.data is not None or tensor.name not in ("", name):
            original, tensor = tensor, TosaTensor("", tensor.dtype, tensor.shape)
            self.emit("IDENTITY", [original], [tensor])
        tensor.name = name
        return tensor

    def finish(self, name: str, inputs: list[TosaTensor], outputs: list[TosaTensor]) -> TosaBlock:
        # A reshape or transpose shares its operand's label. The last one has the source's layout.
        for value, tensor in reversed(self.tensors.items()):
            if value.label and value.label.name and not tensor.name:
                tensor.name = self.names.unique(value.label.name)
        for operator in self.operators:
            for tensor in operator.outputs:
                tensor.name = tensor.name or self.names.unique(operator.name.lower())
        return TosaBlock(name, inputs, outputs, self.operators)

    def region(self, graph: Graph, title: str) -> TosaBlock:
        writer, unique = _BlockWriter(self.names), self.names.unique
        inputs = [writer.declare(x, unique("argument")) for x in graph.parameters]
        writer.write(graph)
        outputs = [writer.output(y, unique("result")) for y in graph.results]
        return writer.finish(unique(title), inputs, outputs)

    def write(self, graph: Graph) -> None:
        for node in graph.nodes:
            if _only_changes_sign(node):
                self.tensors[node.output] = self.tensor(node.inputs[0])
                continue
            inputs, attributes = self.operands(node), self.attributes(node)
            operator = self.emit(node.op.name, inputs, [self.declare(y) for y in node.outputs])
            operator.attributes, operator.sources = attributes, node.sources

    def operands(self, node: Node) -> list[TosaTensor]:
        op, values, y = node.op, node.inputs, node.outputs[0]
        x = values[0]

        def followed_by(*constants: TosaTensor, count: int | None = None) -> list[TosaTensor]:
            return [*map(self.tensor, values[:count]), *constants]

        def zero_points(numbers: Sequence[int], of: Sequence[Value]) -> list[TosaTensor]:
            return [self.numbers(number, value.dtype) for number, value in zip(numbers, of)]

        match op:
            case tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv():
                return followed_by(*zero_points((op.input_zp, op.weight_zp), values))
            case tosa.MatMul():
                return followed_by(*zero_points((op.a_zp, op.b_zp), values))
            case tosa.AvgPool() | tosa.Negate():
                return followed_by(*zero_points((op.input_zp, op.output_zp), (x, y)))
            case tosa.Mul():
                return followed_by(self.numbers(op.shift, DType.INT8))
            case tosa.Table():
                return followed_by(self.numbers(op.table, x.dtype))
            case tosa.Rescale():
                factors = np.broadcast_arrays(*(np.asarray(value.data) for value in values[1:]))
                ends = zero_points((op.input_zp, op.output_zp), (x, y))
                scaling = (self.numbers(part, DType.of(part.dtype)) for part in factors)
                return followed_by(*scaling, *ends, count=1)
            case tosa.Pad():
                fill = self.numbers(np.asarray(values[1].data), x.dtype)
                return followed_by(self.sizes(op.padding), fill, count=1)
            case tosa.Reshape():
                return followed_by(self.sizes(op.shape))
            case tosa.Slice():
                return followed_by(self.sizes(op.start), self.sizes(op.size))
            case tosa.Tile():
                return followed_by(self.sizes(op.multiples))
            case tosa.Resize(rows, columns):
                return followed_by(
                    self.sizes([rows.unit, rows.step, columns.unit, columns.step]),
                    self.sizes([rows.offset, columns.offset]),
                    self.sizes([rows.border(x.shape[1]), columns.border(x.shape[2])]),
                )
        return followed_by()

    def attributes(self, node: Node) -> dict[str, Any]:
        names = SIGNATURES[node.op.name].attributes
        if regions := regions_of(node.op):
            return {name: self.region(graph, name) for name, graph in zip(names, regions.values())}
        return {name: _attribute(name, node) for name in names}


def _attribute(name: str, node: Node) -> object:
    op: Any = node.op
    x, y = node.inputs[0], node.outputs[0]
    match name:
        case "stride" | "dilation":
            return tuple(getattr(getattr(op, "window", op), name))
        case "pad" | "out_pad":
            return tuple(itertools.chain(*getattr(op, "window", op).padding))
        case "acc_type":
            return "float32" if y.dtype.is_float else "int48" if y.dtype is DType.INT48 else "int32"
        case "local_bound":
            return False
        case "nan_mode":
            return "IGNORE" if op.ignore_nan else "PROPAGATE"
        case "min_val" | "max_val":
            low, high = op.bounds(x.dtype)
            with np.errstate(over="ignore"):
                return x.dtype.numpy.type(low if name == "min_val" else high).item()
        case "perms":
            return op.perm
        case "mode":
            return "BILINEAR" if op.bilinear else "NEAREST"
        case "scale32":
            return node.inputs[1].dtype is DType.INT32
        case "rounding_mode":
            return "DOUBLE_ROUND" if op.double_round else "SINGLE_ROUND"
        case "per_channel":
            return any(factor.type.size > 1 for factor in node.inputs[1:])
        case "input_unsigned":
            return not x.dtype.is_signed
        case "output_unsigned":
            return not y.dtype.is_signed
    return getattr(op, name)
