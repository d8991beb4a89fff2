"""Ways to put the right numbers in the wrong places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Shape
from samebits.tools.diagnose.causes.bias import is_shuffle
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis, channel_constant
from samebits.tools.diagnose.graph.dequantized import HypotheticalOp, rms

Rearrange = Callable[[Array], Array]
_WINDOWED = layers.Convolution | layers.Pooling
_MISFIT = 0.02  # the share of the weights' RMS that rearranged ones may be off by, beyond rounding
_FEWEST_FOR_A_GAIN, _SAMPLED = 4, 32  # weights of a channel
_ROUNDS = 24
_FILLS = ("edge", "reflect", "symmetric")


def _reads_input(c: CandidateNode) -> bool:
    """Whether this is the node at which a wrong layout of the layer's input would show."""
    return 0 not in c.node.constants and (c.node.is_anchor or c.node is c.subgraph.main)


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
    scales = [c.channel_scales]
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
            rounding = np.broadcast_to(theirs.scale, sources.shape)[rows] + mine.scale.max() * abs(
                ratios
            )
            apart = np.maximum(abs(values - theirs.values[rows]) - rounding, 0)
            if not rms(apart) <= _MISFIT * rms(values):
                break
        else:
            if rms(values - theirs.values) < rms(mine.values - theirs.values) / 2:
                yield c.with_weights(claim, theirs.values)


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


def channel_order(c: CandidateNode) -> Iterator[Hypothesis]:
    yield from _reordered_factors(c)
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
    if (
        isinstance(op := c.node.op, tosa.Concat)
        and len(c.node.inputs) <= 4
        and (c.match or c.same_file)
    ):
        for positions in itertools.permutations(range(len(c.node.inputs))):
            claim = f"joins the operands in the order {list(positions)}"
            join = HypotheticalOp(lambda *x, at=positions: op.evaluate(*(x[i] for i in at)))
            yield c.edit(claim, op=join)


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


def input_layout(c: CandidateNode) -> Iterator[Hypothesis]:
    if not _reads_input(c) or c.x.ndim < 3:
        return
    for detail, misread in _misreadings(c.x.shape):
        claim = f"reads an input that has {detail}"
        yield c.edit(claim, before=lambda x, misread=misread: misread(x).reshape(x.shape))
    if c.x.ndim == 4:
        claim = "reads the input with its height and width exchanged"
        yield c.edit(claim, before=lambda x: x.swapaxes(1, 2).reshape(x.shape))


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
    if (theirs := c.other_weights) is not None:
        views = [(c.weights.values, theirs.values)]
        if c.weights.quantized and theirs.quantized:
            views.append((c.weights.integers, theirs.integers))
        for a, b in views:
            if not np.array_equal(a, b) and np.array_equal(np.sort(a, None), np.sort(b, None)):
                yield c.with_weights("has the right weights in the wrong order", theirs.values)


def explicitly_padded(c: CandidateNode, claim: str, **how: Any) -> Hypothesis:
    """Proposes the layer with its usual amount of padding, but filled by `np.pad(**how)`."""
    op = c.node.op
    assert isinstance(op, _WINDOWED)
    widths = ((0, 0), *op.window.padding, (0, 0))
    bare = replace(op, window=replace(op.window, padding=((0, 0),) * len(op.window.padding)))
    return c.edit(claim, op=bare, before=lambda x: np.pad(x, widths, **how))


def padding(c: CandidateNode) -> Iterator[Hypothesis]:
    op, match = c.node.op, c.match and c.match.op
    if isinstance(op, tosa.Pad):
        swapped = tuple((after, before) for before, after in op.padding)
        for pairs in {swapped, match.padding if isinstance(match, tosa.Pad) else swapped}:
            yield c.edit(f"pads by {pairs}, not by {op.padding}", op=tosa.Pad(pairs))
        for mode in _FILLS:
            fill = HypotheticalOp(lambda x, _, mode=mode: np.pad(x, op.padding, mode))
            yield c.edit(f"fills the padding from the image ({mode})", op=fill)
    if isinstance(op, layers.TransposeConvolution):
        for shift in (-1, 1):
            crop = tuple((before + shift, after - shift) for before, after in op.crop)
            yield c.edit(f"crops by {crop}, not by {op.crop}", op=replace(op, crop=crop))
    if not isinstance(op, _WINDOWED):
        return
    own = op.window.padding
    choices = [match.window.padding] if isinstance(match, _WINDOWED) else []
    nodes = (*c.subgraph.nodes, *(c.replay.other.nodes if c.replay.other else ()))
    is_shown = choices and not any(
        x.is_view and x.op.name in ("PAD", "SLICE", "CONCAT") for x in nodes
    )
    if is_shown and not c.others_have_other_operators and choices == [own]:
        return
    for shifts in itertools.product(range(-2, 3), repeat=len(own)):
        if len({shift for shift in shifts if shift}) == 1:
            pairs = tuple((a + n, max(b - n, 0)) for (a, b), n in zip(own, shifts))
            choices += [pairs] if min(map(min, pairs)) >= 0 else []
    for pairs in dict.fromkeys(choices):
        if pairs != own and len(pairs) == len(own):
            claim = f"pads (before, after) by {pairs}, not by {own}"
            yield c.edit(claim, op=replace(op, window=replace(op.window, padding=pairs)))
    if np.any(own):
        for mode in _FILLS:
            yield explicitly_padded(c, f"fills the padding from the image ({mode})", mode=mode)
        if isinstance(op, layers.Pooling):
            yield explicitly_padded(c, "counts the padding in the pool (count_include_pad)")


def axis(c: CandidateNode) -> Iterator[Hypothesis]:
    op, shape = c.node.op, c.node.inputs[0].shape
    rank = len(shape)
    if isinstance(own := getattr(op, "axis", None), int) and not isinstance(op, tosa.Reverse):
        for other in range(rank):
            if other != own:
                claim = f"works along axis {other} of {list(shape)}, not {own}"
                yield c.edit(claim, op=replace(cast(Any, op), axis=other))
    if isinstance(op, layers.Mean):
        for axes in itertools.combinations(range(rank), len(op.axes)):
            if axes != op.axes:
                yield c.edit(f"averages over axes {axes}, not {op.axes}", op=replace(op, axes=axes))
    if isinstance(op, layers.Softmax):
        for start in range(rank - 1):
            rows = math.prod(c.x.shape[:start])
            yield c.edit(
                f"normalises over all axes from {start} on, as Softmax did before opset 13",
                op=replace(op, axis=1),
                before=lambda x, rows=rows: x.reshape(rows, -1),
            )


_COORDINATES: dict[str, Callable[[Array, int, int], Array]] = {
    "half-pixel": lambda at, n, size: (at + 0.5) * n / size - 0.5,
    "asymmetric": lambda at, n, size: at * n / size,
    "align-corners": lambda at, n, size: at * (n - 1) / max(size - 1, 1),
}
_PICKS: dict[str, Callable[[Array], Array]] = {
    "bilinear": lambda at: at,
    "nearest (floor)": np.floor,
    "nearest (ties up)": lambda at: np.floor(at + 0.5),
    "nearest (ties down)": lambda at: np.ceil(at - 0.5),
    "nearest (ceiling)": np.ceil,
}


def _resized(x: Array, sizes: Shape, coordinates: str, pick: str) -> Array:
    for along, size in enumerate(sizes, start=1):
        n = x.shape[along]
        at = np.clip(_PICKS[pick](_COORDINATES[coordinates](np.arange(size), n, size)), 0, n - 1)
        low, high = (x.take(end(at).astype(int), along) for end in (np.floor, np.ceil))
        x = low + (high - low) * (at % 1).astype(x.dtype).reshape(-1, *[1] * (x.ndim - along - 1))
    return x


def resize_mode(c: CandidateNode) -> Iterator[Hypothesis]:
    if isinstance(op := c.node.op, layers.ImageResize):
        for coordinates, pick in itertools.product(_COORDINATES, _PICKS):
            claim = f"resizes by {pick} sampling with {coordinates} coordinates"
            resize = partial(_resized, sizes=op.size, coordinates=coordinates, pick=pick)
            yield c.edit(claim, op=HypotheticalOp(resize))
