"""Weights with a zero point, for kernels that take only symmetric ones.

Less its zero point, a weight may be as large as 255. It is then split into parts that int8 holds,
and the input is repeated for each part. The accumulator gets the very same sum.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Node, Quantization, Value, constant
from samebits.layers.layer import data_of, quantization_of

WEIGHT_LIMIT = 127  # TFLite's int8 weights are symmetric, and leave out -128


def with_symmetric_weights(node: Node) -> Value | None:
    """For a `Linear` layer with constant weights. None if it has no such form."""
    op, (x, weights, bias) = node.op, node.inputs
    q = quantization_of(weights)
    centred = data_of(weights).astype(np.int64) - q.arrays(weights.rank)[1]
    count = max(math.ceil(abs(centred).max() / WEIGHT_LIMIT), 1)
    parts = [(centred + n) // count for n in range(count)]
    symmetric = Quantization.of(DType.INT8, q.scales, axis=0)
    repeated = tosa.concat([x] * count, x.rank - 1)
    if count == 1 or getattr(op, "groups", 1) == 1:
        return op(repeated, constant(np.concatenate(parts, -1), quantization=symmetric), bias)
    if not isinstance(op, layers.Convolution):
        return None

    # More channels would change the groups, so the copies are interleaved along the width.
    (down, across), (above, (left, right)) = op.window.stride, op.window.padding
    spacing, dilation = op.window.dilation
    channels, height, _, depth = weights.shape
    kernel = np.zeros((channels, height, op.window.spans(weights.shape[1:3])[1], count, depth))
    kernel[:, :, ::dilation] = np.stack(parts, 3)
    padding = above, (left * count, right * count)
    return replace(op, window=tosa.Window((down, across * count), (spacing, 1), padding))(
        tosa.reshape(repeated, (*x.shape[:2], -1, x.shape[3])),
        constant(kernel.reshape(channels, height, -1, depth), quantization=symmetric),
        bias,
    )
