"""Ways to get padding, axes and resizing wrong."""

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
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.graph.dequantized import HypotheticalOp
from samebits.tools.diagnose.graph.layouts import squeezed
from samebits.tools.diagnose.graph.views import behind

_WINDOWED = layers.Convolution | layers.Pooling
_FILLS = ("edge", "reflect", "symmetric")


def explicitly_padded(c: CandidateNode, claim: str, **how: Any) -> Hypothesis:
    """Proposes the layer with its usual amount of padding, but filled by `np.pad(**how)`."""
    op = c.node.op
    assert isinstance(op, _WINDOWED)
    widths = ((0, 0), *op.window.padding, (0, 0))
    bare = replace(op, window=replace(op.window, padding=((0, 0),) * len(op.window.padding)))
    return c.edit(claim, op=bare, before=lambda x: np.pad(x, widths, **how))


def _mirrored_padding(c: CandidateNode, along: int) -> Iterator[Hypothesis]:
    """Padding from the image is read as the image, joined to slices of itself."""
    parts = c.node.inputs
    sizes = [x.shape[along] for x in parts]
    at = int(np.argmax(sizes))
    if {behind(x, tosa.Slice | tosa.Reverse) for x in parts} != {parts[at]}:
        return
    widths = [(0, 0)] * parts[at].rank
    widths[along] = sum(sizes[:at]), sum(sizes[at + 1 :])
    for mode in (*_FILLS, "wrap", "constant"):
        how = "with zeros" if mode == "constant" else f"from the image ({mode})"
        fill = HypotheticalOp(lambda *x, mode=mode: np.pad(x[at], widths, mode))
        yield c.edit(f"fills the padding {how}", op=fill)


def padding(c: CandidateNode) -> Iterator[Hypothesis]:
    op, match = c.node.op, c.match and c.match.op
    if isinstance(op, tosa.Concat):
        yield from _mirrored_padding(c, op.axis)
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
    if is_shown and not c.operators_differ and choices == [own]:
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


def _broadcast_axes(c: CandidateNode) -> Iterator[Hypothesis]:
    """A constant that fits along other axes too, since they have the same sizes."""
    shape = c.node.output.shape
    for at, constant in c.node.constants.items():
        held, values = constant.values.shape, constant.values.squeeze()
        own = tuple(n for n, size in enumerate(held, start=len(shape) - len(held)) if size != 1)
        if len(own) == len(squeezed(shape)):
            continue  # it is not broadcast
        for axes in itertools.permutations(range(len(shape)), len(own)):
            if axes != own and tuple(shape[n] for n in axes) == values.shape:
                sizes = [size if n in axes else 1 for n, size in enumerate(shape)]
                moved = values.transpose(np.argsort(axes)).reshape(sizes)
                claim = f"lays the constant along axes {axes} of {list(shape)}, not {own}"
                yield c.edit(claim, c.node.with_constant(at, moved))


def axis(c: CandidateNode) -> Iterator[Hypothesis]:
    if isinstance(c.node.op, layers.Binary):
        yield from _broadcast_axes(c)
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
