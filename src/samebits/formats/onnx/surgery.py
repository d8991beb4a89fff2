"""Small changes to an ONNX file that leave its operators as they are."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx

_FUSED_INTO_A_LAYER = ("Relu", "Clip", "Add", "QuantizeLinear")


def load(content: bytes, path: Path | None) -> onnx.ModelProto:
    """The model, with any external data inside it."""
    model = onnx.ModelProto.FromString(content)
    if path is not None:
        onnx.load_external_data_for_model(model, str(path.parent))
    return model


def with_named_nodes(content: bytes, path: Path | None) -> bytes:
    """Each node is named by its position. ONNX Runtime passes a name on to the fused node."""
    model = load(content, path)
    for position, node in enumerate(model.graph.node):
        node.name = f"#{position}"
    return bytes(model.SerializeToString())


def expose_optimized(
    original: bytes, optimized: bytes, watch: Collection[str]
) -> tuple[bytes, dict[str, str]]:
    """ONNX Runtime's rewrite of a model, with what is left of `watch` as further outputs.

    Also returns the name that each watched tensor has there. One that has a new name is the uint8
    form of an int8 tensor.
    """
    nodes = {node.name: node for node in onnx.ModelProto.FromString(original).graph.node}
    readers = {name: node for node in nodes.values() for name in node.input}
    model, found = onnx.ModelProto.FromString(optimized), dict[str, str]()
    for node in model.graph.node:
        found |= {name: name for name in node.output if name in watch}
        if "s8_to_u8" not in node.output[0] or (source := nodes.get(node.name)) is None:
            continue
        while source.op_type != "QuantizeLinear":
            following = readers.get(source.output[0])
            if following is None or following.op_type not in _FUSED_INTO_A_LAYER:
                break
            source = following
        if source.op_type == "QuantizeLinear" and source.output[0] in watch:
            found.setdefault(source.output[0], node.output[0])
    outputs = {output.name for output in model.graph.output}
    for name in dict.fromkeys(found.values()):
        if name not in outputs:
            model.graph.output.add(name=name)
    return model.SerializeToString(), found
