"""Writing the model graph as an ONNX file, with each quantised layer in the QDQ form.

A layer that ONNX has no operator for is lowered, and an elementwise operator without one is spelled
out from its scalar expression, so whatever the readers can express can be written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from samebits.__about__ import __version__
from samebits.content import Content
from samebits.formats.onnx.structure import all_nodes, ordered
from samebits.formats.onnx.writer import (  # noqa: F401  (they register rules)
    control,
    elementwise,
    movement,
    products,
    reductions,
    windows,
)
from samebits.formats.onnx.writer.file import OnnxBuilder, declared
from samebits.formats.onnx.writer.forms import in_onnx_forms
from samebits.formats.onnx.writer.layout import with_channels_first
from samebits.formats.onnx.writer.qdq import write_blocks
from samebits.formats.onnx.writer.rules import write_node
from samebits.formats.onnx.writer.workarounds import with_fusable_activations, with_safe_conversions
from samebits.formats.writing.checks import checks_as_lookups
from samebits.formats.writing.sizes import FreeShapes
from samebits.formats.writing.state import WrittenState, with_state_as_pairs
from samebits.ir import Graph, Value
from samebits.numerics.profiles import ONNX, Profile


@dataclass(frozen=True)
class OnnxFile:
    """`graph` is what was written, and `tensors` has the file's name for its computed values."""

    content: Content
    graph: Graph
    tensors: Mapping[Value, str]
    operator_counts: Mapping[str, int]
    state: tuple[WrittenState, ...]


def onnx_file(
    graph: Graph,
    free: FreeShapes | None = None,
    profile: Profile = ONNX,
    metadata: Mapping[str, str] | None = None,
    may_use_uint8: bool = False,
) -> OnnxFile:
    """A file that means what `graph` does under `profile`, but for the rounding of each layer.

    `free` is needed if sizes vary. State becomes further inputs and outputs. `may_use_uint8` lets
    int8 activations become uint8, where ONNX Runtime needs that to fuse their layers.
    """
    graph, state = with_state_as_pairs(graph)
    graph = in_onnx_forms(graph, profile)
    graph = with_fusable_activations(graph) if may_use_uint8 else graph
    graph = with_safe_conversions(with_channels_first(checks_as_lookups(graph)))
    file = OnnxBuilder(graph, write_node, write_blocks)
    for node in graph.nodes:
        file.source = next(iter(node.sources), node.op.name)
        write_node(file, node)
    file.refusals.check("Write a .tflite or a .tosa file instead.")
    outputs = {name: file.stored(y) for name, y in graph.outputs.items()}
    if free and (one := file.sizes.write_check(free, graph.results)):
        # An output must need the check, or optimisers remove it.
        name = next(name for name in outputs if name not in graph.inputs)
        shape = file.add("Mul", file.add("Shape", outputs[name]), one)
        outputs[name] = file.add("Reshape", outputs[name], shape)

    renamed = _final_names(file, graph, outputs)
    main = onnx.helper.make_graph(
        # A rule may look through an operand, and so leave the nodes of that operand unused.
        ordered(file.nodes, [x for x, name in renamed.items() if name in outputs]),
        "main",
        [declared(name, x.type) for name, x in graph.inputs.items()],
        [declared(name, y.type) for name, y in graph.outputs.items()],
    )
    opsets = [onnx.helper.make_opsetid(*opset) for opset in file.opsets.items()]
    model = onnx.helper.make_model(
        main,
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True),
        producer_name="samebits",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(model, dict(metadata or {}))
    nodes = list(all_nodes(model))
    for names in (side for node in nodes for side in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    read = {name for node in nodes for name in node.input}
    model.graph.initializer.extend(x for x in file.initializers if x.name in read)
    computed = {name for node in model.graph.node for name in node.output}
    tensors = {y: renamed.get(name, name) for y, name in file.tensors.items()}
    return OnnxFile(
        file.weights.serialized(model),
        graph,
        {y: name for y, name in tensors.items() if name in computed},
        dict(Counter(node.op_type for node in nodes).most_common()),
        tuple(state),
    )


def _final_names(file: OnnxBuilder, graph: Graph, outputs: Mapping[str, str]) -> dict[str, str]:
    """A new name for each output's tensor, and for each that holds a tensor of the source."""
    computed, renamed = {name for node in file.nodes for name in node.output}, dict[str, str]()
    for name, tensor in outputs.items():
        if name != tensor:
            is_free = tensor in computed and tensor not in renamed
            renamed[tensor if is_free else file.add("Identity", tensor)] = name
    for y in (y for node in graph.nodes for y in node.outputs):
        if y.label and (tensor := file.tensors[y]) in computed and tensor not in renamed:
            renamed[tensor] = file.names.unique(y.label.name)
    return renamed
