"""Equalisation: giving the channels of a tensor like ranges, so that one scale suits them all.

The layer that makes a channel multiplies it by a factor, and the weights that read it divide by
that. Between two convolutions this is cross-layer equalisation. After a normalisation, whose gain
takes the factor, it smooths outliers into the weights.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Node, Value
from samebits.layers.layer import data_of
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.statistics import TensorStats

_WORTHWHILE = 3  # a smaller gain does not pay for the risk that unseen values clip
_MAX_ROOM = 256
_BUSY = 0.75  # the quantile of channels that the data is taken to have driven fully
_HEADROOM = 2  # between a channel's largest value and a clamp such as ReLU6's


@dataclass(frozen=True)
class ChannelGroup:
    """Tensors whose channels are multiplied by the same `factors`, which are at least 1."""

    tensors: Sequence[Value]
    factors: Array


def channel_groups(
    network: FloatNetwork,
    stats: TensorStats,
    chosen: Collection[Node],
    rounded: Collection[Value],
    untouched: Iterable[Node],
) -> list[ChannelGroup]:
    """`chosen` are the integer layers, and `rounded` the tensors that they read and write.

    The constants of `untouched` layers take no factors.
    """
    groups = {x: [x] for x in network.tensors}
    fixed = {*network.graph.parameters, *network.graph.results}
    fixed |= {x for x in groups if x.dtype is not DType.FLOAT32 or stats[x].peaks() is None}
    fixed |= {x for x in groups if x.rank and len(stats[x].lows) != x.shape[-1]}  # it varies
    fixed |= {x for node in untouched for x in (*node.inputs, *node.outputs)}
    for node in network.graph.nodes:
        free, tied = _roles(node, node in chosen)
        fixed |= {*node.inputs, *node.outputs} - {*free, *tied}
        for x in tied[1:]:
            if x not in groups or tied[0] not in groups:
                fixed.update(tied)
            elif groups[x] is not groups[tied[0]]:
                groups[tied[0]] += groups[x]
                groups |= dict.fromkeys(groups[x], groups[tied[0]])
    distinct = [
        group
        for x, group in groups.items()
        if x is group[0] and fixed.isdisjoint(group) and any(y in rounded for y in group)
    ]
    peaks = _likely_peaks(network, stats, {x for group in distinct for x in group})
    found = (ChannelGroup(group, _factors(network, peaks, group, rounded)) for group in distinct)
    return [group for group in found if _gain(network, group) >= _WORTHWHILE]


def _gain(network: FloatNetwork, group: ChannelGroup) -> float:
    """By how much the factors divide the rounding noise that the best served reader passes on."""
    gains = [1.0]
    for node in (node for x in group.tensors for node in network.readers[x]):
        if isinstance(node.op, layers.Linear):
            weights = np.square(data_of(node.inputs[1]), dtype=np.float32)
            rows = len(weights) * weights.shape[-1] // len(group.factors)
            powers = (
                weights.reshape(len(weights) // rows, -1, weights.shape[-1]).sum(axis=1).ravel()
            )
            if powers.any():
                gains.append(float(powers.sum() / (powers / np.square(group.factors)).sum()))
    return max(gains)


def _likely_peaks(
    network: FloatNetwork, stats: TensorStats, wanted: Collection[Value]
) -> dict[Value, Array]:
    """The magnitude that each channel may reach on other data.

    A channel may have been idle on these samples. Its weights tell what it is capable of.
    """
    peaks: dict[Value, Array] = {}
    for y in filter(wanted.__contains__, network.tensors):
        seen = peaks[y] = np.asarray(stats[y].peaks())
        if isinstance(y.op, layers.Linear):
            x, weights = y.operands[0], np.asarray(y.operands[1].data)
            if (read := peaks.get(x, stats[x].peaks())) is None:
                continue
            read = read.reshape(-1, 1, 1, weights.shape[-1])
            terms = weights.reshape(len(read), len(weights) // len(read), -1, read.shape[-1]) * read
            norms = np.sqrt(np.square(terms, out=terms).sum(axis=(2, 3), dtype=np.float64)).ravel()
            usual = np.quantile(seen / np.where(norms, norms, np.inf), _BUSY)
            peaks[y] = np.clip(norms * usual, seen, seen.max())
    return peaks


def _roles(node: Node, is_integer: bool) -> tuple[list[Value], list[Value]]:
    """The node's tensors that can take any factors, and those that must take the same ones."""
    op, y = node.op, node.outputs[0]
    variables = [x for x in node.inputs if x.data is None]
    if not (variables and y.rank and all(x.rank for x in variables)):
        return [], []
    x = variables[0]
    clamp = op.activation if isinstance(op, layers.Activated) else layers.UNBOUNDED
    result = [y] if clamp.low in (0, -math.inf) and clamp.high > 1 else []
    if isinstance(op, layers.Linear):
        return [x, *result] if variables == [node.inputs[0]] else [], []
    same = [x for x in variables if x.shape[-1] == y.shape[-1]]
    constants = (x for x in node.inputs if x.data is not None)
    if not (result and same) or any(math.prod(c.shape[:-1]) > 1 for c in constants):
        return [], []
    match op:
        case layers.Binary("mul") if len(variables) == 1 and not is_integer:
            return [y], []
        case layers.Binary("mul") if len(set(variables)) == len(variables):
            gated = max(same, key=lambda x: (x.type.size, not isinstance(x.op, layers.Unary)))
            return [], [y, gated]
        case layers.Binary("add" | "sub") if same == variables:
            return [], [y, *same]
        case layers.Binary("prelu") if variables == [node.inputs[0]]:
            return [], [y, x]
        case layers.Unary("leaky_relu") | layers.Clip() | layers.Pooling() | layers.ImageResize():
            return [], [y, x]
        case layers.Mean() | tosa.Reshape() | tosa.Slice():
            return [], [y, x]
        case tosa.Transpose() if op.perm[-1] == y.rank - 1:
            return [], [y, x]
    return [], []


def _factors(
    network: FloatNetwork,
    peaks: Mapping[Value, Array],
    group: Sequence[Value],
    rounded: Collection[Value],
) -> Array:
    """Only a part of a channel's room is used, since its weights must be rounded too."""
    shares = np.max([peaks[x] / peaks[x].max() for x in group if x in rounded], axis=0)
    factors = np.sqrt(1 / np.maximum(shares, 1 / _MAX_ROOM))
    readers = (node for x in group for node in network.readers[x])
    if all(x.inputs[1].shape[-1] == 1 for x in readers if isinstance(x.op, layers.Linear)):
        factors *= np.sqrt(factors)  # a depthwise filter has a scale of its own
    for x in group:
        if isinstance(x.op, layers.Activated) and math.isfinite(high := x.op.activation.high):
            limits = high / np.maximum(peaks[x] * _HEADROOM, high / _MAX_ROOM)
            factors = np.minimum(factors, limits)
    return np.asarray(np.maximum(factors, 1), np.float32)


def equalized(node: Node, factors: Mapping[Value, Array]) -> dict[int, Array]:
    """The node's constant operands that `factors` change, by their position."""
    op, y = node.op, node.outputs[0]
    before, after = (factors.get(x) for x in (next(iter(node.inputs), y), y))
    if isinstance(op, layers.Linear) and not (before is None and after is None):
        weights, bias = (np.array(x.data) for x in node.inputs[1:])
        if after is not None:
            weights *= after.reshape(-1, *[1] * (weights.ndim - 1))
            bias *= after
        if before is not None:
            groups = before.reshape(-1, weights.shape[-1])
            each = groups.repeat(len(weights) // len(groups), axis=0) if groups[1:].size else groups
            weights /= each.reshape(len(each), *[1] * (weights.ndim - 2), -1)
        return {1: weights, 2: bias}
    if after is None or not isinstance(op, layers.Binary):
        return {}
    if op.function in ("add", "sub") or factors.keys().isdisjoint(node.inputs):
        return {at: x.data * after for at, x in enumerate(node.inputs) if x.data is not None}
    return {}
