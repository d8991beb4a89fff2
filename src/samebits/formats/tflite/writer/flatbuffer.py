"""From a graph of built-in operators to the bytes of a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits import tosa
from samebits.content import Content, DistinctPieces, Piece
from samebits.formats.model import SignatureKeys
from samebits.formats.tflite.schema import schema
from samebits.formats.tflite.serialization import AlignedBuffer, pack
from samebits.formats.tflite.writer.blocks import Blockwise
from samebits.formats.tflite.writer.builtin import ABSENT, SIZES, Builtin
from samebits.formats.tflite.writer.recurrent import LSTM
from samebits.formats.tflite.writer.sizes import TfliteSizes
from samebits.formats.tflite.writer.versions import version
from samebits.formats.writing.sizes import FreeShapes, shape_at, with_wildcard
from samebits.ir import DType, Graph, Node, Quantization, Shape, TensorType, Value, constant
from samebits.ir.graph import readers_of
from samebits.ir.sizes import Symbolic, varies
from samebits.layers.blocks import pack_bits

_SIGNATURE = "serving_default"

_TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions)}
_SHARED_TABLES = {
    "pool2d": ("AVERAGE_POOL_2D", "MAX_POOL_2D"),
    "reducer": ("MEAN", "SUM", *(f"REDUCE_{x}" for x in ("ALL", "ANY", "MAX", "MIN", "PROD"))),
    "l2norm": ("L2_NORMALIZATION",),
    "maximumminimum": ("MAXIMUM", "MINIMUM"),
}
_OPTIONS_REPEAT_OPERANDS = ("CAST", "RESHAPE")  # so their options are left out
_ENUMERATIONS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
}


def _type_code(dtype: DType) -> int:
    return int(getattr(schema.TensorType, dtype.storage.name))


def _options_table(code: str) -> str | None:
    shared = (stem for stem, codes in _SHARED_TABLES.items() if code in codes)
    return _TABLES.get(next(shared, code.replace("_", "").lower()) + "options")


def _option(name: str, value: Any) -> Any:
    if isinstance(value, DType):
        return _type_code(value)
    if isinstance(value, Symbolic):  # an option holds a number, which fixes the size
        return int(value)
    return getattr(_ENUMERATIONS[name], value) if name in _ENUMERATIONS else value


def _entries(keys: Mapping[str, str], tensors: Mapping[str, int]) -> list[Any]:
    """Several keys may stand for one tensor. An input that was frozen has no tensor."""
    return [schema.TensorMapT(key, tensors[name]) for key, name in keys.items() if name in tensors]


class TfliteBuilder:
    """`tensors` has the index of each value of the main subgraph, and `operators` their counts."""

    def __init__(self, graph: Graph, signatures: Sequence[SignatureKeys], free: FreeShapes | None):
        self.nominal = free.nominal if free else ()
        self.key = signatures[0].key if signatures else _SIGNATURE
        self.operators: Counter[str] = Counter()
        self._codes: dict[tuple[str, int], int] = {}
        self._buffers = DistinctPieces()
        self.buffer(b"")  # the schema keeps the first one empty
        self._subgraphs: list[Any] = []
        main = self.new_subgraph("main")
        main.declare_inputs(graph.inputs)
        main.read_state(graph)
        main.compute(graph)
        main.declare_outputs(graph.outputs)
        if free:  # LiteRT runs every operator, even one whose result nothing reads
            main.sizes.write_check(free, graph.results)
        main.write_state()  # after the check, so that a run which fails it leaves the state alone
        self.tensors = main.tensors
        inputs = dict(zip(graph.inputs, main.table.inputs))
        outputs = dict(zip(graph.outputs, main.table.outputs))
        own = SignatureKeys(_SIGNATURE, {x: x for x in inputs}, {y: y for y in outputs})
        self._signatures = [
            schema.SignatureDefT(_entries(s.inputs, inputs), _entries(s.outputs, outputs), s.key)
            for s in signatures or [own]
        ]

    def new_subgraph(self, name: str) -> _SubgraphBuilder:
        subgraph = _SubgraphBuilder(self, name, len(self._subgraphs))
        self._subgraphs.append(subgraph.table)
        return subgraph

    def region(self, graph: Graph, name: str, carries: bool = False) -> int:
        subgraph = self.new_subgraph(f"{name}_{len(self._subgraphs)}")
        subgraph.declare_inputs({f"argument_{at}": x for at, x in enumerate(graph.parameters)})
        subgraph.compute(graph)
        subgraph.declare_outputs({f"result_{at}": y for at, y in enumerate(graph.results)}, carries)
        return subgraph.index

    def code(self, name: str, version: int) -> int:
        self.operators[name] += 1
        return self._codes.setdefault((name, version), len(self._codes))

    def buffer(self, content: Piece) -> int:
        return self._buffers.number(content)

    def pack(self) -> Content:
        model = schema.ModelT(3, [], self._subgraphs, "samebits", [schema.BufferT()])
        model.buffers += map(AlignedBuffer, self._buffers.pieces[1:])
        model.signatureDefs = self._signatures
        for name, needed in self._codes:
            number = getattr(schema.BuiltinOperator, name)
            old = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            model.operatorCodes.append(schema.OperatorCodeT(old, None, needed, number))
        return pack(model)


class _SubgraphBuilder:
    def __init__(self, file: TfliteBuilder, name: str, index: int):
        self.file, self.index = file, index
        self.table = schema.SubGraphT([], [], [], [], name)
        self.tensors: dict[Value, int] = {}
        self._names: dict[str, int] = {}
        self._constants: dict[tuple[TensorType, int], int] = {}
        self._updates: dict[int, Value] = {}  # by the tensor that holds the variable's handle

    def declare_inputs(self, inputs: Mapping[str, Value]) -> None:
        for name, x in inputs.items():
            self.tensors[x] = self._new_tensor(x.type, name)
            self.table.inputs.append(self.tensors[x])
        self.sizes = TfliteSizes(inputs, self._tensor, self._emit_on_sizes)

    def declare_outputs(self, outputs: Mapping[str, Value], carries: bool = False) -> None:
        """Each output gets a tensor of its own.

        With `carries`, for a loop's body, an input that is returned unchanged needs no copy.
        """
        for position, (name, y) in enumerate(outputs.items()):
            index = self._tensor(y)
            passed_on = carries and self.table.inputs[position : position + 1] == [index]
            if passed_on or (self._names.get(name) == index and y.data is None):
                self.table.outputs.append(index)
                continue
            if y.data is not None or index in self.table.inputs + self.table.outputs:
                index = self._copy(index, y.type, name)
            self._rename(index, name)
            self.table.outputs.append(index)

    def compute(self, graph: Graph) -> None:
        readers = readers_of(graph)
        for node in graph.nodes:
            operands = [self._tensor(x) for x in node.inputs]
            if isinstance(node.op, tosa.Annotate):
                self.tensors[node.output] = self._annotated(node, graph, readers)
                continue
            if isinstance(node.op, Builtin) and node.op.code == SIZES:
                values = node.op.options["values"]
                self.tensors[node.output] = self.sizes.tensor(values, node.output.shape)
                continue
            source = node.sources[-1] if node.sources else "tensor"
            for y in node.outputs:
                name = y.label.name if y.label else f"{source}/{node.op.name.lower()}"
                self.tensors[y] = self._new_tensor(y.type, name)
            results = [self.tensors[y] for y in node.outputs]
            code, options = self._operator(node)
            self._emit(code, operands, results, options, version(node))
            if isinstance(node.op, Builtin) and node.op.intermediates:
                self.table.operators[-1].intermediates = [
                    self._new_tensor(TensorType(q.dtype if q else DType.FLOAT32, (0,), q), "inner")
                    for q in node.op.intermediates
                ]

    def read_state(self, graph: Graph) -> None:
        in_place = {x for node in graph.nodes if node.op.name == LSTM for x in node.inputs}
        states = [s for s in graph.states if s.value is not s.update or s.value not in in_place]
        for state in graph.states:
            self.tensors[state.value] = index = self._new_tensor(state.value.type, state.name)
            self.table.tensors[index].isVariable = state not in states
        if not states:
            return
        names = Counter(state.name for state in states)
        setup = self.file.new_subgraph("initial_state")
        self._emit("CALL_ONCE", [], [], {"initSubgraphIndex": setup.index})
        for position, state in enumerate(states):
            # Signatures share a resource variable by its name. A variable tensor is private.
            is_named = names[state.name] == 1 and not state.is_variable_tensor
            key = state.name if is_named else f"{self.file.key}:{position}:{state.name}"
            initial = Value(state.value.type, data=state.initial)
            setup._emit("ASSIGN_VARIABLE", [setup._handle(key), setup._tensor(initial)], [])
            self._emit("READ_VARIABLE", [handle := self._handle(key)], [self.tensors[state.value]])
            if state.update is not state.value:
                self._updates[handle] = state.update

    def write_state(self) -> None:
        for handle, update in self._updates.items():
            self._emit("ASSIGN_VARIABLE", [handle, self._tensor(update)], [])

    def _handle(self, key: str) -> int:
        index = self._new_tensor(TensorType(DType.INT32, ()), "variable")
        self.table.tensors[index].type = schema.TensorType.RESOURCE
        self._emit("VAR_HANDLE", [], [index], {"container": "", "sharedName": key})
        return index

    def _operator(self, node: Node) -> tuple[str, Mapping[str, Any]]:
        match op := node.op:
            case tosa.CondIf():
                return "IF", {
                    "thenSubgraphIndex": self.file.region(op.then, "then"),
                    "elseSubgraphIndex": self.file.region(op.otherwise, "else"),
                }
            case tosa.WhileLoop():
                return "WHILE", {
                    "condSubgraphIndex": self.file.region(op.condition, "condition"),
                    "bodySubgraphIndex": self.file.region(op.body, "body", carries=True),
                }
        assert isinstance(op, Builtin), node
        return op.code, op.options

    def _annotated(self, node: Node, graph: Graph, readers: Mapping[Value, list[Node]]) -> int:
        """The tensor for a change of scale: a copy, unless only casts see it without a scale."""
        (x,), y = node.inputs, node.output
        index = self.tensors[x]
        if y.quantization is None:
            leaves_region = self.index and y in graph.results
            if not leaves_region and all(n.op.name == "CAST" for n in readers.get(y, ())):
                return index
        elif x.op and x.op.name == "CAST" and readers[x] == [node]:
            if x not in graph.parameters and x not in graph.results:
                self.table.tensors[index].quantization = _quantization(y.quantization)
                return index
        return self._copy(index, y.type, y.label.name if y.label else "rescaled")

    def _copy(self, index: int, result: TensorType, name: str) -> int:
        copy = self._new_tensor(result, name)
        sizes = with_wildcard(result.shape)
        self._emit("RESHAPE", [index, self.sizes.tensor(sizes, (len(sizes),))], [copy])
        return copy

    def _emit_on_sizes(
        self, code: str, shape: Shape, operands: Sequence[int], name: str = "sizes", **options: Any
    ) -> int:
        result = self._new_tensor(TensorType(DType.INT32, shape), name)
        self._emit(code, operands, [result], options)
        return result

    def _emit(
        self,
        code: str,
        operands: Sequence[int],
        results: Sequence[int],
        options: Mapping[str, Any] | None = None,
        version: int = 1,
    ) -> None:
        operator = schema.OperatorT(self.file.code(code, version), list(operands), list(results))
        if (table := _options_table(code)) and code not in _OPTIONS_REPEAT_OPERANDS:
            fields = {name: _option(name, value) for name, value in (options or {}).items()}
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")(**fields)
        self.table.operators.append(operator)

    def _tensor(self, x: Value) -> int:
        if x is ABSENT:
            return -1
        if isinstance(x, Blockwise):
            return self._blockwise(x)
        if x.data is None:
            return self.tensors[x]
        data = pack_bits(x.data.ravel(), 4) if x.dtype is DType.INT4 else x.data
        buffer = self.file.buffer(data)
        if (key := (x.type, buffer)) not in self._constants:
            name = x.label.name if x.label else f"constant_{len(self._constants)}"
            self._constants[key] = self._new_tensor(x.type, name, buffer)
            if x.dtype is DType.INT4:
                self.table.tensors[-1].type = schema.TensorType.INT4
        return self._constants[key]

    def _blockwise(self, x: Blockwise) -> int:
        type_name, content, scales, zero_points = x.parts()
        details = schema.BlockwiseQuantizationT(
            self._tensor(constant(scales)),
            self._tensor(constant(zero_points)) if zero_points.any() else -1,
            x.block[-1],
            list(x.block) if x.has_block_shape else None,
        )
        name = x.label.name if x.label else "weights"
        index = self._new_tensor(x.type, name, self.file.buffer(content))
        tensor = self.table.tensors[index]
        tensor.type = getattr(schema.TensorType, type_name)
        tensor.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
        )
        return index

    def _new_tensor(self, kind: TensorType, name: str, buffer: int = 0) -> int:
        index = len(self.table.tensors)
        shape = np.array(shape_at(kind.shape, self.file.nominal), np.int32)
        name = self._free_name(name, index)
        tensor = schema.TensorT(shape, _type_code(kind.dtype), buffer, name, hasRank=True)
        if varies(kind.shape):
            tensor.shapeSignature = [-1 if varies(size) else int(size) for size in kind.shape]
        tensor.quantization = kind.quantization and _quantization(kind.quantization)
        self.table.tensors.append(tensor)
        return index

    def _free_name(self, wanted: str, index: int) -> str:
        while wanted in self._names:
            wanted = f"{wanted}_{index}"
        self._names[wanted] = index
        return wanted

    def _rename(self, index: int, name: str) -> None:
        holder = self._names.get(name, index)
        if holder in self.table.inputs and holder != index:
            return  # the signature still has the name
        if holder != index:
            self.table.tensors[holder].name = self._free_name(name, holder)
        self.table.tensors[index].name, self._names[name] = name, index


def _quantization(q: Quantization) -> Any:
    return schema.QuantizationParametersT(
        scale=np.array(q.scales, np.float32),
        zeroPoint=np.array(q.zero_points, np.int64),
        quantizedDimension=q.axis or 0,
    )
