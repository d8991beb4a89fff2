"""Convolutions and matrix products in one form, from which all their schedules start."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samebits import tosa
from samebits.codegen.constants.packing import Packing
from samebits.ir import Array, DType, Node, Shape
from samebits.ir.sizes import surely_le
from samebits.numerics.ranges import dot_product_ranges
from samebits.tosa.products import grouped_filters

_MAX_BORDER = 1 << 16  # pixels; packing stores the padding, which dilation can make vast


@dataclass(frozen=True)
class Filter:
    """A convolution or a matrix product, as `weights[O, *size, C / groups]` less their zero point.

    A product of two computed matrices has no `weights`.
    """

    packing: Packing | None  # which makes `weights`
    bias: Array | None
    window: tosa.Window
    groups: int
    input_zp: int
    fold: int = 1
    """How many neighbouring pixels the `O` output channels belong to."""
    apart: int = 0
    """If those pixels each read their own input: how many input pixels lie between the two."""
    is_shared: bool = False
    """Whether other programs use the packed weights. Their layout then depends on no size."""
    stored: DType | None = None
    """The type of the weights in memory, if it is narrower than the microkernel's."""
    is_reused: bool = False
    """Whether they serve so many rows that it pays to widen them ahead of the tiles."""

    @staticmethod
    def of(node: Node) -> Filter | None:
        """None where only the plain form will do, as for a convolution with computed weights."""
        op, (x, weights, *bias) = node.op, node.inputs
        data = weights.data
        if isinstance(op, tosa.WeightedSum):
            return None
        if isinstance(op, tosa.MatMul) and (data is None or len(data) > 1):
            return Filter(None, None, tosa.Window(), 1, op.a_zp) if x.type.size else None
        if data is None or not data.size or not x.type.size or any(b.data is None for b in bias):
            return None

        match op:
            case tosa.MatMul():
                matrix = Packing.of(data, op.b_zp).then(lambda w: w[0].T[:, None, None])
                return Filter(matrix, None, tosa.Window(), 1, op.a_zp)
            case tosa.Conv():
                packing, groups = Packing.of(data, op.weight_zp), op.groups
            case tosa.DepthwiseConv():
                packing, groups = Packing.of(data, op.weight_zp).then(grouped_filters), x.shape[3]
                data = grouped_filters(data)
            case _:
                return None
        (*spans, _), width = op.window.spans(data.shape[1:-1]), x.shape[-2]
        under_a_row = math.prod(spans) * (width + sum(op.window.padding[-1]))
        if under_a_row > 4 * math.prod(x.shape[1:-1]) + _MAX_BORDER:
            return None
        offsets = np.broadcast_to(np.asarray(bias[0].data), len(data))
        return Filter(packing, offsets, op.window, groups, op.input_zp)

    @cached_property
    def weights(self) -> Array | None:
        return self.packing.values() if self.packing else None

    @property
    def size(self) -> Shape:
        return (1, 1) if self.weights is None else self.weights.shape[1:-1]

    @property
    def is_depthwise(self) -> bool:
        return self.weights is not None and self.groups > 1 and self.weights.shape[3:] == (1,)

    @property
    def is_pointwise(self) -> bool:
        is_padded = not surely_le(sum(map(sum, self.window.padding)), 0)
        return {*self.size, *self.window.stride} == {1} and not is_padded

    def folded(self, fold: int) -> Filter:
        """A wider filter that computes `fold` pixels at once, from shifted copies of this one."""
        assert self.packing and self.bias is not None
        *strides, across = self.window.stride
        before, channels = [(0, 0)] * len(self.size), (0, 0)
        shifts = [(at * across, (fold - 1 - at) * across) for at in range(fold)]
        packing = self.packing.then(
            lambda w: np.concatenate([np.pad(w, (*before, n, channels)) for n in shifts])
        )
        window = replace(self.window, stride=(*strides, across * fold))
        bias = np.tile(self.bias, fold)
        return replace(self, packing=packing, bias=bias, window=window, fold=fold)

    def paired(self) -> Filter:
        """Two copies of this filter, for two pixels that each have their own input."""
        assert self.packing
        *strides, across = self.window.stride
        packing = self.packing.then(lambda w: np.concatenate([w, w]))
        window = replace(self.window, stride=(*strides, across * 2))
        bias = None if self.bias is None else np.tile(self.bias, 2)
        return replace(self, packing=packing, bias=bias, window=window, fold=2, apart=across)

    def fits_32_bits(self, x: DType) -> bool:
        """Whether no sum can overflow, which matters where the true accumulator is wider."""
        assert self.weights is not None
        largest = abs(self.input_zp) - x.min
        return int(dot_product_ranges(self.weights, -largest, largest)[1].max()) < 2**31
