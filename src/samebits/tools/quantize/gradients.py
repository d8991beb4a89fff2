"""Backpropagation in NumPy, which tells how an error in any tensor reaches the outputs.

It only has to rank layers, so some derivatives are approximate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, singledispatch

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Graph, Node, Op, Value, constant, kind_of
from samebits.ir.graph import PerElement
from samebits.tools.quantize.windows import padded, taps, unpadded
from samebits.tosa.elementwise import Select

_STEP = np.float32(2**-7)  # of a finite difference
_RESOLVED = 1e-4  # a smaller relative change is mostly float32's rounding


def backpropagate(
    graph: Graph, arrays: Mapping[Value, Array], seeds: Mapping[Value, Array]
) -> Iterator[tuple[Node, Array, dict[Value, Array]]]:
    """Each node from the last, with the gradient of its result and what it adds to its operands'.

    `arrays` has the float tensors of one run in float32, and `seeds` the gradients to start from.
    """
    totals = dict(seeds)
    for node in reversed(graph.nodes):
        reached = {y: totals.pop(y) for y in node.outputs if y in totals}
        if not reached:
            continue
        known = [widened(a) for x in node.inputs if (a := arrays.get(x, x.data)) is not None]
        y, g = next(iter(reached.items()))
        if isinstance(node.op, layers.Activated) and node.op.activation != layers.UNBOUNDED:
            g = g * ((arrays[y] > node.op.activation.low) & (arrays[y] < node.op.activation.high))
        parts: dict[Value, Array] = {}
        for at, x in enumerate(node.inputs):
            if x not in arrays:
                continue
            part = None
            if isinstance(node.op, Select):  # whose condition is not a float, and so is not known
                part = g * (arrays[y] == arrays[x])
            elif len(known) == len(node.inputs):
                part = pull_back(node.op, at, g, arrays[y], *known)
            if part is None:
                part = _of_equal_gain(g, arrays[y], arrays[x])
            part = _summed_to(np.nan_to_num(part, posinf=0, neginf=0), x.shape)
            parts[x] = parts[x] + part if x in parts else part
        for x, part in parts.items():
            totals[x] = totals[x] + part if x in totals else part
        yield node, g, parts


def widened(x: Array) -> Array:
    return x.astype(np.float32, copy=False) if kind_of(x.dtype) == "f" else x


def signs(shape: Sequence[int], seed: Sequence[int]) -> Array:
    bits = np.random.default_rng(seed).integers(0, 2, shape, np.int8)
    return np.asarray(2 * bits - 1, np.float32)


def _of_equal_gain(g: Array, y: Array, x: Array) -> Array:
    """For any other operator: a relative error in `x` is taken to cause as much in `y`."""
    gain = np.linalg.norm(g) * np.linalg.norm(y) / np.linalg.norm(x) / math.sqrt(y.size)
    return np.asarray(signs(x.shape, [0]) * gain, np.float32)


def _summed_to(g: Array, shape: Sequence[int]) -> Array:
    """The gradient of an operand that was broadcast."""
    axes = tuple(axis for axis, size in enumerate(shape) if size < g.shape[axis])
    return np.broadcast_to(g.sum(axes, keepdims=True) if axes else g, shape)


@singledispatch
def pull_back(op: Op, at: int, g: Array, y: Array, *operands: Array) -> Array | None:
    """The gradient of the operand `at`, given that of the result `y` before any clamp."""
    if not isinstance(op, PerElement):
        return None
    match getattr(op, "function", op.name.lower()), at:
        case ("add", _) | ("sub", 0) | ("clip", 0) | ("cast", 0):
            return g
        case "sub", 1:
            return -g
        case "mul", _:
            return np.asarray(g * operands[1 - at])
        case "maximum" | "minimum", _:  # a finite difference would step over to the other operand
            return np.asarray(g * (y == operands[at]))
    if len(operands) > 1:
        return np.asarray(g * _slope(op, at, operands))
    bins = np.ascontiguousarray(operands[0], np.float32).view(np.uint32) >> 16
    return np.asarray(g * _slopes(op)[bins.reshape(y.shape)])


@lru_cache(16)
def _slopes(op: Op) -> Array:
    """The derivative at each value of a float32's upper 16 bits."""
    return _slope(op, 0, [(np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)])


@np.errstate(all="ignore")
def _slope(op: Op, at: int, operands: Sequence[Array]) -> Array:
    def evaluate(x: Array) -> Array:
        y = op(*map(constant, (*operands[:at], x, *operands[at + 1 :])))
        return np.asarray(y.data, np.float32)

    x = operands[at]
    y, small = evaluate(x), abs(x) * _STEP
    change = evaluate(x + small) - y
    coarse = (evaluate(x + _STEP) - y) / _STEP
    return np.asarray(np.where(abs(change) > abs(y) * _RESOLVED, change / small, coarse))


@pull_back.register
def _fully_connected(op: layers.FullyConnected, at: int, g: Array, *arrays: Array) -> Array | None:
    _, x, weights, _ = arrays
    return None if at else (g.reshape(-1, g.shape[-1]) @ weights).reshape(x.shape)


@pull_back.register
def _batch_matmul(op: layers.BatchMatMul, at: int, g: Array, *arrays: Array) -> Array:
    _, a, b = arrays
    return np.asarray(a.swapaxes(-1, -2) @ g if at else g @ b.swapaxes(-1, -2))


@pull_back.register
def _convolution(op: layers.Convolution, at: int, g: Array, *arrays: Array) -> Array | None:
    y, x, weights, _ = arrays
    if at:
        return None
    total = padded(np.zeros(x.shape, np.float32), op.window)
    rows = g.reshape(-1, op.groups, len(weights) // op.groups).swapaxes(0, 1)
    filters = weights.reshape(op.groups, rows.shape[2], -1, weights.shape[-1])
    for tap, met in enumerate(taps(total, op.window, weights.shape[1:-1], y.shape[1:-1])):
        if len(weights) == op.groups == x.shape[-1]:
            met += g * filters[:, 0, tap, 0]
        else:
            met += (
                (rows @ np.ascontiguousarray(filters[:, :, tap])).swapaxes(0, 1).reshape(met.shape)
            )
    return unpadded(total, op.window)


@pull_back.register
def _transposed(op: layers.TransposeConvolution, at: int, g: Array, *arrays: Array) -> Array | None:
    _, x, weights, _ = arrays
    if at:
        return None
    added, cut = (np.maximum(sign * np.array(op.crop), 0).tolist() for sign in (1, -1))
    window = tosa.Window(op.stride, op.dilation, added)
    whole = unpadded(padded(g, window), replace(window, padding=cut))
    filters = weights.reshape(op.groups, len(weights) // op.groups, -1, weights.shape[-1])
    total = sum(
        met.reshape(-1, *filters.shape[:2]).swapaxes(0, 1) @ filters[:, :, tap].copy()
        for tap, met in enumerate(taps(whole, window, weights.shape[1:-1], x.shape[1:-1]))
    )
    return np.asarray(total).swapaxes(0, 1).reshape(x.shape)


@pull_back.register
def _pooling(op: layers.Pooling, at: int, g: Array, y: Array, x: Array) -> Array:
    total, seen = padded(np.zeros(x.shape, np.float32), op.window), padded(x, op.window, np.nan)
    views = (taps(array, op.window, op.kernel, y.shape[1:-1]) for array in (total, seen))
    if not (is_max := isinstance(op, layers.MaxPooling)):  # an average leaves the padding out
        g = g / np.maximum(op.window.counts(x.shape[1:-1], op.kernel), 1).astype(np.float32)
    for met, values in zip(*views):
        met += g * (values == y) if is_max else g
    return unpadded(total, op.window)


@pull_back.register
def _mean(op: layers.Mean, at: int, g: Array, y: Array, x: Array) -> Array:
    return g * (y.size / x.size)


@pull_back.register
def _reduce(op: tosa.Reduce, at: int, g: Array, y: Array, x: Array) -> Array | None:
    if op.kind == "SUM":
        return g
    return g * (x == y) if op.kind in ("MAX", "MIN") else None


@pull_back.register
def _softmax(op: layers.Softmax, at: int, g: Array, y: Array, x: Array) -> Array:
    scaled = g * y
    scaled -= y * scaled.sum(op.axis, keepdims=True)
    return np.asarray(scaled * op.beta)


@pull_back.register
def _movement(op: tosa.Movement, at: int, g: Array, y: Array, *operands: Array) -> Array:
    x = operands[at]
    if isinstance(op, tosa.Reshape):
        return g.reshape(x.shape)
    if isinstance(op, tosa.Transpose):
        return g.transpose(tosa.inverse(op.perm))
    # Moving the numbers of the operand's elements, from 1, shows where each one went.
    numbered = [a if a.dtype.kind in "iub" else np.zeros(a.shape, np.intp) for a in operands]
    numbered[at] = np.arange(1, x.size + 1).reshape(x.shape)
    sums = np.bincount(op.run(*numbered)[0].ravel(), g.ravel(), x.size + 1)
    return sums[1:].astype(np.float32).reshape(x.shape)
