"""Ways to put the right weights in the wrong places."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from samebits import tosa
from samebits.ir import Array, Shape
from samebits.tools.diagnose.causes.arrangement import Rearrange
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.graph.dequantized import ConstantOperand
from samebits.tools.diagnose.graph.node_matching import (
    block_rounding,
    differing,
    matching_node,
    same_values,
)
from samebits.tools.diagnose.graph.subgraphs import tensor_name
from samebits.tools.diagnose.measures import is_permutation, rms

_MISFIT = 0.02  # the share of the weights' RMS that rearranged ones may be off by, beyond rounding
_FEWEST_FOR_A_GAIN, _SAMPLED = 4, 32  # weights of a channel
_ROUNDS = 24
_MOVED = 0.4  # the least share of rounded weights that must differ, to be taken for reordered


def _gains(c: CandidateNode, sources: Array) -> Iterator[Array]:
    """Factors for the output channels that may have been folded in after the weights were moved.

    `sources` has each weight's former position. Without a batch normalisation in either file, the
    factors are estimated from the other file's weights.
    """
    mine, theirs = c.weights.values, c.other_weights
    if norm := c.node.batch_norm or (c.match and c.match.batch_norm):
        yield norm.gain
    elif theirs is not None and mine[0].size >= _FEWEST_FOR_A_GAIN:
        rows = sources.reshape(len(mine), -1)[:, :_SAMPLED]
        a, b = (
            mine.flat[rows.ravel()].reshape(rows.shape),
            theirs.values.reshape(len(mine), -1)[:, :_SAMPLED],
        )
        gains = np.linalg.norm(mine.reshape(len(mine), -1), axis=1) + 1e-30
        for _ in range(_ROUNDS):
            bare = a / gains[rows // mine[0].size]
            found = np.sum(bare * b, axis=1) / (np.sum(bare * bare, axis=1) + 1e-30)
            gains = np.sqrt(abs(found * gains)) * np.where(found < 0, -1, 1) + 1e-30
        yield gains


def _rearranged_weights(c: CandidateNode, claim: str, rearrange: Rearrange) -> Iterator[Hypothesis]:
    """A converter may have rearranged the values, or only the integers and not their scales.

    It may also have done so before a normalisation was folded into them.
    """
    mine, theirs = c.weights, c.other_weights
    column = (-1, *[1] * (mine.values.ndim - 1))
    sources = rearrange(np.arange(mine.values.size, dtype=np.int32).reshape(mine.values.shape))
    scales, coarse = [c.channel_scales], block_rounding(mine.values)
    if theirs is not None:
        coarse = coarse + block_rounding(theirs.values)
    for gains in (np.ones(len(sources), np.float32), *scales, *_gains(c, sources)):
        if gains is None or len(gains) != len(sources):
            continue

        def moved(rows: slice, gains: Array = gains) -> tuple[Array, Array]:
            """Some rows' new values, and the factor by which their rounding errors have grown."""
            with np.errstate(all="ignore"):
                ratios = gains[rows].reshape(column) / gains[sources[rows] // sources[0].size]
            return mine.values.flat[sources[rows].ravel()].reshape(ratios.shape) * ratios, ratios

        if theirs is None:
            values = moved(slice(None))[0]
            if np.any(abs(values - mine.values) > mine.scale.max() + 1e-3 * abs(values)):
                yield c.with_weights(claim, values)
            continue
        # One row rules out most orders.
        for rows in (slice(len(sources) // 2, len(sources) // 2 + 1), slice(None)):
            values, ratios = moved(rows)
            rounding = np.broadcast_to(theirs.scale, sources.shape)[rows] + coarse[rows]
            rounding = rounding + mine.scale.max() * abs(ratios)
            apart = np.maximum(abs(values - theirs.values[rows]) - rounding, 0)
            if not rms(apart) <= _MISFIT * rms(values):
                break
        else:
            if rms(values - theirs.values) < rms(mine.values - theirs.values) / 2:
                yield c.with_weights(claim, theirs.values)


def weight_layout(c: CandidateNode) -> Iterator[Hypothesis]:
    if not c.weights_may_differ:
        return
    shape = c.weights.values.shape
    letters = "OI" if len(shape) == 2 else "O" + "DHW"[5 - len(shape) :] + "I"
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    sizes = [shape[axis] for axis in moving]

    def spelled(order: Shape) -> str:
        return "".join(letters[moving[at]] for at in order)

    # A depthwise filter is stored with its channels last, so that order is a starting point too.
    orders = list(itertools.permutations(range(len(moving))))
    depthwise = len(shape) > 2 and shape[-1] == 1
    for read_as in orders if depthwise else orders[:1]:
        for written in orders:
            for source, target in dict.fromkeys([(written, read_as), (read_as, written)]):
                if source == target:
                    continue

                def misread(w: Array, source: Shape = source, target: Shape = target) -> Array:
                    stored = w.reshape(sizes).transpose(source)
                    read = stored.reshape([sizes[at] for at in target])
                    return read.transpose(tosa.inverse(target)).reshape(shape)

                claim = f"stores the weights as {spelled(source)}, but reads {spelled(target)}"
                yield from _rearranged_weights(c, claim, misread)
    if len(shape) > 2:
        spatial = tuple(range(1, len(shape) - 1))
        yield from _rearranged_weights(c, "has the kernel flipped", lambda w: np.flip(w, spatial))
    elif shape[-1] % 2 == 0:
        claim = "has neighbouring weights exchanged, as when the high four bits are packed first"
        yield from _rearranged_weights(c, claim, lambda w: w.reshape(-1, 2)[:, ::-1].reshape(shape))


def shuffled(c: CandidateNode) -> Iterator[Hypothesis]:
    """Any other order. It also fits a wrong order of the inputs, and so is a general cause."""
    if c.weights_may_differ and (theirs := c.other_weights) and _are_reordered(c.weights, theirs):
        yield c.with_weights("has the right weights in the wrong order", theirs.values)


def _are_reordered(mine: ConstantOperand, theirs: ConstantOperand) -> bool:
    """Whether the values are the same but for their order, or else the stored integers are."""
    views = [(mine.values, theirs.values, 0.0)]
    if differing(mine, theirs).mean() > _MOVED:  # a few changed weights could hide in the rounding
        share = (mine.error + theirs.error) * abs(mine.values).max()
        views = [(mine.values, theirs.values, 0.501 * (mine.scale + theirs.scale).max() + share)]
    if mine.quantized and theirs.quantized:
        views.append((mine.integers, theirs.integers, 0.0))
    return any(not np.array_equal(a, b) and is_permutation(a, b, slack) for a, b, slack in views)


def _exchanged_weights(c: CandidateNode) -> Iterator[Hypothesis]:
    """Parallel layers, such as those for keys and values, which the other file may have packed."""
    later = c.subgraph.nodes[c.subgraph.nodes.index(c.node) + 1 :]
    for other in (x for x in later if x.is_linear and x.inputs[0] is c.node.inputs[0]):
        if other.weights.values.shape != c.weights.values.shape:
            continue
        subgraph, names = c.subgraph, [tensor_name(x.output) for x in (c.node, other)]
        for at, what in ((1, "weights"), (2, "weights and biases")):
            for node, source in ((c.node, other), (other, c.node)):
                values = source.constants[at].values
                changed = subgraph.node_for(node.original).with_constant(at, values)
                subgraph = subgraph.edited(node, changed)
            claim = f"has the {what} of {names[0]} and {names[1]} in each other's places"
            yield Hypothesis(claim, subgraph)


def _weights_from_elsewhere(c: CandidateNode) -> Iterator[Hypothesis]:
    """The other file has, in all parts of this layer, weights that this file has in another."""
    if (other := c.replay.other) is None or c.match is None:
        return
    subgraph, owners = c.subgraph, []
    for node in (x for x in c.subgraph.all_nodes if x.is_linear):
        match = matching_node(node, c.subgraph, other)
        if match is None or same_values(node.weights, match.weights):
            continue
        shape = node.inputs[1].shape
        alike = (x for x in c.replay.weighted if x.inputs[1].shape == shape)
        owner = next((x for x in alike if same_values(x.weights, match.weights)), None)
        if owner is None:
            return
        owners.append(owner)
        moved = node.with_constant(1, match.weights.values.reshape(shape))
        if same_values(owner.bias, match.bias):
            moved = moved.with_constant(2, match.bias.values)
        subgraph = subgraph.edited(node, moved)
    if owners:
        sources = owners[0].original.sources
        is_same_node = bool(sources) and sources == c.node.original.sources
        whose = "another direction or part of this layer"
        whose = whose if is_same_node else f"the layer {tensor_name(owners[0].output)}"
        yield Hypothesis(f"has the weights that belong to {whose}", subgraph)


def misplaced(c: CandidateNode) -> Iterator[Hypothesis]:
    if c.weights_may_differ and c.node in c.subgraph.nodes:
        yield from _exchanged_weights(c)
        yield from _weights_from_elsewhere(c)
