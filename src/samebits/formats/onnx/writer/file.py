"""The nodes, constants and names of an ONNX graph that is being written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from samebits import layers
from samebits.formats.onnx.writer.sizes import OnnxSizes
from samebits.formats.onnx.writer.weights import Weights
from samebits.formats.writing.sizes import with_wildcard
from samebits.ir import Array, DType, Graph, Node, Quantization, Shape, TensorType, Value
from samebits.ir.graph import nodes_between
from samebits.ir.sizes import varies
from samebits.ir.types import as_array


def element_type(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy))


def _parameters(q: Quantization) -> tuple[Array, Array]:
    scales, zero_points = q.arrays(0 if q.axis is None else q.axis + 1)
    shape = () if q.axis is None else (-1,)
    return scales.reshape(shape), zero_points.astype(q.dtype.numpy).reshape(shape)


class OnnxBuilder:
    """`names` maps each value to the tensor that stores it. New nodes are named after `source`."""

    def __init__(self, graph: Graph, write_node: Callable[[OnnxBuilder, Node], None]):
        reserved = [*graph.inputs, *graph.outputs]
        self._write_node = write_node
        self.sizes = OnnxSizes(graph.inputs, self.add, self.integers)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.weights = Weights()
        self.names: dict[Value, str] = {}
        self.source = ""
        self._taken, self._node_names = set(reserved), set[str]()
        self._dequantized: dict[Value, str] = {}
        self._constants: dict[object, str] = {}

    def unique(self, wanted: str, taken: set[str] | None = None) -> str:
        taken = self._taken if taken is None else taken
        numbered = (f"{wanted}_{n}" if n else wanted for n in itertools.count())
        taken.add(name := next(name for name in numbered if name not in taken))
        return name

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> str:
        array = as_array(data, dtype and dtype.numpy)
        if (key := self.weights.key(array)) not in self._constants:
            self._constants[key] = self._initializer(array)
        return self._constants[key]

    def _initializer(self, array: Array) -> str:
        name = self.unique(f"{self.source}/constant")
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

    def reshaped(self, x: Value | str, shape: Shape) -> str:
        """`shape` may have one -1."""
        is_open = any(not varies(size) and size < 0 for size in shape)
        return self.add("Reshape", x, self.integers(shape if is_open else with_wildcard(shape)))

    def add_many(
        self, results: int, kind: str, *inputs: Value | str, name: str = "", **options: Any
    ) -> list[str]:
        """Add a node, and return its outputs' names. A quantised operand is dequantised first."""
        operands = [x if isinstance(x, str) else self.real(x) for x in inputs]
        outputs = [self.unique(f"{self.source}/{kind}") for _ in range(results)]
        # An attribute holds numbers, which fixes any size in it.
        options |= {k: list(map(int, v)) for k, v in options.items() if isinstance(v, list | tuple)}
        is_conversion = kind in ("QuantizeLinear", "DequantizeLinear")
        name = self.unique(name or (outputs[0] if is_conversion else self.source), self._node_names)
        self.nodes.append(onnx.helper.make_node(kind, operands, outputs, name, **options))
        return outputs

    def add(self, kind: str, *inputs: Value | str, **options: Any) -> str:
        return self.add_many(1, kind, *inputs, **options)[0]

    def cast(self, x: Value | str, dtype: DType) -> str:
        return self.add("Cast", x, to=element_type(dtype))

    def rename(self, value: Value, name: str) -> None:
        """Rename the value's tensor, if the latest node makes it and nothing else refers to it."""
        old = self.names[value]
        users = [*self.names.values(), *self._dequantized.values()]
        if self.nodes and old in self.nodes[-1].output and users.count(old) == 1:
            outputs = self.nodes[-1].output
            outputs[list(outputs).index(old)] = self.names[value] = name

    def make_depend(self, output: str, one: str) -> None:
        """Make an output need the vector `one`, so that no optimiser removes what computes it."""
        inner = self.unique(output + "/unchecked")
        for names in (side for node in self.nodes for side in (node.input, node.output)):
            names[:] = [inner if name == output else name for name in names]
        self.add("Reshape", inner, self.add("Mul", self.add("Shape", inner), one))
        self.nodes[-1].output[0] = output

    def stored(self, x: Value) -> str:
        if x.formula:
            for node in nodes_between(self.names.keys(), [x.formula]):
                self._write_node(self, node)
        return self.names[x.formula or x] if x.literal is None else self.constant(x.literal)

    def real(self, x: Value) -> str:
        if x.quantization is None:
            return self.stored(x)
        if x not in self._dequantized or x.literal is not None:
            self._dequantized[x] = self.dequantized(x)
        return self._dequantized[x]

    def as_float(self, x: Value) -> Value:
        """A value without quantisation that stands for `x` dequantised."""
        if x.quantization is None:
            return x
        real = Value(TensorType(DType.FLOAT32, x.shape))
        self.names[real] = self.real(x)
        return real

    def dequantized(self, x: Value) -> str:
        assert x.quantization is not None
        if x.literal is None:
            return self._convert("DequantizeLinear", self.stored(x), x.quantization)
        # With session.x64quantprecision, ONNX Runtime refuses weights that share a tensor.
        parts = map(self._initializer, (x.literal, *_parameters(x.quantization)))
        return self.add("DequantizeLinear", *parts, axis=x.quantization.axis)

    def quantized(self, real: str, q: Quantization) -> str:
        return self._convert("QuantizeLinear", real, q)

    def rounded(self, real: str, q: Quantization | None) -> str:
        return self._convert("DequantizeLinear", self.quantized(real, q), q) if q else real

    def _convert(self, kind: str, x: str, q: Quantization) -> str:
        return self.add(kind, x, *map(self.constant, _parameters(q)), axis=q.axis)

    def clamped(self, x: str, bounds: layers.Bounds, y: Value) -> str:
        """`x` clamped to `bounds`. If quantising to `y` implies that, no node hinders fusion."""
        if (q := y.quantization) and q.axis is None:
            low, high = np.rint(np.array(bounds) / q.scale) + q.zero_point
            if low <= q.dtype.min and high >= q.dtype.max:
                return x
        dtype = DType.FLOAT32 if q else y.dtype
        if bounds == layers.RELU and dtype.is_float:
            return self.add("Relu", x)
        ends = ["" if np.isinf(bound) else self.constant(bound, dtype) for bound in bounds]
        return self.add("Clip", x, *ends) if any(ends) else x
