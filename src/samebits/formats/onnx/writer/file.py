"""The nodes, constants and names of an ONNX graph that is being written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from samebits.formats.names import Names
from samebits.formats.onnx.new_tensors import NewTensors
from samebits.formats.onnx.writer.sizes import OnnxSizes, dimensions
from samebits.formats.refusals import Refusals
from samebits.formats.writing.sizes import with_wildcard
from samebits.ir import Array, DType, Graph, Node, Shape, TensorType, Value
from samebits.ir.graph import nodes_between
from samebits.ir.sizes import varies
from samebits.ir.types import as_array
from samebits.layers import BlockQuantized

Operand = Value | str
"""A value, which is written when it is first needed, or a tensor's name. "" is an absent one."""

_OLDEST_OPSET = 19
_WORTH_A_NODE = 256  # elements. A smaller constant saves less than a node that expands it costs


def element_type(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy))


def declared(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
    kind = element_type(tensor.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, dimensions(tensor.shape))


class OnnxBuilder:
    """`tensors` maps each value to the tensor that stores it. New nodes are named after `source`.

    `nodes` are those of the graph or subgraph that is being written. Constants and sizes always go
    to the main graph, where every subgraph can read them.
    """

    def __init__(
        self,
        graph: Graph,
        write_node: Callable[[OnnxBuilder, Node], None],
        write_blocks: Callable[[OnnxBuilder, BlockQuantized], str],
    ):
        self._write_node, self._write_blocks = write_node, write_blocks
        self.nodes = self._main = list[onnx.NodeProto]()
        self.initializers: list[onnx.TensorProto] = []
        self.weights, self.refusals = NewTensors(), Refusals()
        self.sizes = OnnxSizes(graph.inputs, self._add_to_main, self.integers)
        self.opsets, self.source = {"": _OLDEST_OPSET}, ""
        self.tensors = {x: name for name, x in graph.inputs.items()}
        self.dequantized: dict[Value, Value] = {}
        self.names, self._node_names = Names([*graph.inputs, *graph.outputs]), Names()
        self._constants: dict[object, str] = {}

    def needs_opset(self, version: int, domain: str = "") -> None:
        self.opsets[domain] = max(self.opsets.get(domain, 0), version)

    def add_many(
        self, results: int, kind: str, *inputs: Operand, name: str = "", **options: Any
    ) -> list[str]:
        """Add a node, and return its outputs' names."""
        operands = list(map(self.stored, inputs))
        while operands and not operands[-1]:
            operands.pop()
        outputs = [self.names.unique(kind) for _ in range(results)]
        # An attribute holds numbers, which fixes any size in it.
        options |= {k: list(map(int, v)) for k, v in options.items() if isinstance(v, list | tuple)}
        is_conversion = kind in ("QuantizeLinear", "DequantizeLinear")
        name = self._node_names.unique(name or (outputs[0] if is_conversion else self.source))
        self.nodes.append(onnx.helper.make_node(kind, operands, outputs, name, **options))
        return outputs

    def add(self, kind: str, *inputs: Operand, **options: Any) -> str:
        return self.add_many(1, kind, *inputs, **options)[0]

    def _add_to_main(self, kind: str, *inputs: Operand, **options: Any) -> str:
        current, self.nodes = self.nodes, self._main
        name = self.add(kind, *inputs, **options)
        self.nodes = current
        return name

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Collects the nodes of this block. Their results are forgotten after it."""
        outer = self.nodes, self.tensors, self.dequantized, self.source
        self.nodes, self.tensors, self.dequantized = [], dict(self.tensors), dict(self.dequantized)
        yield self.nodes
        self.nodes, self.tensors, self.dequantized, self.source = outer

    def stored(self, x: Operand) -> str:
        """The tensor that holds `x`, or its stored integers if it is quantised."""
        if isinstance(x, str):
            return x
        if isinstance(x, BlockQuantized) and x not in self.tensors:
            self.tensors[x] = self._write_blocks(self, x)
        if x not in self.tensors and x.literal is not None:
            return self.constant(x.literal)
        for node in nodes_between(self.tensors.keys(), [x.formula or x]):
            if node.outputs[0] not in self.tensors:
                outer, self.source = self.source, next(iter(node.sources), self.source)
                self._write_node(self, node)
                self.source = outer
        return self.tensors[x.formula or x]

    def value(self, x: Operand, tensor: TensorType) -> Value:
        """A value of this type for the tensor. It has no node, so rules cannot look through it."""
        self.tensors[found := Value(tensor)] = self.stored(x)
        return found

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> str:
        array = as_array(data, dtype and dtype.numpy)
        if (key := self.weights.key(array)) not in self._constants:
            self._constants[key] = self._compact(array)
        return self._constants[key]

    def _compact(self, array: Array) -> str:
        """A large constant is stored as small as is exact, and runtimes expand it on loading."""
        if array.size < _WORTH_A_NODE:
            return self.initializer(array)
        start = array.flat[:_WORTH_A_NODE]
        if _is_uniform(start) and _is_uniform(array):
            return self._add_to_main("Expand", self.constant(start[0]), self.integers(array.shape))
        if array.dtype == np.float32 and _fits_float16(start) and _fits_float16(array):
            halves = self.constant(array.astype(np.float16))
            return self._add_to_main("Cast", halves, to=element_type(DType.FLOAT32))
        # An embedding table may be a layer's weights too, transposed or in another shape.
        if array.ndim == 2 and array.dtype.kind == "f":
            if table := self._constants.get(self.weights.key(array.T)):
                return self._add_to_main("Transpose", table)
        if (key := self.weights.key(array, any_shape=True)) in self._constants:
            return self._add_to_main("Reshape", self._constants[key], self.integers(array.shape))
        self._constants[key] = self.initializer(array)
        return self._constants[key]

    def initializer(self, array: Array) -> str:
        """A constant that is stored as it is, and shared with no other."""
        name = self.names.unique("constant")
        self.initializers.append(self.weights.tensor(array, name))
        return name

    def integers(self, values: Iterable[int]) -> str:
        """A vector, which the file computes if it holds sizes that vary."""
        if varies(sizes := list(values)):
            return self.add("Concat", *map(self.sizes.write, sizes), axis=0)
        return self.constant(list(map(int, sizes)), DType.INT64)

    def scalar(self, size: int) -> str:
        if varies(size):
            return self.reshaped(self.integers([size]), ())
        return self.constant(size, DType.INT64)

    def reshaped(self, x: Operand, shape: Shape) -> str:
        """`shape` may have one -1."""
        is_open = any(not varies(size) and size < 0 for size in shape)
        return self.add("Reshape", x, self.integers(shape if is_open else with_wildcard(shape)))

    def cast(self, x: Operand, dtype: DType) -> str:
        """As in C: integers wrap, and floats are truncated."""
        return self.add("Cast", x, to=element_type(dtype))


def _is_uniform(array: Array) -> bool:
    bits = array.view(f"u{array.itemsize}")
    return bool(np.all(bits == bits.flat[0]))


def _fits_float16(array: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(np.float16), array)
