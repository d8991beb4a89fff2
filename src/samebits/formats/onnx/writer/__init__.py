"""Writing the model graph as an ONNX file, with each quantised layer in the QDQ form.

A layer that ONNX has no operator for is lowered, and written as the operators that it is made of.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx

from samebits import layers, tosa
from samebits.__about__ import __version__
from samebits.content import Content
from samebits.formats.onnx.writer.file import OnnxBuilder, element_type
from samebits.formats.onnx.writer.layout import with_channels_first
from samebits.formats.onnx.writer.operators import write
from samebits.formats.onnx.writer.sizes import dimensions
from samebits.formats.refusals import Refusals
from samebits.formats.writing.checks import as_lookup, checks_as_lookups
from samebits.formats.writing.sizes import FreeShapes
from samebits.ir import DType, Graph, Node, Op, Value
from samebits.ir.graph import nodes_between
from samebits.numerics.profiles import ONNX


def write_onnx(graph: Graph, free: FreeShapes | None = None) -> Content:
    """`free` is needed if sizes vary."""
    refusals = Refusals()
    for state in graph.states:
        refusals.add("state that is kept between runs, in ONNX", state.name)
    graph = with_channels_first(checks_as_lookups(graph))
    file = OnnxBuilder(graph, partial(_write_node, refusals=refusals))
    file.names |= {x: name for name, x in graph.inputs.items()}
    file.names |= {state.value: state.name for state in graph.states}
    outputs = {y: name for name, y in graph.outputs.items()}
    for node in graph.nodes:
        file.source = next(iter(node.sources), node.op.name)
        _write_node(file, node, refusals)
        for y in node.outputs:
            if y in outputs and outputs[y] not in graph.inputs:
                file.rename(y, outputs[y])
            elif y.label and not y.label.perm:
                file.rename(y, file.unique(y.label.name))
    refusals.check("Write a .tflite or a .tosa file instead.")
    for name, y in graph.outputs.items():
        if file.stored(y) != name:
            file.nodes.append(onnx.helper.make_node("Identity", [file.stored(y)], [name]))
    if free and (one := file.sizes.write_check(free, graph.results)):
        file.make_depend(next(name for name in graph.outputs if name not in graph.inputs), one)

    is_wide = any(y.dtype is DType.INT16 for node in graph.nodes for y in node.outputs)
    has_bfloat16 = any(x.dtype is DType.BFLOAT16 for node in graph.nodes for x in node.inputs)
    opsets = [onnx.helper.make_opsetid("", 22 if has_bfloat16 else 21 if is_wide else 19)]
    interface = (
        [
            onnx.helper.make_tensor_value_info(k, element_type(x.dtype), dimensions(x.shape))
            for k, x in side
        ]
        for side in (graph.inputs.items(), graph.outputs.items())
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(file.nodes, "main", next(interface), next(interface)),
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        producer_name="samebits",
        producer_version=__version__,
    )
    model.graph.initializer.extend(file.initializers)
    return file.weights.serialized(model)


def _write_node(file: OnnxBuilder, node: Node, refusals: Refusals) -> None:
    op, y = node.op, node.outputs[0]
    if isinstance(op, tosa.Annotate):
        names = [file.stored(node.inputs[0])]
    elif isinstance(op, tosa.Check):  # in a formula, which no pass has seen
        checked = as_lookup(node)
        for inner in nodes_between(file.names, [checked]):
            _write_node(file, inner, refusals)
        names = [file.stored(checked)]
    else:
        names = _in_floats(file, op, node, refusals)
        if isinstance(op, layers.Activated):
            names[0] = file.clamped(names[0], op.activation, y)
        if y.quantization:
            names[0] = file.quantized(names[0], y.quantization)
    file.names |= zip(node.outputs, names)


def _in_floats(file: OnnxBuilder, op: Op, node: Node, refusals: Refusals) -> list[str]:
    """Write the node on dequantised values. Returns its results before clamping and quantising."""
    written = write(op, file, *node.inputs)
    if written is not None:
        return [written] if isinstance(written, str) else list(written)
    if not isinstance(op, layers.Layer):
        refusals.add(f"{op.name} of {node.inputs[0].dtype} in ONNX", file.source)
        return [file.unique("refused") for _ in node.outputs]
    if isinstance(op, layers.Activated):
        op = replace(op, activation=layers.UNBOUNDED)
    operands = [file.as_float(x) for x in node.inputs]
    lowered = replace(op, output=None).lower(ONNX, *operands)
    results: Sequence[Value] = [lowered] if isinstance(lowered, Value) else lowered
    for inner in nodes_between(file.names, results):
        _write_node(file, inner, refusals)
    return [file.real(y) for y in results]
