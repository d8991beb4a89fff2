"""Patterns of float layers that have one kernel, or a form that stays inside a delegate.

Each operator that XNNPACK does not take, such as a broadcast, splits its part of the graph in two.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK
from samebits.formats.tflite.writer.masks import choice_as_product, guard_from_mask, mask_as_sum
from samebits.formats.tflite.writer.matching import (
    ADD,
    MUL,
    can_replace,
    has_epsilon,
    scalar_of,
    scaled,
)
from samebits.ir import DType, Graph, Node, Value, constant
from samebits.ir.rewrite import Rule, rewrite
from samebits.ir.sizes import hint, surely_equal, surely_same, varies
from samebits.layers import Bounds

_SHORT_ROW = 32  # elements


def _is_near(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, rel_tol=1e-6)


def _factors(y: Value, keeps: Value | None = None) -> tuple[list[Value], float]:
    """`y` as a product of tensors and a number. `keeps` and shared tensors are not taken apart."""
    op, operands = y.op, y.operands
    if op == layers.Binary("div") and (divisor := scalar_of(operands[1])):
        operands, number = operands[:1], 1 / divisor
    elif op == layers.Binary("pow") and scalar_of(operands[1]) == 3:
        return [operands[0]] * 3, 1
    elif op == layers.Unary("square"):
        return [operands[0]] * 2, 1
    elif op == MUL:
        number = 1
    else:
        return [y], 1
    tensors: list[Value] = []
    for x in operands:
        if (factor := scalar_of(x)) is not None:
            found = list[Value](), factor
        else:
            found = ([x], 1) if x.shared or x is keeps else _factors(x, keeps)
        tensors, number = tensors + found[0], number * found[1]
    return tensors, number


def _addend(y: Value, number: float, activation: Bounds = layers.UNBOUNDED) -> Value | None:
    """The `x` of `y = x + number`."""
    if y.op != replace(ADD, activation=activation):
        return None
    return next((a for a, b in (y.operands, y.operands[::-1]) if scalar_of(b) == number), None)


def _is_multiple(y: Value, tensors: list[Value], number: float) -> bool:
    found, factor = _factors(y, tensors[0])
    return found == tensors and _is_near(factor, number)


def _gated(x: Value, gate: Value) -> tuple[str, float] | None:
    """The function that `x * gate` is a multiple of, and that multiple."""
    if _addend(gate, 3, Bounds(0, 6)) is x:
        return "hard_swish", 6
    if isinstance(gate.op, layers.Unary) and gate.op.function == "hard_sigmoid":
        is_standard = all(map(_is_near, gate.op.parameters, (1 / 6, 0.5)))
        return ("hard_swish", 1) if is_standard and gate.operands[0] is x else None
    if (curve := _addend(gate, 1)) is None:
        return None
    if curve.op == layers.Unary("erf") and _is_multiple(curve.operands[0], [x], math.sqrt(0.5)):
        return "gelu", 2
    if curve.op == layers.Unary("tanh"):
        tensors, factor = _factors(curve.operands[0], x)
        if len(tensors) == 1 and tensors[0].op == ADD and _is_near(factor, math.sqrt(2 / math.pi)):
            first, cubic = tensors[0].operands
            return (
                ("gelu_tanh", 2) if first is x and _is_multiple(cubic, [x] * 3, 0.044715) else None
            )
    return None


def _activation(has_gelu: bool) -> Rule:
    def fuse_activation(node: Node) -> Value | None:
        """Exporters spell GELU and hard swish out, with the constant factor in any place."""
        if node.output.dtype is not DType.FLOAT32:
            return None
        tensors, number = _factors(y := node.output)
        if len(tensors) == 1 and tensors[0] is not y and _is_near(number, 1):
            is_fused = isinstance(tensors[0].op, layers.Unary)  # so this is the rest of its factor
            return tensors[0] if is_fused and can_replace(tensors[0], y) else None
        for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
            found = _gated(x, gate) if can_replace(x, y) else None
            if found and (has_gelu or found[0] == "hard_swish"):
                fused, rest = layers.Unary(found[0])(x), number * found[1]
                return fused if _is_near(rest, 1) else scaled(fused, rest)
        return None

    return fuse_activation


def small_power(node: Node) -> Value | None:
    """XNNPACK has no POW."""
    x, exponent = node.inputs
    if node.op != layers.Binary("pow") or not can_replace(x, node.output) or not x.dtype.is_float:
        return None
    return reduce(MUL, [x] * int(count)) if (count := scalar_of(exponent)) in (2, 3, 4) else None


def drop_broadcast(node: Node) -> Value | None:
    """The kernels broadcast by themselves."""
    y = node.output
    for at, (operand, other) in enumerate((node.inputs, node.inputs[::-1])):
        tiled = operand.operands[0] if isinstance(operand.op, tosa.Reshape) else operand
        if not isinstance(tiled.op, tosa.Tile) or not y.dtype.is_float:
            continue
        pairs = zip((small := tiled.operands[0]).shape, tiled.op.multiples)
        only_broadcasts = all(surely_equal(a, 1) or surely_equal(b, 1) for a, b in pairs)
        if only_broadcasts and all(surely_same(x.shape, y.shape) for x in node.inputs):
            operands = small, tosa.reshape(other, tiled.shape)
            return tosa.reshape(node.op(*(operands[::-1] if at else operands)), y.shape)
    return None


def lengthen_rows(node: Node) -> Value | None:
    """XNNPACK is slow on short rows, as where each group of a few channels has one statistic."""
    y = node.output
    if y.dtype is not DType.FLOAT32 or y.rank < 3 or varies(y.shape[-2:]):
        return None
    for at, x in enumerate(node.inputs):
        is_small = hint(x.type.size) * y.shape[-1] * _SHORT_ROW <= hint(y.type.size)
        if is_small and not varies(x.shape[-2:]) and x.shape[-1] == 1 < x.shape[-2]:
            if 1 < y.shape[-1] < _SHORT_ROW and surely_equal(x.shape[-3], 1):
                ones = constant(np.ones((*[1] * (y.rank - 1), y.shape[-1]), np.float32))
                operands = list(node.inputs)
                operands[at] = MUL(x, ones)
                return node.op(*operands)
    return None


def _split_from(x: Value) -> tuple[Value, int] | None:
    """The tensor that got too many axes by a reshape, and how many of its first axes stayed."""
    if not isinstance(x.op, tosa.Reshape) or x.dtype is not DType.FLOAT32:
        return None
    if not (whole := x.operands[0]).rank <= PORTABLE_RANK < x.rank:
        return None
    return whole, len([*itertools.takewhile(bool, map(surely_equal, whole.shape, x.shape))])


def before_splitting(node: Node) -> Value | None:
    """Work on the tensor that was split into groups, since each reshape of it would be a copy."""
    op, y = node.op, node.output
    for at, x in enumerate(node.inputs):
        if (split := _split_from(x)) is None:
            continue
        whole, kept = split
        if isinstance(op, layers.Mean):
            rest = tuple(axis for axis in op.axes if axis >= kept)
            if first := tuple(axis for axis in op.axes if axis < kept):
                means = tosa.reshape(layers.Mean(first)(whole), y.shape[:kept] + x.shape[kept:])
                return layers.Mean(rest)(means) if rest else means
        elif can_replace(x, y) and surely_same(
            (other := node.inputs[1 - at]).shape[kept:], y.shape[kept:]
        ):
            operands = whole, tosa.reshape(other, other.shape[:kept] + whole.shape[kept:])
            return tosa.reshape(op(*(operands[::-1] if at else operands)), y.shape)
    return None


def root_as_factor(node: Node) -> Value | None:
    """A normalisation then has no division. Without its epsilon, XNNPACK's RSQRT may give NaN."""
    *dividend, root = node.inputs
    if root.op != layers.Unary("sqrt") or root.shared or root.dtype is not DType.FLOAT32:
        return None
    if node.op not in (layers.Unary("reciprocal"), layers.Binary("div")):
        return None
    (variance,) = root.operands
    if not has_epsilon(variance):
        return None
    factor = layers.Unary("rsqrt")(variance)
    return MUL(*dividend, factor) if dividend else factor


def drop_identity(node: Node) -> Value | None:
    """Adding zeros or multiplying by ones. Attention without a mask is exported with zeros."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in (ADD, MUL) else ():
        if x.dtype is DType.FLOAT32 and can_replace(x, node.output):
            if other.literal is not None and np.all(other.literal == (node.op == MUL)):
                return x
    return None


def fuse(graph: Graph, has_gelu: bool) -> Graph:
    simpler = [_activation(has_gelu), small_power, drop_broadcast, drop_identity, root_as_factor]
    graph = rewrite(
        graph,
        {
            layers.Binary: simpler,
            layers.Unary: [root_as_factor],
            tosa.Select: [mask_as_sum, guard_from_mask],
        },
    )
    # These would hide the patterns above.
    return rewrite(
        graph,
        {
            layers.Binary: [lengthen_rows, before_splitting, drop_identity],
            layers.Mean: [before_splitting],
            tosa.Select: [choice_as_product],
        },
    )
