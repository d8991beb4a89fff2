"""The tensors whose SQNR tells whether a quantised model is good."""

from __future__ import annotations

from samebits.ir import Value
from samebits.ir.graph import nodes_between
from samebits.tools.convert.verification.layers import ROUNDINGS
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.selection import PRODUCTS


def judged_tensors(network: FloatNetwork) -> list[Value]:
    """The outputs, or for one that comes from a decision, the floats that decide it.

    A class number has no SQNR, and a list of detections loses all of it if two change places.
    """
    graph = network.graph
    products = [node.output for node in graph.nodes if isinstance(node.op, PRODUCTS)]
    body = set(nodes_between(graph.parameters, products))
    computed, decided = set(products), set[Value]()
    for node in graph.nodes:
        if computed.intersection(node.inputs):
            computed.update(node.outputs)
            follows = not decided.isdisjoint(node.inputs)
            decides = follows or node.op.name.upper() in (*ROUNDINGS, "SIGN")
            if node not in body:
                decided.update(y for y in node.outputs if decides or not y.dtype.is_float)
    found = list(dict.fromkeys(graph.outputs.values()))
    for y in found:
        if y in decided:
            found += [x for x in dict.fromkeys(y.operands) if x in computed and x not in found]
    return [x for x in found if x in network.positions and x not in decided]
