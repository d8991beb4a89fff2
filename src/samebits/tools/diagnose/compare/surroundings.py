"""The layers just before and after each fault, for the report to draw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from samebits.ir import Value
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.graph.file_tensors import labelled, nearest_before, type_in_file
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.report.records import Finding, GraphTensor

_DEPTH = 2  # tensors before the fault's, and after it
_BREADTH = 3  # tensors at each distance


class _FileGraph:
    """The tensors that the file names, and which are computed from which."""

    def __init__(self, network: EditableNetwork):
        self._network, self._values = network, labelled(network.graph)
        self._values |= {name: [value] for name, value in network.graph.inputs.items()}
        self._names = {x: name for name, values in self._values.items() for x in values}
        self._before: dict[str, list[str]] = {}
        self._after: dict[str, list[str]] = {name: [] for name in self._values}
        for name, (value, *_) in self._values.items():
            sources = (
                self._names.get(x, name) for x in nearest_before(network, value, self._names)
            )
            self._before[name] = [x for x in dict.fromkeys(sources) if x != name]
            for source in self._before[name]:
                self._after[source].append(name)

    def _operators(self, value: Value) -> str:
        if value.node is None:
            return "input"
        nodes = self._network.subgraph(value, self._names.keys() - {value}).nodes
        shown = [node for node in nodes if node.computes] or nodes[-1:]
        return ", ".join(str(getattr(x.op, "function", x.op.name)) for x in shown) or "constant"

    def around(self, name: str | None) -> tuple[GraphTensor, ...]:
        if name not in self._values:
            return ()
        near = {name, *_nearby(name, self._before), *_nearby(name, self._after)}
        names = sorted(near, key=lambda x: self._values[x][0].serial)
        return tuple(
            GraphTensor(
                x,
                self._operators(self._values[x][0]),
                str(type_in_file(self._values[x][-1]).plain),
                tuple(names.index(source) for source in self._before[x] if source in names[:at]),
            )
            for at, x in enumerate(names)
        )


def _nearby(name: str, neighbours: Mapping[str, Sequence[str]]) -> list[str]:
    found, ring = [], [name]
    for _ in range(_DEPTH):
        ring = [*{x: None for inner in ring for x in neighbours[inner]}][:_BREADTH]
        found += ring
    return found


def with_surroundings(findings: Sequence[Finding], a: Side, b: Side) -> tuple[Finding, ...]:
    """One file under two runners is drawn once."""
    if not (a.network and b.network and any(x.fault for x in findings)):
        return tuple(findings)
    mine = _FileGraph(a.network)
    theirs = None if a.network.checked is b.network.checked else _FileGraph(b.network)
    return tuple(
        replace(
            x, a_graph=mine.around(x.a_tensor), b_graph=theirs.around(x.b_tensor) if theirs else ()
        )
        if x.fault and x.layers == 1
        else x
        for x in findings
    )
