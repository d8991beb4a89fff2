"""Edits a TFLite file through the FlatBuffer object API, and remembers which nodes were edited."""

import copy

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .editing import Editor

OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in ("float32", "float16", "int32", "int64", "int16", "int8", "uint8")
}


def indices(vector):
    return [] if vector is None else [int(index) for index in vector]


class TfliteEditor(Editor):
    def __init__(self, path):
        super().__init__()
        data = path.read_bytes()
        self.model = schema.ModelT.InitFromPackedBuf(data, 0)
        for buffer in self.model.buffers:
            if buffer.offset > 1:  # stored after the FlatBuffer
                buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        self.graph = self.model.subgraphs[0]

    def save(self, path):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())

    @property
    def nodes(self):
        return self.graph.operators

    def operator(self, node):
        code = self.model.operatorCodes[node.opcodeIndex]
        return OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def inputs(self, node):
        return [index for index in indices(node.inputs) if index >= 0]

    def outputs(self, node):
        return indices(node.outputs)

    def ports(self):
        """The inputs and outputs of this subgraph's signatures."""
        return [
            port
            for signature in self.model.signatureDefs or []
            if self.model.subgraphs[signature.subgraphIndex] is self.graph
            for port in (*signature.inputs, *signature.outputs)
        ]

    def tensor_names(self, index):
        aliases = [port.name for port in self.ports() if port.tensorIndex == index]
        return {name.decode() for name in (self.graph.tensors[index].name, *aliases)}

    def names(self, node):
        return set().union(*map(self.tensor_names, self.outputs(node)))

    def is_stored(self, index):
        return self.model.buffers[self.graph.tensors[index].buffer].data is not None

    def enter(self, subgraph):
        self.graph = self.model.subgraphs[subgraph]

    def operand(self, node, position):
        return self.graph.tensors[node.inputs[position]]

    def value(self, tensor):
        data = bytes(self.model.buffers[tensor.buffer].data)
        return np.frombuffer(data, TYPES[tensor.type]).reshape(indices(tensor.shape)).copy()

    def new_buffer(self, value):
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        return len(self.model.buffers) - 1

    def new_tensor(self, like, suffix):
        tensor = copy.deepcopy(like)
        tensor.name += suffix
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def change(self, node, position, function, everywhere=False):
        """Changes a constant operand, for this node alone unless `everywhere`."""
        inputs = indices(node.inputs)
        if not everywhere and len(self.readers(inputs[position])) > 1:
            inputs[position] = self.new_tensor(self.operand(node, position), b"_1")
        self.rewire(node, *inputs)
        tensor = self.operand(node, position)
        value = self.value(tensor)
        tensor.buffer = self.new_buffer(np.asarray(function(value)).astype(value.dtype))

    def set(self, node, **options):
        for name, value in options.items():
            getattr(node.builtinOptions, name)  # a misspelt option must not pass
            setattr(node.builtinOptions, name, value)
        self.mark(node)

    def rewire(self, node, *inputs):
        node.inputs = indices(inputs)
        self.mark(node)

    def replace(self, node, operator, options=None):
        """Makes the node another operator. `options` names its table, which gets its defaults."""
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, operator)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        self.model.operatorCodes.append(code)
        node.opcodeIndex = len(self.model.operatorCodes) - 1
        node.builtinOptions = getattr(schema, f"{options}T")() if options else None
        node.builtinOptionsType = getattr(schema.BuiltinOptions, options or "NONE")
        self.mark(node)

    def drop(self, node):
        """Its readers read its first operand instead."""
        self.nodes.remove(node)
        (result,) = self.outputs(node)
        for reader in self.readers(result):
            self.rewire(reader, *(node.inputs[0] if i == result else i for i in reader.inputs))

    def scale_input(self, factor):
        source = int(self.graph.inputs[0])
        readers = self.readers(source)
        result, constant = (self.new_tensor(self.graph.tensors[source], s) for s in (b"_1", b"_2"))
        tensor = self.graph.tensors[constant]
        tensor.shape, tensor.shapeSignature = [1], None
        tensor.buffer = self.new_buffer(np.float32([factor]))
        node = schema.OperatorT()
        node.inputs, node.outputs = [source, constant], [result]
        self.replace(node, "MUL", "MulOptions")
        self.nodes.insert(0, node)
        for reader in readers:
            self.rewire(reader, *(result if index == source else index for index in reader.inputs))
        self.other_names |= self.tensor_names(source)

    def swap_names(self, *names):
        """Two inputs, or two outputs, get each other's name in the signature and in the graph."""
        first, second = (port for port in self.ports() if port.name.decode() in names)
        first.tensorIndex, second.tensorIndex = second.tensorIndex, first.tensorIndex
        a, b = (self.graph.tensors[port.tensorIndex] for port in (first, second))
        a.name, b.name = b.name, a.name
        for index in (first.tensorIndex, second.tensorIndex):
            self.other_names |= self.tensor_names(index)
            self.mark(*self.readers(index))
