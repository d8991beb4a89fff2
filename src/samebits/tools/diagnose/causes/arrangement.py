"""Ways to put the right values of a tensor in the wrong places."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Shape, kind_of
from samebits.tools.diagnose.causes.bias import is_shuffle
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis, channel_constant
from samebits.tools.diagnose.graph.dequantized import HypotheticalOp, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap, transposes
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.measures import is_permutation

Rearrange = Callable[[Array], Array]
_MAX_JOINED = 4  # operands whose every order is tried


def _reads_input(c: CandidateNode) -> bool:
    """Whether this is the node at which a wrong layout of the layer's input would show."""
    return 0 not in c.node.constants and (c.node.is_anchor or c.node is c.subgraph.main)


def _reordered_factors(c: CandidateNode) -> Iterator[Hypothesis]:
    """Per-channel factors in the wrong order: a PReLU's slopes, or a normalisation's gains."""
    if c.node.is_linear or (at := channel_constant(c.node)) is None or c.bias_may_differ:
        return
    claim = f"has the {c.node.op.name}'s constants on the wrong channels"
    mine = c.node.constants[at]
    if c.match is None or (theirs := c.match.constants.get(at)) is None:
        yield c.edit(claim, c.node.with_constant(at, np.flip(mine.values)))
    elif theirs.values.size == mine.values.size and is_shuffle(mine, theirs):
        yield c.edit(claim, c.node.with_constant(at, theirs.values.reshape(mine.values.shape)))


def _reordered_operands(c: CandidateNode) -> Iterator[Hypothesis]:
    op, count = c.node.op, len(c.node.inputs)
    if isinstance(op, tosa.Concat) and count <= _MAX_JOINED and (c.match or c.same_file):
        for positions in itertools.islice(itertools.permutations(range(count)), 1, None):
            claim = f"joins the operands in the order {list(positions)}"
            join = HypotheticalOp(lambda *x, at=positions: op.evaluate(*(x[i] for i in at)))
            yield c.edit(claim, op=join)


def channel_order(c: CandidateNode) -> Iterator[Hypothesis]:
    yield from _reordered_factors(c)
    yield from _reordered_operands(c)
    if isinstance(c.node.op, tosa.Reverse) and c.node.op.axis == c.x.ndim - 1:
        yield c.edit("does not reverse the channels", before=lambda x: x[..., ::-1])
    if not _reads_input(c) or not c.x.ndim:
        return
    channels = c.x.shape[-1]
    few = channels <= 4 and c.node.is_linear
    orders = itertools.permutations(range(channels)) if few else [range(channels)[::-1]]
    for order in map(list, orders):
        if order == sorted(order):
            continue
        if order == sorted(order, reverse=True):
            detail = "in reverse order" + " (BGR for RGB)" * (channels == 3)
        else:
            detail = f"in the order {order}"
        yield c.edit(f"takes the input's channels {detail}", before=lambda x, at=order: x[..., at])
    if c.weights_may_differ and (theirs := c.other_weights) is not None:
        for axis, which in ((-1, "input"), (0, "output")):
            if (found := _matching_slices(c.weights.values, theirs.values, axis)) is not None:
                claim = f"has the weights' {which} channels in another order"
                moved = c.with_weights(claim, theirs.values)
                if axis == 0:
                    moved = c.with_bias(claim, c.bias.values[found], moved.subgraph)
                yield moved
    if c.node.is_linear:
        claim = "gives the output's channels in reverse order"
        yield c.edit(claim, after=lambda y, _: y[..., ::-1])


def _matching_slices(mine: Array, theirs: Array, axis: int) -> list[int] | None:
    """If `theirs` has a convolution's weights permuted along `axis`, that permutation."""
    if mine.ndim < 4 or not 1 < mine.shape[axis] < mine.size // 2:
        return None
    a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (mine, theirs))
    apart = np.sum(b * b, axis=1)[:, None] - 2 * b @ a.T + np.sum(a * a, axis=1)
    order = apart.argmin(axis=1)
    close = np.abs(a[order] - b).max() <= 0.02 * np.abs(a).max()
    moved = np.abs(a - b).max() > 0.1 * np.abs(a).max()
    return order.tolist() if close and moved and len(set(order)) > 0.9 * len(order) else None


def _misreadings(shape: Shape) -> Iterator[tuple[str, Rearrange]]:
    """The two ways to confuse NCHW with NHWC in a tensor of `shape`, each with its description."""
    first = (0, len(shape) - 1, *range(1, len(shape) - 1))
    seen, last = tuple(shape[axis] for axis in first), tosa.inverse(first)
    yield "channels first, as if it had channels last", lambda x: x.reshape(shape).transpose(first)
    yield "channels last, as if it had channels first", lambda x: x.reshape(seen).transpose(last)


def flatten_order(c: CandidateNode) -> Iterator[Hypothesis]:
    flat = c.node.inputs[0]
    is_dense = c.node.is_linear and (
        isinstance(c.node.op, layers.FullyConnected) or c.weights.values.shape[1:] == flat.shape[1:]
    )
    if not (is_dense or isinstance(c.node.op, tosa.Reshape)):
        return
    shapes = []
    for x in (flat, *([c.match.inputs[0]] if c.match else [])):
        while x.rank < 3 and x.operands and x.operands[0].type.size == x.type.size:
            x = x.operands[0]
        if x.rank >= 3 and x.type.size == flat.type.size:
            shapes += [x.shape, (x.shape[0], *x.shape[2:], x.shape[1])]
    if c.node.is_view and c.node.output is not c.subgraph.output:
        return
    for shape in dict.fromkeys(shapes):
        for _, misread in _misreadings(shape):
            claim = "flattens channels first where the other has channels last, or the reverse"
            yield c.edit(claim, before=lambda x, misread=misread: misread(x).reshape(x.shape))
    for shape in dict.fromkeys(x for x in shapes if len(x) == 4):
        for order in ((0, 2, 1, 3), (0, 1, 3, 2), (0, 3, 2, 1)):  # the other orders of three axes
            layout = LayoutMap(flat.shape, flat.shape, shape, order)
            yield c.edit(
                f"flattens {list(shape)} with its axes in the order {order}", before=layout
            )


def _splits_a_cube(c: CandidateNode) -> bool:
    """Where sizes are equal, a converter can lose track of the layout with no error of shape."""
    is_split = isinstance(c.node.op, tosa.Slice) and c.node in c.subgraph.nodes
    return is_split and not c.same_file and len({*c.node.inputs[0].shape[1:]}) == 1


def input_layout(c: CandidateNode) -> Iterator[Hypothesis]:
    if isinstance(op := c.node.op, tosa.Transpose):
        shape, theirs = list(c.node.inputs[0].shape), c.match and c.match.op
        if not isinstance(theirs, tosa.Transpose):
            yield c.edit(f"reshapes {shape} without transposing it by {op.perm}", op=layers.Clip())
        elif theirs != op:
            yield c.edit(f"transposes {shape} by {theirs.perm}, not by {op.perm}", op=theirs)
    if not (_reads_input(c) or _splits_a_cube(c)) or c.x.ndim < 3:
        return
    for detail, misread in _misreadings(c.x.shape):
        claim = f"reads an input that has {detail}"
        yield c.edit(claim, before=lambda x, misread=misread: misread(x).reshape(x.shape))
    if c.x.ndim == 4:
        claim = "reads the input with its height and width exchanged"
        yield c.edit(claim, before=lambda x: x.swapaxes(1, 2).reshape(x.shape))


def _only_moves(subgraph: Subgraph) -> bool:
    return all(isinstance(x.op, tosa.Movement) or not x.computes for x in subgraph.nodes)


def _is_rearranged(mine: Array, theirs: Array, step: float) -> bool:
    return kind_of(mine.dtype) == "f" and is_permutation(mine, theirs, step, 1e-3)


def rearranged(c: CandidateNode) -> Iterator[Hypothesis]:
    """Any other way to move a tensor, as in a pixel shuffle or where attention heads are repeated.

    Both files must only move the values, and end up with the same ones.
    """
    replay, other = c.replay, c.replay.other
    if other is None or c.node not in c.subgraph.nodes:
        return
    if c.node is c.subgraph.main and _only_moves(c.subgraph) and _only_moves(other):
        found = replay.evaluate(c.subgraph)
        step = max(scale_of(c.subgraph.output), scale_of(other.output))
        if found.shape == replay.target.shape and _is_rearranged(found, replay.target, step):
            claim = "gives the same values in another order"
            yield c.edit(claim, after=lambda *_: replay.target)
    if not c.node.computes or c.match is None or c.match not in other.nodes:
        return
    for own, their in zip(c.node.variables, c.match.variables):
        sides = c.subgraph.up_to(own), other.up_to(their)
        if not all(map(_only_moves, sides)) or not any(x.nodes for x in sides):
            continue
        mine, theirs = sides[0].evaluate(replay.inputs), sides[1].evaluate(replay.other_inputs)
        if _is_rearranged(mine, theirs, max(scale_of(own), scale_of(their))):
            claim = f"gives the {c.node.op.name} the same values in another order"
            for moved in (layout(theirs) for layout in transposes(theirs.shape, mine.shape)):
                yield c.edit(claim, before=lambda _, x=moved: x, before_at=c.node.inputs.index(own))
