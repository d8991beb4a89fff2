"""Changing the layout and the type of a model's inputs and outputs, for any output format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import InputError
from samebits.ir import Array, DType, Graph, Node, Op, Quantization, TensorType, Value
from samebits.ir.readers import readers_of
from samebits.ir.rewrite import Rule, inline, rewrite, with_values
from samebits.passes import share_views
from samebits.passes.layout import SINK, TIDY
from samebits.passes.qdq import drop_annotation, sink_dequantize
from samebits.tools.convert.images import enters_as_nchw, leaves_as_nchw

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_DEQUANTIZE_LAST: dict[type[Op], list[Rule]] = {
    tosa.Transpose: [sink_dequantize],
    tosa.Reshape: [sink_dequantize],
}


@dataclass(frozen=True)
class TensorChange:
    """How the converted model's input or output differs from the source's, of type `dtype`."""

    dtype: DType
    nhwc: bool = False
    int8: Quantization | None = None

    def to_converted(self, x: Array) -> Array:
        if (q := self.int8) and self.dtype.is_float:
            steps = np.rint(np.nan_to_num(x.astype(np.float32)) / np.float32(q.scale))
            x = np.clip(steps + q.zero_point, -128, 127).astype(np.int8)
        elif q:
            x = (x ^ 128).view(np.int8)
        return np.ascontiguousarray(x.transpose(TO_NHWC)) if self.nhwc else x

    def to_source(self, y: Array) -> Array:
        if (q := self.int8) and self.dtype.is_float:
            y = ((y.astype(np.float32) - q.zero_point) * q.scale).astype(self.dtype.numpy)
        elif q:
            y = y.view(np.uint8) ^ 128
        return np.ascontiguousarray(y.transpose(TO_NCHW)) if self.nhwc else np.asarray(y)


@dataclass(frozen=True)
class InterfaceChange:
    inputs: Mapping[str, TensorChange] = field(default_factory=dict)
    outputs: Mapping[str, TensorChange] = field(default_factory=dict)

    def feeds(self, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The same numbers as inputs for the source, frozen ones too, and for the conversion."""
        converted = {name: port.to_converted(arrays[name]) for name, port in self.inputs.items()}
        seen = {name: port.to_source(converted[name]) for name, port in self.inputs.items()}
        return {**arrays, **seen}, converted

    def source_outputs(self, converted: Sequence[Array]) -> list[Array]:
        """The converted model's outputs in the source's layout and type."""
        return [port.to_source(y) for port, y in zip(self.outputs.values(), converted, strict=True)]


def change_interface(graph: Graph, nhwc: bool, int8: bool) -> tuple[Graph, InterfaceChange]:
    """With channels last, and in int8, wherever the graph shows that to make sense."""
    graph = rewrite(graph, _DEQUANTIZE_LAST)
    readers = readers_of(graph)
    inputs = {
        name: TensorChange(
            x.dtype, nhwc and enters_as_nchw(x, readers), _entry(x, readers) if int8 else None
        )
        for name, x in graph.inputs.items()
    }
    outputs = {
        name: TensorChange(y.dtype, nhwc and leaves_as_nchw(y), _exit(y) if int8 else None)
        for name, y in graph.outputs.items()
    }
    interface = InterfaceChange(inputs, outputs)
    if not (nhwc or int8):
        return graph, interface
    notices = tuple(_unchanged(graph, interface, nhwc, int8))
    return replace(_rewired(graph, interface), notices=graph.notices + notices), interface


def _unchanged(graph: Graph, interface: InterfaceChange, nhwc: bool, int8: bool) -> Iterable[str]:
    named = [*graph.inputs.items(), *graph.outputs.items()]
    ports = [*interface.inputs.values(), *interface.outputs.values()]
    if int8 and not any(port.int8 or port.dtype is DType.INT8 for port in ports):
        raise InputError(
            "--io-type int8 needs a model that quantises its inputs or dequantises its outputs, "
            "and this one does neither. Quantise it first, or leave the option out."
        )
    for (name, value), port in zip(named, ports):
        if int8 and not port.int8 and port.dtype.is_float:
            yield f"{name!r} stays {port.dtype}, as the model has no single 8-bit scale for it."
        if nhwc and not port.nhwc and value.rank == 4:
            yield f"{name!r} keeps its layout, because no layer treats it as an NCHW image."


def _narrow(q: Quantization | None) -> Quantization | None:
    return q.signed if q and q.signed.dtype is DType.INT8 and q.axis is None else None


def _entry(x: Value, readers: Mapping[Value, list[Node]]) -> Quantization | None:
    """The int8 form of the one scale that the model gives this input."""
    if x.dtype is DType.INT8 or x.quantization:
        return _narrow(x.quantization) if x.dtype is DType.UINT8 else None
    found = {
        node.output.quantization if isinstance(node.op, layers.Quantize | tosa.Annotate) else None
        for node in readers.get(x, ())
    }
    return _narrow(found.pop()) if len(found) == 1 else None


def _stored(y: Value) -> Value:
    """The quantised tensor that an output shows, if there is one."""
    hides = isinstance(y.op, layers.Dequantize | tosa.Annotate) and not y.quantization
    return y.operands[0] if hides else y


def _exit(y: Value) -> Quantization | None:
    return None if y.dtype is DType.INT8 else _narrow(_stored(y).quantization)


def _rewired(graph: Graph, interface: InterfaceChange) -> Graph:
    parameters, arguments = [], []
    for old, port in zip(graph.inputs.values(), interface.inputs.values()):
        shape = tuple(old.shape[axis] for axis in TO_NHWC) if port.nhwc else old.shape
        x = Value(
            TensorType(DType.INT8, shape, port.int8) if port.int8 else old.type.with_shape(shape)
        )
        parameters.append(x)
        if port.int8 and old.dtype.is_float:
            x = layers.Dequantize(old.dtype)(x)
        elif port.int8:
            unsigned = Quantization.of(DType.UINT8, port.int8.scale, port.int8.zero_point + 128)
            x = tosa.annotate(layers.requantize(x, unsigned), old.quantization)
        arguments.append(tosa.transpose(x, TO_NCHW) if port.nhwc else x)
    states = [Value(state.value.type) for state in graph.states]
    results = inline(graph, arguments + states)
    for position, port in enumerate(interface.outputs.values()):
        y = results[position]
        y = _requantized(_stored(y), port.int8) if port.int8 else y
        results[position] = tosa.transpose(y, TO_NHWC) if port.nhwc else y
    graph = rewrite(with_values(graph, parameters + states, results), SINK)
    cancel = {layers.Quantize: [_cancel_quantize], tosa.Annotate: [drop_annotation]}
    return share_views(rewrite(rewrite(graph, _DEQUANTIZE_LAST), TIDY | cancel))


def _requantized(x: Value, q: Quantization | None) -> Value:
    if isinstance(x.op, layers.Requantize) and x.operands[0].quantization == q:
        return x.operands[0]
    return layers.requantize(x, q)


def _cancel_quantize(node: Node) -> Value | None:
    (x,), q = node.inputs, node.output.quantization
    if isinstance(x.op, layers.Dequantize) and x.operands[0].quantization == _narrow(q):
        return layers.requantize(x.operands[0], q)
    return None
