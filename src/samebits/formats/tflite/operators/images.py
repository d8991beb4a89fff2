"""Pooling, resizing, and moving blocks between space, depth and batch."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import constant_integers
from samebits.formats.tflite.call import READERS, Call, reads
from samebits.formats.tflite.operators.linear import padded
from samebits.ir import Shape, Value
from samebits.layers.arranging import shuffled
from samebits.tosa import Window


def _geometry(call: Call, x: Value) -> tuple[tuple[int, int], Window]:
    require(x.rank == 4, "the input must have rank 4")
    kernel = call.option("filterHeight"), call.option("filterWidth")
    window = Window((call.option("strideH"), call.option("strideW")))
    return kernel, padded(call, window, x.shape[1:3], kernel)


def _pool(kind: type[layers.Pooling], call: Call, x: Value) -> Value:
    return kind(*_geometry(call, x), activation=call.activation(), output=call.output)(x)


READERS["AVERAGE_POOL_2D"] = partial(_pool, layers.AveragePooling)
READERS["MAX_POOL_2D"] = partial(_pool, layers.MaxPooling)


@reads("L2_POOL_2D")
def l2_pool_2d(call: Call, x: Value) -> Value:
    support(x.dtype.is_float, f"{x.dtype} input")
    mean_square = layers.AveragePooling(*_geometry(call, x))(layers.Unary("square")(x))
    return call.activated(layers.Unary("sqrt")(mean_square))


def _resize(mode: Literal["nearest", "bilinear"], call: Call, x: Value, size: Value) -> Value:
    flags = call.option("alignCorners", False), call.option("halfPixelCenters", False)
    sizes = constant_integers(size, "an output size")
    # The kernels never read the scales, so the result keeps those of the input.
    return layers.ImageResize(sizes, mode, *flags, output=x.quantization)(x)


READERS["RESIZE_BILINEAR"] = partial(_resize, "bilinear")
READERS["RESIZE_NEAREST_NEIGHBOR"] = partial(_resize, "nearest")


def _block_size(call: Call, x: Value) -> int:
    require(x.rank == 4, "the input must have rank 4")
    require(call.option("blockSize") > 0, "the block size must be positive")
    return int(call.option("blockSize"))


@reads("SPACE_TO_DEPTH")
def space_to_depth(call: Call, x: Value) -> Value:
    block = _block_size(call, x)
    require(x.shape[1] % block == x.shape[2] % block == 0, "the block size must divide the image")
    return arrays.rearrange(x, "n hi wj c", "n h w ijc", i=block, j=block)


@reads("DEPTH_TO_SPACE")
def depth_to_space(call: Call, x: Value) -> Value:
    block = _block_size(call, x)
    return arrays.rearrange(x, "n h w ijc", "n hi wj c", i=block, j=block)


def _blocks(x: Value, block: Value, margins: Value) -> tuple[Shape, list[tuple[int, int]]]:
    blocks, flat = constant_integers(block, "a block shape"), constant_integers(margins, "margins")
    require(0 < len(blocks) < x.rank and min(blocks) > 0, "the block shape does not fit the input")
    require(len(flat) == 2 * len(blocks) and min(flat) >= 0, "each block axis needs two margins")
    return blocks, list(zip(flat[::2], flat[1::2]))


@reads("SPACE_TO_BATCH_ND")
def space_to_batch_nd(call: Call, x: Value, block: Value, padding: Value) -> Value:
    blocks, margins = _blocks(x, block, padding)
    end, rest = 2 * len(blocks) + 1, x.shape[len(blocks) + 1 :]
    x = tosa.pad(tosa.annotate(x, call.output), [(0, 0), *margins, *[(0, 0)] * len(rest)])
    counts = [size // n for size, n in zip(x.shape[1:], blocks)]
    return shuffled(
        x,
        (x.shape[0], *(n for pair in zip(counts, blocks) for n in pair), math.prod(rest)),
        (*range(2, end, 2), 0, *range(1, end, 2), end),
        (x.shape[0] * math.prod(blocks), *counts, *rest),
    )


@reads("BATCH_TO_SPACE_ND")
def batch_to_space_nd(call: Call, x: Value, block: Value, crops: Value) -> Value:
    blocks, margins = _blocks(x, block, crops)
    axes, batch = len(blocks), x.shape[0] // math.prod(blocks)
    counts, rest = x.shape[1 : axes + 1], x.shape[axes + 1 :]
    y = shuffled(
        x,
        (*blocks, batch, *counts, math.prod(rest)),
        (axes, *(at for axis in range(axes) for at in (axes + 1 + axis, axis)), 2 * axes + 1),
        (batch, *(count * n for count, n in zip(counts, blocks)), *rest),
    )
    for axis, (before, after) in enumerate(margins, start=1):
        y = tosa.slice_axis(y, axis, before, y.shape[axis] - after)
    return y
