"""Which layers become integer ones, and why the others do not."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from samebits import layers, tosa
from samebits.errors import InputError
from samebits.ir import Node, Value
from samebits.tools.quantize.network import FloatNetwork, layer_name
from samebits.tools.quantize.statistics import TensorStats

PRODUCTS = (layers.Linear, layers.BatchMatMul)

# Functions such as rsqrt and pow are left out: uniform quantisation is too coarse for them.
_FUNCTIONS = {16: {"add", "sub", "mul", "maximum", "minimum", "sigmoid", "tanh", "leaky_relu"}}
_FUNCTIONS[8] = _FUNCTIONS[16] | {"prelu", "hard_swish", "elu", "gelu", "gelu_tanh", "abs", "exp"}
_TABLE = 1024, 32  # the fewest rows, and their least width, that are worth a scale each
_MASK = 1e4  # attention masks subtract at least this much


def data_operands(node: Node) -> list[Value]:
    """Those that are quantised like activations: not weights, a bias or indices."""
    inputs = node.inputs[:1] if isinstance(node.op, layers.Linear) else node.inputs
    return [x for x in inputs if x.dtype.is_float]


def is_table(node: Node) -> bool:
    """Whether the node looks up rows of a large embedding table."""
    if not isinstance(node.op, tosa.Gather) or (table := node.inputs[0].data) is None:
        return False
    batches, rows, width = table.shape
    is_large = batches == 1 and rows >= _TABLE[0] and width >= _TABLE[1]
    return is_large and node.output.dtype.is_float


def weights_of(node: Node) -> Value | None:
    if isinstance(node.op, layers.Linear):
        return node.inputs[1]
    return node.inputs[0] if is_table(node) else None


def named_layers(network: FloatNetwork, patterns: Sequence[str]) -> list[Node]:
    """The layers that match `patterns`, by the name of a source node or of their result."""
    names = {
        node: [
            layer_name(node.outputs[0]),
            *node.sources,
            *(y.label.name for y in node.outputs if y.label),
        ]
        for node in network.graph.nodes
    }
    known, found = list(dict.fromkeys(name for each in names.values() for name in each)), []
    for pattern in patterns:
        matches = {pattern} if pattern in known else {x for x in known if fnmatchcase(x, pattern)}
        if not matches:
            close = " or ".join(map(repr, difflib.get_close_matches(pattern, known)))
            advice = (
                f"Did you mean {close}?" if close else "A run without the option lists the names."
            )
            raise InputError(f"no layer is called {pattern!r}. {advice}")
        found += [node for node in names if matches.intersection(names[node])]
    return found


def select(
    network: FloatNetwork, stats: TensorStats, kept: Mapping[Node, str]
) -> tuple[list[Node], dict[Node, str]]:
    """The layers to quantise, and for each other float one the reason why not.

    Convolutions and matrix products gain the most. Others are chosen where that saves a conversion.
    """
    graph, chosen, reasons = network.graph, [], {}
    stored, after_product = set(graph.inputs.values()), set[Value]()
    for node in graph.nodes:
        if node.outputs[0] not in stats:
            continue
        variables = [x for x in data_operands(node) if x.data is None]
        if reason := kept.get(node) or _why_not_quantizable(node, stats, network.spec.bits):
            reasons[node] = reason
        elif isinstance(node.op, PRODUCTS) or (variables and stored.issuperset(variables)):
            chosen.append(node)
            stored.add(node.output)
            if isinstance(node.op, PRODUCTS) or after_product.intersection(variables):
                after_product.add(node.output)
        else:
            reasons[node] = "it reads floats"
    needed = set(after_product)
    for node in reversed(chosen):
        if node.output in needed:
            needed.update(data_operands(node))
        else:
            reasons[node] = "no integer layer reads it"
    return [node for node in chosen if node.output in needed], reasons


def _why_not_quantizable(node: Node, stats: TensorStats, bits: int) -> str | None:
    if not _has_integer_form(node, bits):
        return f"it has no good {bits}-bit form"
    if any(x.data is not None and not np.isfinite(x.data).all() for x in node.inputs):
        return "it has constants that are not finite"
    for x in (*data_operands(node), node.output):
        if x.data is None and x not in stats:
            return "it reads an empty tensor"
        low, high = value_range(x, stats)
        if not math.isfinite(high - low):
            return "it meets values that are not finite"
        if low <= -_MASK and high < -low / 100:
            return "it meets a mask, whose range would leave no steps for the rest"
        if low == high and x.data is None:
            return "the data shows only zeros there"
    return None


def value_range(x: Value, stats: TensorStats) -> tuple[float, float]:
    if x.data is None:
        return stats[x].low, stats[x].high
    return float(x.data.min(initial=0)), float(x.data.max(initial=0))


def _has_integer_form(node: Node, bits: int) -> bool:
    op, x = node.op, node.inputs[0]
    match op:
        case layers.Linear():
            is_dilated = isinstance(op, layers.TransposeConvolution) and max(op.dilation) > 1
            known = all(parameter.data is not None for parameter in node.inputs[1:])
            return known and node.inputs[1].rank <= 4 and not is_dilated
        case layers.Pooling():
            fits = all(max(pair) < size for pair, size in zip(op.window.padding, op.kernel))
            return x.rank == 4 and op.window.dilation == (1, 1) and fits
        case layers.Unary() | layers.Binary():
            return op.function in _FUNCTIONS[bits]
        case layers.ImageResize():
            return bits == 8 or op.mode == "nearest"
    others = layers.BatchMatMul, layers.Mean, layers.Softmax, layers.Clip, tosa.Movement
    return isinstance(op, others)
