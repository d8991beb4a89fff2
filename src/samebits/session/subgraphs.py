"""What stages and fallbacks both need to make a model of some of a file's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from samebits.formats.partitions import SourceNode


def inputs_of(nodes: Sequence[SourceNode]) -> list[str]:
    """The tensors that these nodes read and do not compute."""
    own = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in own))


def with_copies(
    nodes: Sequence[SourceNode], outputs: Sequence[str], copied: Mapping[str, SourceNode]
) -> list[SourceNode]:
    """`nodes`, and those that compute the `copied` tensors which they or `outputs` need."""
    found, pending = set(nodes), [*outputs, *(name for node in nodes for name in node.inputs)]
    for name in pending:
        if name in copied and copied[name] not in found:
            found.add(copied[name])
            pending += copied[name].inputs
    return sorted(found, key=lambda node: node.position)
