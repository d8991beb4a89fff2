"""The second moments of what a layer's weights are multiplied with.

They are sums of products of small integers, which are exact in any order. Only blocks along the
diagonal are kept, so that those of a whole model fit in a fixed amount of memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from samebits import layers
from samebits.ir import Array, Node, Shape
from samebits.tools.quantize.windows import padded, taps

MAX_SAMPLES = 256
LEVELS = 127  # that a channel's largest value counts as
_ROWS = 512  # of each sample. Their sum is exact in a float32, and that of all samples in an int32
_WIDEST = 128
_ENTRIES = 12 << 20  # of all blocks together


@dataclass(frozen=True)
class Moments:
    """`blocks` of the sum of outer products over `rows` rows, in the order of `in_blocks`."""

    blocks: Array
    rows: int

    @staticmethod
    def of(node: Node, x: Array, peaks: Array, width: int, seed: int) -> Moments:
        """`peaks` has the largest magnitude of each channel of the layer's input `x`."""
        op, weights = node.op, node.inputs[1]
        places: Shape = (x.size // weights.shape[-1],)
        if isinstance(op, layers.Convolution):  # `x` may have other sizes than the node's operand
            places = len(x), *op.window.output_sizes(x.shape[1:-1], weights.shape[1:-1])
        count = math.prod(places)
        picked = np.random.default_rng(seed).choice(count, min(count, _ROWS), replace=False)
        if isinstance(op, layers.Convolution):
            views = taps(padded(x, op.window), op.window, weights.shape[1:-1], places[1:])
            index = np.unravel_index(picked, places)
            patches = np.stack([met[index] for met in views], axis=1)
        else:
            patches = x.reshape(count, 1, -1)[picked]
        levels = np.rint(patches / np.where(peaks, peaks, 1) * LEVELS, dtype=np.float32)
        grouped = levels.reshape(*levels.shape[:2], -1, weights.shape[-1]).transpose(2, 0, 1, 3)
        columns = in_blocks(grouped, width)
        return Moments((columns @ columns.swapaxes(1, 2)).astype(np.int32), len(picked))

    def __add__(self, other: Moments) -> Moments:
        return Moments(self.blocks + other.blocks, self.rows + other.rows)


def has_moments(node: Node) -> bool:
    is_dense = isinstance(node.op, layers.Convolution | layers.FullyConnected)
    return is_dense and node.inputs[0].data is None


def block_width(nodes: Iterable[Node]) -> int:
    depth = sum(x.inputs[0].shape[-1] * math.prod(x.inputs[1].shape[1:-1]) for x in nodes)
    return max(min(_ENTRIES // max(depth, 1), _WIDEST), 1)


def in_blocks(x: Array, width: int) -> Array:
    """`[groups, rows, taps, channels]` as `[blocks, width, rows]`, with zeros in the last blocks.

    The taps of a channel are the most alike, so they lie together.
    """
    groups, rows, count, channels = x.shape
    blocks = math.ceil(count * channels / width)
    width = math.ceil(count * channels / blocks)
    columns = np.zeros((groups, blocks * width, rows), x.dtype)
    columns[:, : count * channels] = x.transpose(0, 3, 2, 1).reshape(groups, -1, rows)
    return columns.reshape(-1, width, rows)


def from_blocks(columns: Array, shape: tuple[int, ...]) -> Array:
    groups, rows, count, channels = shape
    flat = columns.reshape(groups, -1, rows)[:, : count * channels]
    return flat.reshape(groups, channels, count, rows).transpose(0, 3, 2, 1)
