"""Rewriting a float graph into equivalent layers that lose less when each is rounded."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Graph, Node, Op, Value, constant, sources
from samebits.ir.rewrite import Rule, rewrite
from samebits.layers.layer import data_of
from samebits.passes.merging import MERGE, real_constant

_GATE = (1 / 6, 0.5)  # the slope and the offset of the hard sigmoid in a hard swish
_REPACKED = "the model's packed weights were rounded again, to int8, so the file may be larger."


def prepare(graph: Graph, bits: int, keeps_packed: bool) -> Graph:
    """No runtime has a 16-bit hard swish, nor an integer hard sigmoid or division.

    Weights of fewer than 8 bits stay packed if they may, unless that leaves nothing to quantise.
    """
    rules: dict[type[Op], list[Rule]] = {
        layers.Binary: [_divide_by_constant],
        layers.Dequantize: [_fold_weights],
        layers.AveragePooling: [_global_pool_as_mean],
    }
    narrow = set(filter(has_narrow_weights, graph.nodes))
    others = {node for node in graph.nodes if isinstance(node.op, layers.Linear)} - narrow
    stays_packed = keeps_packed and bool(others)

    def unpack(node: Node) -> Value | None:
        return None if stays_packed and has_narrow_weights(node) else _unpacked(node)

    rules |= {op: [unpack] for op in (layers.PackedFullyConnected, layers.Linear, tosa.Gather)}
    if narrow and not stays_packed:
        graph = replace(graph, notices=(*graph.notices, _REPACKED))
    graph = rewrite(graph, rules)
    graph = rewrite(graph, {layers.Binary: [_fuse_hard_swish]})
    unary = [_split_hard_sigmoid, _split_hard_swish] if bits == 16 else [_split_hard_sigmoid]
    return rewrite(graph, MERGE | {layers.Unary: unary})


def has_narrow_weights(node: Node) -> bool:
    """Whether it is a product or a lookup whose weights have fewer than 8 bits."""
    if isinstance(node.op, layers.PackedFullyConnected):
        return node.op.bits < 8
    return isinstance(node.op, layers.Linear | tosa.Gather) and any(
        isinstance(x, layers.BlockQuantized) and int(x.stored.max()) - int(x.stored.min()) < 16
        for x in node.inputs
    )


def _unpacked(node: Node) -> Value | None:
    """The layer with float weights. Integer kernels have one scale for each channel, not block."""
    op, operands = node.op, list(node.inputs)
    if isinstance(op, layers.PackedFullyConnected):
        weights = layers.BlockQuantized.of_product(op.product, *operands)
        return weights and layers.FullyConnected()(operands[0], weights, operands[-1])
    if not any(isinstance(x, layers.BlockQuantized) for x in operands):
        return None
    if isinstance(op, layers.BlockwiseFullyConnected):  # which would also round its input
        op = layers.FullyConnected(activation=op.activation)
    return op(
        *(constant(data_of(x)) if isinstance(x, layers.BlockQuantized) else x for x in operands)
    )


def _scalar(x: Value) -> float:
    """NaN for anything but one known number."""
    return float(x.literal.item()) if x.literal is not None and x.type.size == 1 else math.nan


def _with_scalar(y: Value, function: str) -> tuple[Value, float]:
    """The operands of `y`, if it is `function` of a tensor and a number. Else the number is NaN."""
    if not (isinstance(y.op, layers.Binary) and y.op.function == function):
        return y, math.nan
    a, b = y.operands
    return (b, _scalar(a)) if a.is_constant else (a, _scalar(b))


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3)  # float16 models round a sixth this much


def _is_unclamped(y: Value) -> bool:
    return isinstance(y.op, layers.Activated) and y.op.activation == layers.UNBOUNDED


def _fold_weights(node: Node) -> Value | None:
    return None if (data := real_constant(node.output)) is None else constant(data)


def _divide_by_constant(node: Node) -> Value | None:
    assert isinstance(node.op, layers.Binary)
    x, divisor = node.inputs
    if node.op.function != "div" or not x.dtype.is_float or not divisor.is_constant:
        return None
    if divisor.formula:  # asking for its values would fix the sizes that they follow
        return replace(node.op, function="mul")(x, tosa.divide(1, divisor))
    with np.errstate(all="ignore"):
        factor = constant(1 / data_of(divisor), x.dtype)
    if not np.isfinite(data_of(factor)).all():
        return None
    return replace(node.op, function="mul")(x, factor)


def _global_pool_as_mean(node: Node) -> Value | None:
    """Unlike a pool, a mean can give its smaller results a finer scale."""
    assert isinstance(node.op, layers.AveragePooling)
    (x,) = node.inputs
    if x.dtype.is_float and node.op.is_global(x) and _is_unclamped(node.output):
        return layers.Mean(tuple(range(1, x.rank - 1)))(x)
    return None


def _gate_of(gate: Value, x: Value) -> float:
    """The `k` for which `gate` is `k * clip(x + 3, 0, 6)`, or NaN."""
    if isinstance(gate.op, layers.Unary) and gate.op.function == "hard_sigmoid":
        fits = gate.operands[0] is x and all(map(_is_near, gate.op.parameters, _GATE))
        return 1 / 6 if fits else math.nan
    inner, factor = _with_scalar(gate, "mul")
    if not math.isnan(factor) and _is_unclamped(gate):
        return factor * _gate_of(inner, x)
    inner, offset = _with_scalar(gate, "add")
    is_relu6 = isinstance(gate.op, layers.Activated) and gate.op.activation == layers.Bounds(0, 6)
    return 1 if inner is x and offset == 3 and is_relu6 else math.nan


def _fuse_hard_swish(node: Node) -> Value | None:
    """Exporters write a hard swish as up to four layers, and each would round."""
    product, factor = _with_scalar(node.output, "mul")
    if math.isnan(factor):
        product, factor = node.output, 1
    if not (isinstance(product.op, layers.Binary) and product.op.function == "mul"):
        return None
    if not (product.dtype.is_float and _is_unclamped(product) and _is_unclamped(node.output)):
        return None
    for x, gate in (product.operands, product.operands[::-1]):
        if _is_near(factor * _gate_of(gate, x), 1 / 6) and x.shape == node.output.shape:
            with sources(gate.node, product.node, node):
                return layers.Unary("hard_swish")(x)
    return None


def _split_hard_sigmoid(node: Node) -> Value | None:
    """A hard sigmoid as a product and a clamped sum, which the layer before can often absorb."""
    assert isinstance(node.op, layers.Unary)
    if node.op.function != "hard_sigmoid" or node.op.output:
        return None
    (x,) = node.inputs
    slope, offset = (tosa.align_ranks(x, constant(p, x.dtype))[1] for p in node.op.parameters)
    return layers.Binary("add", activation=layers.Bounds(0, 1))(
        layers.binary("mul", x, slope), offset
    )


def _split_hard_swish(node: Node) -> Value | None:
    assert isinstance(node.op, layers.Unary)
    if node.op.function != "hard_swish" or node.op.output:
        return None
    (x,) = node.inputs
    return layers.binary("mul", x, layers.Unary("hard_sigmoid", _GATE)(x))
