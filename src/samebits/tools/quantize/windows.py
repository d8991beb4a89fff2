"""What a sliding window sees of an array whose channels are last."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from samebits import tosa
from samebits.ir import Array, Shape


def padded(x: Array, window: tosa.Window, fill: float = 0) -> Array:
    return np.pad(x, [(0, 0), *window.padding, (0, 0)], constant_values=fill)


def unpadded(x: Array, window: tosa.Window) -> Array:
    inside = (slice(a, size - b) for size, (a, b) in zip(x.shape[1:], window.padding))
    return x[(slice(None), *inside)]


def taps(x: Array, window: tosa.Window, kernel: Shape, sizes: Shape) -> Iterator[Array]:
    """For each position in the kernel, a view of what it meets in `x`, which is padded already.

    `sizes` are the spatial sizes of the result.
    """
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, window.dilation, window.stride, sizes)
        met = (slice(at * gap, at * gap + size * step, step) for at, gap, step, size in axes)
        yield x[(slice(None), *met)]
