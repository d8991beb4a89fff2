"""Recurrent cells in one form, whichever format they come from."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.formats.ops import recurrent
from samebits.formats.ops.arithmetic import clip, unary
from samebits.ir import DType, Graph, Node, Quantization, Value, sources
from samebits.layers.layer import quantization_of
from samebits.layers.lstm import GATES, Lstm

LSTM_GATES = ("input", "output", "forget", "cell")
GRU_GATES = ("update", "reset", "candidate")
"""The order in which the cells of `formats.ops.recurrent` stack their weights."""


def spelled_out(node: Node) -> Graph | None:
    """A plain `Lstm` layer in floats, in the form that ONNX's LSTM is read in. None for others."""
    op = node.op
    if not isinstance(op, Lstm):
        return None
    named = dict(zip(op.names, node.inputs[3:]))
    plain = {f"{kind} {gate}" for kind in ("weights", "recurrent", "bias") for gate in GATES}
    if named.keys() != plain or any(x.data is None for x in named.values()):
        return None

    def stacked(kind: str) -> Value:
        parts = [named[f"{kind} {gate}"] for gate in LSTM_GATES]
        if not all(part.quantization for part in parts):
            return tosa.concat(parts, 0)
        scales = [np.broadcast_to(quantization_of(x).scales, x.shape[:1]) for x in parts]
        zeros = [np.broadcast_to(quantization_of(x).zero_points, x.shape[:1]) for x in parts]
        q = Quantization.of(parts[0].dtype, np.concatenate(scales), np.concatenate(zeros), 0)
        joined = tosa.concat([tosa.annotate(part, None) for part in parts], 0)
        return layers.Dequantize()(tosa.annotate(joined, q))

    def project(x: Value, weights: Value, bias: Value | None = None) -> Value:
        return layers.FullyConnected()(x, weights, bias or layers.zero_bias(x, weights.shape[0]))

    def activate(x: Value) -> Value:
        return clip(x, *op.activation) if op.activation else unary("tanh", x)

    def limited(cell: Value) -> Value:
        return clip(cell, -op.cell_clip, op.cell_clip) if op.cell_clip > 0 else cell

    x, *states = parameters = [
        Value(replace(x.type.plain, dtype=DType.FLOAT32)) for x in node.inputs[:3]
    ]
    functions = lambda x: unary("sigmoid", x), activate, lambda cell: activate(limited(cell))
    with sources(node):
        bias = stacked("bias")
        one_way = recurrent.Direction(
            0, stacked("recurrent"), bias, bias, functions, lambda x: x, project
        )
        _, step = recurrent.lstm_cell(None, False, one_way)

        def clipped_step(*values: Value) -> list[Value]:
            hidden, cell = step(*values)
            return [hidden, limited(cell)]

        projected = project(x, stacked("weights"), bias)
        return Graph.of(
            parameters, recurrent.run_sequence(clipped_step, projected, states, None, False)
        )
