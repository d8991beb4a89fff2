"""One file of several signatures, from a written file for each."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from samebits.content import Content, DistinctPieces
from samebits.formats.tflite.schema import integers, schema, text, unpack
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.formats.tflite.signatures import subgraph_fields


def merged(source: Content, parts: Sequence[Content]) -> Content:
    """`parts` hold the first subgraph of `source`, and then each other one that has a signature.

    Equal weights are stored once, and variables of one name are one. Metadata is left out.
    """
    file = schema.ModelT(3, [], [], "samebits", [schema.BufferT()], signatureDefs=[])
    buffers, codes, initializers = DistinctPieces(), dict[tuple[int, int], int](), list[Any]()
    buffers.number(b"")
    for part in map(opened, parts):
        calls = [x for x in part.subgraphs[0].operators or () if _is_call_once(x)]
        initializer = calls[0].builtinOptions.initSubgraphIndex if calls else None
        kept = [at for at in range(len(part.subgraphs)) if at != initializer]
        moved = {old: len(file.subgraphs) + new for new, old in enumerate(kept)}
        for table, field in subgraph_fields(part):
            setattr(table, field, moved.get(getattr(table, field), -1))
        for graph in part.subgraphs:
            for tensor in graph.tensors or ():
                data = part.buffers[tensor.buffer].data
                tensor.buffer = 0 if data is None else buffers.number(data)
            for operator in graph.operators or ():
                code = part.operatorCodes[operator.opcodeIndex]
                if (key := (code.builtinCode, code.version)) not in codes:
                    codes[key] = len(codes)
                    file.operatorCodes.append(code)
                operator.opcodeIndex = codes[key]
        file.subgraphs += (part.subgraphs[at] for at in kept)
        file.signatureDefs += part.signatureDefs
        initializers += [(calls[0], part.subgraphs[initializer])] if calls else []
    # All signatures call one initialiser. LiteRT runs each one once, so a second would reset the
    # variables that other signatures had assigned by then.
    if initializers:
        for call, _ in initializers:
            call.builtinOptions.initSubgraphIndex = len(file.subgraphs)
        file.subgraphs.append(_in_sequence([graph for _, graph in initializers]))
    file.buffers += map(AlignedBuffer, buffers.pieces[1:])

    # The writer has made up a signature for the first subgraph if the source gives it none.
    declared = unpack(source, "the model").signatureDefs
    written = {(text(x.signatureKey), not x.subgraphIndex): x for x in file.signatureDefs}
    file.signatureDefs = [written[text(x.signatureKey), not x.subgraphIndex] for x in declared]
    for signature in filter(lambda x: x.subgraphIndex, file.signatureDefs):
        file.subgraphs[signature.subgraphIndex].name = signature.signatureKey
    return pack(file)


def _is_call_once(operator: Any) -> bool:
    return isinstance(operator.builtinOptions, schema.CallOnceOptionsT)


def _in_sequence(graphs: Sequence[Any]) -> Any:
    """One subgraph that does the work of several that have no inputs or outputs."""
    whole = schema.SubGraphT([], [], [], [], graphs[0].name)
    for graph in graphs:
        for operator in map(copy.copy, graph.operators):
            operator.inputs, operator.outputs = (
                [at + len(whole.tensors) for at in integers(side)]
                for side in (operator.inputs, operator.outputs)
            )
            whole.operators.append(operator)
        whole.tensors += graph.tensors
    return whole
