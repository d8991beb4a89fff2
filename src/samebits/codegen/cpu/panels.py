"""Packed weights in the order that a CPU reads them: one stream, in panels of output channels.

For each block of the depth, a panel has its channels' scales, their zero points if those differ,
and then their weights, a 32-bit word of each channel at a time. The words are those of the model,
so packing only transposes. The layout depends on no size of the input and on no instruction set,
so all the programs of a model or a library share one copy.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.constants.packing import Packing, Parts, padded, transposed
from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Buffer, aligned
from samebits.codegen.operators.elements import sole_value
from samebits.ir import Array, DType, Node
from samebits.numerics.scalar import Expr, const
from samebits.tosa.packed import WHOLE_BLOCK

_WORD = 4  # bytes
# Channels. Under the float rule, one row needs four of the widest vectors to hide their latency.
_INTEGER_WIDTH, _FLOAT_WIDTH = 32, 64


@dataclass(frozen=True)
class Panels:
    """`block_size` counts any padding. `zero_point` is None if each block has its own."""

    width: int
    bits: int
    blocks: int
    block_size: int
    scale_type: DType
    zero_point_type: DType
    zero_point: np.generic | None

    @staticmethod
    def of(node: Node) -> Panels | None:
        assert isinstance(node.op, tosa.PackedMatMul)
        weights, scales, zero_points = (x.literal for x in node.inputs[1:4])
        if weights is None or scales is None or zero_points is None:
            return None
        blocks, size = weights.shape[1], node.op.block_size(weights)
        if blocks > 1 and size % WHOLE_BLOCK:
            return None
        types = narrowest(scales, large=0), node.inputs[3].dtype
        width = _INTEGER_WIDTH if node.op.integer else _FLOAT_WIDTH
        size = aligned(size, WHOLE_BLOCK)
        return Panels(width, node.op.bits, blocks, size, *types, sole_value(zero_points))

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The bytes of one channel's scale, zero point and weights in a block."""
        zero_point = self.zero_point_type.size if self.zero_point is None else 0
        return self.scale_type.size, zero_point, self.block_size * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.width * sum(self._sizes)

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.block_bytes

    def pack(self, node: Node) -> Parts:
        weights, scales, zero_points = (Packing.of(np.asarray(x.literal)) for x in node.inputs[1:4])
        factors = [scales.stored_as(self.scale_type), *[zero_points] * (self.zero_point is None)]
        return *(x.then(self._of_factors) for x in factors), weights.then(self._of_weights)

    def _of_factors(self, factors: Array) -> Array:
        return self._by_block(factors[..., None, None])

    def _of_weights(self, weights: Array) -> Array:
        weights = padded(weights, 0, 0, self._sizes[2] - weights.shape[2])
        return self._by_block(weights.reshape(len(weights), self.blocks, -1, _WORD))

    def _by_block(self, words: Array) -> Array:
        """From `[channel, block, word, element]`, a row for each block of each panel."""
        panels = padded(words, -len(words) % self.width).reshape(-1, self.width, *words.shape[1:])
        return transposed(panels, 0, 2, 3, 1).reshape(len(panels) * self.blocks, -1)

    def start(self, panel: Index, block: Index) -> Index:
        return panel * self.panel_bytes + block * self.block_bytes

    def scale(self, packed: Buffer, start: Index, channel: Index) -> Expr:
        at = start + channel * self.scale_type.size
        return packed.load(at, dtype=self.scale_type).cast(DType.FLOAT32)

    def zero(self, packed: Buffer, start: Index, channel: Index) -> Expr:
        if self.zero_point is not None:
            return const(self.zero_point, self.zero_point_type)
        scale, zero_point, _ = self._sizes
        at = start + self.width * scale + channel * zero_point
        return packed.load(at, dtype=self.zero_point_type)

    def place(self, start: Index, channel: Index, byte: Index) -> Index:
        """Where a byte of a channel's weights lies, in the block at `start`."""
        word, within = divmod(byte, _WORD)
        return start + self.width * (sum(self._sizes[:2]) + word * _WORD) + channel * _WORD + within

    def word(self, packed: Buffer, start: Index, channel: Index, number: Index) -> Expr:
        return packed.load(self.place(start, channel, number * _WORD), dtype=DType.UINT32)
