"""The fused LSTM, which keeps its state in variable tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from samebits.formats.tflite.call import BEFORE_LSTM_STATE
from samebits.formats.tflite.writer.activations import FUSED
from samebits.formats.tflite.writer.builtin import ABSENT, Builtin
from samebits.ir import Graph, Node, Value
from samebits.ir.rewrite import rebuild
from samebits.layers.lstm import PARAMETERS, Lstm

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_ACTIVATIONS = {None: "TANH"} | {bounds: name for name, bounds in FUSED.items()}


def fuse_lstms(graph: Graph, only_tanh: bool) -> Graph:
    """Fuse each LSTM whose states nothing else uses, since the operator updates them in place."""
    uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.inputs)])
    private = {(s.value, s.update) for s in graph.states if uses[s.value] == uses[s.update] == 1}

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if not (isinstance(op, Lstm) and op.sequence and op.activation in _ACTIVATIONS):
            return op.apply(*inputs)
        states = zip(node.inputs[1:3], node.outputs[1:])
        if (only_tanh and op.activation) or not private.issuperset(states):
            return op.apply(*inputs)
        x, hidden, cell, *given = inputs
        named = dict(zip(op.names, given))
        parameters = [named.get(name, ABSENT) for name in PARAMETERS]
        options = {
            "fusedActivationFunction": _ACTIVATIONS[op.activation],
            "cellClip": op.cell_clip,
            "projClip": op.projection_clip,
            "timeMajor": True,
            "asymmetricQuantizeInputs": op.asymmetric,
        }
        fused = Builtin(LSTM, [node.outputs[0].type], options, op.intermediates)
        y = fused(x, *parameters[:BEFORE_LSTM_STATE], hidden, cell, *parameters[BEFORE_LSTM_STATE:])
        return [y, hidden, cell]

    return rebuild(graph, translate) if private else graph
