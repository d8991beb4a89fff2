"""Edits an ONNX file, and remembers which nodes were edited."""

from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .editing import Editor


class OnnxEditor(Editor):
    def __init__(self, path):
        super().__init__()
        self.model = onnx.load(path)
        self.graph = self.model.graph
        self.serial = count()

    def save(self, path):
        onnx.save(self.model, path)

    @property
    def nodes(self):
        return self.graph.node

    def operator(self, node):
        return node.op_type

    def inputs(self, node):
        return [name for name in node.input if name]

    def outputs(self, node):
        return [name for name in node.output if name]

    def names(self, node):
        return {node.name, *node.output}

    def stored(self, name):
        constants = {n.output[0]: n.attribute[0].t for n in self.nodes if n.op_type == "Constant"}
        for graph in (self.model.graph, self.graph):
            constants |= {tensor.name: tensor for tensor in graph.initializer}
        return constants.get(name)

    def is_stored(self, name):
        return self.stored(name) is not None

    def value(self, name):
        return numpy_helper.to_array(self.stored(name))

    def enter(self, node, attribute):
        (self.graph,) = (entry.g for entry in node.attribute if entry.name == attribute)

    def new_constant(self, value):
        name = f"const_{next(self.serial)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        if self.model.ir_version < 4:
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            self.graph.input.append(helper.make_tensor_value_info(name, kind, value.shape))
        return name

    def change(self, node, operand, function):
        """Changes a constant operand for this node alone."""
        name = node.input[operand]
        tensor, value = self.stored(name), self.value(name)
        changed = np.asarray(function(value.copy())).astype(value.dtype)
        if sum(list(reader.input).count(name) for reader in self.nodes) > 1:
            node.input[operand] = self.new_constant(changed)
        else:
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        self.mark(node)

    def set(self, node, **attributes):
        kept = [entry for entry in node.attribute if entry.name not in attributes]
        del node.attribute[:]
        node.attribute.extend(kept + [helper.make_attribute(*item) for item in attributes.items()])
        self.mark(node)

    def rewire(self, node, *inputs):
        node.input[:] = inputs
        self.mark(node)

    def drop(self, node, operand=0):
        """The node passes on one operand, as when a converter skips it."""
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]
        self.rewire(node, node.input[operand])

    def on_input(self, name, *operations):
        """Applies (operator, constant) in turn to an input, before anything reads it."""
        readers, result = self.readers(name), name
        for position, (operator, value) in enumerate(operations):
            inputs, result = [result, self.new_constant(np.float32(value))], f"{name}_{position}"
            self.nodes.insert(position, helper.make_node(operator, inputs, [result], result))
            self.mark(self.nodes[position])
        for reader in readers:
            self.rewire(reader, *(result if read == name else read for read in reader.input))
        self.other_names.add(name)

    def swap_names(self, first, second):
        """The nodes use each of two inputs, or of two outputs, for the other."""
        swapped = {first: second, second: first}
        for node in self.nodes:
            if swapped.keys() & {*node.input, *node.output}:
                node.input[:] = [swapped.get(name, name) for name in node.input]
                node.output[:] = [swapped.get(name, name) for name in node.output]
                self.mark(node)
        self.other_names.update(swapped)
