"""Ways to put the right numbers in the wrong places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Shape
from samebits.tools.diagnose.causes.bias import is_shuffle
from samebits.tools.diagnose.causes.candidate import Hypothesis, Suspect, channel_constant
from samebits.tools.diagnose.graph.dequantized import Formula

Rearrange = Callable[[Array], Array]
_WINDOWED = layers.Convolution | layers.Pooling
_FILLS = ("edge", "reflect", "symmetric")


def _reads_input(s: Suspect) -> bool:
    """Whether the step is where a fault in the arrangement of its operand would show."""
    return 0 not in s.step.constants and (s.step.is_anchor or s.step is s.segment.main)


def _rearranged_weights(s: Suspect, claim: str, rearrange: Rearrange) -> Iterator[Hypothesis]:
    """A converter may have moved the real numbers, or the integers under unmoved scales."""
    mine, theirs = s.weights, s.their_weights
    moved = [rearrange(mine.real)]
    if mine.quantized and np.ptp(mine.step):
        moved.append(rearrange(mine.counts) * mine.step)
    for real in moved:
        changes = np.any(abs(real - mine.real) > mine.step.max() + 1e-3 * abs(real))
        if changes and s.could_have_weights(real, mine.step.max()):
            yield s.with_weights(claim, real if theirs is None else theirs.real)


def _reordered_factors(s: Suspect) -> Iterator[Hypothesis]:
    """The slopes of a PReLU, or the gains of a normalisation."""
    if s.step.is_linear or (at := channel_constant(s.step)) is None or s.bias_in_doubt:
        return
    claim, mine = (
        f"has the {s.step.op.name}'s constants on the wrong channels",
        s.step.constants[at],
    )
    if s.twin is None or (theirs := s.twin.constants.get(at)) is None:
        yield s.edit(claim, s.step.with_constant(at, np.flip(mine.real)))
    elif theirs.real.size == mine.real.size and is_shuffle(mine, theirs):
        yield s.edit(claim, s.step.with_constant(at, theirs.real.reshape(mine.real.shape)))


def channel_order(s: Suspect) -> Iterator[Hypothesis]:
    yield from _reordered_factors(s)
    if isinstance(s.step.op, tosa.Reverse) and s.step.op.axis == s.x.ndim - 1:
        yield s.edit("does not reverse the channels", before=lambda x: x[..., ::-1])
    if not _reads_input(s) or not s.x.ndim:
        return
    channels = s.x.shape[-1]
    few = channels <= 4 and s.step.is_linear
    orders = itertools.permutations(range(channels)) if few else [range(channels)[::-1]]
    for order in map(list, orders):
        if order == sorted(order):
            continue
        if order == sorted(order, reverse=True):
            detail = "in reverse order" + " (BGR for RGB)" * (channels == 3)
        else:
            detail = f"in the order {order}"
        yield s.edit(f"takes the input's channels {detail}", before=lambda x, at=order: x[..., at])
    if s.weights_in_doubt and (theirs := s.their_weights) is not None:
        for axis, which in ((-1, "input"), (0, "output")):
            if (found := _matching_slices(s.weights.real, theirs.real, axis)) is not None:
                claim = f"has the weights' {which} channels in another order"
                moved = s.with_weights(claim, theirs.real)
                yield s.with_bias(claim, s.bias.real[found], moved.segment) if axis == 0 else moved
    if s.step.is_linear:
        yield s.edit(
            "gives the output's channels in reverse order", after=lambda y, _: y[..., ::-1]
        )
    if isinstance(op := s.step.op, tosa.Concat) and len(s.step.node.inputs) <= 4:
        for positions in itertools.permutations(range(len(s.step.node.inputs))):
            claim = f"joins the operands in the order {list(positions)}"
            yield s.edit(claim, op=_Reordered(op, positions))


def _matching_slices(mine: Array, theirs: Array, axis: int) -> list[int] | None:
    """The order in which `theirs` has the slices of a convolution's weights, if it has them all."""
    if mine.ndim < 4 or not 1 < mine.shape[axis] < mine.size // 2:
        return None
    a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (mine, theirs))
    apart = np.sum(b * b, axis=1)[:, None] - 2 * b @ a.T + np.sum(a * a, axis=1)
    order = apart.argmin(axis=1)
    close = np.abs(a[order] - b).max() <= 0.02 * np.abs(a).max()
    moved = np.abs(a - b).max() > 0.1 * np.abs(a).max()
    return order.tolist() if close and moved and len(set(order)) > 0.9 * len(order) else None


@dataclass(frozen=True)
class _Reordered(Formula):
    op: tosa.Concat
    positions: Shape

    def evaluate(self, *parts: Array) -> Array:
        return self.op.evaluate(*(parts[at] for at in self.positions))


def _misreadings(shape: Shape) -> Iterator[tuple[str, Rearrange]]:
    """Memory with channels first taken for channels last, and the other way round."""
    first = (0, len(shape) - 1, *range(1, len(shape) - 1))
    seen = tuple(shape[axis] for axis in first)
    yield "channels first, as if it had channels last", lambda x: x.reshape(shape).transpose(first)
    yield (
        "channels last, as if it had channels first",
        lambda x: x.reshape(seen).transpose(tosa.inverse(first)),
    )


def flatten_order(s: Suspect) -> Iterator[Hypothesis]:
    flat = s.step.node.inputs[0]
    is_dense = s.step.is_linear and (
        isinstance(s.step.op, layers.FullyConnected) or s.weights.real.shape[1:] == flat.shape[1:]
    )
    if not (is_dense or isinstance(s.step.op, tosa.Reshape)):
        return
    shapes = []
    for x in (flat, *([s.twin.node.inputs[0]] if s.twin else [])):
        while x.rank < 3 and x.operands and x.operands[0].type.size == x.type.size:
            x = x.operands[0]
        if x.rank >= 3 and x.type.size == flat.type.size:
            shapes += [x.shape, (x.shape[0], *x.shape[2:], x.shape[1])]
    if s.step.is_view and s.step.node.output is not s.segment.output:
        return
    for shape in dict.fromkeys(shapes):
        for _, misread in _misreadings(shape):
            claim = "flattens channels first where the other has channels last, or the reverse"
            yield s.edit(claim, before=lambda x, misread=misread: misread(x).reshape(x.shape))


def input_layout(s: Suspect) -> Iterator[Hypothesis]:
    if not _reads_input(s) or s.x.ndim < 3:
        return
    for detail, misread in _misreadings(s.x.shape):
        claim = f"reads an input that has {detail}"
        yield s.edit(claim, before=lambda x, misread=misread: misread(x).reshape(x.shape))
    if s.x.ndim == 4:
        claim = "reads the input with its height and width exchanged"
        yield s.edit(claim, before=lambda x: x.swapaxes(1, 2).reshape(x.shape))


def weight_layout(s: Suspect) -> Iterator[Hypothesis]:
    if not s.weights_in_doubt:
        return
    shape = s.weights.real.shape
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
                    memory = (
                        w.reshape(sizes).transpose(source).reshape([sizes[at] for at in target])
                    )
                    return memory.transpose(tosa.inverse(target)).reshape(shape)

                claim = f"stores the weights as {spelled(source)}, but reads {spelled(target)}"
                yield from _rearranged_weights(s, claim, misread)
    if len(shape) > 2:
        spatial = tuple(range(1, len(shape) - 1))
        yield from _rearranged_weights(s, "has the kernel flipped", lambda w: np.flip(w, spatial))
    if (theirs := s.their_weights) is not None:
        views = [(s.weights.real, theirs.real)]
        if s.weights.quantized and theirs.quantized:
            views.append((s.weights.counts, theirs.counts))
        for a, b in views:
            if not np.array_equal(a, b) and np.array_equal(np.sort(a, None), np.sort(b, None)):
                yield s.with_weights("has the right weights in the wrong order", theirs.real)


def padded_by_hand(s: Suspect, claim: str, **how: Any) -> Hypothesis:
    """The layer's own padding, but filled as `np.pad` does with `how`."""
    op = s.step.op
    assert isinstance(op, _WINDOWED)
    widths = ((0, 0), *op.window.padding, (0, 0))
    bare = replace(op, window=replace(op.window, padding=((0, 0),) * len(op.window.padding)))
    return s.edit(claim, op=bare, before=lambda x: np.pad(x, widths, **how))


@dataclass(frozen=True)
class _Filled(Formula):
    op: tosa.Pad
    mode: Any

    def evaluate(self, x: Array, _: Array) -> Array:
        return np.asarray(np.pad(x, self.op.padding, self.mode))


def padding(s: Suspect) -> Iterator[Hypothesis]:
    op, twin = s.step.op, s.twin and s.twin.op
    if isinstance(op, tosa.Pad):
        swapped = tuple((after, before) for before, after in op.padding)
        for pairs in {swapped, twin.padding if isinstance(twin, tosa.Pad) else swapped}:
            yield s.edit(f"pads by {pairs}, not by {op.padding}", op=tosa.Pad(pairs))
        for mode in _FILLS:
            yield s.edit(f"fills the padding from the image ({mode})", op=_Filled(op, mode))
    if isinstance(op, layers.TransposeConvolution):
        for shift in (-1, 1):
            crop = tuple((before + shift, after - shift) for before, after in op.crop)
            yield s.edit(f"crops by {crop}, not by {op.crop}", op=replace(op, crop=crop))
    if not isinstance(op, _WINDOWED):
        return
    own = op.window.padding
    choices = [twin.window.padding] if isinstance(twin, _WINDOWED) else []
    for shifts in itertools.product(range(-2, 3), repeat=len(own)):
        if len({shift for shift in shifts if shift}) == 1:
            pairs = tuple((a + n, max(b - n, 0)) for (a, b), n in zip(own, shifts))
            choices += [pairs] if min(map(min, pairs)) >= 0 else []
    for pairs in dict.fromkeys(choices):
        if pairs != own and len(pairs) == len(own):
            claim = f"pads (before, after) by {pairs}, not by {own}"
            yield s.edit(claim, op=replace(op, window=replace(op.window, padding=pairs)))
    if np.any(own):
        for mode in _FILLS:
            yield padded_by_hand(s, f"fills the padding from the image ({mode})", mode=mode)
        if isinstance(op, layers.Pooling):
            yield padded_by_hand(s, "lets the padding take part in the pool, as zeros")


def axis(s: Suspect) -> Iterator[Hypothesis]:
    op, rank = s.step.op, s.step.node.inputs[0].rank
    if isinstance(own := getattr(op, "axis", None), int) and not isinstance(op, tosa.Reverse):
        for other in range(rank):
            if other != own:
                claim = (
                    f"works along axis {other} of {list(s.step.node.inputs[0].shape)}, not {own}"
                )
                yield s.edit(claim, op=replace(cast(Any, op), axis=other))
    if isinstance(op, layers.Mean):
        for axes in itertools.combinations(range(rank), len(op.axes)):
            if axes != op.axes:
                yield s.edit(f"averages over axes {axes}, not {op.axes}", op=replace(op, axes=axes))
    if isinstance(op, layers.Softmax):
        for start in range(rank - 1):
            rows = math.prod(s.x.shape[:start])
            yield s.edit(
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


@dataclass(frozen=True)
class _Resampled(Formula):
    size: Shape
    coordinates: str
    pick: str

    def evaluate(self, x: Array) -> Array:
        for along, size in enumerate(self.size, start=1):
            n = x.shape[along]
            at = np.clip(
                _PICKS[self.pick](_COORDINATES[self.coordinates](np.arange(size), n, size)),
                0,
                n - 1,
            )
            low, high = (x.take(end(at).astype(int), along) for end in (np.floor, np.ceil))
            x = low + (high - low) * (at % 1).astype(x.dtype).reshape(
                -1, *[1] * (x.ndim - along - 1)
            )
        return x


def resize_mode(s: Suspect) -> Iterator[Hypothesis]:
    if isinstance(op := s.step.op, layers.ImageResize):
        for coordinates, pick in itertools.product(_COORDINATES, _PICKS):
            claim = f"resizes by {pick} sampling with {coordinates} coordinates"
            yield s.edit(claim, op=_Resampled(op.size, coordinates, pick))
