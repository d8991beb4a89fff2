"""Changing the layout and the type of a model's inputs and outputs, for any output format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import InputError
from samebits.ir import Array, DType, Graph, Node, Op, Quantization, Shape, TensorType, Value
from samebits.ir.graph import readers_of
from samebits.ir.rewrite import Rule, inline, rewrite, with_values
from samebits.passes import share_views
from samebits.passes.layout import SINK, TIDY
from samebits.passes.qdq import drop_annotation, sink_dequantize
from samebits.tools.convert.images import enters_as_image, leaves_as_image

LAYOUTS = {"nhwc": "nchw", "nchw": "nhwc"}
"""For each layout that can be asked for, that of the images which change to it."""

_DEQUANTIZE_LAST: dict[type[Op], list[Rule]] = {
    tosa.Transpose: [sink_dequantize],
    tosa.Reshape: [sink_dequantize],
}


@dataclass(frozen=True)
class TensorChange:
    """How the converted model's input or output differs from the source's, of type `dtype`.

    `perm` transposes the source's tensor into the converted model's.
    """

    dtype: DType
    perm: Shape | None = None
    int8: Quantization | None = None

    def axis_of(self, source_axis: int) -> int:
        return self.perm.index(source_axis) if self.perm else source_axis

    def to_converted(self, x: Array) -> Array:
        if (q := self.int8) and self.dtype.is_float:
            steps = np.rint(np.nan_to_num(x.astype(np.float32)) / np.float32(q.scale))
            x = np.clip(steps + q.zero_point, -128, 127).astype(np.int8)
        elif q:
            x = (x ^ 128).view(np.int8)
        return np.ascontiguousarray(x.transpose(self.perm)) if self.perm else x

    def to_source(self, y: Array) -> Array:
        if (q := self.int8) and self.dtype.is_float:
            y = ((y.astype(np.float32) - q.zero_point) * q.scale).astype(self.dtype.numpy)
        elif q:
            y = y.view(np.uint8) ^ 128
        return np.asarray(y.transpose(tosa.inverse(self.perm)) if self.perm else y, order="C")


@dataclass(frozen=True)
class InterfaceChange:
    inputs: Mapping[str, TensorChange] = field(default_factory=dict)
    outputs: Mapping[str, TensorChange] = field(default_factory=dict)

    @property
    def changes_anything(self) -> bool:
        return any(x.perm or x.int8 for x in (*self.inputs.values(), *self.outputs.values()))

    def feeds(self, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Equivalent inputs for the source, frozen ones included, and for the converted model."""
        source, converted = dict(arrays), {}
        for name, change in self.inputs.items():
            converted[name] = change.to_converted(arrays[name])
            source[name] = change.to_source(converted[name])
        return source, converted

    def source_outputs(self, converted: Sequence[Array]) -> list[Array]:
        """The converted model's outputs in the source's layout and type."""
        return [
            change.to_source(y) for change, y in zip(self.outputs.values(), converted, strict=True)
        ]


def change_interface(
    graph: Graph, layout: str | None, int8: bool, known: InterfaceChange | None = None
) -> tuple[Graph, InterfaceChange]:
    """Give images this layout, and make int8 the inputs and outputs that have a scale.

    `known` is an earlier result for the same model with other sizes, whose changes are repeated.
    """
    graph = rewrite(graph, _DEQUANTIZE_LAST)
    interface = known or _possible_changes(graph, layout, int8)
    if not (layout or int8):
        return graph, interface
    notices = tuple(_notices(graph, interface, layout, int8))
    return replace(_rewired(graph, interface), notices=graph.notices + notices), interface


def _possible_changes(graph: Graph, layout: str | None, int8: bool) -> InterfaceChange:
    readers, old = readers_of(graph), LAYOUTS[layout] if layout else ""
    perm = tuple(map(old.index, layout or ""))
    inputs = {
        name: TensorChange(
            x.dtype,
            perm if old and enters_as_image(x, old, readers) else None,
            _input_int8(x, readers) if int8 else None,
        )
        for name, x in graph.inputs.items()
    }
    outputs = {
        name: TensorChange(
            y.dtype,
            perm if old and leaves_as_image(y, old) else None,
            _output_int8(y) if int8 else None,
        )
        for name, y in graph.outputs.items()
    }
    # An input that is also an output is one tensor, with one name.
    outputs |= {
        name: inputs[name] for name, x in graph.inputs.items() if graph.outputs.get(name) is x
    }
    return InterfaceChange(inputs, outputs)


def _notices(
    graph: Graph, interface: InterfaceChange, layout: str | None, int8: bool
) -> Iterable[str]:
    named = [*graph.inputs.items(), *graph.outputs.items()]
    changes = [*interface.inputs.values(), *interface.outputs.values()]
    if int8 and not any(change.int8 or change.dtype is DType.INT8 for change in changes):
        raise InputError(
            "--io-type int8 needs a model that quantises its inputs or dequantises its outputs, "
            "and this one does neither. Quantise it first, or leave the option out."
        )
    for (name, value), change in zip(named, changes):
        if int8 and not change.int8 and change.dtype.is_float:
            yield f"{name!r} stays {change.dtype}, as the model has no single 8-bit scale for it."
        if layout and not change.perm and value.rank == 4:
            other = LAYOUTS[layout].upper()
            yield f"{name!r} keeps its layout, because no layer treats it as an {other} image."


def _as_int8(q: Quantization | None) -> Quantization | None:
    return q.signed if q and q.signed.dtype is DType.INT8 and q.axis is None else None


def _input_int8(x: Value, readers: Mapping[Value, list[Node]]) -> Quantization | None:
    """The int8 form of the one scale that the model gives this input."""
    if x.dtype is DType.INT8 or x.quantization:
        return _as_int8(x.quantization) if x.dtype is DType.UINT8 else None
    found = {
        node.output.quantization if isinstance(node.op, layers.Quantize | tosa.Annotate) else None
        for node in readers.get(x, ())
    }
    return _as_int8(found.pop()) if len(found) == 1 else None


def _before_dequantize(y: Value) -> Value:
    """The quantised tensor that the output `y` is dequantised from, or else `y`."""
    is_dequantized = isinstance(y.op, layers.Dequantize | tosa.Annotate) and not y.quantization
    return y.operands[0] if is_dequantized else y


def _output_int8(y: Value) -> Quantization | None:
    return None if y.dtype is DType.INT8 else _as_int8(_before_dequantize(y).quantization)


def _rewired(graph: Graph, interface: InterfaceChange) -> Graph:
    parameters, arguments = [], []
    for old, change in zip(graph.inputs.values(), interface.inputs.values()):
        shape = tuple(old.shape[axis] for axis in change.perm) if change.perm else old.shape
        x = Value(
            TensorType(DType.INT8, shape, change.int8)
            if change.int8
            else old.type.with_shape(shape)
        )
        parameters.append(x)
        if change.int8 and old.dtype.is_float:
            x = layers.Dequantize(old.dtype)(x)
        elif change.int8:
            unsigned = Quantization.of(DType.UINT8, change.int8.scale, change.int8.zero_point + 128)
            x = tosa.annotate(layers.requantize(x, unsigned), old.quantization)
        arguments.append(tosa.transpose(x, tosa.inverse(change.perm)) if change.perm else x)
    states = [Value(state.value.type) for state in graph.states]
    results = inline(graph, arguments + states)
    for position, change in enumerate(interface.outputs.values()):
        y = results[position]
        y = _requantized(_before_dequantize(y), change.int8) if change.int8 else y
        results[position] = tosa.transpose(y, change.perm) if change.perm else y
    graph = rewrite(with_values(graph, parameters + states, results), SINK)
    cancel = {layers.Quantize: [_cancel_quantize], tosa.Annotate: [drop_annotation]}
    return share_views(rewrite(rewrite(graph, _DEQUANTIZE_LAST), TIDY | cancel))


def _requantized(x: Value, q: Quantization | None) -> Value:
    if isinstance(x.op, layers.Requantize) and x.operands[0].quantization == q:
        return x.operands[0]
    return layers.requantize(x, q)


def _cancel_quantize(node: Node) -> Value | None:
    (x,), q = node.inputs, node.output.quantization
    if isinstance(x.op, layers.Dequantize) and x.operands[0].quantization == _as_int8(q):
        return layers.requantize(x.operands[0], q)
    return None
