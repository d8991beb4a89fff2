"""An ONNX file with integer weights. Its other operators stay, the fused ones too."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto

from samebits.content import Content
from samebits.errors import require
from samebits.formats.names import Names
from samebits.formats.onnx import surgery
from samebits.formats.onnx.new_tensors import NewTensors
from samebits.formats.onnx.structure import (
    all_nodes,
    dense_constants,
    node_name,
    operands_of,
    ordered,
    qualified,
    subgraphs,
)
from samebits.formats.rounded_weights import BLOCK, Grid, Rounded, Rounder, bits_for_table
from samebits.ir import Array
from samebits.layers.blocks import pack_bits
from samebits.layers.packed import INT8_ACTIVATIONS

_MICROSOFT = "com.microsoft"
_ROUNDED_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16
_OTHER_FLOATS: dict[int, str] = {TensorProto.BFLOAT16: "bfloat16", TensorProto.DOUBLE: "float64"}
# For each operator, the positions of its weights, and the axes that their channels lie along.
_CHANNELS: dict[str, dict[int, tuple[int, ...]]] = {
    "Conv": {1: (0,)},
    "ConvTranspose": {1: (1,)},
    "Gather": {0: (0,)},
    "Gemm": {1: (1,)},
    "MatMul": {0: (-2,), 1: (-1,)},
    f"{_MICROSOFT}.Attention": {1: (1,)},
    **{name: {1: (0, 1), 2: (0, 1)} for name in ("GRU", "LSTM", "RNN")},
}


@dataclass(eq=False)
class _Constant:
    """Its readers get the type `kind`. `forms` has the names of what it has been rounded to."""

    name: str
    tensor: TensorProto
    kind: int
    forms: dict[object, list[str]] = field(default_factory=dict)


_View = tuple[_Constant, tuple[int, ...]]
"""A constant, and the order of its axes."""


def with_rounded_weights(
    content: Content, path: Path | None, bits: int, rounder: Rounder
) -> Content:
    return _Editor(content, path, bits, rounder).edited()


class _Editor:
    def __init__(self, content: Content, path: Path | None, bits: int, rounder: Rounder):
        self.model, self.tensors = surgery.opened(content, path)
        self.bits, self.rounder = bits, rounder
        self.added, self.new = GraphProto(), NewTensors()
        self.names = Names(x for y in all_nodes(self.model) for x in (y.name, *y.input, *y.output))

    def edited(self) -> Content:
        model, graph = self.model, self.model.graph
        self._edit(graph, ChainMap())
        self._report_floats()
        graph.initializer.extend(self.added.initializer)
        surgery.set_nodes(graph, [*self.added.node, *graph.node])
        if all(x.domain != _MICROSOFT for x in model.opset_import):
            if any(node.domain == _MICROSOFT for node in all_nodes(model)):
                model.opset_import.add(domain=_MICROSOFT, version=1)
        if model.ir_version < surgery.FREE_INITIALIZERS:
            surgery.unlist_constants(model)
        return self.new.serialized(model, self.tensors)

    def _report_floats(self) -> None:
        nodes = list(all_nodes(self.model))
        readers = {name: node.op_type for node in nodes for name in node.input}
        graphs = [self.model.graph, *(inner for node in nodes for inner in subgraphs(node))]
        graphs += (GraphProto(node=function.node) for function in self.model.functions)
        for name, x in (x for graph in graphs for x in _float_constants(graph).items()):
            reason = f"{readers[name]} reads it" if name in readers else "it is an output"
            if x.data_type in _OTHER_FLOATS and readers.get(name) != "Cast":
                reason = f"it is {_OTHER_FLOATS[x.data_type]}"
            self.rounder.remains(name, x.dims, reason)

    def _edit(self, graph: GraphProto, outer: ChainMap[str, _View | None]) -> None:
        views = outer.new_child(dict.fromkeys(x.name for x in graph.input))
        for name, tensor in _float_constants(graph).items():
            if (rank := len(tensor.dims)) > 1:
                views[name] = _Constant(name, tensor, tensor.data_type), tuple(range(rank))
        nodes, outputs = list[NodeProto](), [y.name for y in graph.output]
        for node in ordered(graph.node, outputs):
            for inner in subgraphs(node):
                self._edit(inner, views)
            if view := _operand(node, 0, views):
                views[node.output[0]] = _seen_through(node, *view)
            nodes += self._with_blocks(node, views) or [self._with_channels(node, views)]
        # Drop the float constants that nothing reads any more, and the nodes that only moved them.
        unread = {*dense_constants(graph), *(name for node in graph.node for name in node.output)}
        surgery.set_nodes(graph, ordered(nodes, outputs))
        unread -= {
            *outputs,
            *(x for node in graph.node for x in (*operands_of(node), *node.output)),
        }
        for listing in (graph.initializer, graph.input, graph.value_info):
            surgery.remove_named(listing, unread.__contains__)

    def _with_blocks(self, node: NodeProto, views: Mapping[str, _View | None]) -> list[NodeProto]:
        """The nodes that do this one's work on packed weights, if there are such."""
        kind = qualified(node.domain, node.op_type)
        if kind not in ("Gather", "Gemm", "MatMul") or len(node.input) < 2:
            return []
        view = _operand(node, 0 if kind == "Gather" else 1, views)
        is_plain = all(_attribute(node, x, 1.0) == 1 for x in ("alpha", "beta")) and not any(
            _attribute(node, x, 0) for x in ("axis", "transA")
        )
        if not (view and len(view[1]) == 2 and is_plain):
            return []
        axis = view[1][0 if kind == "Gather" or _attribute(node, "transB", 0) else 1]
        count, depth = view[0].tensor.dims[axis], view[0].tensor.dims[1 - axis]
        if kind == "Gather" and depth % BLOCK:
            return []
        bits = bits_for_table(depth, self.bits) if kind == "Gather" else self.bits
        if not (parts := self._form(node, view[0], (axis,), Grid(bits, True, bits < 8))):
            return []
        name, y = node.name or self.names.unique(node_name(node)), node.output[0]
        common: dict[str, Any] = {"domain": _MICROSOFT, "bits": bits, "block_size": BLOCK}
        if kind == "Gather":
            # GatherBlockQuantized takes any index, so a Gather still checks them.
            numbers = self._constant(f"{name}/rows", np.arange(count, dtype=np.int32))
            check = self._node("Gather", f"{name}/checked", numbers, node.input[1])
            shape = self._constant(f"{name}/shape", np.array([count, -1]))
            table = self._shared("Reshape", f"{name}/table", parts[0], shape)
            operands = table, check.output[0], *parts[1:]
            return [
                check,
                onnx.helper.make_node("GatherBlockQuantized", operands, [y], name, **common),
            ]
        common |= {"K": depth, "N": count, "accuracy_level": INT8_ACTIVATIONS}
        product = onnx.helper.make_node("MatMulNBits", [node.input[0], *parts], [y], name, **common)
        if not any(node.input[2:]):
            return [product]
        product.output[0] = self.names.unique(f"{name}/product")
        add_bias = "Add", [product.output[0], node.input[2]], [y], self.names.unique(f"{name}/bias")
        return [product, onnx.helper.make_node(*add_bias)]

    def _with_channels(self, node: NodeProto, views: Mapping[str, _View | None]) -> NodeProto:
        """The node, on weights that are stored as int8, and become floats when the file loads."""
        for position, axes in _CHANNELS.get(qualified(node.domain, node.op_type), {}).items():
            if not (view := _operand(node, position, views)):
                continue
            constant, order = view
            if node.op_type == "Gather":
                axes = (_attribute(node, "axis", 0) % len(order),)
            axes = (0,) if _attribute(node, "transB", 0) else axes
            if form := self._form(node, constant, tuple(sorted(order[x] for x in axes)), Grid()):
                node.input[position] = form[0]
                if order != tuple(sorted(order)):
                    name = f"{form[0]}/transposed"
                    node.input[position] = self._shared("Transpose", name, *form, perm=order)
        return node

    def _form(
        self, reader: NodeProto, constant: _Constant, axes: tuple[int, ...], grid: Grid
    ) -> list[str]:
        is_kept = self.rounder.keeps(constant.name, [node_name(reader), *reader.output])
        if is_kept or constant.kind not in _ROUNDED_TYPES:
            return []
        if (key := (axes, grid, constant.kind)) not in constant.forms:
            floats = self.tensors.array(constant.tensor)
            in_front = np.moveaxis(floats, axes, range(len(axes)))
            rows = in_front.reshape(np.prod(in_front.shape[: len(axes)]), -1 if floats.size else 0)
            names: list[str] = []
            if found := self.rounder.round(constant.name, rows, grid):
                if grid.has_blocks:
                    names = self._packed(constant, found, grid)
                else:
                    names = [self._expanded(constant, found, in_front.shape, axes)]
            constant.forms[key] = names
        return constant.forms[key]

    def _packed(self, constant: _Constant, found: Rounded, grid: Grid) -> list[str]:
        def unsigned(name: str, x: Array) -> str:
            fields = x.view(np.uint8) + np.uint8(1 << grid.bits - 1)
            return self._constant(f"{constant.name}/{name}", pack_bits(fields, grid.bits))

        # Without its optimisations, ONNX Runtime gives wrong products of constant blocks and
        # computed scales. With them, it folds both.
        blocks = self._shared("Identity", f"{constant.name}/same", unsigned("blocks", found.stored))
        names = [blocks, self._scales(constant, found.scales)]
        return [*names, unsigned("zeros", found.zero_points)] if grid.has_zero_points else names

    def _expanded(
        self, constant: _Constant, found: Rounded, shape: Sequence[int], axes: tuple[int, ...]
    ) -> str:
        """ONNX Runtime folds a Cast and a Mul, but would repeat a DequantizeLinear in each run."""
        name, front = constant.name, range(len(axes))
        stored = np.moveaxis(found.stored.reshape(shape), front, axes)
        scales = found.scales.reshape(*shape[: len(axes)], *[1] * (len(shape) - len(axes)))
        integers = self._constant(f"{name}/int8", stored)
        steps = self._shared("Cast", f"{name}/steps", integers, to=constant.kind)
        factors = self._scales(constant, np.moveaxis(scales, front, axes))
        return self._shared("Mul", f"{name}/rounded", steps, factors)

    def _scales(self, constant: _Constant, scales: Array) -> str:
        name, kind = self._constant(f"{constant.name}/scales", scales), constant.kind
        is_ready = onnx.helper.np_dtype_to_tensor_dtype(scales.dtype) == kind
        return name if is_ready else self._shared("Cast", f"{name}/cast", name, to=kind)

    def _constant(self, name: str, data: Array) -> str:
        self.added.initializer.append(self.new.tensor(data, name := self.names.unique(name)))
        return name

    def _shared(self, operator: str, name: str, *operands: str, **attributes: Any) -> str:
        """A node on constants. It goes first in the main graph, so every graph can read it."""
        self.added.node.append(node := self._node(operator, name, *operands, **attributes))
        return str(node.output[0])

    def _node(self, operator: str, name: str, *operands: str, **attributes: Any) -> NodeProto:
        name = self.names.unique(name)
        return onnx.helper.make_node(operator, operands, [name], name, **attributes)


def _float_constants(graph: GraphProto) -> dict[str, TensorProto]:
    kinds = (*_ROUNDED_TYPES, *_OTHER_FLOATS)
    return {name: x for name, x in dense_constants(graph).items() if x.data_type in kinds}


def _seen_through(node: NodeProto, constant: _Constant, order: tuple[int, ...]) -> _View | None:
    """The node's result, if that is still the same weights."""
    match qualified(node.domain, node.op_type):
        case "Identity":
            return constant, order
        case "Cast" if _attribute(node, "to", 0) == TensorProto.FLOAT:
            return replace(constant, kind=TensorProto.FLOAT), order
        case "Transpose":
            axes = list(range(len(order)))
            if sorted(perm := _attribute(node, "perm", axes[::-1])) == axes:
                return constant, tuple(order[axis] for axis in perm)
    return None


def _operand(node: NodeProto, position: int, views: Mapping[str, _View | None]) -> _View | None:
    return views.get(node.input[position]) if position < len(node.input) else None


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    given = (onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    found = next(given, default)
    require(type(found) is type(default), f"{name} of node {node_name(node)!r} has the wrong type")
    return found
